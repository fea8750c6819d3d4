// Resident tensors that grow and shrink.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "kernels/tensor/content_name.h"
#include "server/engine/testing/state_test.h"

namespace halfpipe {
namespace {

using testing::HasSubstr;

using AppendTest = StateTest;

TEST_F(AppendTest, ATensorThatFillsMostOfTheBudgetGrowsAndShrinksInPlace) {
  StartEngine();
  const auto held = engine_->budget().Reserve(244 * kMiB, "");
  Ids want = Counting(0, 2048);
  ASSERT_TRUE(StatusOf(Putting("t", want)).ok());
  const std::byte* const address = AddressOf("t");
  for (const int64_t count : {1, 0, 100, 7}) {
    ASSERT_EQ(StatusOf(Appending("t", Counting(5000, count), "t")), absl::OkStatus());
    ASSERT_EQ(StatusOf({"t[:-3]", {}, {{"result", "t"}}}), absl::OkStatus());
    want = want + Counting(5000, count);
    want.resize(want.size() - 3);
  }
  EXPECT_EQ(AddressOf("t"), address);
  EXPECT_EQ(Read("t"), want);
  EXPECT_EQ(engine_->budget().used_bytes() - held->bytes(),
            std::ssize(want) * kRowBytes + ResidentTensor::OverheadBytes("t", RowsOf(want).type()));
}

TEST_F(AppendTest, AForkThatDoesNotFitStoresNothing) {
  StartEngine();
  const auto held = engine_->budget().Reserve(244 * kMiB, "");
  ASSERT_TRUE(StatusOf(Putting("t", Counting(0, 2048))).ok());
  const int64_t used = engine_->budget().used_bytes();
  const absl::Status status =
      StatusOf({"a = concat([t, rows]); b = concat([t, -rows]); return a, b",
                {{"rows", RowsOf({7})}},
                {{"a", "t"}, {"b", "fork"}}});
  EXPECT_THAT(status.ToString(), HasSubstr("RESOURCE_EXHAUSTED: copying i32[2048, 1024]"));
  EXPECT_EQ(engine_->budget().used_bytes(), used);
  EXPECT_EQ(Read("t"), Counting(0, 2048));
  EXPECT_TRUE(StatusOf(Appending("t", {8}, "t")).ok());
}

TEST_F(AppendTest, AReplyKeepsItsRowsWhenTheTensorIsCutAndRegrown) {
  StartEngine();
  const Ids ids = Counting(0, 600);
  const Request store_and_return{
      "a = rows + 0; b = a; return a, b", {{"rows", RowsOf(ids)}}, {{"a", "t"}}};
  for (const bool is_download : {false, true}) {
    Tensor reply = Start(store_and_return)->AwaitOutputs()->at(0);
    if (is_download) reply = Start(Reading("t"))->AwaitOutputs()->at(0);
    ASSERT_TRUE(StatusOf({"t[:100]", {}, {{"result", "t"}}}).ok());
    ASSERT_TRUE(StatusOf(Appending("t", {7, 7}, "t")).ok());
    EXPECT_EQ(IdsOf(reply), ids);
    EXPECT_EQ(Read("t"), Counting(0, 100) + Ids(2, 7));
  }
}

TEST_F(AppendTest, AReplyOfOtherValuesDoesNotHoldTheOldRows) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", Counting(0, 600))).ok());
  const std::byte* const address = AddressOf("t");
  const auto reply =
      Start({"a = t[:-2]; b = max(t); return a, b", {}, {{"a", "t"}}})->AwaitOutputs();
  ASSERT_TRUE(StatusOf(Appending("t", {7}, "t")).ok());
  EXPECT_EQ(AddressOf("t"), address);
}

TEST_F(AppendTest, AnAppendUnderAContentNameIsVerifiedWhole) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", {1, 2})).ok());
  EXPECT_TRUE(absl::IsInvalidArgument(StatusOf(Appending("t", {3}, ContentName(RowsOf({3}))))));
  EXPECT_TRUE(StatusOf(Appending("t", {3}, ContentName(RowsOf({1, 2, 3})))).ok());
}

TEST_F(AppendTest, AResultThatLivedOnAGpuGrowsOnTheHostAndKeepsItsCopy) {
  StartEngine(1);
  Request request{
      "rows + 0", {{"rows", RowsOf(Counting(0, 20))}}, {{"result", "t"}}, absl::Hours(1), "cuda"};
  ASSERT_TRUE(StatusOf(request).ok());
  request.program = "concat([t, rows + 0])";
  ASSERT_TRUE(StatusOf(request).ok());
  const TensorHandle grown = engine_->store().snapshot().Lookup("t")->Read().handle;
  EXPECT_EQ(grown.storage()->ReplicaOn(gpus_[0]).current_bytes, 20 * kRowBytes);
  gpus_[0]->lost = true;
  EXPECT_EQ(Read("t"), Counting(0, 20) + Counting(0, 20));
}

TEST_F(AppendTest, ACompilePinsNoTensorAndSeesOneMoment) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", Counting(0, 2048))).ok());
  const std::byte* const address = AddressOf("t");
  // The compile asks whether it is wanted as it goes, and by the twentieth time it has read `t`.
  int asked = 0;
  const auto meddle = [&] {
    if (++asked != 20) return absl::OkStatus();
    HP_RETURN_IF_ERROR(StatusOf({"t[:-3]", {}, {{"result", "t"}}}));
    return StatusOf(Appending("t", {7}, "t"));
  };
  // Both are compiled first, since the only thread for compiles may be the one that meddles.
  ASSERT_TRUE(StatusOf({"t[:-3]", {}, {{"result", "t"}}}).ok());
  ASSERT_TRUE(StatusOf(Appending("t", {1, 2, 3}, "t")).ok());
  ASSERT_TRUE(StatusOf(Appending("t", {4}, "t")).ok());
  std::promise<absl::StatusOr<Explanation>> explained;
  engine_->Explain(
      {}, {"y = t\nfor i in range(2000): y = y + i\ny"}, meddle,
      [&](absl::StatusOr<Explanation> result) { explained.set_value(std::move(result)); });
  const absl::StatusOr<Explanation> explanation = explained.get_future().get();
  ASSERT_TRUE(explanation.ok()) << explanation.status();
  ASSERT_GT(asked, 20);
  EXPECT_EQ(explanation->plan->outputs[0].type.shape[0], 2047);
  EXPECT_EQ(AddressOf("t"), address);
}

}  // namespace
}  // namespace halfpipe
