#include "server/store/locks/write_queue.h"

#include <gtest/gtest.h>

#include <optional>

namespace halfpipe {
namespace {

using Names = std::vector<std::string>;
using Place = std::optional<WriteQueue::Place>;

TEST(WriteQueueTest, AWriterGoesAfterAllEarlierOnesOfItsNames) {
  WriteQueue queue;
  Place a(std::in_place, queue, Names{"a"});
  Place b(std::in_place, queue, Names{"b"});
  Place both(std::in_place, queue, Names{"b", "a"});
  const Place late(std::in_place, queue, Names{"a"});
  int notices = 0;
  both->OnTurn([&] { ++notices; });
  EXPECT_TRUE(a->has_turn() && b->has_turn());
  a.reset();
  EXPECT_FALSE(both->has_turn() || late->has_turn());
  EXPECT_EQ(notices, 0);
  b.reset();
  EXPECT_TRUE(both->has_turn());
  EXPECT_EQ(notices, 1);
  both->OnTurn([&] { ++notices; });
  EXPECT_EQ(notices, 2);
  both.reset();
  EXPECT_TRUE(late->has_turn());
}

TEST(WriteQueueTest, AWriterThatGivesUpHoldsNobodyBack) {
  WriteQueue queue;
  const Place first(std::in_place, queue, Names{"a"});
  Place quitter(std::in_place, queue, Names{"a", "b"});
  const Place after_a(std::in_place, queue, Names{"a"});
  const Place after_b(std::in_place, queue, Names{"b"});
  quitter.reset();
  EXPECT_FALSE(after_a->has_turn());
  EXPECT_TRUE(after_b->has_turn());
}

TEST(WriteQueueTest, ANameIsExclusiveOnlyWhileSuchAWriterHasIt) {
  WriteQueue queue;
  Place place(std::in_place, queue, Names{"a"});
  EXPECT_FALSE(queue.IsHeldExclusively({"a"}));
  place->MakeExclusive();
  EXPECT_TRUE(queue.IsHeldExclusively({"b", "a"}));
  EXPECT_FALSE(queue.IsHeldExclusively({"b"}));
  place.reset();
  EXPECT_FALSE(queue.IsHeldExclusively({"a"}));
}

}  // namespace
}  // namespace halfpipe
