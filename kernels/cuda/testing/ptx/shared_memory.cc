#include "kernels/cuda/testing/ptx/shared_memory.h"

#include <string>

namespace halfpipe::cuda::ptx {
namespace {

bool Precedes(const Access& earlier, const Access& later, const Clock& clock) {
  if (earlier.kind == Access::kCopyInFlight) return false;
  return earlier.time <= clock[earlier.actor] ||
         (earlier.actor == later.actor && (earlier.lanes & ~later.lanes) == 0);
}

}  // namespace

void SharedMemory::Reset(const Program& program, uint64_t bytes) {
  program_ = &program;
  granule_shift_ = std::countr_zero(static_cast<unsigned>(program.shared_granule));
  bytes_.assign(bytes, std::byte{0xff});
  cells_.assign((bytes >> granule_shift_) + 1, {});
  nodes_.assign(1, {});
  fenced_ = {};
}

void SharedMemory::Record(const Access& access, const Clock& clock, uint64_t address,
                          uint64_t bytes, bool changes_bytes) {
  // Neighbouring granules mostly have the same history, and then the same future.
  Cell before = {.write = -1};
  Cell after;
  for (uint64_t i = address >> granule_shift_; i < (address + bytes) >> granule_shift_; ++i) {
    if (cells_[i] != before) {
      before = cells_[i];
      after = After(before, access, clock, changes_bytes);
    }
    cells_[i] = after;
  }
}

SharedMemory::Cell SharedMemory::After(Cell cell, const Access& access, const Clock& clock,
                                       bool changes_bytes) {
  // A copy was checked when it started, and nothing can have come between.
  if (access.kind == Access::kCopyLanded) return {.write = Push(0, access, clock)};

  const Access& write = nodes_[cell.write].access;
  if (changes_bytes || write.kind != Access::kStore) CheckList(cell.write, access, clock);
  if (access.uses_async_proxy && write.kind == Access::kStore &&
      write.time > fenced_[write.actor]) {
    Fail("no fence.proxy.async after the store at ", DescribeLine(*program_, write.line));
  }
  if (access.kind != Access::kLoad) CheckList(cell.loads, access, clock);
  if (access.kind != Access::kAtomic) CheckList(cell.atomics, access, clock);

  if (access.kind == Access::kLoad) {
    cell.loads = Push(cell.loads, access, clock);
  } else if (access.kind == Access::kAtomic) {
    cell.atomics = Push(cell.atomics, access, clock);
  } else {
    cell = {.write = Push(0, access, clock)};
  }
  return cell;
}

void SharedMemory::CheckList(int list, const Access& access, const Clock& clock) const {
  for (; list != 0; list = nodes_[list].next) {
    const Access& earlier = nodes_[list].access;
    if (Precedes(earlier, access, clock)) continue;
    const char* what = earlier.kind == Access::kCopyInFlight ? "a copy in flight from "
                       : earlier.kind == Access::kLoad       ? "the read at "
                                                             : "the write at ";
    Fail(std::string("a race in shared memory with ") + what,
         DescribeLine(*program_, earlier.line));
  }
}

int SharedMemory::Push(int list, Access access, const Clock& clock) {
  for (; list != 0; list = nodes_[list].next) {
    const Access& earlier = nodes_[list].access;
    if (earlier.actor == access.actor && earlier.time == access.time) {
      if ((access.lanes & ~earlier.lanes) == 0) return list;
      access.lanes |= earlier.lanes;
    } else if (!Precedes(earlier, access, clock)) {
      break;
    }
  }
  nodes_.push_back({access, list});
  return static_cast<int>(nodes_.size()) - 1;
}

// One pass serves 128 bytes: all lanes if each takes up to 4 bytes, 16 lanes of 8, or 8 lanes of
// 16. Lanes conflict if they need different words of one bank.
int CountBankConflicts(const Register& addresses, Mask lanes, int bytes) {
  const int unit = std::max(bytes, 4);
  const int shift = std::countr_zero(static_cast<unsigned>(unit));
  const int group = 128 / unit;
  int conflicts = 0;
  for (int first = 0; first < kLanes; first += group) {
    std::array<std::array<uint32_t, kLanes>, kLanes> wanted;
    std::array<uint8_t, kLanes> counts = {};
    int passes = 1;
    ForLanes(lanes & (kAllLanes >> (kLanes - group) << first), [&](int lane) {
      const uint32_t index = static_cast<uint32_t>(addresses[lane]) >> shift;
      const uint32_t bank = index & (group - 1);
      const std::span known(wanted[bank].data(), counts[bank]);
      if (std::ranges::find(known, index) != known.end()) return;
      wanted[bank][counts[bank]++] = index;
      passes = std::max<int>(passes, counts[bank]);
    });
    conflicts += passes - 1;
  }
  return conflicts;
}

}  // namespace halfpipe::cuda::ptx
