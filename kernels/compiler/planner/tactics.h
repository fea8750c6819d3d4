// The planner's thresholds that tests move, to reach a path with small tensors. Only `segment`
// can change a result.
#pragma once

#include <cstdint>

namespace halfpipe {

struct Tactics {
  // A concat is read part by part if its parts that are already in memory hold this much. A smaller
  // one is cheaper to copy, after which its users take their fastest paths.
  int64_t least_loaded_concat_bytes = 256 << 10;
  // A map may read a smaller concat part by part too, and compute the parts itself, if each comes
  // in runs of this many elements. Shorter runs would leave its SIMD loops partly empty.
  int64_t least_part_run = 16;
  // A value of about this many elements no longer fits the caches. It is then worth more steps, or
  // some repeated work, not to hold it whole.
  int64_t large_elements = 1 << 20;
  // A sum is split only into segments of this length, as the CPU's kernels cut a long row.
  int64_t segment = 1024;
};

}  // namespace halfpipe
