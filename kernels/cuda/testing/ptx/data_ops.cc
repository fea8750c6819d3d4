// Moves, selections and comparisons, which apply to every type.
#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

// A comparison is the set of outcomes for which it is true.
enum Outcome : uint8_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

int TakeComparison(Statement& statement, Type type) {
  if (type.is_float()) {
    // The position of each in this list, plus one, is its set of outcomes.
    return 1 + statement.ExpectAny({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                    "leu", "gtu", "neu", "geu"});
  }
  if (type.kind == Type::kUnsigned) {
    constexpr std::array<int, 4> kSets = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
    if (const int index = statement.TakeAny({"lo", "ls", "hi", "hs"}); index >= 0) {
      return kSets[index];
    }
  }
  return 1 + statement.ExpectAny({"lt", "eq", "le", "gt", "ne", "ge"});
}

void DecodeSetp(Statement& statement) {
  const Type type = statement.TakeType();
  Slots sources = {statement.Source(1), statement.Source(2),
                   statement.Constant(TakeComparison(statement, type))};
  if (type.is_float() && type.bits == 32 && statement.Take("ftz")) {
    for (const int i : {0, 1}) sources[i] = FlushSubnormal(statement, sources[i]);
  }
  const auto choose = []<typename T>(T) {
    return Lanewise([](T a, T b, uint32_t outcomes) {
      return (outcomes & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
    });
  };
  const Handler compare = type.is_float() ? ForFloat(type, choose) : ForInteger(type, choose);
  const int logic = statement.TakeAny({"and", "or", "xor"});
  if (logic < 0) {
    sources.insert(sources.begin(), statement.Target(0));
    statement.Emit(compare, sources);
    return;
  }
  const std::array combine = {Lanewise([](bool a, bool b) { return a && b; }),
                              Lanewise([](bool a, bool b) { return a || b; }),
                              Lanewise([](bool a, bool b) { return a != b; })};
  statement.Emit(combine[logic],
                 {statement.Target(0), statement.Compute(compare, sources), statement.Source(3)});
}

// The first slot is the whole, and the others are its parts of `mode` bits, lowest first.
template <bool kPacks>
bool MoveParts(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Slots& slots = instruction.slots;
  const int bits = instruction.mode;
  const uint64_t part_mask = (uint64_t{1} << bits) - 1;
  ForLanes(lanes, [&](int lane) {
    uint64_t whole = kPacks ? 0 : warp[slots[0]][lane];
    for (size_t i = 1; i < slots.size(); ++i) {
      uint64_t& part = warp[slots[i]][lane];
      if (kPacks) {
        whole |= (part & part_mask) << (i - 1) * bits;
      } else {
        part = whole >> (i - 1) * bits & part_mask;
      }
    }
    if (kPacks) warp[slots[0]][lane] = whole;
  });
  return true;
}

void DecodeMov(Statement& statement) {
  const Type type = statement.TakeType();
  Slots targets = statement.Targets(0);
  Slots sources = statement.Sources(1);
  if (targets.size() == 1 && sources.size() == 1) {
    statement.Emit(Move(), {targets[0], sources[0]});
    return;
  }
  const bool packs = targets.size() == 1;
  if (!packs && sources.size() != 1) Fail("a move between two lists");
  Slots& parts = packs ? sources : targets;
  const int bits = type.bits / static_cast<int>(parts.size());
  parts.insert(parts.begin(), packs ? targets[0] : sources[0]);
  statement.Emit(packs ? MoveParts<true> : MoveParts<false>, parts).mode = bits;
}

}  // namespace

Handler Move() {
  return Lanewise([](uint64_t bits) { return bits; });
}

Instruction& EmitLanewise(Statement& statement, Handler handler, int sources) {
  Slots slots = {statement.Target(0)};
  for (int i = 1; i <= sources; ++i) slots.push_back(statement.Source(i));
  return statement.Emit(handler, std::move(slots));
}

bool DecodeData(Statement& statement) {
  const std::string_view name = statement.name();
  if (name == "mov") {
    DecodeMov(statement);
  } else if (name == "setp") {
    DecodeSetp(statement);
  } else if (name == "selp") {
    statement.TakeType();
    EmitLanewise(statement, Lanewise([](uint64_t a, uint64_t b, uint64_t test) {
                   return b ^ ((a ^ b) & -(test & 1));
                 }),
                 3);
  } else if (name == "trap") {
    statement.Emit([](Warp&, const Instruction&, Mask) -> bool { Fail("a trap"); }, {});
  } else {
    return false;
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
