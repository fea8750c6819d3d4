#include "server/store/charged_tensor.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"
#include "server/store/patch.h"

namespace halfpipe {
namespace {

// A tensor is written as text, with one letter for each row.
class ChargedTensorTest : public testing::Test {
 protected:
  static constexpr int64_t kRowBytes = kMiB;

  static TensorType Rows(int64_t count) { return {DType::kI32, {count, kRowBytes / 4}}; }

  static Tensor Spell(const std::string& text) {
    Tensor tensor = *Tensor::Allocate(Rows(std::ssize(text)));
    for (size_t row = 0; row < text.size(); ++row) {
      std::memset(tensor.mutable_data() + row * kRowBytes, text[row], kRowBytes);
    }
    return tensor;
  }

  static std::string TextOf(const Tensor& tensor) {
    std::string text;
    for (int64_t row = 0; row < tensor.shape()[0]; ++row) {
      const std::byte* const first = tensor.data() + row * kRowBytes;
      text += std::memcmp(first, first + 1, kRowBytes - 1) == 0 ? static_cast<char>(*first) : '?';
    }
    return text;
  }
  static std::string TextOf(const ChargedTensor& tensor) { return TextOf(*tensor.handle.Host()); }
  static const std::byte* AddressOf(const ChargedTensor& tensor) {
    return tensor.handle.Host()->data();
  }

  ChargedTensor Make(const std::string& text) {
    return ChargedTensor::Adopt(TensorHandle(Spell(text)),
                                *budget_.Reserve(std::ssize(text) * kRowBytes, ""));
  }

  absl::StatusOr<Append> Begin(const ChargedTensor& base, const std::string& text) {
    HP_ASSIGN_OR_RETURN(Reservation paid, budget_.Reserve(std::ssize(text) * kRowBytes, ""));
    return Append::Begin(base, TensorHandle(Spell(text)),
                         Rows(base.handle.type().shape[0] + std::ssize(text)), std::move(paid),
                         budget_);
  }

  ChargedTensor Extend(const ChargedTensor& base, const std::string& text) {
    Append append = Begin(base, text).value();
    while (append.bytes_left() > 0) append.CopySome(kRowBytes * 3 / 4);
    return std::move(append).Finish();
  }

  int64_t ChargedRows() const { return budget_.used_bytes() / kRowBytes; }
  void TearDown() override { EXPECT_EQ(budget_.used_bytes(), 0); }

  MemoryBudget budget_{32 * kMiB};
};

TEST_F(ChargedTensorTest, VersionsShareTheirRowsAndTheLongestSetsTheCharge) {
  const ChargedTensor first = Make("abc");
  EXPECT_FALSE(first.is_shared());
  const ChargedTensor second = Extend(first, "d");
  ChargedTensor third = Extend(second, "ef");
  EXPECT_TRUE(first.is_shared());
  EXPECT_EQ(AddressOf(third), AddressOf(first));
  EXPECT_EQ(TextOf(first) + " " + TextOf(second) + " " + TextOf(third), "abc abcd abcdef");
  EXPECT_EQ(ChargedRows(), 6);
  third = {};
  EXPECT_EQ(ChargedRows(), 4);
}

TEST_F(ChargedTensorTest, ASecondAppendToOneVersionForks) {
  const ChargedTensor base = Make("abc");
  const ChargedTensor left = Extend(base, "d");
  const ChargedTensor right = Extend(base, "e");
  EXPECT_EQ(TextOf(left) + " " + TextOf(right), "abcd abce");
  EXPECT_EQ(ChargedRows(), 8);
  EXPECT_EQ(AddressOf(Extend(right, "f")), AddressOf(right));
}

TEST_F(ChargedTensorTest, AnAbandonedAppendGivesItsPlaceBack) {
  const ChargedTensor base = Make("abc");
  Begin(base, "xyz")->CopySome(2 * kRowBytes);
  EXPECT_EQ(ChargedRows(), 3);
  const ChargedTensor longer = Extend(base, "d");
  EXPECT_EQ(AddressOf(longer), AddressOf(base));
  EXPECT_EQ(TextOf(longer), "abcd");
}

TEST_F(ChargedTensorTest, DroppedRowsAreReusedOnlyOnceNobodyHoldsThem) {
  ChargedTensor whole = Make("abcdef");
  const ChargedTensor start = whole.Prefix(Rows(2));
  EXPECT_EQ(TextOf(Extend(start, "x")), "abx");
  EXPECT_EQ(TextOf(whole), "abcdef");

  whole = {};
  EXPECT_EQ(ChargedRows(), 2);
  unsigned char is_resident = 1;
  ASSERT_EQ(mincore(start.handle.Host()->mutable_data() + 5 * kRowBytes, 1, &is_resident), 0);
  EXPECT_EQ(is_resident & 1, 0);
  const ChargedTensor again = Extend(start, "yyyy");
  EXPECT_EQ(AddressOf(again), AddressOf(start));
  EXPECT_EQ(TextOf(again), "abyyyy");
}

TEST_F(ChargedTensorTest, RowsThatMoveStayChargedWhileTheyAreRead) {
  const ChargedTensor base = Make("a");  // too small to have reserved room
  Tensor reading = *base.handle.Host();
  const ChargedTensor longer = Extend(base, "bc");
  EXPECT_NE(AddressOf(longer), reading.data());
  EXPECT_EQ(AddressOf(longer), AddressOf(base));
  EXPECT_EQ(TextOf(reading) + " " + TextOf(longer), "a abc");
  EXPECT_EQ(ChargedRows(), 4);
  reading = {};
  EXPECT_EQ(ChargedRows(), 3);
}

TEST_F(ChargedTensorTest, APatchFollowsRowsThatMoveWhileItWaits) {
  auto message = std::make_shared<std::string>(kRowBytes, 'a');  // which cannot grow
  const Tensor sent(Rows(1), {message, reinterpret_cast<std::byte*>(message->data())});
  const ChargedTensor table =
      ChargedTensor::Adopt(TensorHandle(sent), *budget_.Reserve(kRowBytes, ""));
  const std::byte* const before = AddressOf(table);
  Tensor ids = *Tensor::Allocate({DType::kI64, {1}});
  std::memset(ids.mutable_data(), 0, ids.bytes());
  Patch patch = *Patch::Begin(table, *ChangedRows::Of(TensorHandle(ids), TensorHandle(Spell("x"))));
  Extend(table, "bc");
  ASSERT_NE(AddressOf(table), before);
  const ChargedTensor changed = patch.TakeResult();
  patch.CopySome(kRowBytes);
  EXPECT_EQ(TextOf(changed), "x");
}

TEST_F(ChargedTensorTest, AMessagesMemoryStaysChargedAfterItsRowsMove) {
  auto message = std::make_shared<std::string>(kRowBytes, 'a');
  const Tensor sent(Rows(1), {message, reinterpret_cast<std::byte*>(message->data())});
  const ChargedTensor base =
      ChargedTensor::Adopt(TensorHandle(sent), *budget_.Reserve(kRowBytes, ""));
  Tensor reading = *base.handle.Host();
  const ChargedTensor longer = Extend(base, "b");
  EXPECT_EQ(ChargedRows(), 3);
  reading = {};
  EXPECT_EQ(ChargedRows(), 2);
}

TEST_F(ChargedTensorTest, ATensorGrowsToTheWholeBudgetButItsForkDoesNotFit) {
  ChargedTensor tensor = Make("a");
  while (ChargedRows() < 31) tensor = Extend(tensor, "b");
  EXPECT_TRUE(absl::IsResourceExhausted(Begin(tensor.Prefix(Rows(30)), "c").status()));
  EXPECT_EQ(TextOf(tensor), "a" + std::string(30, 'b'));
}

TEST_F(ChargedTensorTest, BorrowedMemoryIsNeverWrittenOrFreed) {
  const Tensor owned = Spell("abcd");
  const ChargedTensor start = ChargedTensor::Borrow(TensorHandle(owned), {}).Prefix(Rows(2));
  EXPECT_EQ(TextOf(Extend(start, "x")), "abx");
  EXPECT_EQ(TextOf(owned), "abcd");
}

// With or without address space to reserve, the bytes that move are in proportion to the total.
TEST(GrowableBytesTest, GrowingInSmallStepsSeldomMoves) {
  for (const int64_t limit : {int64_t{0}, 64 * kMiB, kGiB}) {
    AllowGrowthUpTo(limit);
    constexpr int64_t kStep = 33 * kKiB;
    std::shared_ptr<std::byte> data = AllocateGrowableBytes(kStep).value();
    int64_t moved = 0;
    int64_t last_move = 0;
    for (int64_t bytes = 2 * kStep; bytes < 63 * kMiB; bytes += kStep) {
      if (ResizeInPlace(data, bytes)) continue;
      moved += bytes;
      last_move = bytes;
      data = AllocateGrowableBytes(bytes).value();
    }
    EXPECT_LT(moved, 2 * 63 * kMiB) << limit;
    EXPECT_TRUE(limit == 0 || last_move <= limit / 16) << limit;
  }
}

}  // namespace
}  // namespace halfpipe
