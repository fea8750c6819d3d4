// The part of DeviceSuite that pools.
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

using enum DType;

std::string BothPools(absl::string_view arguments) {
  return absl::StrCat("peak = max_pool(", arguments, "); average = f32(avg_pool(", arguments,
                      ")); return peak, average");
}

}  // namespace

TEST_P(DeviceSuite, PoolsWithEveryKindOfWindow) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF16, {2, 3, 11, 19}}, 1, 50)},
                               {"line", RandomIntegers({kF16, {2, 2, 150}}, 2, 50)}};
  for (const char* arguments :
       {"x, 2", "x, 3, 2, 1", "x, 3, 1, 1", "x, 2, 1, 1", "x, [5, 9], [4, 3], [2, 4]", "x, 1, 7",
        "x, [11, 19]", "x, 12, 1, 6", "line, 7, 5, 3", "line, 20", "line, 70, 1, 35",
        "line, 280, 7, 70"}) {
    ExpectAsInterpreted(BothPools(arguments), inputs);
  }
}

TEST_P(DeviceSuite, PoolsImagesOfAnyLayout) {
  for (const DType dtype : {kBf16, kF32}) {
    const NamedTensors inputs = {{"x", RandomIntegers({dtype, {2, 9, 7, 10}}, 1, 50)}};
    for (const char* images : {"transpose(x, [0, 3, 1, 2])", "x[:, 1:8:2, ::-1, 2:]", "x.mT"}) {
      ExpectAsInterpreted(BothPools(absl::StrCat(images, ", 3, 2, 1")), inputs);
    }
  }
}

TEST_P(DeviceSuite, PoolsNanAndInfinityButNotThePadding) {
  Tensor x = RandomIntegers({kF32, {1, 2, 6, 21}}, 1, 50);
  for (float& element : x.mutable_view<float>()) element -= 100;
  x.mutable_view<float>()[22] = NAN;
  x.mutable_view<float>()[125] = -INFINITY;
  x.mutable_view<float>()[126] = INFINITY;
  ExpectAsInterpreted(BothPools("x, 3, 1, 1"), {{"x", x}});
  ExpectAsInterpreted(BothPools("x * 0, 2"), {{"x", x}});
}

TEST_P(DeviceSuite, RunsATapeAfterPooling) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF16, {2, 5, 8, 8}}, 1, 50)},
                               {"bias", RandomIntegers({kF16, {5, 1, 1}}, 2)}};
  ExpectAsInterpreted("y = relu(max_pool(x, 2) + bias) * x[..., 4:, :4]", inputs);
}

}  // namespace halfpipe
