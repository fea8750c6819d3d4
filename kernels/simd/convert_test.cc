#include "halfpipe/convert.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/ops/testing.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

HP_TEST_ON_EVERY_TARGET(ConvertTest);

template <typename To, typename From>
void ExpectScalarResults(const std::vector<From>& from) {
  std::vector<To> to(from.size());
  ASSERT_EQ(Convert(from, to), from.size());
  for (size_t i = 0; i < from.size(); ++i) {
    if (!SameFloat(static_cast<float>(to[i]), static_cast<float>(static_cast<To>(from[i])))) {
      FAIL() << "element " << i << ": " << from[i] << " became " << to[i];
    }
  }
}

template <typename T>
std::vector<T> EveryPattern() {
  std::vector<T> values;
  for (int bits = 0; bits <= 0xffff; ++bits) values.push_back(T::FromBits(bits));
  return values;
}

// Each value of T, the tie above it, and the floats on either side of that tie.
template <typename T>
std::vector<float> EveryBoundary() {
  std::vector<float> values = AwkwardFloats();
  for (int bits = 0; bits < T::kExponentMask; ++bits) {
    const auto value = static_cast<double>(T::FromBits(bits));
    const bool last = bits + 1 == T::kExponentMask;
    const double step =
        std::abs(static_cast<double>(T::FromBits(last ? bits - 1 : bits + 1)) - value);
    const auto tie = static_cast<float>(value + step / 2);
    for (const float x :
         {static_cast<float>(value), std::nextafter(tie, 0.0F), tie, std::nextafter(tie, kInf)}) {
      values.push_back(x);
      values.push_back(-x);
    }
  }
  return values;
}

TEST_P(ConvertTest, WidensEveryPattern) {
  ExpectScalarResults<float>(EveryPattern<Half>());
  ExpectScalarResults<float>(EveryPattern<BFloat16>());
}

TEST_P(ConvertTest, NarrowsAtEveryBoundary) {
  ExpectScalarResults<Half>(EveryBoundary<Half>());
  ExpectScalarResults<BFloat16>(EveryBoundary<BFloat16>());
}

TEST_P(ConvertTest, StopsAtTheShorterSpan) {
  std::vector<float> floats = {1, 2, 3};
  std::vector<Half> halves(5, Half(9));
  EXPECT_EQ(Convert(floats, halves), 3);
  EXPECT_EQ(halves, (std::vector{Half(1), Half(2), Half(3), Half(9), Half(9)}));
  EXPECT_EQ(Convert(std::span(halves).last(3), std::span(floats).first(2)), 2);
  EXPECT_EQ(floats, (std::vector<float>{3, 9, 3}));
  EXPECT_EQ(Convert(std::span<const BFloat16>(), floats), 0);
}

}  // namespace
}  // namespace halfpipe
