#include "server/store/locks/storage_locks.h"

#include <gtest/gtest.h>

#include <array>

#include "kernels/runtime/storage.h"

namespace halfpipe {
namespace {

class StorageLocksTest : public testing::Test {
 protected:
  StorageLocks::Lock Reader(int call) { return {locks_, StorageLocks::Mode::kRead, &calls_[call]}; }
  StorageLocks::Lock Writer(int call) {
    return {locks_, StorageLocks::Mode::kWrite, &calls_[call]};
  }

  StorageLocks locks_;
  const std::array<char, 4> calls_ = {};
  const Storage a_{nullptr, 0};
  const Storage b_{nullptr, 0};
};

TEST_F(StorageLocksTest, ReadersAndWritersGoInTheOrderInWhichTheyCame) {
  auto first = Reader(0);
  auto own = Reader(1);
  auto writer = Writer(1);
  auto second = Reader(2);
  auto next_writer = Writer(3);
  first.Request({&b_, &a_});
  own.Request({&a_});
  writer.Request({&a_});
  second.Request({&a_, &b_});
  next_writer.Request({&b_});
  int granted = 0;
  for (StorageLocks::Lock* lock : {&writer, &second, &next_writer})
    lock->OnGranted([&] { ++granted; });
  EXPECT_EQ(granted, 0);
  first.Release();
  EXPECT_TRUE(granted == 1 && writer.is_granted() && locks_.writes() == 0);
  writer.Release();
  EXPECT_TRUE(granted == 2 && second.is_granted() && locks_.writes() == 1);
  EXPECT_TRUE(second.Request({&b_})) << "it keeps its place";
  EXPECT_FALSE(next_writer.is_granted());
  EXPECT_FALSE(second.Request({&a_, &b_})) << "it goes to the end";
  EXPECT_TRUE(granted == 3 && next_writer.is_granted() && !second.is_granted());
}

TEST_F(StorageLocksTest, AReaderOfEverythingKeepsItsPlaceAsItNarrows) {
  auto earlier = Writer(0);
  auto reader = Reader(1);
  auto of_a = Writer(2);
  auto of_b = Writer(3);
  earlier.Request({&b_});
  reader.Request(StorageLocks::Everything());
  of_a.Request({&a_});
  of_b.Request({&b_});
  EXPECT_FALSE(reader.is_granted());
  earlier.Release();
  EXPECT_TRUE(reader.is_granted() && !of_a.is_granted() && !of_b.is_granted());
  EXPECT_TRUE(reader.Request({&a_}));
  EXPECT_TRUE(reader.is_granted() && !of_a.is_granted() && of_b.is_granted());
}

TEST_F(StorageLocksTest, AWriterLearnsWhichStoragesAClientHoldsUp) {
  auto reader = Reader(0);
  auto writer = Writer(1);
  bool stalls = false;
  reader.Request({&a_});
  reader.SetStallCheck([&] { return stalls; });
  writer.Request({&a_, &b_});
  EXPECT_FALSE(writer.WaitsForStalledReader(&a_));
  stalls = true;
  EXPECT_TRUE(writer.WaitsForStalledReader(&a_) && !writer.WaitsForStalledReader(&b_));
  stalls = false;
  reader.Retain({&a_});
  EXPECT_TRUE(writer.WaitsForStalledReader(&a_));
}

}  // namespace
}  // namespace halfpipe
