// The part of DeviceSuite for u8 and i8.
#include <gmock/gmock.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

Tensor RandomBytes(DType dtype, const Shape& shape, uint64_t seed) {
  return RandomIntegers({dtype, shape}, seed, /*most=*/128);
}

// Whether a product of the plan reads bytes, and no buffer could hold the weight widened.
bool MultipliesBytesInPlace(const Plan& plan, int64_t weight_elements) {
  int byte_factors = 0;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      const ProductStep* product = step.product();
      if (product == nullptr) continue;
      for (const int access : {product->left.back().access, product->right.back().access}) {
        byte_factors += IsByte(plan.buffers[step.accesses[access].buffer].dtype) ? 1 : 0;
      }
    }
  }
  return byte_factors > 0 && std::ranges::none_of(plan.buffers, [&](const Buffer& buffer) {
           return IsFloat(buffer.dtype) && buffer.elements >= weight_elements;
         });
}

}  // namespace

TEST_P(DeviceSuite, MovesBytesAndComputesOnThemAsIntegers) {
  const NamedTensors inputs = {{"p", RandomBytes(DType::kU8, {37, 75}, 1)},
                               {"s", RandomBytes(DType::kI8, {37, 75}, 2)},
                               {"table", RandomReals({DType::kF16, {256, 9}}, 3)}};
  for (const char* text : {
           "a = p.T[::2]; b = s[::-1, ::-3]; c = concat([p, p[:2]]).T; return a, b, c",
           "a = f16(p); b = bf16(s); c = (f32(p) - 127.5) * f32(s[0]); return a, b, c",
           "a = p + 200; b = i32(s); c = i64(p) * s[:, :1]; d = p > s; return a, b, c, d",
           "a = u8(s); b = i8(p * 3); c = u8(f32(s) * 2.5); d = i8(f16(p) - 99); return a, b, c, d",
           "a = concat([p, s, i32(p) * 1000], axis=1) + 1",
           "a = sum(p, axis=1); b = min(s, axis=0); c = argmax(p, axis=0); return a, b, c",
           "values, places = topk(s, 5)",
           "a = scatter(p, s[0] % 37, p[-1]); b = scatter_add(i32(table[:, 0]), p, s); return a, b",
           "a = table[p[:3]]; b = table[:, 0][s]; c = s[u8(p[0] % 37)]; return a, b, c",
       }) {
    ExpectAsInterpreted(text, inputs);
  }
}

TEST_P(DeviceSuite, ACastToBytesSaturatesFloatsAndWrapsIntegers) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  const auto vector = [](DType dtype, const std::vector<double>& values) {
    return Tensor::FromValues({dtype, {std::ssize(values)}}, values).value();
  };
  const NamedTensors got =
      RunProgram(device(), "a = u8(x); b = i8(x); c = u8(n); d = i8(n); return a, b, c, d",
                 {{"x", vector(DType::kF32, {-1e20, -3.9, 2.9, 200, nan})},
                  {"n", vector(DType::kI64, {-129, -1, 128, 256, 0x1p40 + 7})}})
          .value();
  EXPECT_EQ(FirstDifference(got.at("a"), vector(DType::kU8, {0, 0, 2, 200, 0})), "");
  EXPECT_EQ(FirstDifference(got.at("b"), vector(DType::kI8, {-128, -3, 2, 127, 0})), "");
  EXPECT_EQ(FirstDifference(got.at("c"), vector(DType::kU8, {127, 255, 128, 0, 7})), "");
  EXPECT_EQ(FirstDifference(got.at("d"), vector(DType::kI8, {127, -1, -128, 0, 7})), "");
}

TEST_P(DeviceSuite, AProductReadsByteWeightsWhereTheyAre) {
  const NamedTensors inputs = {{"w", RandomBytes(DType::kI8, {72, 88}, 1)},
                               {"u", RandomBytes(DType::kU8, {72, 88}, 2)},
                               {"x", RandomIntegers({DType::kF16, {20, 88}}, 3)},
                               {"scales", RandomIntegers({DType::kF16, {72}}, 4)},
                               {"ids", RandomIntegers({DType::kI32, {80}}, 5, 71)}};
  constexpr Tactics kLoadsAnyConcat{.least_loaded_concat_bytes = 0};
  for (const char* text : {
           "(x[:3] @ f16(w).T) * scales",
           "f32(x @ f16(u.T))",
           "f32(bf16(x[:2, :72]) @ bf16(w))",
           "f32(w) @ f32(x[0])",
           "f32(f16(u[:5]) @ f16(f32(w)).T)",
           "f32(x[:2] @ f16(w)[ids].T)",
           "f32(x[:2] @ concat([f16(w), f16(w[:9])]).T)",
           "f32(x[:2] @ f16(concat([u, u8(ones([2, 88]))])).T)",
           "topk(f32(x[:2] @ f16(w).T), 4)[1]",
       }) {
    SCOPED_TRACE(text);
    const Job job = MakeJob(text, inputs, Delivery::kKeep, kLoadsAnyConcat).value();
    EXPECT_TRUE(MultipliesBytesInPlace(*job.plan, inputs.at("w").elements()));
    EXPECT_EQ(FirstDifference(RunJob(device(), job).value().at("result"),
                              InterpretProgram(text, inputs).value().at("result")),
              "");
  }
}

}  // namespace halfpipe
