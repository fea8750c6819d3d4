#include "kernels/cuda/driver/once_cache.h"

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace halfpipe::cuda {
namespace {

struct Thing {
  int64_t bytes() const { return 99; }
};
using Cache = OnceCache<Thing>;

Cache::Result MakeThing() { return std::make_shared<const Thing>(); }

TEST(OnceCacheTest, OneMakingServesAllWhoWaitAndHoldsUpNobodyElse) {
  Cache cache(1000);
  std::atomic<int> makings = 0;
  std::latch started(1);
  std::latch may_end(1);
  std::vector<Cache::Result> results(4);
  std::vector<std::thread> callers;
  callers.reserve(results.size());
  for (Cache::Result& result : results) {
    callers.emplace_back([&] {
      result = cache.GetOrMake("slow", [&] {
        if (makings++ == 0) started.count_down();
        may_end.wait();
        return MakeThing();
      });
    });
  }
  started.wait();
  EXPECT_TRUE(cache.GetOrMake("quick", MakeThing).ok());
  may_end.count_down();
  for (std::thread& caller : callers) caller.join();

  EXPECT_EQ(makings, 1);
  for (const Cache::Result& result : results) EXPECT_EQ(result.value(), results[0].value());
}

TEST(OnceCacheTest, DropsTheLeastRecentlyUsed) {
  Cache cache(250);
  for (const char* key : {"a", "b", "a", "c"}) ASSERT_TRUE(cache.GetOrMake(key, MakeThing).ok());
  EXPECT_TRUE(cache.Contains("a"));
  EXPECT_FALSE(cache.Contains("b"));
  EXPECT_TRUE(cache.Contains("c"));
}

TEST(OnceCacheTest, TriesAgainAfterAFailure) {
  Cache cache(1000);
  const absl::Status error = absl::InternalError("no");
  EXPECT_EQ(cache.GetOrMake("a", [&] { return Cache::Result(error); }).status(), error);
  EXPECT_TRUE(cache.GetOrMake("a", MakeThing).ok());
}

}  // namespace
}  // namespace halfpipe::cuda
