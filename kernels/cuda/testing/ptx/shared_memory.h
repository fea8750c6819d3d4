// A block's shared memory, which detects races with vector clocks.
//
// An actor is a warp, or hardware that works beside the warps. Each counts its own time. Two
// accesses to the same bytes, of which one writes, race unless the later one's actor has learnt,
// through barriers, of the time of the earlier one. So a race is found in whatever order the warps
// happen to run. The lanes of one warp race with each other too, until the warp synchronizes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/testing/ptx/program.h"

namespace halfpipe::cuda::ptx {

// The actors are the warps, then the tensor cores of each warpgroup, then one for each mbarrier,
// which stands for the bulk copies that complete on it.
inline constexpr int kFirstWarpgroupActor = 32;
inline constexpr int kFirstMbarrierActor = 40;
inline constexpr int kActors = 128;

// For each actor, the latest time up to which its accesses are known to be over.
using Clock = std::array<uint32_t, kActors>;

inline void Join(Clock& clock, const Clock& other) {
  for (int i = 0; i < kActors; ++i) clock[i] = std::max(clock[i], other[i]);
}

struct Access {
  enum Kind : uint8_t {
    kLoad,
    kStore,
    // Atomic and volatile accesses, which do not race with each other.
    kAtomic,
    // An asynchronous copy. While it is in flight, every other access races with it.
    kCopyInFlight,
    kCopyLanded,
  };

  Kind kind = kLoad;
  // True for bulk copies and wgmma, which see ordinary stores only after a proxy fence.
  bool uses_async_proxy = false;
  int16_t actor = 0;
  // Empty if the warp accesses as one.
  Mask lanes = 0;
  uint32_t time = 0;
  int line = 0;
};

class SharedMemory {
 public:
  // Fills `bytes` bytes with garbage, and forgets all accesses.
  void Reset(const Program& program, uint64_t bytes);

  std::byte* data() { return bytes_.data(); }

  // Fails if `access`, by an actor that knows `clock`, races with an earlier one. The range must be
  // within bounds. Stores of the bytes that are already there do not race with other stores.
  void Record(const Access& access, const Clock& clock, uint64_t address, uint64_t bytes,
              bool changes_bytes = true);
  // Makes the stores that `clock` knows of visible to the async proxy.
  void FenceProxy(const Clock& clock) { Join(fenced_, clock); }

 private:
  // Lists of accesses share their tails. The node numbered 0 is the empty list.
  struct Node {
    Access access;
    int next = 0;
  };
  // The last write of a granule, and the accesses since then.
  struct Cell {
    int write = 0;
    int loads = 0;
    int atomics = 0;

    bool operator==(const Cell&) const = default;
  };

  Cell After(Cell cell, const Access& access, const Clock& clock, bool changes_bytes);
  void CheckList(int list, const Access& access, const Clock& clock) const;
  int Push(int list, Access access, const Clock& clock);

  const Program* program_ = nullptr;
  int granule_shift_ = 0;
  std::vector<std::byte> bytes_;
  std::vector<Cell> cells_;
  std::vector<Node> nodes_;
  Clock fenced_ = {};
};

// The extra passes that bank conflicts cost when each of `lanes` accesses `bytes` at its address.
int CountBankConflicts(const Register& addresses, Mask lanes, int bytes);

}  // namespace halfpipe::cuda::ptx
