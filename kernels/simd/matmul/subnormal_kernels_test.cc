#include "kernels/simd/matmul/subnormal_kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>

#include "kernels/simd/testing.h"

namespace halfpipe::simd {
namespace {

constexpr int64_t kWidth = 64;
using Row = std::array<float, kWidth>;

// One step of depth on one row, against the library's fused multiply-add.
void ExpectBitsOfFma(bool has_half_factors, float a, const Row& factors, const Row& sums) {
  const Microkernels::ByVectors* kernels = SubnormalKernels(has_half_factors);
  if (kernels == nullptr) return;
  const Microkernels& micro = BestMicrokernels();
  alignas(kCacheLineBytes) const Row b = factors;
  Row c = sums;
  Prefetcher none;
  (*kernels)[micro.max_vectors - 1][0]({.a = &a, .b = b.data(), .depth = 1, .c = c.data()}, none);
  for (int64_t i = 0; i < micro.max_vectors * micro.lanes; ++i) {
    const float expected = std::fma(a, b[i], sums[i]);
    if (std::isnan(expected) && std::isnan(c[i])) continue;
    ASSERT_EQ(std::bit_cast<uint32_t>(c[i]), std::bit_cast<uint32_t>(expected))
        << std::hexfloat << a << " * " << b[i] << " + " << sums[i];
  }
}

HP_TEST_ON_EVERY_TARGET(Subnormals);

TEST_P(Subnormals, GiveTheBitsOfAFusedMultiplyAdd) {
  std::mt19937 random(1);
  const auto draw = [&](int bits, int least_exponent, int exponents) {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const float sign = random() % 2 == 0 ? 1 : -1;
    if (random() % 16 == 0) return sign * std::array{0.0F, kInfinity}[random() % 2];
    const int exponent = least_exponent + static_cast<int>(random() % exponents);
    return sign * std::ldexp(static_cast<float>(random() >> (32 - bits)), exponent - bits);
  };
  for (int round = 0; round < 400 && !HasFailure(); ++round) {
    const int bits = round % 2 == 0 ? 11 : 24;
    Row b;
    Row c;
    for (float& factor : b) factor = draw(bits, -30, 50);
    for (float& sum : c) sum = draw(24, -149, 50);
    ExpectBitsOfFma(bits == 11, draw(bits, -138, 20), b, c);
  }
}

// The product is under half an ulp of the sum, by so little that an f64 sum makes it a tie.
TEST_P(Subnormals, DoNotRoundTwice) {
  for (const float sum : {0x1.000002p-100F, -0x1.000002p-100F, 0x1.000004p-127F}) {
    const float ulp = std::abs(std::nextafter(sum, 0.0F) - sum);
    Row b;
    Row c;
    for (int i = 0; i < kWidth; ++i) b[i] = (i % 2 == 0 ? 1 : -1) * 0x1.fffffcp-42F;
    c.fill(sum);
    ExpectBitsOfFma(/*has_half_factors=*/false, ulp * 0x1p40F * 0x1.000002p0F, b, c);
  }
}

}  // namespace
}  // namespace halfpipe::simd
