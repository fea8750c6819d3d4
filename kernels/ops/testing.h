// Inputs and accuracy checks that the tests of lane operations share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "kernels/ops/definitions.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/op.h"

namespace halfpipe {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Tells the two zeros apart, but not one NaN from another.
inline bool SameFloat(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

inline std::vector<float> AwkwardFloats() {
  std::vector<float> values;
  for (const float size : {0.0F,
                           0x1p-149F,
                           0x1p-126F,
                           0x1p-25F,
                           0x1.8p-24F,
                           0.1F,
                           0.49999997F,
                           0.5F,
                           1.0F,
                           1.00390625F,
                           2.0F,
                           2.5F,
                           3.0F,
                           200.0F,
                           65519.0F,
                           65520.0F,
                           8388609.0F,
                           0x1p31F,
                           0x1p63F,
                           std::numeric_limits<float>::max(),
                           kInf,
                           kNan,
                           std::bit_cast<float>(0x7f800001),
                           std::bit_cast<float>(0x7fffffff)}) {
    values.insert(values.end(), {size, -size});
  }
  return values;
}

inline std::vector<int64_t> AwkwardIntegers() {
  std::vector<int64_t> values = {0, std::numeric_limits<int64_t>::min()};
  for (const int64_t size : {1LL, 3LL, 257LL, 2049LL, 65520LL, 16842753LL, 16973823LL, 1LL << 31,
                             (1LL << 32) + 5, (1LL << 53) + 1, (257LL << 54) + 1, ~(1LL << 63)}) {
    values.insert(values.end(), {size, -size});
  }
  return values;
}

// Whether rule 4 of docs/numerics.md gives the operation an error bound in f32.
inline bool IsApproximate(Op op) {
  return (IsRoundedFunction(op) && op != Op::kSqrt) || op == Op::kPow || op == Op::kAtan2;
}

inline double ExactResult(Op op, double a, double b) {
  // The C library misses these two special cases if the other operand is a signaling NaN.
  if (op == Op::kPow && (b == 0 || a == 1)) return 1;
  return EvaluateInDouble(op, a, b);
}

// Whether `got` is within rule 4's bound. Infinities, NaN and the sign of a zero must be exact.
inline bool IsWithinBound(Op op, float got, double exact) {
  const auto nearest = static_cast<float>(exact);
  if (!std::isfinite(nearest) || exact == 0) return SameFloat(got, nearest);
  const double bound = op == Op::kGelu || op == Op::kGeluTanh ? 0x1p-15 : 0x1p-20;
  return std::abs(got - exact) <= bound * std::abs(exact) + 0x1p-100;
}

// Inputs of every magnitude, in the ranges where the functions curve, and near their overflow
// points.
inline std::vector<float> AccuracySamples(uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> samples = AwkwardFloats();
  for (int i = 0; i < 3000; ++i) {
    samples.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
    for (const float reach : {1.5F, 14.0F, 130.0F}) {
      samples.push_back(std::uniform_real_distribution(-reach, reach)(random));
    }
  }
  for (const float edge : {1.0F, 87.0F, 88.72284F, 89.0F, 89.41599F, 128.0F, 1.9e19F, 2e38F}) {
    for (int step = -8; step <= 8; ++step) {
      const auto beside = std::bit_cast<float>(std::bit_cast<int32_t>(edge) + step);
      samples.insert(samples.end(), {beside, -beside});
    }
  }
  return samples;
}

}  // namespace halfpipe
