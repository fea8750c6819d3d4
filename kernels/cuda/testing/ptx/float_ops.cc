// Arithmetic on floats. The approximate instructions are computed more exactly than a GPU
// does.
#include <cmath>
#include <limits>

#include "halfpipe/half.h"
#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

bool RunRounded(Warp& warp, const Instruction& instruction, Mask lanes) {
  std::fesetround(instruction.mode);
  instruction.inner(warp, instruction, lanes);
  std::fesetround(FE_TONEAREST);
  return true;
}

// Ignores a NaN if it can, and takes -0 to be less than +0.
template <bool kMaximum, typename T>
T Extreme(T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  return (a == b ? std::signbit(a) : a < b) == kMaximum ? b : a;
}

template <typename T>
constexpr uint64_t kSignBit = uint64_t{1} << (8 * sizeof(T) - 1);

struct Operation {
  enum Precision : uint8_t { kExact, kRounded, kRoundedOrApproximate, kApproximate };

  int sources;
  Precision precision;
  Handler (*choose)(Type type);
};

// An operation whose lambda names its type as T.
#define HP_FLOAT(sources, precision, ...) \
  {sources, Operation::precision,         \
   [](Type type) { return ForFloat(type, []<typename T>(T) { return Lanewise(__VA_ARGS__); }); }}

const std::unordered_map<std::string_view, Operation>& Operations() {
  static const auto* const operations = new std::unordered_map<std::string_view, Operation>{
      {"add", HP_FLOAT(2, kRounded, [](T a, T b) { return a + b; })},
      {"sub", HP_FLOAT(2, kRounded, [](T a, T b) { return a - b; })},
      {"mul", HP_FLOAT(2, kRounded, [](T a, T b) { return a * b; })},
      {"fma", HP_FLOAT(3, kRounded, [](T a, T b, T c) { return std::fma(a, b, c); })},
      {"div", HP_FLOAT(2, kRoundedOrApproximate, [](T a, T b) { return a / b; })},
      {"rcp", HP_FLOAT(1, kRoundedOrApproximate, [](T a) { return 1 / a; })},
      {"sqrt", HP_FLOAT(1, kRoundedOrApproximate, [](T a) { return std::sqrt(a); })},
      {"rsqrt", HP_FLOAT(1, kApproximate, [](T a) -> T { return 1 / std::sqrt(double{a}); })},
      {"ex2", HP_FLOAT(1, kApproximate, [](T a) { return std::exp2(a); })},
      {"lg2", HP_FLOAT(1, kApproximate, [](T a) { return std::log2(a); })},
      {"sin", HP_FLOAT(1, kApproximate, [](T a) { return std::sin(a); })},
      {"cos", HP_FLOAT(1, kApproximate, [](T a) { return std::cos(a); })},
      {"tanh", HP_FLOAT(1, kApproximate, [](T a) { return std::tanh(a); })},
      {"min", HP_FLOAT(2, kExact, [](T a, T b) { return Extreme<false>(a, b); })},
      {"max", HP_FLOAT(2, kExact, [](T a, T b) { return Extreme<true>(a, b); })},
      {"neg", HP_FLOAT(1, kExact, [](uint64_t a) { return a ^ kSignBit<T>; })},
      {"abs", HP_FLOAT(1, kExact, [](uint64_t a) { return a & ~kSignBit<T>; })},
      {"copysign", HP_FLOAT(2, kExact, [](uint64_t sign, uint64_t size) {
         return (sign & kSignBit<T>) | (size & ~kSignBit<T>);
       })}};
  return *operations;
}

#undef HP_FLOAT

// Computes each half of a pair of 16-bit floats in f64, with the handler `inner`, and rounds once.
template <typename Narrow>
bool RunOnHalves(Warp& warp, const Instruction& instruction, Mask lanes) {
  Instruction wide;
  for (int i = 0; i < std::ssize(instruction.slots); ++i) wide.slots.push_back(kFirstTemporary + i);
  Register pairs = {};
  for (const int shift : {0, 16}) {
    for (size_t i = 1; i < wide.slots.size(); ++i) {
      ForLanes(lanes, [&](int lane) {
        const auto bits = FromBits<uint16_t>(warp[instruction.slots[i]][lane] >> shift);
        warp[wide.slots[i]][lane] = ToBits(static_cast<double>(Narrow::FromBits(bits)));
      });
    }
    instruction.inner(warp, wide, lanes);
    ForLanes(lanes, [&](int lane) {
      const auto value = FromBits<double>(warp[wide.slots[0]][lane]);
      pairs[lane] |= ToBits(std::isnan(value) ? 0x7fff : Narrow(value).bits()) << shift;
    });
  }
  ForLanes(lanes, [&](int lane) { warp[instruction.slots[0]][lane] = pairs[lane]; });
  return true;
}

void DecodeOnHalves(Statement& statement, Type type, const Operation& operation) {
  if (type.kind == Type::kBfloat) statement.RequireArchitecture(80);
  statement.Take(operation.precision == Operation::kApproximate ? "approx" : "rn");
  EmitLanewise(statement, type.kind == Type::kBfloat ? RunOnHalves<BFloat16> : RunOnHalves<Half>,
               operation.sources)
      .inner = operation.choose({Type::kFloat, 64});
}

void DecodeTest(Statement& statement) {
  constexpr std::array kClasses = {1 << FP_ZERO | 1 << FP_SUBNORMAL | 1 << FP_NORMAL,
                                   1 << FP_INFINITE,
                                   ~(1 << FP_NAN),
                                   1 << FP_NAN,
                                   1 << FP_ZERO | 1 << FP_NORMAL,
                                   1 << FP_SUBNORMAL};
  const int classes = kClasses[statement.ExpectAny(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  const Handler test = ForFloat(statement.TakeType(), []<typename T>(T) {
    return Lanewise([](T a, uint32_t wanted) { return wanted >> std::fpclassify(a) & 1; });
  });
  statement.Emit(test, {statement.Target(0), statement.Source(1), statement.Constant(classes)});
}

}  // namespace

int TakeRounding(Statement& statement) {
  constexpr std::array kModes = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return kModes[std::max(statement.TakeAny({"rn", "rz", "rm", "rp"}), 0)];
}

int ComputeRounded(Statement& statement, Handler handler, Slots sources, int rounding) {
  if (rounding == FE_TONEAREST) return statement.Compute(handler, std::move(sources));
  sources.insert(sources.begin(), statement.Temporary());
  Instruction& instruction = statement.Emit(RunRounded, std::move(sources));
  instruction.inner = handler;
  instruction.mode = rounding;
  return instruction.slots[0];
}

int FlushSubnormal(Statement& statement, int slot) {
  return statement.Compute(
      Lanewise([](uint32_t bits) { return (bits & 0x7f800000U) == 0 ? bits & 0x80000000U : bits; }),
      {slot});
}

int Saturate(Statement& statement, int slot) {
  return statement.Compute(Lanewise([](float a) { return a > 0 ? std::min(a, 1.0F) : 0.0F; }),
                           {slot});
}

bool DecodeFloat(Statement& statement) {
  if (statement.name() == "testp") {
    DecodeTest(statement);
    return true;
  }
  const auto found = Operations().find(statement.name());
  if (found == Operations().end() || !statement.PeekType().value_or(Type{}).is_float())
    return false;
  const auto [count, precision, choose] = found->second;
  const Type type = statement.TakeType();
  if (type.bits == 16) {
    DecodeOnHalves(statement, type, found->second);
    return true;
  }
  Handler handler = choose(type);

  int rounding = FE_TONEAREST;
  if (precision == Operation::kApproximate) {
    statement.ExpectAll({"approx"});
  } else if (precision == Operation::kRounded ||
             (precision != Operation::kExact && statement.TakeAny({"approx", "full"}) < 0)) {
    rounding = TakeRounding(statement);
  }
  if ((statement.name() == "min" || statement.name() == "max") && statement.Take("NaN")) {
    statement.RequireArchitecture(80);
    handler = statement.name() == "min"
                  ? Lanewise([](float a, float b) {
                      return std::isunordered(a, b) ? a + b : Extreme<false>(a, b);
                    })
                  : Lanewise([](float a, float b) {
                      return std::isunordered(a, b) ? a + b : Extreme<true>(a, b);
                    });
  }
  const bool flushes = statement.Take("ftz") && type.bits == 32;
  const bool saturates = type.bits == 32 && statement.Take("sat");
  if (!flushes && !saturates && rounding == FE_TONEAREST) {
    EmitLanewise(statement, handler, count);
    return true;
  }

  Slots sources;
  for (int i = 1; i <= count; ++i) {
    sources.push_back(flushes ? FlushSubnormal(statement, statement.Source(i))
                              : statement.Source(i));
  }
  int result = ComputeRounded(statement, handler, sources, rounding);
  if (flushes) result = FlushSubnormal(statement, result);
  if (saturates) result = Saturate(statement, result);
  statement.Emit(Move(), {statement.Target(0), result});
  return true;
}

}  // namespace halfpipe::cuda::ptx
