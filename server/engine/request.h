// What a caller asks of the engine, whatever protocol it came by.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>

#include "absl/time/time.h"
#include "halfpipe/tensor.h"
#include "kernels/runtime/device.h"
#include "server/schedule/caller.h"

namespace halfpipe {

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
