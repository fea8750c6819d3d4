// Calls that race to replace a resident tensor.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/engine/testing/state_test.h"

namespace halfpipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class RacingWritersTest : public StateTest {
 protected:
  // Starts a request as a stream, and sends its `rows`.
  std::shared_ptr<Client> Stream(Request request) {
    const Tensor rows = std::get<Tensor>(request.inputs.at("rows"));
    request.inputs.at("rows") = rows.type();
    request.delivery = Delivery::kStream;
    std::shared_ptr<Client> client = Start(std::move(request));
    for (auto& [name, room] : client->AwaitRoom()) {
      std::memcpy(room.mutable_data(), rows.data(), rows.bytes());
      client->call->InputArrived(name, rows.elements());
    }
    return client;
  }

  // Returns once the call has its place in line, which it takes at once if its plan is ready.
  std::shared_ptr<Client> StartBehindOthers(Request request, const Caller& caller = {}) {
    const int64_t compiles = engine_->plans().stats().misses;
    std::shared_ptr<Client> client = Start(std::move(request), caller);
    EXPECT_EQ(engine_->plans().stats().misses, compiles);
    return client;
  }
};

TEST_F(RacingWritersTest, UpdatesTakeTurnsInOrderAndOneThatWaitsCanBeCancelled) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", Counting(0, 600))).ok());
  const std::byte* const address = AddressOf("t");
  const auto first = Start(Appending("t", {1}, "t"));
  ASSERT_TRUE(first->AwaitComputed().ok());
  const auto second = StartBehindOthers(Appending("t", {2}, "t"));
  const auto cancelled = StartBehindOthers(Appending("t", {3}, "t"));
  const auto late = StartBehindOthers(Appending("t", {4}, "t"), {.deadline = Now() + 1e-3});
  const auto last = StartBehindOthers(Appending("t", {5}, "t"));
  cancelled->call->Cancel(absl::CancelledError());
  EXPECT_TRUE(absl::IsCancelled(cancelled->AwaitComputed()));
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
  EXPECT_EQ(Read("t"), Counting(0, 600));
  for (const auto& client : {first, second, last}) EXPECT_TRUE(client->AwaitOutputs().ok());
  EXPECT_FALSE(late->AwaitComputed().ok());
  EXPECT_EQ(Read("t"), Counting(0, 600) + (Ids{1, 2, 5}));
  EXPECT_EQ(AddressOf("t"), address);
  EXPECT_EQ(engine_->reruns(), 0);
}

TEST_F(RacingWritersTest, APlainStoreOvertakesAnUpdateOnlyOnce) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", {1})).ok());
  const auto update = Start(Appending("t", {9}, "t"));
  ASSERT_TRUE(update->AwaitComputed().ok());
  ASSERT_TRUE(StatusOf(Putting("t", {2, 2})).ok());
  update->call->Commit(update);
  ASSERT_TRUE(update->AwaitComputed().ok());
  EXPECT_EQ(engine_->reruns(), 1);

  const auto put = Start(Putting("t", {3}));
  ASSERT_TRUE(put->AwaitComputed().ok());
  put->call->Commit(put);
  EXPECT_THAT(Read("t"), ElementsAre(2, 2));
  update->call->Commit(update);
  engine_->WaitUntilIdle();
  EXPECT_THAT(Read("t"), ElementsAre(3));
  EXPECT_EQ(engine_->reruns(), 1);
}

TEST_F(RacingWritersTest, AnUpdateThatRunsAgainReturnsItsNewOutputs) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", {1})).ok());
  const auto update = Start({"a = t + 0; b = t[::-1]; return a, b", {}, {{"a", "t"}}});
  ASSERT_TRUE(update->AwaitComputed().ok());
  ASSERT_TRUE(StatusOf(Putting("t", {2, 3})).ok());
  EXPECT_THAT(IdsOf(update->AwaitOutputs()->at(0)), ElementsAre(3, 2));
}

TEST_F(RacingWritersTest, AnUpdateOfADeletedTensorFindsItMissing) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", {1})).ok());
  const auto update = Start(Appending("t", {2}, "t"));
  ASSERT_TRUE(update->AwaitComputed().ok());
  ASSERT_TRUE(engine_->store().Erase({"t"}).ok());
  const absl::Status status = update->Commit();
  EXPECT_TRUE(absl::IsNotFound(status));
  EXPECT_THAT(status.ToString(), HasSubstr("another call replaced or deleted"));
}

TEST_F(RacingWritersTest, AStreamHoldsNoTurnUntilItCommits) {
  StartEngine();
  ASSERT_TRUE(StatusOf(Putting("t", Counting(0, 600))).ok());
  const std::byte* const address = AddressOf("t");
  const auto stream = Stream(Appending("t", Counting(1000, 100), "t"));
  ASSERT_TRUE(stream->AwaitComputed().ok());
  ASSERT_TRUE(StatusOf(Appending("t", {7}, "t")).ok());
  EXPECT_TRUE(stream->Commit().ok());
  EXPECT_EQ(Read("t"), Counting(0, 600) + Ids{7} + Counting(1000, 100));
  EXPECT_EQ(AddressOf("t"), address);
}

TEST_F(RacingWritersTest, AStreamIsAbortedOnlyIfItsClientHasSeenWhatWouldChange) {
  StartEngine();
  const auto race = [&](const std::string& returned) {
    EXPECT_TRUE(StatusOf(Putting("t", {1})).ok());
    const auto stream = Stream({"a = concat([t, rows]); b = " + returned + "; return a, b",
                                {{"rows", RowsOf({2})}},
                                {{"a", "t"}}});
    while (stream->AwaitPiece()) continue;
    EXPECT_TRUE(StatusOf(Appending("t", {3}, "t")).ok());
    return stream->Commit();
  };
  EXPECT_TRUE(absl::IsAborted(race("max(t)")));
  EXPECT_TRUE(absl::IsAborted(race("t[:, :0]")));
  EXPECT_THAT(Read("t"), ElementsAre(1, 3));
  EXPECT_TRUE(race("t[:0]").ok());
  EXPECT_THAT(Read("t"), ElementsAre(1, 3, 2));
}

// Each thread keeps an exact model of some names of its own. They all append to `log` and fork
// from it, so their versions share rows across threads, and they all fight over `contested`.
class StatePropertyTest : public RacingWritersTest {
 protected:
  struct Kept {
    Ids ids;
    // It is certainly there before the first time, and gone after the second.
    double may_expire = kNever;
    double has_expired = kNever;
  };
  struct Writer {
    explicit Writer(int index) : index(index), random(index), next_id((index + 1) << 24) {}

    bool OneIn(int count) { return random() % count == 0; }
    std::string AnyName() { return absl::StrCat("w", index, ".n", random() % 4); }
    // The sizes cross those at which a tensor leaves the slab, the heap and small pages.
    Ids NewRows(bool may_be_many = true) {
      const int64_t count = may_be_many && OneIn(8) ? 60 + random() % 200 : 1 + random() % 6;
      return Counting(std::exchange(next_id, next_id + count), count);
    }

    const int index;
    std::mt19937 random;
    int32_t next_id;
    std::map<std::string, Kept> kept;
    Ids logged;                  // its rows in `log`
    std::vector<Ids> seen_logs;  // the versions of `log` that it forked
    std::vector<std::pair<Tensor, Ids>> replies;
  };

  // Runs a request by any route, and sometimes cancels it at any moment.
  absl::Status Try(Writer& writer, Request request) {
    if (writer.OneIn(4)) request.device = "cuda";
    const bool streams = request.inputs.contains("rows") && writer.OneIn(3);
    const auto client = streams ? Stream(std::move(request)) : Start(std::move(request));
    std::jthread canceller;
    if (writer.OneIn(5)) {
      canceller = std::jthread([call = client->call, yields = writer.random() % 20] {
        for (size_t i = 0; i < yields; ++i) std::this_thread::yield();
        call->Cancel(absl::CancelledError());
      });
    }
    const absl::Status status = client->AwaitOutputs().status();
    EXPECT_TRUE(!absl::IsCancelled(status) || canceller.joinable());
    ++outcomes_[static_cast<size_t>(status.code())];
    return status;
  }

  // Tries to store `ids` under `target`, with a request that reads `source`, if that is not empty.
  void Derive(Writer& writer, const std::string& source, Request request, const Ids& ids) {
    const std::string target = request.store.begin()->second;
    const double ttl = writer.OneIn(6) ? 1e-3 * static_cast<double>(1 + writer.random() % 20) : 0;
    if (ttl > 0) request.ttl = absl::Seconds(ttl);
    const double start = Now();
    const absl::Status status = Try(writer, std::move(request));
    if (absl::IsCancelled(status)) return;
    if (absl::IsNotFound(status)) {
      EXPECT_GE(Now(), writer.kept.at(source).may_expire);
      writer.kept.erase(source);
      return;
    }
    ASSERT_EQ(status, absl::OkStatus());
    EXPECT_TRUE(source.empty() || start <= writer.kept.at(source).has_expired);
    writer.kept[target] = ttl > 0 ? Kept{ids, start + ttl, Now() + ttl} : Kept{ids};
  }

  void ChangeOwnName(Writer& writer) {
    const std::string source = writer.AnyName();
    const std::string target = writer.OneIn(3) ? writer.AnyName() : source;
    const Ids rows = writer.NewRows();
    if (!writer.kept.contains(source)) return Derive(writer, "", Putting(source, rows), rows);
    const Ids old = writer.kept.at(source).ids;
    Request request = Appending(source, rows, target);
    switch (writer.random() % 10) {
      case 0:
        EXPECT_TRUE(engine_->store().Erase({source}).ok());
        writer.kept.erase(source);
        return;
      case 1:
        request.program = "concat([t, rows + 0, t[i64([2**40])]])";
        EXPECT_FALSE(Try(writer, std::move(request)).ok());
        return;
      case 2:
      case 3: {
        const size_t count = old.size() - std::min<size_t>(old.size(), writer.OneIn(4) ? 300 : 2);
        request.program = absl::StrCat("t[:-", old.size() - count + (old.empty() ? 1 : 0), "]");
        request.inputs.erase("rows");
        return Derive(writer, source, std::move(request), {old.begin(), old.begin() + count});
      }
      case 4:
      case 5:
        request.program = "concat([t, rows + 0])";
        [[fallthrough]];
      default:
        return Derive(writer, source, std::move(request), old + rows);
    }
  }

  void AppendToLog(Writer& writer) {
    const Ids rows = writer.NewRows(/*may_be_many=*/false);
    const absl::Status status = Try(writer, Appending("log", rows, "log"));
    EXPECT_TRUE(status.ok() || absl::IsCancelled(status)) << status;
    if (status.ok()) writer.logged = writer.logged + rows;
  }

  void ForkLog(Writer& writer) {
    const std::string target = writer.AnyName();
    const Ids rows = writer.NewRows();
    const absl::Status status = Try(writer, Appending("log", rows, target));
    if (absl::IsCancelled(status)) return;
    ASSERT_EQ(status, absl::OkStatus());
    Ids seen = Read(target);
    seen.resize(seen.size() - rows.size());
    writer.kept[target] = {seen + rows};
    writer.seen_logs.push_back(std::move(seen));
  }

  void Contest(Writer& writer) {
    const uint32_t choice = writer.random() % 8;
    if (choice == 0) return engine_->store().Erase({"contested"}).IgnoreError();
    const absl::Status status =
        Try(writer, choice <= 2   ? Putting("contested", writer.NewRows())
                    : choice <= 4 ? Request{"contested[:-1]", {}, {{"result", "contested"}}}
                                  : Appending("contested", writer.NewRows(), "contested"));
    EXPECT_TRUE(status.ok() || absl::IsCancelled(status) || absl::IsNotFound(status)) << status;
    if (const auto reply = Start(Reading("contested"))->AwaitOutputs(); reply.ok()) {
      writer.replies.emplace_back(reply->at(0), IdsOf(reply->at(0)));
      EXPECT_THAT(writer.replies.back().second, testing::Each(testing::Ne(kTorn)));
    }
  }

  void Check(Writer& writer, const std::string& name) {
    const double start = Now();
    const auto reply = Start(Reading(name))->AwaitOutputs();
    const auto kept = writer.kept.find(name);
    if (!reply.ok()) {
      EXPECT_TRUE(absl::IsNotFound(reply.status())) << reply.status();
      EXPECT_TRUE(kept == writer.kept.end() || Now() >= kept->second.may_expire) << name;
      return;
    }
    ASSERT_TRUE(kept != writer.kept.end() && start <= kept->second.has_expired) << name;
    EXPECT_EQ(IdsOf(reply->at(0)), kept->second.ids) << name;
    if (writer.OneIn(4)) writer.replies.emplace_back(reply->at(0), kept->second.ids);
  }

  void Work(Writer& writer) {
    for (int step = 0; step < 400 && !HasFailure(); ++step) {
      const uint32_t choice = writer.random() % 20;
      if (choice < 12) ChangeOwnName(writer);
      if (choice >= 12 && choice < 16) AppendToLog(writer);
      if (choice == 16) ForkLog(writer);
      if (choice > 16) Contest(writer);
      Check(writer, writer.AnyName());
      if (writer.index == 0 && step % 10 == 0) engine_->Tidy();
      // A reply that its client is slow to read still has the rows of its own version.
      for (; writer.replies.size() > 2; writer.replies.erase(writer.replies.begin())) {
        EXPECT_EQ(IdsOf(writer.replies.front().first), writer.replies.front().second);
      }
    }
    for (const auto& [name, kept] : writer.kept) Check(writer, name);
    writer.replies.clear();
  }

  std::array<std::atomic<int>, 17> outcomes_ = {};  // by status code
};

// TearDown() checks that the budget returns to zero.
TEST_F(StatePropertyTest, AnyHistoryOnSeveralThreadsAgreesWithTheModel) {
  StartEngine(1);
  gpus_[0]->seconds = 1;
  ASSERT_TRUE(StatusOf(Putting("log", {0})).ok());
  std::vector<Writer> writers;
  writers.reserve(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(writers.capacity());
    for (int index = 0; index < 4; ++index) {
      threads.emplace_back([this, &writer = writers.emplace_back(index)] { Work(writer); });
    }
  }
  const Ids log = Read("log");
  size_t accounted = 1;
  for (const Writer& writer : writers) {
    Ids own;
    std::ranges::copy_if(log, std::back_inserter(own),
                         [&](int32_t id) { return id >> 24 == writer.index + 1; });
    EXPECT_EQ(own, writer.logged);
    accounted += own.size();
    for (const Ids& seen : writer.seen_logs) {
      EXPECT_TRUE(std::ranges::mismatch(seen, log).in1 == seen.end());
    }
  }
  EXPECT_EQ(accounted, log.size());
  const auto count = [&](absl::StatusCode code) { return +outcomes_[static_cast<size_t>(code)]; };
  EXPECT_GT(count(absl::StatusCode::kOk), 800);
  for (const absl::StatusCode code :
       {absl::StatusCode::kCancelled, absl::StatusCode::kNotFound, absl::StatusCode::kOutOfRange}) {
    EXPECT_GT(count(code), 0) << code;
  }
}

}  // namespace
}  // namespace halfpipe
