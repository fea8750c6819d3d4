// Conversion between the messages of the Open Inference Protocol and the engine's types.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "rpc/inference.pb.h"
#include "server/rpc/exchange.h"
#include "server/rpc/run.h"

namespace halfpipe {

// NOT_FOUND unless there is such a program, and `version` is empty or its one version.
absl::StatusOr<std::shared_ptr<const NamedProgram>> FindModel(const Host& host,
                                                              const std::string& name,
                                                              const std::string& version);

void DescribeModel(const std::string& name, const NamedProgram::Description& program,
                   inference::ModelMetadataResponse& metadata);
void DescribeModel(const std::string& name, const NamedProgram::Description& program,
                   inference::ModelConfigResponse& reply);

struct Inference {
  Request request;
  // Makes a ModelInferResponse.
  std::unique_ptr<ReplyFormat> format;
};
// Takes the elements out of `message`.
absl::StatusOr<Inference> TakeInference(const Host& host, inference::ModelInferRequest& message);

}  // namespace halfpipe
