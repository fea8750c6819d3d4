// Resident tensors whose rows change in place.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstring>
#include <future>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/tensor/content_name.h"
#include "server/engine/testing/state_test.h"

namespace halfpipe {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr int64_t kHeight = 2048;  // 8 MiB

Tensor IdList(const std::vector<double>& ids) {
  return Tensor::FromValues({DType::kI64, {std::ssize(ids)}}, ids).value();
}

Request Changing(const std::string& from, double row, int32_t id, const std::string& to) {
  return {"scatter(t, ids, rows)",
          {{"t", ResidentName{from}}, {"ids", IdList({row})}, {"rows", RowsOf({id})}},
          {{"result", to}},
          /*ttl=*/{},
          "cpu"};
}

Ids With(Ids ids, int64_t row, int32_t id) {
  ids[row] = id;
  return ids;
}

class PatchTest : public StateTest {
 protected:
  void Put(const std::string& name) {
    Request request = Putting(name, Counting(0, kHeight));
    request.device = "cpu";
    ASSERT_TRUE(StatusOf(request).ok());
  }
  // Leaves too little for a second table.
  Reservation FillMemory() {
    return engine_->budget().Reserve(engine_->budget().free_bytes() - 6 * kMiB, "").value();
  }
  std::future<absl::Status> Later(const Request& request, const Caller& caller = {}) {
    return std::async(std::launch::async,
                      [=, this] { return Start(request, caller)->AwaitOutputs().status(); });
  }

  // The GPU may be paused.
  Ids ReadOnCpu(const std::string& name) {
    Request request = Reading(name);
    request.device = "cpu";
    return IdsOf(Start(request)->AwaitOutputs()->at(0));
  }

  // A stream that reads `t`, and stops in the middle of a tile until the GPU is let go.
  std::shared_ptr<Client> StartBusyReader() {
    gpus_[0]->paused = true;
    const int tiles = gpus_[0]->tiles_run;
    auto reader = Start({"t[:4] + 0", {}, {}, {}, "cuda", Delivery::kStream});
    while (gpus_[0]->tiles_run == tiles) std::this_thread::yield();
    return reader;
  }
  // Returns once a writer keeps new readers from `t`.
  void AwaitLockedTable() {
    StorageLocks::Lock probe(engine_->locks(), StorageLocks::Mode::kRead, this);
    const Storage* storage = engine_->store().snapshot().Lookup("t")->shareable_storage();
    for (probe.Request({storage}); probe.is_granted(); probe.Request({storage})) {
      probe.Release();
      std::this_thread::yield();
    }
  }
};

TEST_F(PatchTest, RowsChangeInATableThatFillsTheBudget) {
  StartEngine();
  Put("t");
  const std::byte* const address = AddressOf("t");
  const Reservation held = FillMemory();
  const int64_t used = engine_->budget().used_bytes();
  ASSERT_EQ(StatusOf({"scatter(t, ids, rows)",
                      {{"ids", IdList({5, -1, 5})}, {"rows", RowsOf({70, 71, 72})}},
                      {{"result", "t"}}}),
            absl::OkStatus());
  // It returns a row of the old table, and one of the new.
  const auto outputs = Start({"u = scatter_add(scatter(t, 9, t[8]), ids, rows - t[ids]);"
                              "old = t[9]; new = u[9]; return u, old, new",
                              {{"ids", IdList({3})}, {"rows", RowsOf({73})}},
                              {{"u", "t"}}})
                           ->AwaitOutputs();
  ASSERT_EQ(outputs.status(), absl::OkStatus());
  EXPECT_EQ(IdsOf(outputs->at(0)) + IdsOf(outputs->at(1)), (Ids{9, 8}));
  EXPECT_EQ(Read("t"), With(With(With(With(Counting(0, kHeight), 5, 72), 2047, 71), 9, 8), 3, 73));
  EXPECT_EQ(AddressOf("t"), address);
  ASSERT_TRUE(StatusOf(Appending("t", {1}, "t")).ok());
  EXPECT_EQ(AddressOf("t"), address);
  EXPECT_LT(engine_->budget().used_bytes(), used + kMiB);
}

TEST_F(PatchTest, APatchHasTheBitsOfACopyInEitherLayout) {
  StartEngine();
  const Tensor table = RandomReals({DType::kF16, {4000, 48}}, 1);
  for (const bool is_interleaved : {false, true}) {
    for (const char* program : {
             "scatter(t, ids, u / 3)",
             "scatter(t, ids[0], 7)",
             "scatter_add(t, ids, u / 3)",
             "scatter_add(t, ids[:1], u[:1])",
             "scatter_add(scatter_add(t, ids, u), -ids, u[::-1])",
             "f16(scatter_add(f32(t), ids, u))",
             "reshape(scatter_add(reshape(t, [-1]), ids, u[:, 0]), [-1, 48])",
             "scatter(t, arange(10), t[arange(10) + 5])",
         }) {
      SCOPED_TRACE(program);
      ASSERT_TRUE(StatusOf({"t + 0", {{"t", table}}, {{"result", "t"}}}).ok());
      const auto storage = engine_->store().snapshot().Lookup("t")->Read().handle.storage();
      const int64_t bytes = is_interleaved ? table.bytes() / 2 : 0;
      ASSERT_EQ(storage->Rearrange({2, 48}, bytes, kMiB), bytes);
      const HostBytes keeps_layout = storage->OnHost().value();
      Request request{absl::StrCat("unused = [ids, u]; ", program),
                      {{"ids", RandomIntegers({DType::kI32, {600}}, 2, 1)},
                       {"u", RandomReals({DType::kF16, {600, 48}}, 3)}}};
      const Tensor wanted = Start(request)->AwaitOutputs().value().at(0);
      request.store = {{"result", "t"}};
      ASSERT_EQ(StatusOf(request), absl::OkStatus());
      EXPECT_EQ(FirstDifference(Start({"t"})->AwaitOutputs()->at(0), wanted), "");
      EXPECT_EQ(engine_->store().snapshot().Lookup("t")->shareable_storage(), storage.get());
    }
  }
}

TEST_F(PatchTest, ACallThatFailsChangesNoTable) {
  StartEngine();
  Put("a");
  Put("b");
  for (const char* function : {"scatter", "scatter_add"}) {
    for (const double id : {2048, -2049}) {
      const absl::Status status = StatusOf(
          {absl::StrCat("x = scatter(a, 1, 0); y = ", function, "(b, ids, 9); return x, y"),
           {{"ids", IdList({0, id})}},
           {{"x", "a"}, {"y", "b"}}});
      EXPECT_THAT(status.ToString(), HasSubstr(absl::StrCat("OUT_OF_RANGE: index ", id)));
    }
  }
  const auto cancelled = Start(Changing("a", 0, 9, "a"));
  ASSERT_TRUE(cancelled->AwaitComputed().ok());
  cancelled->call->Cancel(absl::CancelledError());
  // The second table must be copied, which does not fit.
  ASSERT_TRUE(StatusOf({"b", {}, {{"result", "alias"}}}).ok());
  const Reservation held = FillMemory();
  const absl::Status status = StatusOf(
      {"x = scatter(a, 1, 0); y = scatter(b, 1, 0); return x, y", {}, {{"x", "a"}, {"y", "b"}}});
  EXPECT_THAT(status.ToString(),
              HasSubstr("RESOURCE_EXHAUSTED: copying i32[2048, 1024] to change its rows (another"));
  EXPECT_EQ(Read("a"), Counting(0, kHeight));
  EXPECT_EQ(Read("b"), Counting(0, kHeight));
}

TEST_F(PatchTest, OtherNamesKeepTheirRows) {
  StartEngine();
  const Ids before = Counting(0, kHeight);
  const std::string by_content = ContentName(RowsOf(before));
  struct Case {
    Request share;
    std::string other;
    Ids rows;
  };
  for (const auto& [share, other, rows] : {
           Case{{"t", {}, {{"result", "u"}}}, "u", before},
           {{"t", {}, {{"result", by_content}}, absl::Hours(1)}, by_content, before},
           {{"t[:100]", {}, {{"result", "u"}}}, "u", Counting(0, 100)},
           {Appending("t", {5}, "u"), "u", before + Ids{5}},
           {Changing("t", 4, 99, "u"), "u", With(before, 4, 99)},
       }) {
    Put("t");
    ASSERT_TRUE(StatusOf(share).ok());
    ASSERT_TRUE(StatusOf(Changing("t", 3, 77, "t")).ok());
    EXPECT_EQ(Read(other), rows);
    // The copy is the table's own.
    const std::byte* const address = AddressOf("t");
    ASSERT_TRUE(StatusOf(Changing("t", 6, 78, "t")).ok());
    EXPECT_EQ(AddressOf("t"), address);
    EXPECT_EQ(Read("t"), With(With(before, 3, 77), 6, 78));
  }
}

TEST_F(PatchTest, ACallMayAlsoReturnOrStoreEitherVersionWhole) {
  StartEngine();
  const Ids before = Counting(0, kHeight);
  Put("t");
  const char* program = "a = scatter(t, 0, t[1]); b = scatter(t, 2, t[3]); c = t; return a, b, c";
  const auto outputs = Start({program, {}, {{"a", "t"}}})->AwaitOutputs().value();
  EXPECT_EQ(IdsOf(outputs.at(0)), With(before, 2, 3));
  EXPECT_EQ(IdsOf(outputs.at(1)), before);
  EXPECT_EQ(Read("t"), With(before, 0, 1));
  for (const char* text : {program,
                           "a = scatter(t, 0, t[1]); b = scatter(t, 2, t[3]); c = t + 0;"
                           "return a, b, c"}) {
    Put("t");
    ASSERT_TRUE(StatusOf({text, {}, {{"a", "t"}, {"b", "b"}, {"c", "c"}}}).ok());
    EXPECT_EQ(Read("t") + Read("b") + Read("c"), With(before, 0, 1) + With(before, 2, 3) + before);
  }
}

TEST_F(PatchTest, ATableThatChangesMayBeTheNewRowsOfAnother) {
  StartEngine();
  Put("t");
  ASSERT_TRUE(StatusOf(Putting("rows", Counting(5000, 100))).ok());
  ASSERT_TRUE(
      StatusOf({"a = scatter(rows, 0, t[0]); b = scatter(t, arange(100), rows); return a, b",
                {},
                {{"a", "rows"}, {"b", "t"}}})
          .ok());
  EXPECT_EQ(Read("t"), Counting(5000, 100) + Counting(100, kHeight - 100));
  EXPECT_EQ(Read("rows"), With(Counting(5000, 100), 0, 0));
}

TEST_F(PatchTest, AWriterWaitsForABusyReaderAndLaterReadersWaitForIt) {
  StartEngine(1);
  Put("t");
  const std::byte* const address = AddressOf("t");
  const auto reader = StartBusyReader();
  auto writer = Later(Changing("t", 1, 77, "t"));
  AwaitLockedTable();
  const auto later = Start({"t[:4] + 0", {}, {}, {}, "cpu"});
  // That is longer than a reader may wait for its client.
  EXPECT_EQ(writer.wait_for(100ms), std::future_status::timeout);
  gpus_[0]->paused = false;
  EXPECT_EQ(writer.get(), absl::OkStatus());
  EXPECT_EQ(IdsOf(reader->AwaitPiece()->elements), Counting(0, 4));
  EXPECT_TRUE(reader->AwaitComputed().ok() && reader->Commit().ok());
  EXPECT_EQ(IdsOf(later->AwaitOutputs()->at(0)), (Ids{0, 77, 2, 3}));
  EXPECT_EQ(AddressOf("t"), address);
}

TEST_F(PatchTest, AWriterThatGivesUpWaitingLetsReadersThrough) {
  StartEngine(1);
  Put("t");
  const auto reader = StartBusyReader();
  const auto cancelled = Start(Changing("t", 1, 77, "t"));
  auto status = std::async(std::launch::async, [&] { return cancelled->AwaitOutputs().status(); });
  AwaitLockedTable();
  const auto impatient = Start(Reading("t"));
  impatient->call->Cancel(absl::CancelledError());
  EXPECT_TRUE(absl::IsCancelled(impatient->AwaitComputed()));
  auto later = std::async(std::launch::async, [&] { return ReadOnCpu("t"); });
  cancelled->call->Cancel(absl::CancelledError());
  EXPECT_TRUE(absl::IsCancelled(status.get()));
  EXPECT_EQ(later.get(), Counting(0, kHeight));

  EXPECT_TRUE(
      absl::IsDeadlineExceeded(Later(Changing("t", 1, 77, "t"), {.deadline = Now() + 0.05}).get()));
  EXPECT_EQ(ReadOnCpu("t"), Counting(0, kHeight));
  gpus_[0]->paused = false;
  reader->call->Cancel(absl::CancelledError());
}

TEST_F(PatchTest, AWriterThatIsOvertakenWhileItWaitsRunsAgain) {
  StartEngine(1);
  Put("t");
  const auto reader = StartBusyReader();
  auto writer = Later(Changing("t", 1, 77, "t"));
  AwaitLockedTable();
  Request plain = Putting("t", Counting(100, 50));
  plain.device = "cpu";
  ASSERT_TRUE(StatusOf(plain).ok());
  gpus_[0]->paused = false;
  EXPECT_EQ(writer.get(), absl::OkStatus());
  EXPECT_EQ(ReadOnCpu("t"), With(Counting(100, 50), 1, 77));
  reader->call->Cancel(absl::CancelledError());
}

TEST_F(PatchTest, AReaderThatWaitsForItsClientKeepsTheOldRows) {
  StartEngine();
  Put("t");
  const TensorType scalar{DType::kI32, {}};
  const auto stream = Start({"t[:4] + x", {{"x", scalar}}, {}, {}, "", Delivery::kStream});
  Tensor room = stream->AwaitRoom().at("x");
  {
    const Reservation held = FillMemory();
    EXPECT_THAT(
        StatusOf(Changing("t", 1, 76, "t")).ToString(),
        HasSubstr("RESOURCE_EXHAUSTED: copying i32[2048, 1024] to change its rows (a call"));
  }
  ASSERT_TRUE(StatusOf(Changing("t", 1, 77, "t")).ok());
  std::memset(room.mutable_data(), 0, room.bytes());
  stream->call->InputArrived("x", 1);
  EXPECT_EQ(IdsOf(stream->AwaitPiece()->elements), Counting(0, 4));
  EXPECT_TRUE(stream->AwaitComputed().ok() && stream->Commit().ok());
  EXPECT_EQ(Read("t"), With(Counting(0, kHeight), 1, 77));
}

TEST_F(PatchTest, AReplyKeepsItsRows) {
  StartEngine();
  const Ids ids = Counting(0, 600);
  for (const bool is_download : {false, true}) {
    Tensor reply =
        Start({"a = rows + 0; b = a; return a, b", {{"rows", RowsOf(ids)}}, {{"a", "t"}}})
            ->AwaitOutputs()
            ->at(0);
    if (is_download) reply = Start(Reading("t"))->AwaitOutputs()->at(0);
    ASSERT_TRUE(StatusOf(Changing("t", 1, 77, "t")).ok());
    EXPECT_EQ(IdsOf(reply), ids);
    EXPECT_EQ(Read("t"), With(ids, 1, 77));
  }
}

TEST_F(PatchTest, AWriterWhoseRowsHaveNotArrivedHoldsUpNoOther) {
  StartEngine();
  Put("t");
  const std::byte* const address = AddressOf("t");
  Request slow = Changing("t", 1, 77, "t");
  slow.inputs.at("rows") = RowsOf({77}).type();
  slow.delivery = Delivery::kStream;
  const auto stream = Start(slow);
  Tensor room = stream->AwaitRoom().at("rows");
  ASSERT_TRUE(StatusOf(Changing("t", 2, 78, "t")).ok());
  WriteRow(77, room.mutable_data());
  stream->call->InputArrived("rows", room.elements());
  EXPECT_TRUE(stream->AwaitComputed().ok() && stream->Commit().ok());
  EXPECT_EQ(Read("t"), With(With(Counting(0, kHeight), 1, 77), 2, 78));
  EXPECT_EQ(AddressOf("t"), address);
}

TEST_F(PatchTest, TwoCallsMayEachReadWhatTheOtherChanges) {
  StartEngine();
  Put("a");
  Put("b");
  const Reservation held = FillMemory();
  const auto first = Start({"scatter(a, 0, b[1])", {}, {{"result", "a"}}});
  const auto second = Start({"scatter(b, 1, a[2])", {}, {{"result", "b"}}});
  ASSERT_TRUE(first->AwaitComputed().ok() && second->AwaitComputed().ok());
  EXPECT_TRUE(second->Commit().ok() && first->Commit().ok());
  EXPECT_EQ(Read("a")[0], 1);
  EXPECT_EQ(Read("b")[1], 2);
}

// Each call of a writer adds 1 to the same 200 rows of both tables.
TEST_F(PatchTest, RacingCallsSeeWholeChangesAndLoseNone) {
  constexpr int kWrites = 25;
  StartEngine();
  for (const char* name : {"a", "b"}) {
    ASSERT_TRUE(StatusOf(Putting(name, Ids(kHeight, 0))).ok());
  }
  const Reservation held = FillMemory();
  std::atomic<int> writers = 2;
  std::vector<std::jthread> threads;
  threads.reserve(5);
  for (int writer = 0; writer < 2; ++writer) {
    threads.emplace_back([&] {
      for (int i = 0; i < kWrites; ++i) {
        EXPECT_EQ(StatusOf({"ids = arange(200) * 10; x = scatter_add(a, ids, 1);"
                            "y = scatter(b, ids, b[ids] + 1); return x, y",
                            {},
                            {{"x", "a"}, {"y", "b"}}}),
                  absl::OkStatus());
      }
      --writers;
    });
  }
  for (int reader = 0; reader < 3; ++reader) {
    threads.emplace_back([&] {
      while (writers > 0) {
        const auto seen = Start({"x = a[:2000:10, ::64]; y = b[:2000:10, ::64];"
                                 "low = minimum(min(x), min(y)); high = maximum(max(x), max(y));"
                                 "return low, high"})
                              ->AwaitOutputs();
        ASSERT_EQ(seen.status(), absl::OkStatus());
        ASSERT_EQ(seen->at(0).ValueAt(0), seen->at(1).ValueAt(0));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(Start({"a[1990, -1] + b[0, 0]"})->AwaitOutputs()->at(0).ValueAt(0), 4 * kWrites);
}

}  // namespace
}  // namespace halfpipe
