#include "client/cli/text/writer.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "client/cli/text/testing.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::cli {
namespace {

Tensor Make(TensorType type, const std::vector<double>& values) {
  return Tensor::FromValues(std::move(type), values).value();
}

TEST(Writer, LaysOutEachRank) {
  const Tensor matrix = Make({DType::kF16, {2, 3}}, {0.1, 1, -0.0, 6e-8, NAN, -INFINITY});
  EXPECT_EQ(WriteString(matrix, TextFormat::kCsv), "0.1,1.0,-0.0\n6e-08,nan,-inf\n");
  EXPECT_EQ(WriteString(matrix, TextFormat::kTsv), "0.1\t1.0\t-0.0\n6e-08\tnan\t-inf\n");
  EXPECT_EQ(WriteString(matrix, TextFormat::kJson),
            "[[0.1, 1.0, -0.0], [6e-08, \"NaN\", \"-Infinity\"]]\n");
  EXPECT_EQ(WriteString(Make({DType::kI8, {2}}, {-1, 65}), TextFormat::kCsv), "-1\n65\n");
  EXPECT_EQ(WriteString(Make({DType::kBool, {}}, {1}), TextFormat::kCsv), "true\n");
  EXPECT_EQ(WriteString(Make({DType::kF32, {}}, {1e10}), TextFormat::kJson), "1e+10\n");
  EXPECT_EQ(WriteString(Make({DType::kF32, {2, 0}}, {}), TextFormat::kCsv), "");
  EXPECT_EQ(WriteString(Make({DType::kF32, {2, 0}}, {}), TextFormat::kJson), "[[], []]\n");
}

TEST(Writer, StopsAtAFailure) {
  const Tensor tensor = Make({DType::kI32, {300'000}}, std::vector<double>(300'000));
  int calls = 0;
  EXPECT_TRUE(absl::IsDataLoss(WriteText(tensor, TextFormat::kJson, [&](absl::string_view) {
    ++calls;
    return absl::DataLossError("full");
  })));
  EXPECT_EQ(calls, 1);
}

// Every value of a 16-bit type, and random bits of the others. NaNs become zero.
Tensor Samples(DType dtype) {
  Tensor tensor = Tensor::Allocate({dtype, {IsHalf(dtype) ? 16384 : 500, 4}}).value();
  std::mt19937_64 random(20);
  const int64_t size = SizeOf(dtype);
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    const uint64_t bits = IsHalf(dtype) ? i : random() >> (dtype == DType::kBool ? 63 : 0);
    std::memcpy(tensor.mutable_data() + i * size, &bits, size);
    if (std::isnan(tensor.ValueAt(i))) std::memset(tensor.mutable_data() + i * size, 0, size);
  }
  return tensor;
}

TEST(Writer, EveryTypeReadsBackToTheSameBits) {
  for (const DType dtype : kAllDTypes) {
    const Tensor tensor = Samples(dtype);
    const TextTypes types = IsFloat(dtype) ? TextTypes{dtype} : TextTypes{.forced = dtype};
    for (const TextFormat format : {TextFormat::kCsv, TextFormat::kJson}) {
      const auto file = ReadString("pipe", WriteString(tensor, format), {types});
      ASSERT_TRUE(file.ok()) << file.status();
      const Tensor& back = file->tensors[0].tensor;
      ASSERT_EQ(back.type(), tensor.type());
      EXPECT_EQ(std::memcmp(back.data(), tensor.data(), tensor.bytes()), 0) << DTypeName(dtype);
    }
  }
}

}  // namespace
}  // namespace halfpipe::cli
