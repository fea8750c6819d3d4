#include "proto/convert.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "kernels/tensor/content_name.h"

namespace halfpipe {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

absl::StatusOr<Tensor> Decode(const std::string& text) {
  return DecodeTensor("batch", Parse<v1::Tensor>(text));
}

std::vector<double> Values(const Tensor& tensor) {
  std::vector<double> values(tensor.elements());
  for (int64_t i = 0; i < tensor.elements(); ++i) values[i] = tensor.ValueAt(i);
  return values;
}

Tensor Counting(int64_t count) {
  Tensor tensor = *Tensor::Allocate({DType::kI32, {count}});
  std::iota(tensor.mutable_view<int32_t>().begin(), tensor.mutable_view<int32_t>().end(), 0);
  return tensor;
}

TEST(DecodeTensor, RoundsValuesOnce) {
  const auto tensor = Decode("dtype: 'Half' shape: 2 values: [0.1, -2]");
  ASSERT_TRUE(tensor.ok()) << tensor.status();
  EXPECT_EQ(tensor->type().ToString(), "f16[2]");
  EXPECT_THAT(Values(*tensor), ElementsAre(0.0999755859375, -2));
}

TEST(DecodeTensor, AnEmptyTensorNeedsNoElements) {
  EXPECT_EQ(Decode("dtype: 'f32' shape: [3, 0]")->shape(), (Shape{3, 0}));
}

TEST(DecodeTensor, NamesTheTensorAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"dtype: 'f16' shape: [2, 3] data: 'abcde'", "takes 12 bytes, but `data` has 5"},
      {"dtype: 'f16' shape: 5 values: [1, 2, 3]", "5 elements, but `values` has 3"},
      {"dtype: 'f16' shape: [1048576, 1048576] data: 'ab'", "takes 2199023255552 bytes"},
      {"dtype: 'f16' shape: 4", "no `values`"},
      {"dtype: 'f16' shape: [-1, 3]", "-1"},
      {"dtype: 'f16' shape: [1, 1, 1, 1, 1, 1, 1, 1, 1] data: 'ab'", "rank is 9"},
      {"dtype: 'f17' data: 'ab'", "f17"},
      {"dtype: 'f16' data: 'ab' values: 1", "both"},
      {"dtype: 'i32' values: 1.5", "1.5"},
      {"dtype: 'f16' resident: 'w'", "unset"},
      {"resident: 'w'", "needs elements"},
  };
  for (const auto& [text, cause] : cases) {
    const absl::Status status = Decode(text).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << text;
    EXPECT_THAT(std::string(status.message()), AllOf(HasSubstr("batch"), HasSubstr(cause)));
  }
}

TEST(DecodeTensor, ErrorsAreShortAsciiWhateverTheNames) {
  v1::Tensor message;
  message.set_dtype(std::string(100'000, '\xff'));
  const std::string error(DecodeTensor(std::string(100'000, '\n'), message).status().message());
  EXPECT_LT(error.size(), 1200);
  EXPECT_TRUE(std::ranges::all_of(error, absl::ascii_isprint));
}

TEST(Values, NeverChangeAnInteger) {
  EXPECT_EQ(Decode("dtype: 'i64' values: 9007199254740991")->view<int64_t>()[0], 9007199254740991);
  EXPECT_TRUE(absl::IsOutOfRange(Decode("dtype: 'i64' values: -9007199254740992").status()));

  Tensor tensor = *Tensor::Allocate({DType::kI64, {}});
  v1::Tensor message;
  for (const int64_t value : {int64_t{1} << 53, INT64_MIN}) {
    tensor.mutable_view<int64_t>()[0] = value;
    EXPECT_TRUE(absl::IsOutOfRange(EncodeTensor("y", tensor, Encoding::kValues, message)));
    EXPECT_TRUE(EncodeTensor("y", tensor, Encoding::kData, message).ok());
  }
}

TEST(Bools, BecomeZeroOrOneByEveryRoute) {
  const std::string bytes = std::string(5000, '\x80') + '\0';
  v1::Tensor message = Parse<v1::Tensor>("dtype: 'bool' shape: 5001");
  message.set_data(bytes);
  v1::Chunk chunk;
  chunk.set_data(bytes);
  ChunkAssembler assembler("x", *Tensor::Allocate({DType::kBool, {5001}}));
  ASSERT_TRUE(assembler.Add(chunk).ok());
  ChunkAssembler filled("x", *Tensor::Allocate({DType::kBool, {5001}}));
  const auto fill = [&](std::byte* place) { std::memcpy(place, bytes.data(), bytes.size()); };
  EXPECT_TRUE(absl::IsInvalidArgument(filled.Add(0, 5002, fill)));
  ASSERT_TRUE(filled.Add(0, 5001, fill).ok());
  for (const Tensor& tensor : {*DecodeTensor("x", message), *TakeTensor("x", message),
                               assembler.tensor(), filled.tensor()}) {
    EXPECT_EQ(std::count(tensor.data(), tensor.data() + 5001, std::byte{1}), 5000);
    EXPECT_EQ(tensor.data()[5000], std::byte{0});
  }
}

TEST(Chunks, AssembleToTheSameBytesInEitherEncoding) {
  constexpr int64_t kPerChunk = 100'000;
  const Tensor tensor = Counting(3 * kPerChunk);
  for (const Encoding encoding : {Encoding::kData, Encoding::kValues}) {
    ChunkAssembler assembler("x", *Tensor::Allocate(tensor.type()));
    for (int64_t offset = 0; offset < tensor.elements(); offset += kPerChunk) {
      v1::Tensor part;
      ASSERT_TRUE(EncodeTensor("x", tensor.Slice(offset, {kPerChunk}), encoding, part).ok());
      v1::Chunk chunk;
      chunk.set_offset(offset);
      chunk.set_data(part.data());
      *chunk.mutable_values() = part.values();
      ASSERT_TRUE(assembler.Add(chunk).ok());
      EXPECT_EQ(assembler.arrived(), offset + kPerChunk);
    }
    EXPECT_TRUE(assembler.CheckComplete().ok());
    EXPECT_EQ(std::memcmp(assembler.tensor().data(), tensor.data(), tensor.bytes()), 0);
  }
}

TEST(Chunks, ABadOneChangesNothing) {
  ChunkAssembler assembler("x", Counting(3));
  ASSERT_TRUE(assembler.Add(Parse<v1::Chunk>("values: 7")).ok());
  for (const char* text : {"offset: 0 values: 9", "offset: 2 values: 9", "offset: -1 values: 9",
                           "offset: 1 data: 'abc'", "offset: 1 values: [9, 9, 9]",
                           "offset: 1 values: [9, 0.5]", "offset: 1 values: 9 data: 'abcd'"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(assembler.Add(Parse<v1::Chunk>(text)))) << text;
  }
  EXPECT_THAT(Values(assembler.tensor()), ElementsAre(7, 1, 2));
  EXPECT_THAT(assembler.CheckComplete().ToString(),
              HasSubstr("3 elements, but the stream ended after 1"));
}

TEST(Durations, KeepTheirValueOrSaturate) {
  google::protobuf::Duration message;
  for (const absl::Duration duration : {absl::Milliseconds(1500), absl::Milliseconds(-1500)}) {
    EncodeDuration(duration, message);
    EXPECT_EQ(DecodeDuration(message), duration);
  }
  EncodeDuration(absl::InfiniteDuration(), message);
  EXPECT_EQ(message.seconds(), 315'576'000'000);
}

// printf 'f16[2]\n\x00\x3c\x00\x40' | sha256sum
TEST(ContentName, IsTheDigestOfTypeAndBytes) {
  EXPECT_EQ(ContentName(*Decode("dtype: 'f16' shape: 2 values: [1, 2]")),
            "sha256.fcab5582923485c4c2a3164e6e01009cf06bcd7a6c39dfcc9ebee83b624b8387");
}

}  // namespace
}  // namespace halfpipe
