// Asynchronous copies into shared memory, and mbarriers. A copy lands only when a thread waits for
// it, and until then any access to its target is a race.
#include <algorithm>
#include <cstring>

#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

// The slots are the target, the source and how many of its bytes are read.
bool StartCopy(Warp& warp, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  const Slots& slots = instruction.slots;
  const uint32_t bytes = instruction.bytes;
  ForLanes(lanes, [&](int lane) {
    const auto target = FromBits<uint32_t>(warp[slots[0]][lane]);
    const uint64_t source = warp[slots[1]][lane];
    const auto source_bytes = FromBits<uint32_t>(warp[slots[2]][lane]);
    if (source_bytes > bytes) Fail("a copy that reads more than it writes");
    if (source % bytes != 0) Fail("a misaligned address");
    if (source_bytes > 0 && !block.global_bounds.Contain(source, source_bytes)) {
      Fail("an illegal address");
    }
    warp.Locate(Space::kShared, target, bytes, lane, true);
    block.shared.Record(warp.AccessBy(1U << lane, Access::kCopyInFlight, instruction), warp.clock,
                        target, bytes);
    warp.copies.push_back({.source = std::bit_cast<const std::byte*>(source),
                           .target = target,
                           .bytes = static_cast<int>(bytes),
                           .source_bytes = static_cast<int>(source_bytes),
                           .lane = lane,
                           .group = warp.copy_groups[lane],
                           .line = instruction.line});
  });
  block.conflicts.cp_async += CountBankConflicts(warp[slots[0]], lanes, instruction.bytes);
  return true;
}

bool CommitCopies(Warp& warp, const Instruction& /*instruction*/, Mask lanes) {
  ForLanes(lanes, [&](int lane) { ++warp.copy_groups[lane]; });
  return true;
}

// Lands all but the latest `mode` groups.
bool AwaitCopies(Warp& warp, const Instruction& instruction, Mask lanes) {
  SharedMemory& shared = warp.block->shared;
  std::erase_if(warp.copies, [&](const Copy& copy) {
    if ((lanes >> copy.lane & 1) == 0) return false;
    if (copy.group >= warp.copy_groups[copy.lane] - instruction.mode) return false;
    std::byte* rest = std::copy_n(copy.source, copy.source_bytes, shared.data() + copy.target);
    std::fill_n(rest, copy.bytes - copy.source_bytes, std::byte{0});
    Access access = warp.AccessBy(1U << copy.lane, Access::kCopyLanded, instruction);
    access.line = copy.line;
    shared.Record(access, warp.clock, copy.target, copy.bytes);
    return true;
  });
  return true;
}

// The slot of an address with its offset added.
int WholeAddress(Statement& statement, int index) {
  const int base = statement.Address(index);
  const int64_t offset = statement.operand(index).offset;
  if (offset == 0) return base;
  return statement.Compute(Lanewise([](uint64_t a, uint64_t b) { return a + b; }),
                           {base, statement.Constant(offset)});
}

void DecodeCopy(Statement& statement) {
  const bool only_in_l2 = statement.ExpectAny({"cg", "ca"}) == 0;
  statement.ExpectAny({"shared", "shared::cta"});
  statement.ExpectAll({"global"});
  statement.TakeAny({"L2::64B", "L2::128B", "L2::256B"});
  int operands = statement.operand_count();
  if (statement.Take("L2::cache_hint")) statement.Source(--operands);
  const int64_t bytes = statement.Literal(2);
  if (bytes != 16 && (only_in_l2 || (bytes != 4 && bytes != 8))) Fail("a copy of a wrong size");
  statement.NoteSharedAccess(static_cast<int>(bytes));
  statement
      .Emit(StartCopy, {WholeAddress(statement, 0), WholeAddress(statement, 1),
                        statement.Source(operands > 3 ? 3 : 2)})
      .bytes = bytes;
}

// An mbarrier's state is kept aside. Its memory holds this mark, so that overwriting it shows.
constexpr uint64_t kMbarrierMark = 0x7265697272616d62;
constexpr int kMaxMbarrierCount = (1 << 20) - 1;

// Checks one lane's access to the mbarrier whose address is in `slot`, and returns the address.
uint32_t AccessMbarrier(Warp& warp, const Instruction& instruction, int slot, int lane,
                        Access::Kind kind) {
  uint64_t address = warp[slot][lane];
  if (Resolve(instruction.space, address) != Space::kShared) Fail("an mbarrier that is not shared");
  warp.Locate(Space::kShared, address, sizeof kMbarrierMark, lane, true);
  warp.block->shared.Record(warp.AccessBy(1U << lane, kind, instruction), warp.clock, address,
                            sizeof kMbarrierMark);
  return static_cast<uint32_t>(address);
}

Mbarrier& FindMbarrier(Warp& warp, const Instruction& instruction, int slot, int lane) {
  const uint32_t address = AccessMbarrier(warp, instruction, slot, lane, Access::kAtomic);
  if (std::memcmp(warp.block->shared.data() + address, &kMbarrierMark, sizeof kMbarrierMark) != 0) {
    Fail("an mbarrier that is not initialized");
  }
  return warp.block->mbarriers.at(address);
}

// The slots are the address and the count. With a count of kNoSlot, it invalidates.
bool InitializeMbarrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  const Slots& slots = instruction.slots;
  ForLanes(lanes, [&](int lane) {
    const uint32_t address = AccessMbarrier(warp, instruction, slots[0], lane, Access::kStore);
    const uint64_t mark = slots[1] == kNoSlot ? 0 : kMbarrierMark;
    std::memcpy(block.shared.data() + address, &mark, sizeof mark);
    const int actor = kFirstMbarrierActor + static_cast<int>(block.mbarriers.size());
    Mbarrier& mbarrier = block.mbarriers.try_emplace(address, Mbarrier{actor}).first->second;
    if (mbarrier.actor >= kActors) Fail("more mbarriers than the translator can follow");
    if (!mbarrier.copies.empty()) Fail("a bulk copy in flight when its mbarrier ends");
    if (slots[1] == kNoSlot) return;
    const auto count = FromBits<int32_t>(warp[slots[1]][lane]);
    if (count < 1 || count > kMaxMbarrierCount) Fail("an mbarrier with an impossible count");
    mbarrier = {.actor = mbarrier.actor,
                .time = mbarrier.time,
                .expected_arrivals = count,
                .pending_arrivals = count};
  });
  return true;
}

void CompletePhaseIfDue(Mbarrier& mbarrier) {
  if (mbarrier.pending_arrivals != 0 || mbarrier.pending_bytes != 0) return;
  mbarrier.arrived[mbarrier.actor] = mbarrier.time++;
  mbarrier.completed = mbarrier.arrived;
  mbarrier.pending_arrivals = mbarrier.expected_arrivals;
  ++mbarrier.phase;
}

// The slots are the phase, the address, the arrivals and the bytes to expect.
bool Arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& slots = instruction.slots;
  ForLanes(lanes, [&](int lane) {
    Mbarrier& mbarrier = FindMbarrier(warp, instruction, slots[1], lane);
    const auto arrivals = FromBits<int32_t>(warp[slots[2]][lane]);
    mbarrier.pending_bytes += FromBits<uint32_t>(warp[slots[3]][lane]);
    mbarrier.pending_arrivals -= arrivals;
    if (mbarrier.pending_arrivals < 0) Fail("more arrivals than an mbarrier's phase expects");
    if (mbarrier.pending_bytes > kMaxMbarrierCount) Fail("more bytes than an mbarrier can count");
    if (arrivals > 0) warp.Release(mbarrier.arrived);
    warp[slots[0]][lane] = mbarrier.phase;
    CompletePhaseIfDue(mbarrier);
  });
  return true;
}

uint32_t BoxBytes(const TensorMap& map) {
  uint32_t bytes = map.element_bytes;
  for (int axis = 0; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

// Copies the box row by row. Elements outside the tensor become zero.
void Land(Block& block, const BulkCopy& copy, const Mbarrier& mbarrier) {
  constexpr int kChunk = 16;
  const TensorMap& map = copy.map;
  const int64_t row_bytes = int64_t{map.box[0]} * map.element_bytes;
  const int64_t start = int64_t{copy.corner[0]} * map.element_bytes;
  const auto limit = static_cast<int64_t>(map.sizes[0] * map.element_bytes);
  const uint32_t box_bytes = BoxBytes(map);
  for (uint32_t row = 0; row < box_bytes / row_bytes; ++row) {
    uint64_t source = map.address;
    bool is_inside = true;
    for (int axis = 1, rest = static_cast<int>(row); axis < map.rank; rest /= map.box[axis++]) {
      const auto index = static_cast<uint64_t>(int64_t{copy.corner[axis]} + rest % map.box[axis]);
      is_inside = is_inside && index < map.sizes[axis];
      source += index * map.strides[axis];
    }
    for (int64_t column = 0; column < row_bytes; column += kChunk) {
      const int64_t offset = start + column;
      const int64_t bytes =
          is_inside && offset >= 0 ? std::clamp<int64_t>(limit - offset, 0, kChunk) : 0;
      if (bytes > 0 && !block.global_bounds.Contain(source + offset, bytes)) {
        Fail("an illegal address in the bulk copy at ", DescribeLine(block.program, copy.line));
      }
      const uint32_t target = Swizzle(copy.target + row * row_bytes + column, map.swizzle_bytes);
      std::byte* rest = std::copy_n(std::bit_cast<const std::byte*>(source + offset), bytes,
                                    block.shared.data() + target);
      std::fill_n(rest, kChunk - bytes, std::byte{0});
    }
  }
  const Access access = {.kind = Access::kCopyLanded,
                         .actor = static_cast<int16_t>(mbarrier.actor),
                         .time = mbarrier.time,
                         .line = copy.line};
  block.shared.Record(access, mbarrier.arrived, copy.target, box_bytes);
}

// The slots are the result, the address and the phase or its parity. It waits until it can give
// true, so the loop around it never spins.
bool AwaitPhase(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& slots = instruction.slots;
  bool is_over = true;
  ForLanes(lanes, [&](int lane) {
    if (!is_over) return;
    Mbarrier& mbarrier = FindMbarrier(warp, instruction, slots[1], lane);
    const auto in_progress = [&] { return ((mbarrier.phase ^ warp[slots[2]][lane]) & 1) == 0; };
    while (in_progress() && mbarrier.pending_arrivals == 0 && !mbarrier.copies.empty()) {
      Land(*warp.block, mbarrier.copies.front(), mbarrier);
      mbarrier.pending_bytes -= BoxBytes(mbarrier.copies.front().map);
      mbarrier.copies.pop_front();
      CompletePhaseIfDue(mbarrier);
    }
    is_over = !in_progress();
    if (is_over) Join(warp.clock, mbarrier.completed);
  });
  if (is_over) ForLanes(lanes, [&](int lane) { warp[slots[0]][lane] = 1; });
  return is_over;
}

void DecodeMbarrier(Statement& statement) {
  enum : uint8_t { kInit, kInvalidate, kArrive, kExpect, kWait };
  statement.RequireArchitecture(90);
  statement.ExpectAll({"b64"});
  statement.NoteSharedAccess(sizeof kMbarrierMark);
  const int operation = statement.ExpectAny({"init", "inval", "arrive", "expect_tx", "try_wait"});
  const Space space = statement.TakeSpace();
  statement.TakeAny({"cta", "cluster"});
  const int zero = statement.Constant(0);
  Handler handler = Arrive;
  Slots slots;
  if (operation == kInit || operation == kInvalidate) {
    handler = InitializeMbarrier;
    slots = {WholeAddress(statement, 0), operation == kInit ? statement.Source(1) : kNoSlot};
  } else if (operation == kExpect) {
    statement.Take("relaxed");
    slots = {kSinkSlot, WholeAddress(statement, 0), zero, statement.Source(1)};
  } else if (operation == kArrive) {
    statement.Take("release");
    slots = {statement.Target(0), WholeAddress(statement, 1), statement.Constant(1), zero};
    if (statement.Take("expect_tx")) {
      slots[3] = statement.Source(2);
    } else if (statement.operand_count() > 2) {
      slots[2] = statement.Source(2);
    }
  } else {
    statement.Take("parity");
    statement.Take("acquire");
    // The last operand limits the time of one try.
    if (statement.operand_count() > 3) statement.Source(3);
    handler = AwaitPhase;
    slots = {statement.Target(0), WholeAddress(statement, 1), statement.Source(2)};
  }
  statement.Emit(handler, std::move(slots)).space = space;
}

// The slots are the target, the tensor map's generic address, the mbarrier and the coordinates.
bool StartBulkCopy(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr int kMapAlignment = 64;
  constexpr int kTargetAlignment = 128;
  Block& block = *warp.block;
  const Slots& slots = instruction.slots;
  ForLanes(lanes, [&](int lane) {
    BulkCopy copy = {.target = FromBits<uint32_t>(warp[slots[0]][lane]), .line = instruction.line};
    uint64_t address = warp[slots[1]][lane];
    const Space space = Resolve(Space::kGeneric, address);
    if (space != Space::kParameter && space != Space::kGlobal) {
      Fail("a tensor map that is neither a __grid_constant__ parameter nor global");
    }
    warp.Locate(space, address + kMapAlignment, kMapAlignment, lane, false);
    std::memcpy(static_cast<void*>(&copy.map),
                warp.Locate(space, address, kMapAlignment, lane, false), sizeof copy.map);
    if (copy.map.magic != TensorMap::kMagic) Fail("a tensor map that was not encoded");
    if (copy.map.rank != instruction.count) Fail("a tensor map of another rank");
    for (int axis = 0; axis < copy.map.rank; ++axis) {
      copy.corner[axis] = FromBits<int32_t>(warp[slots[3 + axis]][lane]);
    }
    if (copy.target % kTargetAlignment != 0 ||
        int64_t{copy.corner[0]} * copy.map.element_bytes % 16 != 0) {
      Fail("a misaligned address");
    }
    const uint32_t bytes = BoxBytes(copy.map);
    if (!block.shared_bounds.Contain(copy.target, bytes))
      Fail("an illegal address in shared memory");
    Access access = warp.AccessBy(1U << lane, Access::kCopyInFlight, instruction);
    access.uses_async_proxy = true;
    block.shared.Record(access, warp.clock, copy.target, bytes);
    FindMbarrier(warp, instruction, slots[2], lane).copies.push_back(copy);
  });
  return true;
}

void DecodeBulkCopy(Statement& statement) {
  statement.RequireArchitecture(90);
  statement.ExpectAll({"tensor", "global", "mbarrier::complete_tx::bytes"});
  statement.ExpectAny({"shared::cluster", "shared::cta"});
  statement.Take("tile");
  if (statement.Take("L2::cache_hint")) statement.Source(3);
  const int rank = 1 + statement.ExpectAny({"1d", "2d", "3d", "4d", "5d"});
  Slots slots = {WholeAddress(statement, 0), WholeAddress(statement, 1),
                 WholeAddress(statement, 2)};
  for (const int coordinate : statement.Sources(1)) slots.push_back(coordinate);
  if (std::ssize(slots) != 3 + rank) Fail("a wrong number of coordinates");
  Instruction& instruction = statement.Emit(StartBulkCopy, std::move(slots));
  instruction.count = static_cast<int16_t>(rank);
  instruction.space = Space::kShared;
}

}  // namespace

bool DecodeAsync(Statement& statement) {
  if (statement.name() == "mbarrier") {
    DecodeMbarrier(statement);
    return true;
  }
  if (statement.name() != "cp") return false;
  statement.ExpectAll({"async"});
  statement.RequireArchitecture(80);
  if (statement.Take("bulk")) {
    DecodeBulkCopy(statement);
  } else if (statement.Take("commit_group")) {
    statement.Emit(CommitCopies, {});
  } else if (statement.Take("wait_group")) {
    statement.Emit(AwaitCopies, {}).mode = static_cast<int>(statement.Literal(0));
  } else if (statement.Take("wait_all")) {
    statement.Emit(CommitCopies, {});
    statement.Emit(AwaitCopies, {});
  } else {
    DecodeCopy(statement);
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
