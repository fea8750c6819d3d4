#include "kernels/compiler/planner/plan_cache.h"

#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/expand/change_log.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

class PlanCacheTest : public testing::Test {
 protected:
  std::shared_ptr<const Plan> Get(absl::string_view text) {
    return cache_.GetOrCompile(text, inputs_, residents_).value();
  }
  absl::StatusCode CodeOf(absl::string_view text) {
    return cache_.GetOrCompile(text, inputs_, residents_).status().code();
  }
  // What the cache charges for `x + N` with one digit.
  int64_t BytesOfOneSum() {
    Get("x + 2");
    return cache_.stats().bytes;
  }

  PlanCache cache_{1 << 20};
  InputTypes inputs_ = {{"x", {DType::kF16, {4}}}};
  FakeResidents residents_{{{"net.0.w", {DType::kF16, {4}}}}};
};

TEST_F(PlanCacheTest, ARepeatedCallSkipsTheCompile) {
  EXPECT_EQ(cache_.Find("x + net[0].w", inputs_, residents_), nullptr);
  const auto plan = Get("x + net[0].w");
  EXPECT_EQ(Get("x + net[0].w"), plan);
  EXPECT_EQ(cache_.Find("x + net[0].w", inputs_, residents_), plan);
  EXPECT_EQ(cache_.stats().hits, 2);
  EXPECT_EQ(cache_.stats().misses, 1);
}

TEST_F(PlanCacheTest, EachTextAndInputTypeHasItsOwnPlan) {
  const auto plan = Get("x + 1");
  EXPECT_NE(Get("x + 2"), plan);
  inputs_["x"].shape = {5};
  EXPECT_EQ(Get("x + 1")->outputs[0].type.ToString(), "f16[5]");
  inputs_["x"] = {DType::kBf16, {4}};
  EXPECT_EQ(Get("x + 1")->outputs[0].type.ToString(), "bf16[4]");
  inputs_["x"] = {DType::kF16, {4}};
  EXPECT_EQ(Get("x + 1"), plan);
}

TEST_F(PlanCacheTest, OnlyResidentsThatTheProgramAskedAboutMatter) {
  const auto plan = Get("net.0.w");
  residents_.types["net.1.w"] = {DType::kF32, {2}};
  EXPECT_EQ(Get("net.0.w"), plan);
  residents_.types["net.0.w"].shape = {9};
  EXPECT_EQ(Get("net.0.w")->outputs[0].type.ToString(), "f16[9]");
  residents_.types.erase("net.0.w");
  EXPECT_EQ(CodeOf("net.0.w"), absl::StatusCode::kNotFound);
}

// Logs its changes, and counts the lookups.
struct LoggedResidents final : ResidentTypes {
  void Set(const std::string& name, const TensorType& type) {
    all.types[name] = type;
    log.Add(name);
  }

  std::optional<TensorType> Find(absl::string_view name) const override {
    ++lookups;
    return all.Find(name);
  }
  bool HasPrefix(absl::string_view prefix) const override { return all.HasPrefix(prefix); }
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override {
    all.ForEachName(prefix, visit);
  }
  const ChangeLog* change_log() const override { return &log; }

  FakeResidents all;
  ChangeLog log;
  mutable int lookups = 0;
};

TEST_F(PlanCacheTest, OnlyNamesThatChangedAreLookedUpAgain) {
  constexpr absl::string_view kText = "y = x\nfor i in range(100):\n    y = y + net[i].w\ny";
  LoggedResidents store;
  for (int i = 0; i < 100; ++i) store.Set(absl::StrCat("net.", i, ".w"), {DType::kF16, {4}});
  const auto plan = cache_.GetOrCompile(kText, inputs_, store).value();
  ASSERT_EQ(cache_.Find(kText, inputs_, store), plan);

  store.Set("cache", {DType::kF16, {1}});
  store.Set("net.50.w", {DType::kF16, {4}});
  store.lookups = 0;
  EXPECT_EQ(cache_.Find(kText, inputs_, store), plan);
  EXPECT_LT(store.lookups, 20);

  const LoggedResidents fitting = store;
  store.Set("net.60.w", {DType::kF32, {4}});
  const LoggedResidents unfitting = store;
  EXPECT_EQ(cache_.Find(kText, inputs_, store), nullptr);
  EXPECT_EQ(cache_.Find(kText, inputs_, store), nullptr);
  store.Set("net.60.w", {DType::kF16, {4}});
  EXPECT_EQ(cache_.Find(kText, inputs_, store), plan);
  // Calls may come with older snapshots than the last one's.
  EXPECT_EQ(cache_.Find(kText, inputs_, unfitting), nullptr);
  EXPECT_EQ(cache_.Find(kText, inputs_, fitting), plan);
  // A name that was absent now hides the others.
  store.Set("net", {DType::kF16, {4}});
  EXPECT_EQ(cache_.Find(kText, inputs_, store), nullptr);
}

TEST_F(PlanCacheTest, ThePlanAfterAnAppendCanBeMadeAhead) {
  constexpr absl::string_view kText = "longer = concat([log, x + 1]); return longer";
  const Storing storing{.outputs = {"longer"}};
  residents_.types["log"] = {DType::kF16, {100}};
  auto plan = cache_.GetOrCompile(kText, inputs_, residents_, nullptr, storing).value();
  for (int64_t appends = 1; appends <= 3; ++appends) {
    cache_.ResizeAhead(*plan);
    cache_.ResizeAhead(*plan);
    residents_.types["log"].shape[0] += 4;
    plan = cache_.Find(kText, inputs_, residents_, storing);
    ASSERT_NE(plan, nullptr);
    EXPECT_EQ(plan->outputs[0].type.elements(), 104 + 4 * appends);
    EXPECT_EQ(cache_.stats().resized, appends);
    EXPECT_EQ(cache_.stats().hits, appends);
  }
  // A wrong guess is not used.
  cache_.ResizeAhead(*plan);
  residents_.types["log"].shape = {50};
  EXPECT_EQ(cache_.Find(kText, inputs_, residents_, storing)->outputs[0].type.elements(), 54);
}

// The cache is small, so it keeps dropping plans whose outlines the next resize takes over.
TEST_F(PlanCacheTest, APlanMadeFromAnUnusedOneEqualsANewCompile) {
  constexpr absl::string_view kText =
      "e = exp(x) / sum(exp(x)) + log[-1]; longer = concat([log, f16(e)]); return longer";
  const Storing storing{.outputs = {"longer"}};
  int lowerings = 0;
  PlanCache small(1 << 17, [&](const Plan& plan, CompileMeter& /*meter*/) {
    plan.memo.GetOrMake<int>(this, [&] { return std::make_shared<const int>(++lowerings); });
    return absl::OkStatus();
  });
  const auto summary = [](const Plan& plan) {
    std::vector<std::string> lines =
        DescribeKernels(plan, std::vector<std::string>(plan.kernel_count()));
    for (const Binding& binding : plan.bindings) lines.push_back(binding.type.ToString());
    for (const Buffer& buffer : plan.buffers) {
      lines.push_back(absl::StrCat(buffer.elements, " ", buffer.cell, " ", buffer.reads.size()));
    }
    for (const Stage& stage : plan.stages) lines.push_back(absl::StrCat(stage.rows));
    lines.push_back(absl::StrCat(plan.outputs[0].prefix_elements));
    return lines;
  };
  std::shared_ptr<const Plan> held;
  std::vector<std::string> held_summary;
  for (int call = 0; call < 100; ++call) {
    residents_.types["log"] = {DType::kF16, {100 + call}};
    // Another size of `x` changes the temporaries, and so the stages.
    inputs_["x"].shape = {call % 7 == 6 || call % 11 == 10 ? 9 : 4};
    const auto plan = small.GetOrCompile(kText, inputs_, residents_, nullptr, storing).value();
    const auto anew = PlanCache(0).GetOrCompile(kText, inputs_, residents_, nullptr, storing);
    ASSERT_EQ(summary(*plan), summary(*anew.value()));
    ASSERT_EQ(lowerings, call + 1);
    if (call != 10) continue;
    held = plan;
    held_summary = summary(*plan);
  }
  EXPECT_EQ(small.stats().misses, 1);
  EXPECT_EQ(summary(*held), held_summary);
}

TEST_F(PlanCacheTest, ANewSizeNeedsNoCompile) {
  const auto first = Get("a = net.0.w * 2; b = sum(x) / x.shape[0]; return a, b");
  for (int64_t size = 5; size < 500; ++size) {
    inputs_["x"].shape = {size};
    const auto plan =
        cache_.Find("a = net.0.w * 2; b = sum(x) / x.shape[0]; return a, b", inputs_, residents_);
    ASSERT_NE(plan, nullptr);
    ASSERT_EQ(plan->base, first);
    ASSERT_EQ(plan->own_steps.size(), 1) << "the step for `a` is shared";
    ASSERT_EQ(plan->own_steps[0].elements(), size);
  }
  EXPECT_EQ(cache_.stats().misses, 1);
  EXPECT_LE(cache_.stats().bytes, 1 << 18);
}

TEST_F(PlanCacheTest, IntegerKeysOfANewNumberNeedNoCompile) {
  inputs_ = {{"ids", {DType::kI64, {100000}}}};
  for (int64_t size = 3; size < 5000; size += size / 2) {
    inputs_["seen"] = {DType::kI32, {size}};
    ASSERT_NE(Get("isin(ids, seen)"), nullptr);
  }
  EXPECT_EQ(cache_.stats().misses, 1);
}

TEST_F(PlanCacheTest, AResizeThatTakesMuchMemoryNeedsAGuard) {
  PlanCache cache(1 << 20, [](const Plan& plan, CompileMeter& meter) {
    meter.Hold(plan.outputs[0].type.bytes());
    return meter.Spend(0);
  });
  ASSERT_TRUE(cache.GetOrCompile("-x", inputs_, residents_).ok());
  inputs_["x"].shape = {1 << 30};
  EXPECT_EQ(cache.Find("-x", inputs_, residents_), nullptr);
  const auto guard = [](int64_t bytes) {
    return bytes < 1 << 30 ? absl::OkStatus() : absl::AbortedError("no");
  };
  EXPECT_EQ(cache.GetOrCompile("-x", inputs_, residents_, guard).status(),
            absl::AbortedError("no"));
}

TEST_F(PlanCacheTest, AttentionsScaleMayFollowTheSizes) {
  for (int64_t size = 5; size < 9; ++size) {
    inputs_["x"].shape = {1, size, 4};
    const auto plan = Get("attention(x, x, x, scale=x.shape[1] / 8)");
    EXPECT_EQ(std::get<AttentionStep>(plan->own_steps.at(0).kind).scale(), size / 8.0);
  }
  EXPECT_EQ(cache_.stats().misses, 1);
}

TEST_F(PlanCacheTest, ASizeThatTheCompileReliedOnIsGuarded) {
  const char* text = "y = 0\nfor i in range(x.shape[0]): y = y + x[i]\ny = y + x[3]";
  Get(text);
  inputs_["x"].shape = {6};
  EXPECT_EQ(Get(text)->flops(), 7);
  inputs_["x"].shape = {3};
  EXPECT_EQ(CodeOf(text), absl::StatusCode::kInvalidArgument);
  EXPECT_EQ(cache_.stats().resized, 0);
}

TEST_F(PlanCacheTest, ASizeThatWouldOverflowIsRefusedAsInACompile) {
  const char* text = "x[:, None] * x";
  Get(text);
  inputs_["x"].shape = {int64_t{1} << 33};
  EXPECT_EQ(CodeOf(text), absl::StatusCode::kInvalidArgument);
}

TEST_F(PlanCacheTest, AResidentThatIsSeenToGrowBecomesSymbolic) {
  for (int i = 0; i < 20; ++i) residents_.types[absl::StrCat("net.", i, ".w")] = {DType::kF16, {4}};
  for (int64_t size = 30; size < 40; ++size) {
    residents_.types["net.19.w"].shape = {size};
    const auto plan = Get("y = x\nfor i in range(19): y += net[i].w\ny = sum(y) + net.19.w");
    EXPECT_EQ(plan->outputs[0].type.elements(), size);
  }
  EXPECT_EQ(cache_.stats().misses, 2);
}

TEST_F(PlanCacheTest, WhatIsStoredIsPartOfTheKey) {
  const char* text = "y = concat([net.0.w, x])";
  EXPECT_EQ(Get(text)->outputs[0].prefix, kNoBuffer);
  for (const int64_t size : {4, 9, 12}) {
    residents_.types["net.0.w"].shape = {size};
    const auto plan = cache_.GetOrCompile(text, inputs_, residents_, nullptr, {.outputs = {"y"}});
    EXPECT_EQ(plan.value()->outputs[0].prefix_elements, size);
  }
}

TEST_F(PlanCacheTest, APrefixThatBecomesATensorChangesTheMeaning) {
  Get("net[0].w");
  residents_.types["net"] = {DType::kF16, {3}};
  EXPECT_EQ(CodeOf("net[0].w"), absl::StatusCode::kInvalidArgument);
}

TEST_F(PlanCacheTest, APrefixThatNothingReadsMustStillExist) {
  Get("p = net.0; y = x");
  residents_.types.clear();
  EXPECT_EQ(CodeOf("p = net.0; y = x"), absl::StatusCode::kNotFound);
}

TEST_F(PlanCacheTest, ErrorsAreNotKept) {
  EXPECT_EQ(CodeOf("x + b"), absl::StatusCode::kNotFound);
  EXPECT_EQ(cache_.stats().bytes, 0);
  residents_.types["b"] = {DType::kF16, {4}};
  EXPECT_EQ(CodeOf("x + b"), absl::StatusCode::kOk);
}

TEST_F(PlanCacheTest, TheLeastRecentlyUsedPlanGoesFirst) {
  const int64_t capacity = 2 * BytesOfOneSum();
  PlanCache small(capacity);
  for (const char* text : {"x + 2", "x + 3", "x + 2", "x + 4"}) {
    ASSERT_TRUE(small.GetOrCompile(text, inputs_, residents_).ok());
  }
  EXPECT_EQ(small.Find("x + 3", inputs_, residents_), nullptr);
  EXPECT_NE(small.Find("x + 2", inputs_, residents_), nullptr);
  EXPECT_EQ(small.stats().bytes, capacity);
}

TEST_F(PlanCacheTest, AnOversizedPlanIsReturnedAndEvictsNothing) {
  PlanCache small(BytesOfOneSum());
  ASSERT_TRUE(small.GetOrCompile("x + 2", inputs_, residents_).ok());
  EXPECT_TRUE(small.GetOrCompile("x + 2  # a longer text", inputs_, residents_).ok());
  EXPECT_NE(small.Find("x + 2", inputs_, residents_), nullptr);
}

TEST_F(PlanCacheTest, ThreadsGetThePlanThatTheyAskedFor) {
  constexpr int kThreads = 4;
  constexpr int kCalls = 200;
  const int64_t capacity = 4 * BytesOfOneSum();
  PlanCache small(capacity);
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int t = 0; t < kThreads; ++t) {
    threads.emplace_back([&, t] {
      for (int i = 0; i < kCalls; ++i) {
        const std::string name = absl::StrCat("y", i * (t + 1) % 7);
        const auto plan = small.GetOrCompile(name + " = x + 2", inputs_, residents_);
        EXPECT_EQ(plan.value()->outputs[0].name, name);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(small.stats().hits + small.stats().misses, kThreads * kCalls);
  EXPECT_LE(small.stats().bytes, capacity);
}

}  // namespace
}  // namespace halfpipe
