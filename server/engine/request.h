// What a caller asks of the engine, whatever protocol it came by.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "absl/time/time.h"
#include "halfpipe/tensor.h"
#include "kernels/runtime/device.h"
#include "server/schedule/caller.h"

namespace halfpipe {

class NamedProgram;

struct ResidentName {
  std::string name;
};

// A tensor sent with the request, the type of one that is streamed in later, or a resident tensor.
// A tensor that is sent and stored belongs to the store from then on, which may resize its memory.
using Input = std::variant<Tensor, TensorType, ResidentName>;

struct Request {
  std::string program;
  std::map<std::string, Input> inputs;
  // Maps the name of an output or input to the resident name to store it under.
  std::map<std::string, std::string> store;
  std::optional<absl::Duration> ttl;
  // Empty, "cpu", "cuda" or "cuda:N".
  std::string device;
  // How the outputs that are not stored are returned.
  Delivery delivery = Delivery::kKeep;
  // Whether to measure each kernel; see Call::Stats::profile.
  bool profile = false;
  // Set if `program` is this one's text.
  std::shared_ptr<const NamedProgram> named;
  // If not empty, the call returns the resident tensors at or under this name, and the engine
  // writes `program` and `inputs`; see ExpandPrefix().
  std::string read_prefix;
};

}  // namespace halfpipe
