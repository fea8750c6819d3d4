// Loads, stores, atomics and fences.
#include <algorithm>
#include <cstring>

#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

// The slots are the address, then the elements. `mode` is the Access::Kind.
template <typename T, bool kStores>
bool Transfer(Warp& warp, const Instruction& instruction, Mask lanes) {
  constexpr int kMaxElements = 4;
  const int count = instruction.count;
  const uint64_t bytes = count * sizeof(T);
  const Register& bases = warp[instruction.slots[0]];
  std::array<uint64_t*, kMaxElements> elements;
  for (int i = 0; i < count; ++i) elements[i] = warp[instruction.slots[i + 1]].data();

  Register shared_addresses;
  Mask shared_lanes = 0;
  ForLanes(lanes, [&](int lane) {
    uint64_t address = bases[lane] + instruction.offset;
    const Space space = Resolve(instruction.space, address);
    std::byte* memory = warp.Locate(space, address, bytes, lane, kStores);
    bool changes = !kStores;
    for (int i = 0; i < count; ++i, memory += sizeof(T)) {
      T value;
      std::memcpy(&value, memory, sizeof value);
      if (kStores) {
        changes |= value != FromBits<T>(elements[i][lane]);
        value = FromBits<T>(elements[i][lane]);
        std::memcpy(memory, &value, sizeof value);
      } else {
        elements[i][lane] = ToBits(value);
      }
    }
    if (space != Space::kShared) return;
    const auto kind = static_cast<Access::Kind>(instruction.mode);
    warp.block->shared.Record(warp.AccessBy(1U << lane, kind, instruction), warp.clock, address,
                              bytes, changes);
    shared_addresses[lane] = address;
    shared_lanes |= 1U << lane;
  });
  if (shared_lanes != 0) {
    (kStores ? warp.block->conflicts.stores : warp.block->conflicts.loads) +=
        CountBankConflicts(shared_addresses, shared_lanes, static_cast<int>(bytes));
  }
  return true;
}

// Blocks run one at a time and see memory at once, so orders and scopes change nothing.
bool TakeOrder(Statement& statement) {
  statement.TakeAny({"cta", "gpu", "sys"});
  return statement.TakeAny({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc"}) >= 0;
}

void TakeCacheHints(Statement& statement) {
  statement.TakeAny({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  statement.TakeAny({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
                     "L1::no_allocate"});
  if (statement.TakeAny({"L2::64B", "L2::128B", "L2::256B"}) == 2)
    statement.RequireArchitecture(80);
  if (statement.Take("L2::cache_hint")) statement.Source(statement.operand_count() - 1);
}

Instruction& EmitAccess(Statement& statement, Handler handler, int address, Slots slots,
                        int bytes) {
  Space space = statement.TakeSpace();
  // The variable says which space a generic access is in, and whether a parameter is a call's.
  if (const Space named = statement.operand(address).space; named != Space::kGeneric) space = named;
  if (space == Space::kShared || space == Space::kGeneric) statement.NoteSharedAccess(bytes);
  slots.insert(slots.begin(), statement.Address(address));
  Instruction& instruction = statement.Emit(handler, std::move(slots));
  instruction.space = space;
  instruction.offset = statement.operand(address).offset;
  return instruction;
}

void DecodeTransfer(Statement& statement, bool stores) {
  const Type type = statement.TakeType();
  const int count = 1 << (statement.TakeAny({"v2", "v4"}) + 1);
  const Slots elements = stores ? statement.Sources(1) : statement.Targets(0);
  if (std::ssize(elements) != count || count * type.bytes() > 16) Fail("a vector of a wrong size");
  const bool is_atomic = TakeOrder(statement);
  if (!stores) statement.Take("nc");
  TakeCacheHints(statement);

  const auto choose = [&]<typename T>(T) -> Handler {
    return stores ? Transfer<std::make_unsigned_t<T>, true> : Transfer<T, false>;
  };
  const Type integer = {type.kind, 8 * type.bytes()};
  const Handler handler = integer.bits > 8             ? ForInteger(integer, choose)
                          : type.kind == Type::kSigned ? choose(int8_t{})
                                                       : choose(uint8_t{});
  Instruction& instruction =
      EmitAccess(statement, handler, stores ? 0 : 1, elements, count * type.bytes());
  instruction.count = static_cast<int16_t>(count);
  instruction.mode = is_atomic ? Access::kAtomic : stores ? Access::kStore : Access::kLoad;
}

enum Update : uint8_t {
  kAdd,
  kMin,
  kMax,
  kExchange,
  kSwap,
  kAnd,
  kOr,
  kXor,
  kIncrement,
  kDecrement
};

template <typename T>
T Updated(Update update, T old, T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return old + a;
  } else {
    const std::array<T, kDecrement + 1> results = {
        static_cast<T>(ToBits(old) + ToBits(a)),
        std::min(old, a),
        std::max(old, a),
        a,
        old == a ? b : old,
        static_cast<T>(old & a),
        static_cast<T>(old | a),
        static_cast<T>(old ^ a),
        static_cast<T>(old >= a ? 0 : ToBits(old) + 1),
        static_cast<T>(old == 0 || old > a ? a : ToBits(old) - 1)};
    return results[update];
  }
}

// The slots are the address, the result and two sources. The highest lane goes first, so that a
// kernel cannot count on the natural order.
template <typename T>
bool Atomic(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& slots = instruction.slots;
  for (int lane = kLanes; lane-- > 0;) {
    if ((lanes >> lane & 1) == 0) continue;
    uint64_t address = warp[slots[0]][lane] + instruction.offset;
    const Space space = Resolve(instruction.space, address);
    std::byte* memory = warp.Locate(space, address, sizeof(T), lane, true);
    if (space == Space::kShared) {
      warp.block->shared.Record(warp.AccessBy(1U << lane, Access::kAtomic, instruction), warp.clock,
                                address, sizeof(T));
    }
    T old;
    std::memcpy(&old, memory, sizeof old);
    const T value = Updated(static_cast<Update>(instruction.mode), old,
                            FromBits<T>(warp[slots[2]][lane]), FromBits<T>(warp[slots[3]][lane]));
    std::memcpy(memory, &value, sizeof value);
    warp[slots[1]][lane] = ToBits(old);
  }
  return true;
}

void DecodeAtomic(Statement& statement, bool has_result) {
  const Type type = statement.TakeType();
  const int update =
      statement.ExpectAny({"add", "min", "max", "exch", "cas", "and", "or", "xor", "inc", "dec"});
  if (type.is_float() && update != kAdd) Fail("an unknown type");
  TakeOrder(statement);
  const auto choose = []<typename T>(T) -> Handler { return Atomic<T>; };
  const int address = has_result ? 1 : 0;
  EmitAccess(statement, type.is_float() ? ForFloat(type, choose) : ForInteger(type, choose),
             address,
             {has_result ? statement.Target(0) : kSinkSlot, statement.Source(address + 1),
              statement.Source(address + (update == kSwap ? 2 : 1))},
             type.bytes())
      .mode = update;
}

bool FenceProxy(Warp& warp, const Instruction& /*instruction*/, Mask /*lanes*/) {
  Clock known = {};
  warp.Release(known);
  warp.block->shared.FenceProxy(known);
  return true;
}

void DecodeFence(Statement& statement) {
  if (statement.Take("proxy")) {
    statement.RequireArchitecture(90);
    statement.ExpectAll({"async"});
    if (statement.TakeSpace() != Space::kGlobal) statement.Emit(FenceProxy, {});
  } else if (statement.Take("mbarrier_init")) {
    statement.RequireArchitecture(90);
    statement.ExpectAll({"release", "cluster"});
  } else {
    statement.ExpectAny({"cta", "gpu", "gl", "sys"});
    TakeOrder(statement);
  }
}

}  // namespace

bool DecodeMemory(Statement& statement) {
  const std::string_view name = statement.name();
  if (name == "ld" || name == "ldu" || name == "st") {
    DecodeTransfer(statement, name == "st");
  } else if (name == "atom" || name == "red") {
    DecodeAtomic(statement, name == "atom");
  } else if (name == "fence" || name == "membar") {
    DecodeFence(statement);
  } else if (name == "prefetch") {
    // It is a hint, and cannot fault.
    statement.TakeSpace();
    if (statement.ExpectAny({"tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"}) == 0) {
      statement.RequireArchitecture(90);
    }
    statement.Address(0);
  } else if (name == "createpolicy") {
    statement.RequireArchitecture(80);
    statement.ExpectAll({"fractional", "b64"});
    statement.ExpectPrefix("L2::evict_");
    if (statement.operand_count() > 1) statement.Source(1);
    statement.Emit(Move(), {statement.Target(0), statement.Constant(0)});
  } else {
    return false;
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
