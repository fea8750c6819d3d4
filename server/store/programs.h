// The programs that the server offers by name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/dtype.h"
#include "kernels/compiler/expand/compile.h"

namespace halfpipe {

struct NamedProgram {
  static constexpr int64_t kVaries = -1;
  // An input or output. A size that depends on the call is kVaries.
  struct Port {
    std::string name;
    DType dtype = DType::kF32;
    Shape shape;
  };

  // Its inputs are the declared names that are not among `residents`.
  static absl::StatusOr<NamedProgram> Describe(std::string text, const ResidentTypes& residents);

  // INVALID_ARGUMENT unless `given` names exactly its inputs. Without this check, a resident
  // tensor could stand in for a missing input, and an extra input could override the weights.
  absl::Status CheckInputs(const std::set<absl::string_view>& given) const;

  std::string text;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

class Programs {
 public:
  // Adds each NAME.hp in `folder` that is not hidden. An error names the file and the position in
  // it.
  absl::Status Load(const std::filesystem::path& folder, const ResidentTypes& residents);

  // The NOT_FOUND error suggests the most similar name.
  absl::StatusOr<const NamedProgram*> Find(const std::string& name) const;
  size_t size() const { return by_name_.size(); }

 private:
  std::map<std::string, NamedProgram> by_name_;
};

}  // namespace halfpipe
