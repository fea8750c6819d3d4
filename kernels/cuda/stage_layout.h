// How many rows of a stage make a band on a GPU, and where a band keeps its buffers.
#pragma once

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/cuda/lowering.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

struct StageLayout {
  Banding banding;
  int64_t slot_bytes = 0;
  // Where each buffer that is not held whole starts within a slot.
  std::map<BufferId, int64_t> offsets;
  // What one band sends back.
  int64_t streamed_bytes = 0;
};

// `must_upload` tells which of the stage's given buffers are not on the GPU yet.
StageLayout LayOutStage(const Job& job, int index, const LoweredStage& lowered,
                        const Tuning& tuning, absl::FunctionRef<bool(BufferId)> must_upload);

// Whether any output sends the buffer back piece by piece.
bool IsStreamed(const Job& job, BufferId buffer);

// How many of the leading elements of `buffer` rows `begin` to `end` of a stage can read.
int64_t ElementsRead(const Stage& stage, BufferId buffer, int64_t begin, int64_t end);

}  // namespace halfpipe::cuda
