// What any step needs to run its tape as a generated kernel.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

// The nest's tape, in which a kYield has become a store of lanes to the last of TapeViews().
Tape StoringYields(const LoopNest& nest);
// The access that the tape loads, if all that it does is to yield that.
std::optional<int> OnlyLoad(const LoopNest& nest);
std::vector<Concat> ConcatsOf(const StepContext& context);
// The views of the nest's accesses from the start of `chunk`, then `received` and `yielded`.
std::vector<View> TapeViews(const LoopNest& nest, const Box& chunk, std::span<const View> views,
                            const View& received, const View& yielded);

// `reads_per_element` bounds how much of each buffer one point of the index space reads.
Work WorkOfTape(const StepContext& context, int64_t reads_per_element);

// A step's tape. Other kernels compute what it receives and take what it yields, so both pass
// through memory, a chunk at a time: a kReceive becomes a load, and a kYield a store of lanes.
class StepTape {
 public:
  explicit StepTape(const StepContext& context);

  const std::string& source() const { return kernel_.source; }
  int64_t heap_bytes() const { return kernel_.heap_bytes(); }
  Work work(int64_t reads_per_element = 1) const { return WorkOfTape(context_, reads_per_element); }

  // `views` are as for StepKernel::Enqueue(), and `chunk` is part of that box. `received` and
  // `yielded` cover just the chunk, and are ignored if the tape has no such instruction.
  absl::Status Launch(const LaunchContext& launch, const Box& chunk, std::span<const View> views,
                      const View& received = {}, const View& yielded = {}) const;

 private:
  const StepContext context_;
  const TapeKernel kernel_;
};

// A dense array in a stream-ordered allocation: work that is queued before its destruction can
// still use it.
struct ScratchArray {
  static absl::StatusOr<ScratchArray> Make(const LaunchContext& launch, DType dtype,
                                           const Shape& shape);

  DeviceMemory memory;
  View view;
};

}  // namespace halfpipe::cuda
