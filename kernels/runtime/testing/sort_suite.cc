// The part of DeviceSuite that sorts, and that looks up sorted keys.
#include <gtest/gtest.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

std::string SortAndArgsort(absl::string_view arguments) {
  return absl::StrCat("values, positions = sort(", arguments, "), argsort(", arguments, ")");
}

}  // namespace

TEST_P(DeviceSuite, SortsRowsOfEveryLength) {
  for (const Shape& shape : {Shape{1}, Shape{70, 2}, Shape{700, 3}, Shape{3, 5, 8}, Shape{19, 33},
                             Shape{9, 257}, Shape{2048}, Shape{2, 2049}, Shape{8300}}) {
    ExpectAsInterpreted(SortAndArgsort("x"), {{"x", RandomIntegers({DType::kF32, shape}, 1, 500)}});
  }
}

TEST_P(DeviceSuite, SortsEveryType) {
  const NamedTensors inputs = {{"x", RandomReals({DType::kF32, {2, 300}}, 1)}};
  for (const char* elements :
       {"f16(x)", "bf16(x)", "i32(x * 2.0 ** 31)", "i64(x * 4) * 2 ** 61 + i64(x * 999) % 5",
        "x > 0", "i8(x * 128)", "u8(x * x * 255)",
        "where(x > 0.5, nan, where(x < -0.5, -nan, 1 / round(x * 4)))"}) {
    ExpectAsInterpreted(SortAndArgsort(elements), inputs);
  }
}

TEST_P(DeviceSuite, SortsAlongAnyAxis) {
  const NamedTensors inputs = {{"x", RandomIntegers({DType::kF16, {21, 5, 19}}, 1, 9)}};
  for (const char* arguments :
       {"x, axis=0", "x, axis=1", "x[::-1, 1:, 2:]", "concat([x, -x])[:, ::2], axis=0",
        "x[:1] + zeros([3, 1, 1]), axis=0"}) {
    ExpectAsInterpreted(SortAndArgsort(arguments), inputs);
  }
}

TEST_P(DeviceSuite, SortKeepsZerosInTheirOrder) {
  for (const Shape& shape : {Shape{20, 7}, Shape{2500}}) {
    ExpectAsInterpreted("1 / sort(n * x)", {{"n", RandomIntegers({DType::kF32, shape}, 1, 1)},
                                            {"x", RandomIntegers({DType::kF32, shape}, 2, 2)}});
  }
}

TEST_P(DeviceSuite, FindsKeysInSetsOfEverySize) {
  for (const int64_t count : {1, 2, 3, 64, 777}) {
    ExpectAsInterpreted("isin(x * 2 ** 40 + x, keys * 2 ** 40 + keys)",
                        {{"x", RandomIntegers({DType::kI64, {2503}}, 1, count)},
                         {"keys", RandomIntegers({DType::kI64, {count}}, 2, count)}});
  }
}

TEST_P(DeviceSuite, FindsKeysInEveryKindOfStep) {
  const NamedTensors inputs = {{"n", RandomIntegers({DType::kI32, {37, 70}}, 1, 40)},
                               {"w", RandomIntegers({DType::kF16, {70, 8}}, 2, 4)},
                               {"keys", RandomIntegers({DType::kI8, {30}}, 3, 40)}};
  for (const char* text : {
           "isin(n.T[::-1], keys)",
           "isin(i64(n)[:, 3:], keys)[[5, 1]]",
           "where(isin(n[:, :1], keys), n, isin(n[0, 0], keys))",
           "sum(~isin(n, keys), axis=0)",
           "n * isin(max(n, axis=1, keepdims=True) - 9, keys)",
           "values, ids = topk(where(isin(arange(70), keys), -inf, w[:3] @ w.T), 5)",
       }) {
    ExpectAsInterpreted(text, inputs);
  }
}

}  // namespace halfpipe
