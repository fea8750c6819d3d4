// The memory that a convolution's tile will need next, which its inner loops prefetch into L2.
// Those loops have no time for a Prefetcher's bookkeeping. Instead each block of them is handed
// a few streams, and advances them all a line at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/base/arithmetic.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::simd {

// `count` contiguous ranges of `bytes` each, `pitch` bytes apart.
struct MemoryRuns {
  const std::byte* data = nullptr;
  int64_t count = 0;
  int64_t bytes = 0;
  int64_t pitch = 0;
  bool is_written = false;
};

struct PrefetchStreams {
  static constexpr int kCount = 4;

  const std::byte* data = nullptr;
  int64_t pitch = 0;  // from one stream to the next
  int64_t turns = 0;  // each of which prefetches a line of every stream
  bool is_written = false;
};

class PrefetchQueue {
 public:
  // A queue that is full drops the runs.
  void Add(const MemoryRuns& runs) {
    if (end_ < entries_.size()) entries_[end_++] = {InStreams(runs)};
  }
  // These go before all others, and replace the last urgent ones.
  void SetUrgent(const MemoryRuns& runs) { entries_[0] = {InStreams(runs)}; }

  PrefetchStreams Take(int64_t most_turns) {
    while (next_ < end_ && entries_[next_].runs.count <= 0) ++next_;
    const bool is_urgent = entries_[0].runs.count > 0;
    if (!is_urgent && next_ == end_) return {};
    auto& [runs, done] = entries_[is_urgent ? 0 : next_];
    const PrefetchStreams streams{
        runs.data + done, runs.pitch,
        std::min(most_turns, DivideUp(runs.bytes - done, kCacheLineBytes)), runs.is_written};
    done += streams.turns * kCacheLineBytes;
    if (done >= runs.bytes) {
      done = 0;
      runs.data += PrefetchStreams::kCount * runs.pitch;
      runs.count -= PrefetchStreams::kCount;
    }
    return streams;
  }

 private:
  struct Entry {
    MemoryRuns runs;
    int64_t done = 0;  // bytes of the first runs
  };

  // Runs that are end to end are cut anew, into one for each stream. A run that starts within a
  // line may also end within one more.
  static MemoryRuns InStreams(MemoryRuns runs) {
    if (runs.count == 1 || (runs.count > 0 && runs.pitch == runs.bytes)) {
      const int64_t bytes =
          RoundUp(DivideUp(runs.count * runs.bytes, PrefetchStreams::kCount), kCacheLineBytes);
      return {runs.data, PrefetchStreams::kCount, bytes, bytes, runs.is_written};
    }
    const bool is_aligned =
        (reinterpret_cast<intptr_t>(runs.data) | runs.pitch) % kCacheLineBytes == 0;
    if (!is_aligned) runs.bytes += kCacheLineBytes / 2;
    return runs;
  }

  std::array<Entry, 16> entries_;  // the first is the urgent one
  size_t next_ = 1;
  size_t end_ = 1;
};

}  // namespace halfpipe::simd
