// The two 16-bit floating-point formats as value types. This header needs only the standard
// library.
//
//   Half x(0.1);                     // Rounded once, to nearest with ties to even.
//   float y = static_cast<float>(x * x);
//   std::cout << x;                  // 0.1
#pragma once

#include <array>
#include <bit>
#include <charconv>
#include <compare>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <limits>
#include <string>
#include <type_traits>
#include <utility>

namespace halfpipe {

// An IEEE 754 binary format of 16 bits, `kExponentBits` of them the exponent. Every conversion and
// operation rounds once and keeps subnormals, infinities, NaN and the sign of zero.
template <int kExponentBits>
class BasicHalf {
 public:
  static constexpr int kFractionBits = 15 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint16_t kSignMask = 0x8000;
  static constexpr uint16_t kMagnitudeMask = 0x7fff;
  static constexpr uint16_t kFractionMask = (1 << kFractionBits) - 1;
  static constexpr uint16_t kExponentMask = kMagnitudeMask - kFractionMask;
  static constexpr uint16_t kQuietBit = 1 << (kFractionBits - 1);

  // As with float, `Half x;` is uninitialized and `Half x{};` is zero.
  BasicHalf() = default;
  constexpr explicit BasicHalf(float value) : bits_(Narrow<uint32_t>(value)) {}
  constexpr explicit BasicHalf(double value) : bits_(Narrow<uint64_t>(value)) {}
  template <std::integral Integer>
    requires(sizeof(Integer) <= 8)
  constexpr explicit BasicHalf(Integer value) : BasicHalf(RoundToOdd(value)) {}
  template <int kOtherExponentBits>
  constexpr explicit BasicHalf(BasicHalf<kOtherExponentBits> other) : BasicHalf(other.Widen()) {}

  static constexpr BasicHalf FromBits(uint16_t bits) { return std::bit_cast<BasicHalf>(bits); }
  constexpr uint16_t bits() const { return bits_; }

  // Both are exact.
  constexpr explicit operator float() const { return Widen(); }
  constexpr explicit operator double() const { return Widen(); }

  // Computing in float and rounding again equals rounding once, because a float has more than twice
  // as many significant bits.
  friend constexpr BasicHalf operator+(BasicHalf a, BasicHalf b) {
    return BasicHalf(a.Widen() + b.Widen());
  }
  friend constexpr BasicHalf operator-(BasicHalf a, BasicHalf b) {
    return BasicHalf(a.Widen() - b.Widen());
  }
  friend constexpr BasicHalf operator*(BasicHalf a, BasicHalf b) {
    return BasicHalf(a.Widen() * b.Widen());
  }
  friend constexpr BasicHalf operator/(BasicHalf a, BasicHalf b) {
    return BasicHalf(a.Widen() / b.Widen());
  }
  constexpr BasicHalf operator+() const { return *this; }
  constexpr BasicHalf operator-() const { return FromBits(bits_ ^ kSignMask); }
  constexpr BasicHalf& operator+=(BasicHalf other) { return *this = *this + other; }
  constexpr BasicHalf& operator-=(BasicHalf other) { return *this = *this - other; }
  constexpr BasicHalf& operator*=(BasicHalf other) { return *this = *this * other; }
  constexpr BasicHalf& operator/=(BasicHalf other) { return *this = *this / other; }

  friend constexpr bool operator==(BasicHalf a, BasicHalf b) { return a.Widen() == b.Widen(); }
  friend constexpr std::partial_ordering operator<=>(BasicHalf a, BasicHalf b) {
    return a.Widen() <=> b.Widen();
  }

  // Argument-dependent lookup finds these, as in `using std::isnan; isnan(x)`.
  friend constexpr bool isnan(BasicHalf x) { return x.magnitude() > kExponentMask; }
  friend constexpr bool isinf(BasicHalf x) { return x.magnitude() == kExponentMask; }
  friend constexpr bool isfinite(BasicHalf x) { return x.magnitude() < kExponentMask; }
  friend constexpr bool isnormal(BasicHalf x) {
    return isfinite(x) && x.magnitude() > kFractionMask;
  }
  friend constexpr bool signbit(BasicHalf x) { return (x.bits_ & kSignMask) != 0; }
  friend constexpr BasicHalf abs(BasicHalf x) { return FromBits(x.magnitude()); }
  friend constexpr BasicHalf copysign(BasicHalf x, BasicHalf sign) {
    return FromBits(x.magnitude() | (sign.bits_ & kSignMask));
  }

  template <typename State>
  friend State AbslHashValue(State state, BasicHalf x) {
    return State::combine(std::move(state), x.HashKey());
  }

 private:
  template <int>
  friend class BasicHalf;
  friend struct std::hash<BasicHalf>;

  constexpr uint16_t magnitude() const { return bits_ & kMagnitudeMask; }
  // The two zeros are equal, so they must hash alike.
  constexpr uint16_t HashKey() const { return magnitude() == 0 ? 0 : bits_; }

  // Compilers turn `?:` around floating-point work into a branch, which stops vectorization.
  template <typename Bits>
  static constexpr Bits Select(bool condition, Bits if_true, Bits if_false) {
    const Bits mask = Bits{0} - static_cast<Bits>(condition);
    return (if_true & mask) | (if_false & ~mask);
  }

  template <typename Bits, typename Wide>
  static constexpr uint16_t Narrow(Wide value) {
    constexpr int kWideFractionBits = std::numeric_limits<Wide>::digits - 1;
    constexpr int kWideBias = std::numeric_limits<Wide>::max_exponent - 1;
    constexpr int kDropped = kWideFractionBits - kFractionBits;
    constexpr Bits kWideInfinity = std::bit_cast<Bits>(std::numeric_limits<Wide>::infinity());
    constexpr Bits kRebias = Bits{kWideBias - kBias} << kWideFractionBits;

    const auto bits = std::bit_cast<Bits>(value);
    const Bits wide = bits & (~Bits{0} >> 1);
    const Bits just_under_half = (Bits{1} << (kDropped - 1)) - 1;
    Bits narrow = (wide - kRebias + just_under_half + ((wide >> kDropped) & 1)) >> kDropped;
    if constexpr (kWideBias != kBias) {
      narrow = Select<Bits>(narrow > kExponentMask, kExponentMask, narrow);
      // Adding a number whose ulp is our smallest subnormal makes the hardware do the rounding.
      constexpr Bits kMinNormal = kRebias + (Bits{1} << kWideFractionBits);
      constexpr Bits kAnchor = kMinNormal + (Bits{kDropped} << kWideFractionBits);
      const bool subnormal = wide < kMinNormal;
      const Wide sum =
          std::bit_cast<Wide>(Select<Bits>(subnormal, wide, 0)) + std::bit_cast<Wide>(kAnchor);
      narrow = Select<Bits>(subnormal, std::bit_cast<Bits>(sum) - kAnchor, narrow);
    }
    const Bits nan = kExponentMask | kQuietBit | ((wide >> kDropped) & kFractionMask);
    const Bits sign = (bits >> (8 * sizeof(Bits) - 16)) & kSignMask;
    return static_cast<uint16_t>(sign | Select<Bits>(wide > kWideInfinity, nan, narrow));
  }

  constexpr float Widen() const {
    if constexpr (kExponentBits == 8) {
      return std::bit_cast<float>(uint32_t{bits_} << 16);
    } else {
      constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
      constexpr auto kSmallest = std::bit_cast<float>(uint32_t{128 - kBias - kFractionBits} << 23);
      const uint32_t narrow = magnitude();
      const float subnormal = static_cast<float>(static_cast<int32_t>(narrow)) * kSmallest;
      uint32_t wide = (narrow << (23 - kFractionBits)) + kRebias;
      wide += Select<uint32_t>(narrow >= kExponentMask, kRebias, 0);
      wide = Select(narrow <= kFractionMask, std::bit_cast<uint32_t>(subnormal), wide);
      return std::bit_cast<float>(wide | ((uint32_t{bits_} & kSignMask) << 16));
    }
  }

  // Rounds to odd: bits that a double cannot hold are ORed into one that it can. A value near a
  // 16-bit rounding tie then cannot become the tie and be rounded the wrong way.
  template <typename Integer>
  static constexpr double RoundToOdd(Integer value) {
    if constexpr (sizeof(Integer) < 8) {
      return static_cast<double>(value);
    } else {
      constexpr uint64_t kLow = 0x7ff;
      const bool negative = std::cmp_less(value, 0);
      auto size = static_cast<uint64_t>(value);
      if (negative) size = 0 - size;
      if (size >> 53 != 0) size = (size | ((size & kLow) + kLow)) & ~kLow;
      return negative ? -static_cast<double>(size) : static_cast<double>(size);
    }
  }

  uint16_t bits_;
};

// IEEE binary16: 11 significant bits, up to 65,504.
using Half = BasicHalf<5>;
// bfloat16: 8 significant bits, with the range of a float.
using BFloat16 = BasicHalf<8>;

// The decimal number with the fewest digits that rounds to `x`, the nearest if there are several.
template <int kExponentBits>
double ShortestDecimal(BasicHalf<kExponentBits> x) {
  using Type = BasicHalf<kExponentBits>;
  const auto exact = static_cast<double>(x);
  if (!isfinite(x)) return exact;
  // The interval that rounds to a power of two reaches twice as far above it as below. `center` is
  // the middle of that interval.
  const double center = exact * (1 + 1.0 / (8 << Type::kFractionBits));
  for (int precision = 0;; ++precision) {
    for (double decimal : std::array{exact, center}) {
      std::array<char, 32> text;
      const std::to_chars_result end =
          std::to_chars(text.data(), text.data() + text.size(), decimal,
                        std::chars_format::scientific, precision);
      std::from_chars(text.data(), end.ptr, decimal);
      if (Type(decimal).bits() == x.bits()) return decimal;
    }
  }
}

// As "0.1", "-0", "6e-08", "inf" or "nan", in any locale.
template <int kExponentBits>
std::string ToString(BasicHalf<kExponentBits> x) {
  if (isnan(x)) return "nan";
  std::array<char, 32> text;
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), ShortestDecimal(x)).ptr};
}

template <typename Traits, int kExponentBits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out,
                                             BasicHalf<kExponentBits> x) {
  return out << ToString(x);
}

}  // namespace halfpipe

template <int kExponentBits>
struct std::hash<halfpipe::BasicHalf<kExponentBits>> {
  size_t operator()(halfpipe::BasicHalf<kExponentBits> x) const noexcept { return x.HashKey(); }
};

// NOLINTBEGIN(readability-identifier-naming): the standard chose these names.
template <int kExponentBits>
class std::numeric_limits<halfpipe::BasicHalf<kExponentBits>> {
  using Type = halfpipe::BasicHalf<kExponentBits>;

  static constexpr Type PowerOfTwo(int exponent) {
    return Type::FromBits((Type::kBias + exponent) << Type::kFractionBits);
  }
  // Rounds toward zero.
  static constexpr int Log10OfPowerOfTwo(int exponent) { return exponent * 30103 / 100000; }

 public:
  static constexpr bool is_specialized = true;
  static constexpr bool is_signed = true;
  static constexpr bool is_integer = false;
  static constexpr bool is_exact = false;
  static constexpr bool is_bounded = true;
  static constexpr bool is_modulo = false;
  static constexpr bool is_iec559 = std::is_same_v<Type, halfpipe::Half>;
  static constexpr bool has_infinity = true;
  static constexpr bool has_quiet_NaN = true;
  static constexpr bool has_signaling_NaN = true;
  static constexpr std::float_denorm_style has_denorm = std::denorm_present;
  static constexpr bool has_denorm_loss = false;
  static constexpr bool traps = false;
  static constexpr bool tinyness_before = false;
  static constexpr std::float_round_style round_style = std::round_to_nearest;
  static constexpr int radix = 2;
  static constexpr int digits = Type::kFractionBits + 1;
  static constexpr int digits10 = Log10OfPowerOfTwo(digits - 1);
  static constexpr int max_digits10 = Log10OfPowerOfTwo(digits) + 2;
  static constexpr int min_exponent = 2 - Type::kBias;
  static constexpr int max_exponent = Type::kBias + 1;
  static constexpr int min_exponent10 = Log10OfPowerOfTwo(min_exponent - 1);
  static constexpr int max_exponent10 = Log10OfPowerOfTwo(max_exponent);

  static constexpr Type min() noexcept { return PowerOfTwo(min_exponent - 1); }
  static constexpr Type max() noexcept { return Type::FromBits(Type::kExponentMask - 1); }
  static constexpr Type lowest() noexcept { return -max(); }
  static constexpr Type epsilon() noexcept { return PowerOfTwo(-Type::kFractionBits); }
  static constexpr Type round_error() noexcept { return PowerOfTwo(-1); }
  static constexpr Type denorm_min() noexcept { return Type::FromBits(1); }
  static constexpr Type infinity() noexcept { return Type::FromBits(Type::kExponentMask); }
  static constexpr Type quiet_NaN() noexcept {
    return Type::FromBits(Type::kExponentMask | Type::kQuietBit);
  }
  static constexpr Type signaling_NaN() noexcept {
    return Type::FromBits(Type::kExponentMask | (Type::kQuietBit >> 1));
  }
};
// NOLINTEND(readability-identifier-naming)
