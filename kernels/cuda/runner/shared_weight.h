// Which of a job's products a GPU can share with other jobs.
#pragma once

#include <optional>

#include "kernels/runtime/device.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe::cuda {

struct SharedWeight {
  const Storage* storage = nullptr;
  WeightRead read;
};

// Set if the step multiplies a few rows by a resident weight.
inline std::optional<SharedWeight> SharedWeightOf(const Job& job, const Step& step) {
  // More rows fill a tile of the product kernels by themselves.
  constexpr int64_t kMostRows = 64;
  // Bounds the stack of rows.
  constexpr int64_t kMostDepth = 64 << 10;
  const std::optional<WeightRead> read = WeightReadOf(*job.plan, step);
  if (!read || read->rows > kMostRows || read->weight.depth > kMostDepth) return std::nullopt;
  const Job::Argument& argument = job.arguments[read->binding];
  if (!argument.resident || !argument.handle) return std::nullopt;
  return SharedWeight{argument.handle.storage().get(), *read};
}

}  // namespace halfpipe::cuda
