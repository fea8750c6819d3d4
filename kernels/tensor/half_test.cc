#include "halfpipe/half.h"

#include <cmath>
#include <random>
#include <sstream>
#include <string>

#include "gtest/gtest.h"

namespace halfpipe {
namespace {

static_assert(sizeof(Half) == 2 && std::is_trivial_v<Half>);
static_assert(!std::is_convertible_v<float, Half> && !std::is_convertible_v<BFloat16, float>);
static_assert((Half(1.5) * Half(-2)).bits() == 0xc200);
static_assert(BFloat16(Half(1.0F)).bits() == 0x3f80);
static_assert(Half(true) == Half('\1') && Half(-3LL) < Half(2U));
static_assert(isnan(Half(std::numeric_limits<double>::quiet_NaN())));

// The value of a pattern by the format's definition. That of infinity is the next power of two.
template <typename T>
double Decode(int bits) {
  const int exponent = (bits & T::kExponentMask) >> T::kFractionBits;
  const int significand = (bits & T::kFractionMask) + (exponent > 0 ? T::kFractionMask + 1 : 0);
  const double size = std::ldexp(significand, std::max(exponent, 1) - T::kBias - T::kFractionBits);
  return (bits & T::kSignMask) != 0 ? -size : size;
}

// Rounds by searching the patterns.
template <typename T>
int Nearest(long double value) {
  const long double size = std::fabs(value);
  int bits = 0;
  for (int step = 1 << 14; step > 0; step /= 2) {
    if (bits + step <= T::kExponentMask && Decode<T>(bits + step) <= size) bits += step;
  }
  const double tie = (Decode<T>(bits) + Decode<T>(bits + 1)) / 2;
  if (bits < T::kExponentMask && (size > tie || (size == tie && bits % 2 == 1))) ++bits;
  return std::signbit(value) ? bits | T::kSignMask : bits;
}

template <typename T, typename Wide>
void CheckEveryBoundary() {
  for (const int sign : {0, int{T::kSignMask}}) {
    for (int bits = sign; bits < sign + T::kExponentMask; ++bits) {
      const auto tie = static_cast<Wide>((Decode<T>(bits) + Decode<T>(bits + 1)) / 2);
      ASSERT_EQ(T(static_cast<Wide>(Decode<T>(bits))).bits(), bits);
      ASSERT_EQ(T(std::nextafter(tie, Wide{0})).bits(), bits);
      ASSERT_EQ(T(tie).bits(), bits + bits % 2);
      ASSERT_EQ(T(std::nextafter(tie, 2 * tie)).bits(), bits + 1);
    }
  }
  using Limits = std::numeric_limits<Wide>;
  EXPECT_EQ(T(Limits::max()).bits(), T::kExponentMask);
  EXPECT_EQ(T(-Limits::infinity()).bits(), T::kSignMask | T::kExponentMask);
  EXPECT_EQ(T(-Limits::denorm_min()).bits(), T::kSignMask);
}

template <typename T>
class HalfTest : public testing::Test {};
using HalfTypes = testing::Types<Half, BFloat16>;
TYPED_TEST_SUITE(HalfTest, HalfTypes);

TYPED_TEST(HalfTest, WidensAndClassifiesEveryPattern) {
  using T = TypeParam;
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const T x = T::FromBits(bits);
    const auto wide = static_cast<float>(x);
    const int magnitude = bits & T::kMagnitudeMask;
    ASSERT_EQ(std::signbit(wide), bits >= 0x8000);
    ASSERT_EQ(std::isnan(wide), magnitude > T::kExponentMask) << bits;
    ASSERT_EQ(std::isinf(wide), magnitude == T::kExponentMask) << bits;
    ASSERT_TRUE(isnan(x) == std::isnan(wide) && isinf(x) == std::isinf(wide) &&
                isfinite(x) == std::isfinite(wide) && signbit(x) == std::signbit(wide))
        << bits;
    ASSERT_EQ(T(wide).bits(), isnan(x) ? bits | T::kQuietBit : bits);
    if (!isfinite(x)) continue;
    ASSERT_EQ(static_cast<double>(x), Decode<T>(bits));
    ASSERT_EQ(isnormal(x), abs(x) >= std::numeric_limits<T>::min());
  }
}

TYPED_TEST(HalfTest, RoundsFloatsAtEveryBoundary) { CheckEveryBoundary<TypeParam, float>(); }

TYPED_TEST(HalfTest, RoundsDoublesAtEveryBoundary) { CheckEveryBoundary<TypeParam, double>(); }

TYPED_TEST(HalfTest, RoundsIntegersAtEveryBoundary) {
  using T = TypeParam;
  for (int bits = 0; bits < T::kExponentMask && Decode<T>(bits) < 0x1p64; ++bits) {
    if (Decode<T>(bits + 1) - Decode<T>(bits) < 2) continue;
    const auto tie = static_cast<uint64_t>((Decode<T>(bits) + Decode<T>(bits + 1)) / 2);
    for (const auto& [value, want] :
         {std::pair{tie - 1, bits}, {tie, bits + bits % 2}, {tie + 1, bits + 1}}) {
      ASSERT_EQ(T(value).bits(), want) << value;
      if (std::in_range<int64_t>(value)) {
        ASSERT_EQ(T(-static_cast<int64_t>(value)).bits(), want | T::kSignMask) << value;
      }
      if (std::in_range<int32_t>(value)) {
        ASSERT_EQ(T(static_cast<int32_t>(value)).bits(), want) << value;
      }
    }
  }
  EXPECT_EQ(T(int64_t{0}).bits(), 0);
  EXPECT_EQ(T(std::numeric_limits<int64_t>::min()).bits(), Nearest<T>(-0x1p63));
  EXPECT_EQ(T(std::numeric_limits<uint64_t>::max()).bits(), Nearest<T>(0x1p64));
}

TYPED_TEST(HalfTest, KeepsANanWhosePayloadIsCutOff) {
  EXPECT_TRUE(isnan(TypeParam(std::bit_cast<float>(0x7f800001))));
  EXPECT_TRUE(isnan(TypeParam(std::bit_cast<float>(0xffffffff))));
  EXPECT_TRUE(isnan(TypeParam(std::bit_cast<double>(0x7ff0000000000001))));
}

TYPED_TEST(HalfTest, ArithmeticRoundsOnce) {
  using T = TypeParam;
  std::mt19937 random(1);
  for (int i = 0; i < 10000; ++i) {
    const T a = T::FromBits(random());
    const T b = T::FromBits(random());
    if (!isfinite(a) || !isfinite(b) || b == T{}) continue;
    const long double x = Decode<T>(a.bits());
    const long double y = Decode<T>(b.bits());
    ASSERT_EQ((a + b).bits(), Nearest<T>(x + y)) << a << " + " << b;
    ASSERT_EQ((a - b).bits(), Nearest<T>(x - y)) << a << " - " << b;
    ASSERT_EQ((a * b).bits(), Nearest<T>(x * y)) << a << " * " << b;
    ASSERT_EQ((a / b).bits(), Nearest<T>(x / y)) << a << " / " << b;
    ASSERT_EQ(a < b, x < y);
  }
}

TYPED_TEST(HalfTest, ZerosAreEqualAndNanIsUnordered) {
  using T = TypeParam;
  const T nan = std::numeric_limits<T>::quiet_NaN();
  EXPECT_EQ(T{}, -T{});
  EXPECT_EQ(std::hash<T>()(T{}), std::hash<T>()(-T{}));
  EXPECT_NE(std::hash<T>()(T(1)), std::hash<T>()(T(-1)));
  EXPECT_NE(nan, nan);
  EXPECT_FALSE(nan < T(1) || nan >= T(1));
  EXPECT_EQ(copysign(T(2), -T{}), T(-2));
}

TYPED_TEST(HalfTest, EveryValuePrintsAndReadsBack) {
  using T = TypeParam;
  for (int bits = 0; bits <= T::kExponentMask; ++bits) {
    ASSERT_EQ(T(std::stod(ToString(T::FromBits(bits)))).bits(), bits);
  }
}

TEST(HalfPrinting, UsesTheFewestDigits) {
  std::ostringstream out;
  out << Half(0.1) << ' ' << BFloat16(3.14159) << ' ' << -Half{} << ' ' << Half(1e9);
  EXPECT_EQ(out.str(), "0.1 3.14 -0 inf");
  EXPECT_EQ(ToString(Half::FromBits(1)), "6e-08");
  EXPECT_EQ(ToString(Half(65504)), "65500");
  EXPECT_EQ(ToString(-std::numeric_limits<Half>::quiet_NaN()), "nan");
  // 0.01562 is as near to 2^-6, but rounds to its neighbor.
  EXPECT_EQ(ToString(Half(0.015625)), "0.01563");
}

template <typename T>
std::string DescribeLimits() {
  using L = std::numeric_limits<T>;
  std::ostringstream out;
  out << L::digits << ' ' << L::digits10 << ' ' << L::max_digits10 << ", " << L::min_exponent << ' '
      << L::max_exponent << ' ' << L::min_exponent10 << ' ' << L::max_exponent10 << ','
      << std::hexfloat;
  for (const T x : {L::lowest(), L::denorm_min(), L::min(), L::epsilon(), L::infinity()}) {
    out << ' ' << static_cast<double>(x);
  }
  return out.str();
}

TEST(HalfLimits, MatchTheFormats) {
  EXPECT_EQ(DescribeLimits<Half>(),
            "11 3 5, -13 16 -4 4, -0x1.ffcp+15 0x1p-24 0x1p-14 0x1p-10 inf");
  EXPECT_EQ(DescribeLimits<BFloat16>(),
            "8 2 4, -125 128 -37 38, -0x1.fep+127 0x1p-133 0x1p-126 0x1p-7 inf");
}

}  // namespace
}  // namespace halfpipe
