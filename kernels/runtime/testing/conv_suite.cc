// The part of DeviceSuite that convolves.
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/conv_cases.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {

TEST_P(DeviceSuite, ConvolvesAsModelsDo) {
  for (const auto& [expression, x, w] : ConvCases()) {
    ExpectAsInterpreted(expression, {{"x", RandomIntegers({DType::kF16, x}, 1)},
                                     {"w", RandomIntegers({DType::kF16, w}, 2)}});
  }
}

TEST_P(DeviceSuite, ConvolvesWithAnyWindowAndTypes) {
  using enum DType;
  const std::vector<std::pair<DType, DType>> types = {{kBf16, kBf16}, {kF32, kF32}, {kF16, kF32}};
  for (uint64_t seed = 0; seed < 24; ++seed) {
    const auto [expression, x, w] = RandomConvCase(seed);
    const auto [x_type, w_type] = types[seed % types.size()];
    ExpectAsInterpreted(
        expression, {{"x", RandomIntegers({x_type, x}, 1)}, {"w", RandomIntegers({w_type, w}, 2)}});
  }
}

TEST_P(DeviceSuite, RunsElementwiseWorkOnTheSumsOfAConvolution) {
  const NamedTensors inputs = {{"x", RandomIntegers({DType::kF16, {3, 16, 5, 11}}, 1)},
                               {"w", RandomIntegers({DType::kF16, {16, 16, 3, 3}}, 2)},
                               {"b", RandomIntegers({DType::kF16, {16}}, 3)}};
  const char* block = "relu(conv(x, w, padding=1) * b[:, None, None] + x + arange(11))";
  EXPECT_EQ(MakeJob(block, inputs)->plan->kernel_count(), 1);
  ExpectAsInterpreted(block, inputs);
  ExpectAsInterpreted("conv(relu(conv(x, w, stride=2)), w, padding=1) > 0", inputs);
}

// The words of 72 parts do not fit a GPU's parameter.
TEST_P(DeviceSuite, RunsALargeTapeOnTheSumsOfAConvolution) {
  const char* text = R"(def joined(j): return concat([b[j, :, 2 * i, None] for i in range(24)], 1)
conv(x, w) + joined(0) + joined(1) + joined(2))";
  const NamedTensors inputs = {{"x", RandomIntegers({DType::kF32, {2, 2, 3, 4}}, 1)},
                               {"w", RandomIntegers({DType::kF32, {24, 2, 2, 2}}, 2)},
                               {"b", RandomIntegers({DType::kF32, {3, 2, 48, 2, 3}}, 3)}};
  const Job job = MakeJob(text, inputs, Delivery::kKeep, {.least_loaded_concat_bytes = 0}).value();
  ASSERT_EQ(job.plan->kernel_count(), 1);
  EXPECT_EQ(FirstDifference(RunJob(device(), job).value().at("result"),
                            InterpretProgram(text, inputs).value().at("result")),
            "");
}

// As in PyTorch. A tap that a window does not have must not meet the infinite pixel.
TEST_P(DeviceSuite, MultipliesThePaddingOfAConvolutionAsZeros) {
  for (const char* type : {"f16", "f32"}) {
    ExpectAsInterpreted(absl::StrCat("def spoil(t): return ", type, R"((where(t > 2, inf, t))
a = f32(conv()",
                                     type, R"((x), spoil(w), padding=1))
b = f32(conv(spoil(x), )",
                                     type, R"((w), padding=1))
return a, b)"),
                        {{"x", RandomIntegers({DType::kF32, {1, 2, 5, 9}}, 1)},
                         {"w", RandomIntegers({DType::kF32, {16, 2, 3, 3}}, 2)}});
  }
}

TEST_P(DeviceSuite, ConvolvesOverSeveralChains) {
  ExpectAsInterpreted("f32(conv(x, w, padding=[1, 0]))",
                      {{"x", RandomIntegers({DType::kF16, {1, 470, 1, 4}}, 1)},
                       {"w", RandomIntegers({DType::kF16, {2, 470, 3, 3}}, 2)}});
}

}  // namespace halfpipe
