// Versions of a resident matrix, while calls have it interleaved.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/tensor/content_name.h"
#include "server/engine/testing/engine_test.h"

namespace halfpipe {
namespace {

constexpr int64_t kWidth = 512;

Tensor Joined(const Tensor& first, const Tensor& second) {
  Tensor both = *Tensor::Allocate({DType::kF16, {first.shape()[0] + second.shape()[0], kWidth}});
  std::copy_n(second.data(), second.bytes(),
              std::copy_n(first.data(), first.bytes(), both.mutable_data()));
  return both;
}

class LayoutTest : public EngineTest {
 protected:
  void SetUp() override { StartEngine(); }

  void Put(const std::string& name, int64_t rows) {
    model_[name] = RandomReals({DType::kF16, {rows, kWidth}}, ++seed_);
    ASSERT_TRUE(StatusOf({"x", {{"x", Joined(model_[name], none_)}}, {{"x", name}}}).ok());
  }
  void Append(const std::string& from, const std::string& to, int64_t rows) {
    const Tensor tail = RandomReals({DType::kF16, {rows, kWidth}}, ++seed_);
    model_[to] = Joined(model_.at(from), tail);
    ASSERT_TRUE(
        StatusOf({absl::StrCat("y = concat([", from, ", x])"), {{"x", tail}}, {{"y", to}}}).ok());
  }
  void Shorten(const std::string& from, const std::string& to, int64_t rows) {
    model_[to] = model_.at(from).Slice(0, {rows, kWidth});
    ASSERT_TRUE(StatusOf({absl::StrCat("y = ", from, "[:", rows, "]"), {}, {{"y", to}}}).ok());
  }

  Tensor Value(Request request) { return Start(std::move(request))->AwaitOutputs().value().at(0); }

  // A product with the resident matrix has the bits of one with a copy that the call brings.
  void ExpectProduct(const std::string& name) {
    EXPECT_EQ(FirstDifference(Value({"x @ w.T", {{"x", x_}, {"w", ResidentName{name}}}}),
                              Value({"x @ w.T", {{"x", x_}, {"w", model_.at(name)}}})),
              "");
  }
  void ExpectDownloads(const std::string& name) {
    const Tensor& wanted = model_.at(name);
    {
      const HostBytes reading = StorageOf(name)->OnHost().value();  // so that the layout stays
      EXPECT_EQ(FirstDifference(Value({name}), wanted), "");
    }
    Tensor streamed = *Tensor::Allocate(wanted.type());
    const auto client = Start({.program = name, .delivery = Delivery::kStream});
    int64_t next = 0;
    while (const std::optional<Piece> piece = client->AwaitPiece()) {
      ASSERT_EQ(piece->offset, next);
      std::copy_n(piece->elements.data(), piece->elements.bytes(),
                  streamed.mutable_data() + 2 * next);
      next += piece->elements.elements();
    }
    ASSERT_TRUE(client->Commit().ok());
    ASSERT_EQ(next, wanted.elements());
    EXPECT_EQ(FirstDifference(streamed, wanted), "");
  }

  std::shared_ptr<Storage> StorageOf(const std::string& name) {
    return engine_->store().snapshot().Lookup(name)->Read().handle.storage();
  }
  int64_t GroupsOf(const std::string& name) {
    return StorageOf(name)->OnHost()->interleaving.groups;
  }
  // A finished call may hold the bytes for a moment longer, and the next then leaves them alone.
  void Interleave(const std::string& name) {
    while (GroupsOf(name) < model_.at(name).shape()[0] / 16 && !HasFailure()) ExpectProduct(name);
  }

  std::map<std::string, Tensor> model_;

 private:
  uint64_t seed_ = 0;
  const Tensor none_ = RandomReals({DType::kF16, {0, kWidth}}, 0);
  const Tensor x_ = RandomReals({DType::kF16, {2, kWidth}}, 0);
};

TEST_F(LayoutTest, InterleavingTakesNoMemoryAndVersionsGoOnSharing) {
  Put("a", 600);
  Append("a", "b", 30);
  engine_->WaitUntilIdle();
  const int64_t used = engine_->budget().used_bytes();
  Interleave("b");
  engine_->WaitUntilIdle();
  EXPECT_EQ(engine_->budget().used_bytes(), used);
  Append("b", "c", 3);
  EXPECT_EQ(StorageOf("a"), StorageOf("c"));
  for (const char* name : {"a", "b", "c"}) {
    ExpectProduct(name);
    ExpectDownloads(name);
  }
}

TEST_F(LayoutTest, RowsThatEndInsideAGroupStayChargedForItAndGrowInPlace) {
  Put("a", 600);
  Interleave("a");
  const std::shared_ptr<Storage> storage = StorageOf("a");
  engine_->WaitUntilIdle();
  const int64_t used = engine_->budget().used_bytes();
  Shorten("a", "a", 20 * 16 + 1);
  engine_->WaitUntilIdle();
  EXPECT_EQ(used - engine_->budget().used_bytes(), (600 - 21 * 16) * kWidth * 2);
  for (const int rows : {2, 40}) {
    Append("a", "a", rows);
    EXPECT_EQ(StorageOf("a"), storage);
    ExpectDownloads("a");
  }
}

TEST_F(LayoutTest, OneProgramInterleavesEachMatrixByItsOwnWidth) {
  for (const int64_t width : {768, 384, 200}) {
    Request put{"w", {{"w", RandomReals({DType::kF16, {320, width}}, 1)}}, {{"w", "a"}}};
    ASSERT_TRUE(StatusOf(std::move(put)).ok());
    const Tensor x = RandomReals({DType::kF16, {2, width}}, 2);
    while (GroupsOf("a") == 0) Value({"x @ w.T", {{"x", x}, {"w", ResidentName{"a"}}}});
    EXPECT_EQ(StorageOf("a")->OnHost()->interleaving.row_length, width);
  }
}

TEST_F(LayoutTest, ReturningItWholeConvertsItBackOrElsePaysForACopy) {
  Put("a", 1000);
  Interleave("a");
  engine_->WaitUntilIdle();
  const int64_t used = engine_->budget().used_bytes();
  {
    const HostBytes reading = StorageOf("a")->OnHost().value();
    const Tensor copy = Value({"a"});
    EXPECT_EQ(FirstDifference(copy, model_["a"]), "");
    EXPECT_GT(engine_->budget().used_bytes(), used + copy.bytes());
  }
  engine_->WaitUntilIdle();
  const Tensor in_place = Value({"a"});
  EXPECT_EQ(FirstDifference(in_place, model_["a"]), "");
  EXPECT_EQ(in_place.data(), StorageOf("a")->OnHost()->data.get());
}

TEST_F(LayoutTest, ItCanBeAppendedToAnother) {
  Put("a", 700);
  Put("b", 100);
  Interleave("a");
  ASSERT_TRUE(StatusOf({"y = concat([b, a])", {}, {{"y", "b"}}}).ok());
  EXPECT_EQ(FirstDifference(Value({"b"}), Joined(model_["b"], model_["a"])), "");
}

TEST_F(LayoutTest, AContentNameIsCheckedInRowMajorOrder) {
  Put("a", 300);
  Interleave("a");
  EXPECT_TRUE(StatusOf({"y = a", {}, {{"y", ContentName(model_["a"])}}}).ok());
}

TEST_F(LayoutTest, RandomHistoriesMatchAModel) {
  const std::vector<std::string> names = {"a", "b", "c"};
  std::minstd_rand random(5);
  for (const std::string& name : names) Put(name, 100 + random() % 200);
  int64_t groups = 0;
  for (int round = 0; round < 30 && !HasFailure(); ++round) {
    const std::string& from = names[random() % 3];
    const std::string& to = names[random() % 3];
    const int64_t rows = model_[from].shape()[0];
    if (random() % 2 == 0 || rows < 80) {
      Append(from, to, 1 + random() % 40);
    } else {
      Shorten(from, to, rows - 1 - random() % 30);
    }
    const std::string& multiplied = names[random() % 3];
    const std::jthread reader([&] { ExpectProduct(multiplied); });
    ExpectProduct(to);
    ExpectDownloads(names[random() % 3]);
    groups += GroupsOf(to);
  }
  EXPECT_GT(groups, 50);
}

}  // namespace
}  // namespace halfpipe
