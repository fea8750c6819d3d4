#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "kernels/base/check.h"
#include "kernels/base/lru_cache.h"
#include "kernels/base/utf8.h"

namespace halfpipe {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(LruCache, EvictsTheLeastRecentlyUsed) {
  LruCache<std::string, int> cache(30);
  EXPECT_THAT(cache.Insert("a", 1, 10), IsEmpty());
  EXPECT_THAT(cache.Insert("b", 2, 10), IsEmpty());
  EXPECT_THAT(cache.Insert("c", 3, 10), IsEmpty());
  EXPECT_EQ(*cache.Find("a"), 1);
  EXPECT_TRUE(cache.Contains("b"));
  EXPECT_THAT(cache.Insert("d", 4, 11), ElementsAre(2, 3));
  EXPECT_EQ(cache.Find("b"), nullptr);
  EXPECT_EQ(cache.bytes(), 21);
}

TEST(LruCache, ReplacesAnEntryAndKeepsOneThatIsTooLarge) {
  LruCache<int, int> cache(30);
  EXPECT_THAT(cache.Insert(7, 1, 20), IsEmpty());
  EXPECT_THAT(cache.Insert(7, 2, 25), ElementsAre(1));
  EXPECT_THAT(cache.Insert(8, 3, 99), ElementsAre(2));
  EXPECT_EQ(*cache.Find(8), 3);
  EXPECT_THAT(cache.Insert(9, 4, 1), ElementsAre(3));
}

TEST(Utf8, MeasuresOnlyWellFormedCharacters) {
  for (const std::string good : {"a", "\xc2\x80", "\xe0\xa0\x80", "\xed\x9f\xbf", "\xee\x80\x80",
                                 "\xf0\x90\x80\x80", "\xf4\x8f\xbf\xbf"}) {
    EXPECT_EQ(Utf8CharacterLength(good + "z"), good.size());
    EXPECT_EQ(Utf8CharacterLength(good.substr(0, good.size() - 1)), 0);
  }
  for (const char* bad : {"\x80", "\xc1\xbf", "\xc2z", "\xe0\x9f\xbf", "\xed\xa0\x80",
                          "\xf0\x8f\xbf\xbf", "\xf4\x90\x80\x80", "\xf8\x88\x80\x80\x80"}) {
    EXPECT_EQ(Utf8CharacterLength(bad), 0) << testing::PrintToString(bad);
  }
}

TEST(DebugChecks, AbortOnlyInTheBuildsThatHaveThem) {
  int evaluations = 0;
  HP_DCHECK(++evaluations > 0);
  EXPECT_EQ(evaluations, kDebugChecks ? 1 : 0);
  if (kDebugChecks) {
    EXPECT_DEATH(HP_DCHECK(evaluations == 7), "check failed: evaluations == 7");
  }
}

}  // namespace
}  // namespace halfpipe
