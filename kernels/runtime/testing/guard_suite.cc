#include "kernels/runtime/testing/guard_suite.h"

#include <algorithm>
#include <utility>

#include "kernels/runtime/testing/heap_counter.h"
#include "kernels/runtime/testing/long_compiles.h"

namespace halfpipe {
namespace {

// Large enough that each program takes megabytes or many milliseconds.
constexpr int kSize = 1000;
// Allows for one kernel's temporary allocations, and for tables that are built on first use.
constexpr int64_t kSlackBytes = 128 << 10;

TEST_P(GuardSuite, HearsOfMemoryBeforeItIsTaken) {
  const FakeResidents residents = LongCompileResidents(kSize);
  for (const LongCompile& program : LongCompiles(kSize)) {
    SCOPED_TRACE(program.name);
    PlanCache cache = NewCache();
    HeapCounts& heap = ThreadHeapCounts() = {};
    int64_t reported = 0;
    int64_t most_unreported = 0;
    const auto guard = [&](int64_t bytes) {
      most_unreported = std::max(most_unreported, heap.peak_bytes - reported);
      EXPECT_GE(bytes, std::exchange(reported, bytes));
      return absl::OkStatus();
    };
    const auto plan = cache.GetOrCompile(program.text, LongCompileInputs(), residents, guard);
    ASSERT_EQ(plan.ok(), program.is_valid) << plan.status();
    EXPECT_LE(std::max(most_unreported, heap.peak_bytes - reported), kSlackBytes);
    EXPECT_LE(reported, 4 * heap.peak_bytes + kSlackBytes) << "it would be refused without need";
  }
}

TEST_P(GuardSuite, APlansFootprintIsWhatItKeeps) {
  const FakeResidents residents = LongCompileResidents(kSize);
  for (const LongCompile& program : LongCompiles(kSize)) {
    if (!program.is_valid) continue;
    SCOPED_TRACE(program.name);
    const HeapCounts& heap = ThreadHeapCounts() = {};
    const auto plan = NewCache().GetOrCompile(program.text, LongCompileInputs(), residents).value();
    int64_t kept = heap.live_bytes;
    for (const Tensor& literal : plan->literals) kept += literal.bytes();  // not from operator new
    EXPECT_GE(plan->footprint_bytes() + kSlackBytes, kept);
    EXPECT_LE(plan->footprint_bytes(), kept * 3 / 2 + kSlackBytes);
  }
}

// Allocations stand in for time, which a test cannot measure reliably.
TEST_P(GuardSuite, IsAskedThroughoutEveryPhase) {
  const FakeResidents residents = LongCompileResidents(kSize);
  for (const LongCompile& program : LongCompiles(kSize)) {
    SCOPED_TRACE(program.name);
    PlanCache cache = NewCache();
    HeapCounts& heap = ThreadHeapCounts() = {};
    int64_t most_between = 0;
    int asked = 0;
    cache
        .GetOrCompile(program.text, LongCompileInputs(), residents,
                      [&](int64_t) {
                        most_between = std::max(most_between, std::exchange(heap.allocations, 0));
                        ++asked;
                        return absl::OkStatus();
                      })
        .IgnoreError();
    EXPECT_LE(std::max(most_between, heap.allocations), 10'000);
    EXPECT_GE(asked, 10);
  }
}

TEST_P(GuardSuite, EndsTheCompileWhereverItRefuses) {
  constexpr int kSmallSize = 100;
  constexpr int kRefusalsEach = 12;
  const absl::Status full = absl::InvalidArgumentError("the guard's own words");
  const FakeResidents residents = LongCompileResidents(kSmallSize);
  for (const LongCompile& program : LongCompiles(kSmallSize)) {
    SCOPED_TRACE(program.name);
    int asked = 0;
    const auto compile = [&](PlanCache& cache, int refusal) {
      asked = 0;
      return cache
          .GetOrCompile(program.text, LongCompileInputs(), residents,
                        [&](int64_t) { return ++asked == refusal ? full : absl::OkStatus(); })
          .status();
    };
    PlanCache first = NewCache();
    const absl::Status outcome = compile(first, /*refusal=*/0);
    const int calls = asked;
    PlanCache cache = NewCache();
    for (int refusal = calls; refusal > 0; refusal -= 1 + calls / kRefusalsEach) {
      EXPECT_EQ(compile(cache, refusal), full) << "at call " << refusal;
      EXPECT_EQ(asked, refusal);
      EXPECT_EQ(cache.stats().bytes, 0);
    }
    EXPECT_EQ(compile(cache, /*refusal=*/0), outcome);
  }
}

TEST_P(GuardSuite, FreedListsStopCounting) {
  int64_t reported = 0;
  const auto guard = [&](int64_t bytes) {
    reported = bytes;
    return absl::OkStatus();
  };
  const char* text = "a = [1]\nfor i in range(10): a += a\nfor i in range(1000): b = a + a\n1";
  ASSERT_TRUE(NewCache().GetOrCompile(text, {}, FakeResidents(), guard).ok());
  EXPECT_LT(reported, 1 << 20);
}

}  // namespace
}  // namespace halfpipe
