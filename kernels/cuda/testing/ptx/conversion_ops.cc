// cvt, as a short chain of simpler conversions, and cvta.
#include <cmath>
#include <limits>

#include "halfpipe/half.h"
#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

template <typename Choose>
Handler ForAnyInteger(Type type, Choose choose) {
  if (type.bits != 8) return ForInteger(type, choose);
  return type.kind == Type::kSigned ? choose(int8_t{}) : choose(uint8_t{});
}

// Extends an integer of this type to 64 bits.
Handler Extend(Type type) {
  return ForAnyInteger(type, []<typename T>(T) { return Lanewise([](T a) { return a; }); });
}

template <typename Narrow>
uint32_t NarrowBits(float value) {
  return std::isnan(value) ? 0x7fff : Narrow(value).bits();
}

void DecodeNarrowing(Statement& statement, Type to) {
  statement.ExpectAll({"rn"});
  if (to.kind == Type::kBfloat || to.is_pair) statement.RequireArchitecture(80);
  const auto choose = [&]<typename T>(T) {
    if (!to.is_pair) return Lanewise([](float a) { return NarrowBits<T>(a); });
    return Lanewise(
        [](float high, float low) { return NarrowBits<T>(high) << 16 | NarrowBits<T>(low); });
  };
  EmitLanewise(statement, to.kind == Type::kBfloat ? choose(BFloat16{}) : choose(Half{}),
               to.is_pair ? 2 : 1);
}

Handler Widen(Type from) {
  return from.kind == Type::kBfloat
             ? Lanewise([](uint32_t bits) { return bits << 16; })
             : Lanewise([](uint16_t bits) { return static_cast<float>(Half::FromBits(bits)); });
}

int RoundToInteger(Statement& statement, Type type, int slot, int mode) {
  const Handler round = ForFloat(type, [&]<typename T>(T) {
    return std::array{Lanewise([](T a) { return std::rint(a); }),
                      Lanewise([](T a) { return std::trunc(a); }),
                      Lanewise([](T a) { return std::floor(a); }),
                      Lanewise([](T a) { return std::ceil(a); })}[mode];
  });
  return statement.Compute(round, {slot});
}

// `whole` holds a double with no fraction. It saturates.
int ToInteger(Statement& statement, Type to, Type from, int whole) {
  const uint64_t for_nan = to.bits == 64 || from.bits == 64 ? uint64_t{1} << (to.bits - 1) : 0;
  const Handler convert = ForAnyInteger(to, []<typename T>(T) {
    return Lanewise([](double a, T nan) {
      using Limits = std::numeric_limits<T>;
      if (std::isnan(a)) return nan;
      if (a >= static_cast<double>(Limits::max())) return Limits::max();
      return a <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<T>(a);
    });
  });
  return statement.Compute(convert, {whole, statement.Constant(for_nan)});
}

int FromInteger(Statement& statement, Type to, Type from) {
  const Handler convert = ForFloat(to, [&]<typename T>(T) {
    return from.kind == Type::kSigned ? Lanewise([](int64_t a) { return static_cast<T>(a); })
                                      : Lanewise([](uint64_t a) { return static_cast<T>(a); });
  });
  const int wide = statement.Compute(Extend(from), {statement.Source(1)});
  return ComputeRounded(statement, convert, {wide}, TakeRounding(statement));
}

int FromFloat(Statement& statement, Type to, Type from) {
  int value = statement.Source(1);
  if (from.bits == 16) {
    value = statement.Compute(Widen(from), {value});
    from = {Type::kFloat, 32};
  }
  const bool flushes = statement.Take("ftz");
  if (flushes && from.bits == 32) value = FlushSubnormal(statement, value);
  if (const int mode = statement.TakeAny({"rni", "rzi", "rmi", "rpi"}); mode >= 0) {
    value = RoundToInteger(statement, from, value, mode);
  } else if (!to.is_float()) {
    Fail("a conversion to an integer with no rounding");
  }
  if (to.is_float() && to.bits == 32) {
    if (from.bits == 64) {
      value = ComputeRounded(statement, Lanewise([](double a) { return static_cast<float>(a); }),
                             {value}, TakeRounding(statement));
    }
    if (flushes) value = FlushSubnormal(statement, value);
    return statement.Take("sat") ? Saturate(statement, value) : value;
  }
  if (from.bits == 32)
    value = statement.Compute(Lanewise([](float a) { return double{a}; }), {value});
  return to.is_float() ? value : ToInteger(statement, to, from, value);
}

void DecodeCvt(Statement& statement) {
  const Type to = statement.TakeType();
  const Type from = statement.TakeType();
  if (!to.is_float() && !from.is_float()) {
    EmitLanewise(statement, Extend(to.bits <= from.bits ? to : from), 1);
  } else if (to.is_float() && to.bits == 16) {
    if (!from.is_float() || from.bits != 32) Fail("an unknown type");
    DecodeNarrowing(statement, to);
  } else {
    const int result =
        from.is_float() ? FromFloat(statement, to, from) : FromInteger(statement, to, from);
    statement.Emit(Move(), {statement.Target(0), result});
  }
}

void DecodeCvta(Statement& statement) {
  const uint64_t window = WindowOf(statement.TakeSpace());
  statement.ExpectAll({"u64"});
  statement.Emit(Lanewise([](uint64_t address, uint64_t shift) { return address + shift; }),
                 {statement.Target(0), statement.Source(1),
                  statement.Constant(statement.Take("to") ? -window : window)});
}

}  // namespace

bool DecodeConversion(Statement& statement) {
  if (statement.name() == "cvt") {
    DecodeCvt(statement);
  } else if (statement.name() == "cvta") {
    DecodeCvta(statement);
  } else {
    return false;
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
