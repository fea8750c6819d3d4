// What the threads of a warp or a block do together: shuffles, votes, reductions and barriers.
#include <algorithm>

#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

using Kind = Instruction::Kind;

// Sets the first slot to `compute(lane, members)` in each lane, after all lanes have read theirs.
// The last slot is the member mask.
template <typename Compute>
bool Collect(Warp& warp, const Instruction& instruction, Mask lanes, Compute compute) {
  const Register& members = warp[instruction.slots.back()];
  Register results;
  ForLanes(lanes, [&](int lane) {
    results[lane] = compute(lane, static_cast<Mask>(members[lane]) & lanes);
  });
  ForLanes(lanes, [&](int lane) { warp[instruction.slots[0]][lane] = results[lane]; });
  return true;
}

// The slots are the result, whether its source was in range, the value, the source, the bounds and
// the members.
bool Shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  enum : uint8_t { kUp, kDown, kButterfly };
  const Slots& slots = instruction.slots;
  return Collect(warp, instruction, lanes, [&](int lane, Mask members) {
    const int operand = static_cast<int>(warp[slots[3]][lane] & 31);
    const int segment = static_cast<int>(warp[slots[4]][lane] >> 8 & 31);
    const int bound = (lane & segment) | static_cast<int>(warp[slots[4]][lane] & 31 & ~segment);
    int source = instruction.mode == kUp          ? lane - operand
                 : instruction.mode == kDown      ? lane + operand
                 : instruction.mode == kButterfly ? lane ^ operand
                                                  : (lane & segment) | (operand & ~segment);
    const bool in_range = instruction.mode == kUp ? source >= bound : source <= bound;
    warp[slots[1]][lane] = in_range ? 1 : 0;
    if (!in_range) source = lane;
    return (members >> source & 1) != 0 ? warp[slots[2]][source] : ~uint64_t{0};
  });
}

bool Vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask votes = warp.Test(instruction.slots[1]);
  return Collect(warp, instruction, lanes, [&](int /*lane*/, Mask members) {
    const Mask ballot = votes & members;
    return std::array<Mask, 4>{ballot, ballot == members, ballot != 0,
                               ballot == members || ballot == 0}[instruction.mode];
  });
}

// The slots are the result, whether all members agree, the value and the members.
bool Match(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Register& values = warp[instruction.slots[2]];
  const int ignored_bits = 64 - 8 * instruction.bytes;
  const bool needs_all = instruction.mode == 1;
  return Collect(warp, instruction, lanes, [&](int lane, Mask members) {
    Mask equal = 0;
    ForLanes(members, [&](int other) {
      if ((values[other] ^ values[lane]) << ignored_bits == 0) equal |= 1U << other;
    });
    warp[instruction.slots[1]][lane] = equal == members ? 1 : 0;
    return needs_all && equal != members ? 0 : equal;
  });
}

template <typename T>
bool Reduce(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Register& values = warp[instruction.slots[1]];
  return Collect(warp, instruction, lanes, [&](int lane, Mask members) {
    int64_t total = FromBits<T>(values[lane]);
    ForLanes(members & ~(1U << lane), [&](int other) {
      const int64_t value = FromBits<T>(values[other]);
      total = std::array{total + value, std::min(total, value), std::max(total, value),
                         total & value, total | value,          total ^ value}[instruction.mode];
    });
    return total;
  });
}

// The slots are the leader's number, whether this lane is the leader, and the members.
bool Elect(Warp& warp, const Instruction& instruction, Mask lanes) {
  return Collect(warp, instruction, lanes, [&](int lane, Mask members) {
    warp[instruction.slots[1]][lane] = lane == std::countr_zero(members) ? 1 : 0;
    return std::countr_zero(members);
  });
}

enum BarrierMode : uint8_t { kCount, kAll, kAny, kSync, kArrive };

// The slots are the result, the barrier's number, its thread count (0 for the whole block) and the
// predicate to reduce.
bool MeetAtBarrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& slots = instruction.slots;
  const int leader = std::countr_zero(lanes);
  const auto number = FromBits<uint32_t>(warp[slots[1]][leader]);
  const auto threads = FromBits<int32_t>(warp[slots[2]][leader]);
  if (number >= Block::kBarriers || threads % kLanes != 0) Fail("a barrier that cannot exist");
  Barrier& barrier = warp.block->barriers[number];
  if (warp.wait == Warp::Wait::kNone) {
    warp.Release(barrier.clock);
    ++barrier.arrived_warps;
    barrier.threads += std::popcount(lanes);
    barrier.votes += std::popcount(warp.Test(slots[3]) & lanes);
    if (instruction.mode != kArrive) {
      warp.wait = Warp::Wait::kWaiting;
      barrier.waiting.push_back(&warp);
    }
  }
  // As on a GPU, the whole block does not include the warps that have exited.
  if (warp.wait != Warp::Wait::kReleased &&
      barrier.arrived_warps == (threads == 0 ? warp.block->live_warps : threads / kLanes)) {
    for (Warp* waiting : barrier.waiting) {
      Join(waiting->clock, barrier.clock);
      waiting->wait = Warp::Wait::kReleased;
      waiting->barrier_threads = barrier.threads;
      waiting->barrier_votes = barrier.votes;
    }
    barrier = {};
  }
  if (warp.wait == Warp::Wait::kWaiting) return false;
  warp.wait = Warp::Wait::kNone;
  const int votes = warp.barrier_votes;
  warp[slots[0]].fill(instruction.mode == kAll   ? votes == warp.barrier_threads
                      : instruction.mode == kAny ? votes != 0
                                                 : votes);
  return true;
}

void DecodeBarrier(Statement& statement) {
  if (statement.Take("warp")) {
    statement.ExpectAll({"sync"});
    const Handler synchronize = [](Warp& warp, const Instruction&, Mask) {
      warp.Synchronize();
      return true;
    };
    statement.Emit(synchronize, {statement.Source(0)}, Kind::kSynchronizing);
    return;
  }
  statement.Take("cta");
  statement.Take("aligned");
  const bool reduces = statement.Take("red");
  const int mode = reduces ? statement.ExpectAny({"popc", "and", "or"})
                           : kSync + statement.ExpectAny({"sync", "arrive"});
  if (reduces) statement.TakeType();
  const int first = reduces ? 1 : 0;
  const int last = statement.operand_count() - 1;
  const bool has_count = last == (reduces ? 3 : 1);
  const int zero = statement.Constant(0);
  statement
      .Emit(
          MeetAtBarrier,
          {reduces ? statement.Target(0) : kSinkSlot, statement.Source(first),
           has_count ? statement.Source(first + 1) : zero, reduces ? statement.Source(last) : zero},
          Kind::kAligned)
      .mode = mode;
}

// Emits a `.sync` instruction, whose last operand is the member mask.
Instruction& EmitCollective(Statement& statement, Handler handler, size_t targets, int sources) {
  statement.ExpectAll({"sync"});
  Slots slots = statement.Targets(0);
  if (slots.size() > targets) Fail("too many targets");
  slots.resize(targets, kSinkSlot);
  for (int i = 1; i <= sources; ++i) slots.push_back(statement.Source(i));
  return statement.Emit(handler, std::move(slots), Kind::kSynchronizing);
}

}  // namespace

bool DecodeCollective(Statement& statement) {
  const std::string_view name = statement.name();
  if (name == "bar" || name == "barrier") {
    DecodeBarrier(statement);
  } else if (name == "shfl") {
    statement.ExpectAll({"b32"});
    EmitCollective(statement, Shuffle, 2, 4).mode =
        statement.ExpectAny({"up", "down", "bfly", "idx"});
  } else if (name == "vote") {
    statement.TakeType();
    EmitCollective(statement, Vote, 1, 2).mode =
        statement.ExpectAny({"ballot", "all", "any", "uni"});
  } else if (name == "match") {
    Instruction& match = EmitCollective(statement, Match, 2, 2);
    match.mode = statement.ExpectAny({"any", "all"});
    match.bytes = statement.TakeType().bytes();
  } else if (name == "redux") {
    statement.RequireArchitecture(80);
    const bool is_signed = statement.ExpectAny({"s32", "u32", "b32"}) == 0;
    EmitCollective(statement, is_signed ? Reduce<int32_t> : Reduce<uint32_t>, 1, 2).mode =
        statement.ExpectAny({"add", "min", "max", "and", "or", "xor"});
  } else if (name == "elect") {
    statement.RequireArchitecture(90);
    EmitCollective(statement, Elect, 2, 1);
  } else if (name == "activemask") {
    statement.ExpectAll({"b32"});
    const Handler report = [](Warp& warp, const Instruction& instruction, Mask lanes) {
      ForLanes(lanes, [&](int lane) { warp[instruction.slots[0]][lane] = lanes; });
      return true;
    };
    statement.Emit(report, {statement.Target(0)});
  } else if (name == "setmaxnreg") {
    statement.RequireArchitecture(90, true);
    statement.ExpectAny({"inc", "dec"});
    statement.ExpectAll({"sync", "aligned", "u32"});
    const int64_t count = statement.Literal(0);
    if (count < 24 || count > 256 || count % 8 != 0) Fail("an impossible number of registers");
    statement.Emit([](Warp&, const Instruction&, Mask) { return true; }, {}, Kind::kAligned);
  } else {
    return false;
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
