#include "halfpipe/tensor.h"

#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#include "absl/base/config.h"
#include "gtest/gtest.h"
#include "halfpipe/half.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {
namespace {

constexpr int64_t kMiB = 1 << 20;

absl::StatusOr<Tensor> Scalar(DType dtype, double value) {
  return Tensor::FromValues({dtype, {}}, {&value, 1});
}

TEST(DType, NamesAndAliasesParse) {
  for (const DType dtype :
       {DType::kF16, DType::kBf16, DType::kF32, DType::kI32, DType::kI64, DType::kBool}) {
    EXPECT_EQ(ParseDType(DTypeName(dtype)).value(), dtype);
  }
  EXPECT_EQ(ParseDType("BFloat16").value(), DType::kBf16);
  EXPECT_FALSE(ParseDType("f64").ok());
  EXPECT_EQ((TensorType{DType::kF16, {2, 3}}).ToString(), "f16[2, 3]");
}

TEST(Shape, IsCheckedAgainstTheLimits) {
  EXPECT_TRUE(CheckShape({kMiB, 0, kMiB}).ok());
  EXPECT_TRUE(CheckShape(Shape(8, 1)).ok());
  EXPECT_FALSE(CheckShape(Shape(9, 1)).ok());
  EXPECT_FALSE(CheckShape({0, -1}).ok());
  EXPECT_FALSE(CheckShape({kMiB, 0, kMiB + 1}).ok());
  EXPECT_FALSE(CheckShape({4, int64_t{1} << 62}).ok());
}

TEST(Tensor, RoundsValuesOnce) {
  // Through a float this would become a tie, and round down.
  EXPECT_EQ(Scalar(DType::kF16, 2049.00001)->view<Half>()[0], Half(2050));
}

TEST(Tensor, RefusesValuesThatItsTypeCannotHold) {
  EXPECT_EQ(Scalar(DType::kI32, -0x1p31)->ValueAt(0), -0x1p31);
  EXPECT_EQ(Scalar(DType::kI32, 1.5).status().message(), "i32 cannot hold 1.5, at index 0");
  EXPECT_FALSE(Scalar(DType::kI32, 0x1p31).ok());
  EXPECT_FALSE(Scalar(DType::kI64, 0x1p63).ok());
  EXPECT_FALSE(Scalar(DType::kI64, NAN).ok());
  EXPECT_FALSE(Scalar(DType::kBool, 2).ok());
}

TEST(Tensor, CountsBytesAndNormalizesBools) {
  const std::vector bytes = {std::byte{0}, std::byte{7}};
  EXPECT_EQ(Tensor::FromBytes({DType::kBool, {2}}, bytes)->data()[1], std::byte{1});
  EXPECT_EQ(Tensor::FromBytes({DType::kF16, {2}}, bytes).status().message(),
            "f16[2] takes 4 bytes, not 2");
}

TEST(Tensor, ASliceKeepsItsElementsAlive) {
  const std::vector<double> values = {1, 2, 3, 4};
  const Tensor slice = Tensor::FromValues({DType::kI64, {4}}, values)->Slice(2, {1, 2});
  EXPECT_EQ(slice.shape(), (Shape{1, 2}));
  EXPECT_EQ(slice.ValueAt(1), 4);
}

class MemoryTest : public testing::Test {
 protected:
  void SetUp() override {
    LimitIdleMemory(0);
    LimitIdleMemory(10 * kMiB);
  }
};

TEST_F(MemoryTest, BlocksAreAlignedAndWhole) {
  for (const int64_t bytes : {int64_t{0}, int64_t{1}, kMiB / 4 - 1, kMiB / 4, 2 * kMiB + 1}) {
    const std::shared_ptr<std::byte> data = AllocateBytes(bytes).value();
    const int64_t alignment = bytes >= 2 * kMiB ? 2 * kMiB : kCacheLineBytes;
    EXPECT_EQ(reinterpret_cast<uintptr_t>(data.get()) % alignment, 0U) << bytes;
    std::memset(data.get(), 1, bytes);
  }
}

TEST_F(MemoryTest, AFreedBlockServesASimilarSize) {
  AllocateBytes(kMiB + 100).value().get()[0] = std::byte{42};
  EXPECT_GT(IdleMemoryBytes(), kMiB);
  const std::shared_ptr<std::byte> again = AllocateBytes(kMiB + 9000).value();
  EXPECT_EQ(*again, std::byte{42});
  EXPECT_EQ(IdleMemoryBytes(), 0);
}

TEST_F(MemoryTest, TheOldestIdleBlocksGoFirst) {
  for (const int64_t mebibytes : {4, 3, 5, 11}) {
    AllocateBytes(mebibytes * kMiB).value().get()[0] = std::byte{42};
  }
  EXPECT_LE(IdleMemoryBytes(), 10 * kMiB);
  EXPECT_EQ(*AllocateBytes(3 * kMiB).value(), std::byte{42});
  EXPECT_EQ(*AllocateBytes(4 * kMiB).value(), std::byte{0});
  LimitIdleMemory(0);
  EXPECT_EQ(IdleMemoryBytes(), 0);
}

TEST_F(MemoryTest, IdleBlocksExpire) {
  AllocateBytes(kMiB).value().reset();
  ExpireIdleMemory(3600);
  EXPECT_GE(IdleMemoryBytes(), kMiB);
  ExpireIdleMemory(0);
  EXPECT_EQ(IdleMemoryBytes(), 0);
}

TEST_F(MemoryTest, ANewSizeReplacesStaleBlocks) {
  AllocateBytes(kMiB).value().get()[0] = std::byte{42};
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  const std::shared_ptr<std::byte> other = AllocateBytes(3 * kMiB).value();
  EXPECT_EQ(IdleMemoryBytes(), 0);
}

TEST_F(MemoryTest, AnImpossibleSizeIsAnError) {
  EXPECT_TRUE(absl::IsResourceExhausted(AllocateBytes(INT64_MAX).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(AllocateBytes(-1).status()));
}

TEST_F(MemoryTest, ThreadsNeverShareABlock) {
  const auto churn = [](std::byte mark) {
    for (int i = 0; i < 300; ++i) {
      const std::shared_ptr<std::byte> data = AllocateBytes(kMiB / 4).value();
      *data = mark;
      if (i % 50 == 0) std::this_thread::yield();
      ASSERT_EQ(*data, mark);
    }
  };
  const std::jthread other(churn, std::byte{1});
  churn(std::byte{2});
}

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
TEST(MemoryDeathTest, AddressSanitizerSeesIntoPooledBlocks) {
  LimitIdleMemory(10 * kMiB);
  std::shared_ptr<std::byte> data = AllocateBytes(kMiB).value();
  auto* bytes = reinterpret_cast<volatile char*>(data.get());
  EXPECT_DEATH(bytes[kMiB] = 1, "use-after-poison");
  data.reset();
  EXPECT_DEATH(bytes[0] = 1, "use-after-poison");
}
#endif

}  // namespace
}  // namespace halfpipe
