// How many rows of a stage make a band on a GPU, and where a band keeps its buffers.
#pragma once

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/cuda/lowering.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/slot_layout.h"

namespace halfpipe::cuda {

struct StageLayout {
  Banding banding;
  SlotLayout slot;
  // Where in a slot each output that is not held whole starts.
  std::map<BufferId, int64_t> output_offsets;
  // The bytes of streamed output that one band downloads.
  int64_t streamed_bytes = 0;
};

// `must_upload` tells which of the stage's inputs are not on the GPU yet.
StageLayout LayOutStage(const Job& job, int index, const LoweredStage& lowered,
                        const Tuning& tuning, absl::FunctionRef<bool(BufferId)> must_upload);

}  // namespace halfpipe::cuda
