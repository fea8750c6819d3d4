// A call that appends has its next plan made while the server is idle.
#include <gtest/gtest.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "server/engine/testing/engine_test.h"

namespace halfpipe {
namespace {

class PlanAheadTest : public EngineTest {
 protected:
  void SetUp() override {
    StartEngine();
    ASSERT_TRUE(StatusOf({"f32(arange(8))", {}, {{"result", "kept"}}}).ok());
  }

  // Stores `kept` and two more elements under `name`. Returns how many plans that call resized.
  int64_t Extend(int layers, const std::string& name) {
    const std::string program =
        absl::StrCat("w = reshape(t[:4], [2, 2])\nx = w[:1]\nfor i in range(", layers,
                     "):\n    x = tanh(x @ w)\nconcat([t, x[0]])");
    const int64_t before = engine_->plans().stats().resized;
    EXPECT_TRUE(StatusOf({program, {{"t", ResidentName{"kept"}}}, {{"result", name}}}).ok());
    engine_->WaitUntilIdle();
    return engine_->plans().stats().resized - before;
  }
};

TEST_F(PlanAheadTest, EachAppendOfALongProgramFindsItsPlanReady) {
  EXPECT_EQ(Extend(100, "kept"), 1);
  const int64_t hits = engine_->plans().stats().hits;
  for (int call = 0; call < 3; ++call) EXPECT_EQ(Extend(100, "kept"), 1);
  EXPECT_EQ(engine_->plans().stats().hits, hits + 3);
  EXPECT_EQ(engine_->store().snapshot().Find("kept")->elements(), 16);
}

TEST_F(PlanAheadTest, NothingIsGuessedForAShortProgramOrAnotherName) {
  EXPECT_EQ(Extend(100, "other"), 0);
  EXPECT_EQ(Extend(1, "kept"), 0);
}

}  // namespace
}  // namespace halfpipe
