// Makes files resident at start-up.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "server/memory/memory_budget.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

struct LoadSource {
  std::string prefix;
  std::string path;
};

// Reads "PREFIX=PATH,...".
absl::StatusOr<std::vector<LoadSource>> ParseLoadSources(absl::string_view text);

struct LoadReport {
  int64_t tensors = 0;
  int64_t bytes = 0;
  // About tensors that were skipped or that overflowed.
  std::vector<std::string> warnings;
};

// Floats become `float_dtype`, if it is set. A tensor's memory is reserved before it is read.
absl::StatusOr<LoadReport> Load(const LoadSource& source, std::optional<DType> float_dtype,
                                MemoryBudget& budget, TensorStore& store);

}  // namespace halfpipe
