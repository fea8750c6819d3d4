// What a caller asks of the engine, whatever protocol it came by.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "absl/time/time.h"
#include "halfpipe/tensor.h"
#include "kernels/device/device.h"
#include "server/schedule/policy.h"

namespace halfpipe {

struct Caller {
  // Calls with the same `client` share one fair part of each device.
  uint64_t client = 0;
  // For the log.
  uint64_t request_id = 0;
  // On the clock of Now().
  double deadline = kNever;
};

struct ResidentName {
  std::string name;
};

// The elements, or only the type of elements that arrive later, or a resident tensor.
using Input = std::variant<Tensor, TensorType, ResidentName>;

struct Request {
  std::string program;
  std::map<std::string, Input> inputs;
  // From the name of an output or input to a resident name.
  std::map<std::string, std::string> store;
  std::optional<absl::Duration> ttl;
  // Empty, "cpu", "cuda" or "cuda:N".
  std::string device;
  // Of the outputs that are not stored.
  Delivery delivery = Delivery::kKeep;
};

}  // namespace halfpipe
