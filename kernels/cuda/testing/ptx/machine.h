// The state of a running thread block, on which the instructions' handlers act.
#pragma once

#include <deque>
#include <map>
#include <span>
#include <vector>

#include "kernels/cuda/testing/ptx/program.h"
#include "kernels/cuda/testing/ptx/shared_memory.h"
#include "kernels/cuda/testing/ptx/tensor_map.h"

namespace halfpipe::cuda::ptx {

struct Block;

// Lanes of a warp that are at the same instruction.
struct Strand {
  int position = 0;
  Mask lanes = 0;
};

// A cp.async that has not landed.
struct Copy {
  const std::byte* source = nullptr;
  uint32_t target = 0;
  int bytes = 0;
  int source_bytes = 0;
  int lane = 0;
  int group = 0;
  int line = 0;
};

struct Warp {
  Register& operator[](int slot) const { return registers[slot]; }
  // The lanes in which a predicate is true.
  Mask Test(int slot) const;

  // The host's address of `bytes` bytes, which must be in bounds and aligned to their size.
  std::byte* Locate(Space space, uint64_t address, uint64_t bytes, int lane, bool writes) const;
  // Describes an access to shared memory that `lanes` make now.
  Access AccessBy(Mask lanes, Access::Kind kind, const Instruction& instruction) const;
  // Tells `other` of all that this warp knows and has done.
  void Release(Clock& other);
  // Orders the accesses of the warp's lanes so far before their later ones.
  void Synchronize() { Release(clock); }

  Block* block = nullptr;
  int index = 0;
  Register* registers = nullptr;
  std::byte* local = nullptr;
  // The lanes that have not exited.
  Mask live = 0;
  std::vector<Strand> strands;
  int64_t branches = 0;

  Clock clock = {};
  uint32_t time = 1;

  // The state of a warp that has arrived at a barrier or a wgmma, and waits for other warps.
  enum class Wait : uint8_t { kNone, kWaiting, kReleased };
  Wait wait = Wait::kNone;
  // The threads that took part in the barrier, and how many of them gave a true predicate.
  int barrier_threads = 0;
  int barrier_votes = 0;

  std::vector<Copy> copies;
  std::array<int, kLanes> copy_groups = {};

  bool has_wgmma_fence = false;
  const Instruction* awaited_wgmma = nullptr;
  uint32_t wgmmas = 0;
  // The value of `wgmmas` at each commit that has not been waited for.
  std::vector<uint32_t> wgmma_groups;
};

struct Barrier {
  int arrived_warps = 0;
  int threads = 0;
  int votes = 0;
  std::vector<Warp*> waiting;
  Clock clock = {};
};

// A cp.async.bulk.tensor that has not landed.
struct BulkCopy {
  TensorMap map;
  std::array<int32_t, TensorMap::kMaxRank> corner = {};
  uint32_t target = 0;
  int line = 0;
};

struct Mbarrier {
  int actor = 0;
  uint32_t time = 1;
  int expected_arrivals = 0;
  int pending_arrivals = 0;
  int64_t pending_bytes = 0;
  uint32_t phase = 0;
  std::deque<BulkCopy> copies;
  Clock arrived = {};
  // What `arrived` was when the last phase completed.
  Clock completed = {};
};

// The valid addresses of one space.
class Bounds {
 public:
  // `ranges` are in order of address.
  explicit Bounds(std::vector<Range> ranges = {}) : ranges_(std::move(ranges)) {}

  bool Contain(uint64_t address, uint64_t bytes) {
    return Within(recent_, address, bytes) || Search(address, bytes);
  }
  uint64_t end() const { return ranges_.empty() ? 0 : ranges_.back().end; }

 private:
  static bool Within(const Range& range, uint64_t address, uint64_t bytes) {
    return address >= range.begin && address < range.end && bytes <= range.end - address;
  }
  bool Search(uint64_t address, uint64_t bytes);

  std::vector<Range> ranges_;
  Range recent_;
};

struct Block {
  static constexpr int kBarriers = 16;

  const Program& program;
  const Launch& launch;
  BankConflicts& conflicts;
  SharedMemory& shared;
  Bounds global_bounds;
  Bounds table_bounds;
  Bounds shared_bounds;
  Bounds local_bounds;
  Bounds parameter_bounds;

  std::vector<Warp> warps;
  int live_warps = 0;
  std::array<Barrier, kBarriers> barriers;
  // By address.
  std::map<uint32_t, Mbarrier> mbarriers;
};

// The space that an address is in. A generic address is changed into one of that space.
inline Space Resolve(Space space, uint64_t& address) {
  if (space == Space::kGeneric) {
    space = Space::kGlobal;
    for (const Space other : {Space::kShared, Space::kLocal, Space::kParameter}) {
      if (address >> 32 == WindowOf(other) >> 32) space = other;
    }
  }
  if (space != Space::kGlobal) address = static_cast<uint32_t>(address);
  return space;
}

}  // namespace halfpipe::cuda::ptx
