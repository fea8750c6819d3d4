#include "server/engine/call.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/tensor/content_name.h"
#include "server/engine/testing/engine_test.h"
#include "server/memory/byte_size.h"

namespace halfpipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// 4 GiB, far more than the memory limit.
const char* const kHugeOutput = "f32(arange(32768))[:, None] + f32(arange(32768))";
const char* const kManyBands = "f32(arange(4096))[:, None] * 2048 + f32(arange(2048))";

Tensor Filled(int64_t count, float value) {
  Tensor tensor = *Tensor::Allocate({DType::kF32, {count}});
  std::ranges::fill(tensor.mutable_view<float>(), value);
  return tensor;
}

std::vector<float> Floats(const Tensor& tensor) {
  return {tensor.view<float>().begin(), tensor.view<float>().end()};
}

class CallTest : public EngineTest {
 protected:
  std::vector<float> ValuesOf(Request request) {
    const auto outputs = Start(std::move(request))->AwaitOutputs();
    EXPECT_TRUE(outputs.ok()) << outputs.status();
    return outputs.ok() ? Floats(outputs->at(0)) : std::vector<float>();
  }

  absl::StatusOr<Explanation> Explain(Request request) {
    const auto promise = std::make_shared<std::promise<absl::StatusOr<Explanation>>>();
    auto result = promise->get_future();
    engine_->Explain({}, std::move(request), absl::OkStatus,
                     [promise](auto explanation) { promise->set_value(std::move(explanation)); });
    return result.get();
  }

  std::string DeviceOf(Request request) {
    const auto client = Start(std::move(request));
    EXPECT_TRUE(client->AwaitOutputs().ok());
    return client->call->stats().device;
  }

  // Checks that the pieces count up from 0, and returns how many elements there were.
  static int64_t CountPieces(Client& client) {
    int64_t count = 0;
    while (const std::optional<Piece> piece = client.AwaitPiece()) {
      EXPECT_EQ(piece->offset, count);
      count += piece->elements.elements();
      EXPECT_EQ(piece->elements.view<float>().back(), static_cast<float>(count - 1));
    }
    return count;
  }
};

TEST_F(CallTest, StoresOnlyAtCommit) {
  StartEngine();
  const Request request{"y = x + 1", {{"x", Filled(2, 1)}}, {{"y", "w"}}};
  const auto cancelled = Start(request);
  ASSERT_TRUE(cancelled->AwaitComputed().ok());
  cancelled->call->Cancel(absl::CancelledError());
  EXPECT_TRUE(absl::IsCancelled(cancelled->Commit()));
  EXPECT_TRUE(absl::IsNotFound(StatusOf({"w"})));
  EXPECT_TRUE(StatusOf(request).ok());
  EXPECT_THAT(ValuesOf({"w * 2"}), ElementsAre(4, 4));
}

TEST_F(CallTest, TwoNamesForOneTensorCostOneCopy) {
  StartEngine();
  ASSERT_TRUE(StatusOf({"x", {{"x", Filled(kMiB, 1)}}, {{"result", "a"}}}).ok());
  ASSERT_TRUE(StatusOf({"reshape(a, [2, -1])", {}, {{"result", "b"}}}).ok());
  ASSERT_TRUE(engine_->store().Erase({"a"}).ok());
  engine_->WaitUntilIdle();
  EXPECT_EQ(engine_->budget().used_bytes(),
            4 * kMiB + ResidentTensor::OverheadBytes("b", {DType::kF32, {2, kMiB / 2}}));
}

TEST_F(CallTest, AnUpdateChangesATypeOnlyByACast) {
  StartEngine();
  ASSERT_TRUE(StatusOf({"f16([1])", {}, {{"result", "w"}}}).ok());
  for (const Request& widening :
       {Request{"concat([w, f32([2])])", {}, {{"result", "w"}}},
        Request{"f32(w) + 1", {}, {{"result", "w"}}},
        Request{"v * f32(2)", {{"v", ResidentName{"w"}}}, {{"result", "w"}}}}) {
    EXPECT_THAT(StatusOf(widening).ToString(),
                testing::AllOf(HasSubstr("INVALID_ARGUMENT"), HasSubstr("f16("), HasSubstr("f32")));
  }
  EXPECT_EQ(engine_->store().snapshot().Find("w"), (TensorType{DType::kF16, {1}}));
  EXPECT_TRUE(StatusOf({"f32(w + 1)", {}, {{"result", "w"}}}).ok());
  EXPECT_THAT(ValuesOf({"w"}), ElementsAre(2));
  // A call that does not read the tensor may put anything in its place.
  EXPECT_TRUE(StatusOf({"arange(3)", {}, {{"result", "w"}}}).ok());
}

TEST_F(CallTest, TellsItsAdapterWhetherItIsSafeToRepeat) {
  StartEngine();
  const auto effect_of = [&](Request request) {
    const auto client = Start(std::move(request));
    EXPECT_TRUE(client->AwaitOutputs().ok());
    return client->effect.load();
  };
  EXPECT_EQ(effect_of({"f32([1])", {}, {{"result", "w"}}}), Call::Effect::kStore);
  EXPECT_EQ(effect_of({"w + 1"}), Call::Effect::kNone);
  EXPECT_EQ(effect_of({"w + 1", {}, {{"result", "v"}}}), Call::Effect::kStore);
  EXPECT_EQ(effect_of({"w + 1", {}, {{"result", "w"}}}), Call::Effect::kUpdate);
}

TEST_F(CallTest, ReservesFromTheShapesBeforeAnyElement) {
  StartEngine();
  const auto client = Start({"x", {{"x", TensorType{DType::kF32, {kGiB}}}}, {{"result", "w"}}});
  EXPECT_TRUE(client->AwaitRoom().empty());
  EXPECT_THAT(std::string(client->AwaitComputed().message()), HasSubstr("--memory_limit"));
}

TEST_F(CallTest, CompilingCountsAgainstTheBudget) {
  StartEngine();
  const auto held = engine_->budget().Reserve(254 * kMiB, "");
  const Request request{"y = x\nfor i in range(20000):\n    y = y * y\nreturn y",
                        {{"x", Filled(1, 1)}}};
  for (const absl::Status& status : {StatusOf(request), Explain(request).status()}) {
    EXPECT_THAT(status.ToString(), HasSubstr("RESOURCE_EXHAUSTED: compiling the program"));
  }
}

TEST_F(CallTest, TheFirstRowsLeaveBeforeTheLastArrive) {
  StartEngine();
  constexpr int64_t kCount = 8 * kMiB;
  const auto client = Start({.program = "x + 1",
                             .inputs = {{"x", TensorType{DType::kF32, {kCount}}}},
                             .delivery = Delivery::kStream});
  std::ranges::fill(client->AwaitRoom().at("x").mutable_view<float>(), 1.0F);
  client->call->InputArrived("x", kCount / 2);
  int64_t count = client->AwaitPiece()->elements.elements();
  client->call->InputArrived("x", kCount);
  while (const auto piece = client->AwaitPiece()) count += piece->elements.elements();
  EXPECT_EQ(count, kCount);
  EXPECT_TRUE(client->Commit().ok());
}

TEST_F(CallTest, StalledReadersHoldUpNobody) {
  StartEngine();
  std::vector<std::shared_ptr<Client>> stalled(5);
  for (auto& client : stalled) {
    client = Start({.program = kHugeOutput, .delivery = Delivery::kStream});
    ASSERT_TRUE(client->AwaitPiece());
  }
  EXPECT_THAT(ValuesOf({"f32([1]) + 1"}), ElementsAre(2));
  for (const auto& client : stalled) {
    client->call->Cancel(absl::CancelledError());
    EXPECT_TRUE(absl::IsCancelled(client->AwaitComputed()));
  }
}

TEST_F(CallTest, ACallWhoseDeadlineHasPassedNeverStarts) {
  StartEngine(1);
  const Request request{.program = "x + 1", .inputs = {{"x", Filled(2, 1)}}, .device = "cuda"};
  ASSERT_TRUE(StatusOf(request).ok());  // so that the plan is cached
  const int tiles = gpus_[0]->tiles_run;
  EXPECT_TRUE(absl::IsDeadlineExceeded(Start(request, {.deadline = Now()})->AwaitComputed()));
  EXPECT_EQ(gpus_[0]->tiles_run, tiles);
}

TEST_F(CallTest, VerifiesContentNames) {
  StartEngine();
  const Tensor twos = Filled(300'000, 2);
  const std::string name = ContentName(twos);
  EXPECT_TRUE(absl::IsInvalidArgument(StatusOf({"x + 1", {{"x", twos}}, {{"result", name}}})));
  EXPECT_EQ(engine_->store().size(), 0);
  EXPECT_TRUE(StatusOf({"x + 1", {{"x", Filled(300'000, 1)}}, {{"result", name}}}).ok());

  // No kernel waits for an input that is only stored, so the check itself must.
  const auto upload = Start({"f32([0])", {{"x", twos.type()}}, {{"x", name}}});
  std::memcpy(upload->AwaitRoom().at("x").mutable_data(), twos.data(), twos.bytes());
  for (const int64_t arrived : {1000, 200'000, 300'000}) upload->call->InputArrived("x", arrived);
  EXPECT_TRUE(upload->AwaitOutputs().ok());
}

TEST_F(CallTest, ExplainCountsTheInputsAndOutputs) {
  StartEngine();
  const auto explanation = Explain({"x * 2", {{"x", TensorType{DType::kF16, {kGiB}}}}});
  ASSERT_TRUE(explanation.ok());
  EXPECT_GE(explanation->peak_memory_bytes, 4 * kGiB);
  EXPECT_LT(explanation->peak_memory_bytes, 4 * kGiB + 16 * kMiB);
}

TEST_F(CallTest, PlacesACallWhereItFinishesFirstUnlessItInsists) {
  StartEngine(2);
  Request request{"x + 1", {{"x", Filled(2, 1)}}};
  gpus_[0]->seconds = gpus_[1]->seconds = 1;
  EXPECT_EQ(DeviceOf(request), "cpu");
  gpus_[1]->seconds = 0;
  EXPECT_EQ(DeviceOf(request), "cuda:1");
  request.device = "cuda:0";
  EXPECT_EQ(DeviceOf(request), "cuda:0");
  request.device = "cuda:2";
  EXPECT_TRUE(absl::IsFailedPrecondition(StatusOf(request)));
}

TEST_F(CallTest, OnlyAGpuThatLostThePlacementIsToldThatItWasPassedOver) {
  StartEngine(2);
  const auto times_passed_over = [&] {
    return std::vector<int>{gpus_[0]->times_passed_over, gpus_[1]->times_passed_over};
  };
  Request request{"x + 1", {{"x", Filled(2, 1)}}};
  gpus_[0]->seconds = gpus_[1]->seconds = 1;
  ASSERT_EQ(DeviceOf(request), "cpu");
  EXPECT_THAT(times_passed_over(), ElementsAre(1, 1));
  gpus_[1]->seconds = 0;
  ASSERT_EQ(DeviceOf(request), "cuda:1");
  EXPECT_THAT(times_passed_over(), ElementsAre(2, 1));
  // A GPU that the request rules out was never a candidate.
  request.device = "cuda:0";
  ASSERT_EQ(DeviceOf(request), "cuda:0");
  EXPECT_THAT(times_passed_over(), ElementsAre(2, 1));
}

TEST_F(CallTest, GpusShareTheLoad) {
  StartEngine(2, /*gpu_only=*/true);
  gpus_[0]->seconds = gpus_[1]->seconds = 1;
  gpus_[0]->paused = true;
  const Request request{"x + 1", {{"x", Filled(2, 1)}}};
  const auto first = Start(request);
  while (gpus_[0]->tiles_run == 0) std::this_thread::yield();
  EXPECT_EQ(DeviceOf(request), "cuda:1");
  gpus_[0]->paused = false;
  EXPECT_TRUE(first->AwaitOutputs().ok());
}

TEST_F(CallTest, AGpuOutOfMemoryLeavesTheCallToTheCpu) {
  StartEngine(1);
  gpus_[0]->out_of_memory = true;
  Request request{.program = kManyBands, .delivery = Delivery::kStream};
  const auto client = Start(request);
  EXPECT_EQ(CountPieces(*client), 4096 * 2048);
  EXPECT_TRUE(client->Commit().ok());
  EXPECT_EQ(client->call->stats().device, "cpu");
  request.device = "cuda";
  EXPECT_TRUE(absl::IsResourceExhausted(StatusOf(request)));
  EXPECT_EQ(fallbacks_, 1);
}

TEST_F(CallTest, OnlyAGpusOwnFailureIsTriedAgain) {
  StartEngine(1);
  EXPECT_TRUE(absl::IsOutOfRange(StatusOf({"x[i32(x)]", {{"x", Filled(2, 7)}}})));
  EXPECT_EQ(fallbacks_, 0);
  gpus_[0]->refuses = true;
  EXPECT_EQ(DeviceOf({"x + 1", {{"x", Filled(2, 1)}}}), "cpu");
  EXPECT_EQ(fallbacks_, 1);
}

TEST_F(CallTest, ALostGpuRerunsOnlyWhatHasSentNothing) {
  StartEngine(1, /*gpu_only=*/true);
  const auto sending = Start({.program = kHugeOutput, .delivery = Delivery::kStream});
  ASSERT_TRUE(sending->AwaitPiece());
  const auto waiting = Start({"x + 1", {{"x", TensorType{DType::kF32, {3}}}}});
  std::ranges::fill(waiting->AwaitRoom().at("x").mutable_view<float>(), 1.0F);

  gpus_[0]->lost = true;
  waiting->call->InputArrived("x", 3);
  EXPECT_THAT(Floats(waiting->AwaitOutputs()->at(0)), ElementsAre(2, 2, 2));
  while (sending->AwaitPiece()) continue;
  EXPECT_TRUE(absl::IsUnavailable(sending->AwaitComputed()));
  EXPECT_EQ(fallbacks_, 1);
  EXPECT_TRUE(absl::IsUnavailable(engine_->dispatcher().health()));
  EXPECT_TRUE(absl::IsUnavailable(StatusOf({"f32([1]) + 1"})));
}

TEST_F(CallTest, EachLostGpuIsReportedOnce) {
  StartEngine(2);
  engine_->Tidy();
  gpus_[1]->lost = true;
  engine_->Tidy();
  engine_->Tidy();
  EXPECT_EQ(losses_, 1);
}

TEST_F(CallTest, AResultWithNoTtlOutlivesItsGpu) {
  StartEngine(1);
  for (const int64_t count : {int64_t{2}, kMiB}) {
    const std::string name = absl::StrCat("w", count);
    ASSERT_EQ(DeviceOf({"x + 1", {{"x", Filled(count, 1)}}, {{"result", name}}, {}, "cuda"}),
              "cuda:0");
  }
  gpus_[0]->lost = true;
  EXPECT_THAT(ValuesOf({"w2"}), ElementsAre(2, 2));
  EXPECT_THAT(ValuesOf({"sum(w1048576)"}), ElementsAre(2 * kMiB));
}

TEST_F(CallTest, AResultThatLivedOnlyOnALostGpuIsDataLoss) {
  StartEngine(1);
  const Request store{"x + 1", {{"x", Filled(2, 1)}}, {{"result", "w"}}, absl::Hours(1)};
  ASSERT_EQ(DeviceOf(store), "cuda:0");
  gpus_[0]->lost = true;
  for (const char* program : {"w", "w + 1"}) {
    const absl::Status status = StatusOf({program});
    EXPECT_TRUE(absl::IsDataLoss(status)) << status;
    EXPECT_THAT(std::string(status.message()), HasSubstr("'w'"));
  }
  EXPECT_TRUE(engine_->dispatcher().health().ok());
  EXPECT_EQ(DeviceOf(store), "cpu");
  EXPECT_THAT(ValuesOf({"w"}), ElementsAre(2, 2));
}

TEST_F(CallTest, RacingCancelsDeadlinesAndFaultsNeverGiveAWrongAnswer) {
  StartEngine(2);
  std::atomic<int> answers = 0;
  const auto work = [&](uint64_t client) {
    std::mt19937 random(client);
    for (int i = 0; i < 150; ++i) {
      if (client == 0) gpus_[0]->out_of_memory = i % 10 < 3;
      if (client == 1 && i == 100) gpus_[1]->lost = true;
      const int64_t count = int64_t{1} << (random() % 16);
      const bool is_hurried = random() % 4 == 0;
      const bool is_cancelled = random() % 4 == 0;
      const auto call = Start({"x * 2", {{"x", Filled(count, static_cast<float>(i))}}},
                              {client, 0, is_hurried ? Now() + 1e-4 : kNever});
      if (is_cancelled) call->call->Cancel(absl::CancelledError());
      const auto outputs = call->AwaitOutputs();
      ASSERT_TRUE(outputs.ok() || is_hurried || is_cancelled) << outputs.status();
      if (!outputs.ok()) continue;
      ASSERT_EQ(Floats(outputs->at(0)), std::vector<float>(count, 2.0F * i));
      ++answers;
    }
  };
  std::vector<std::thread> threads(4);
  for (size_t client = 0; client < threads.size(); ++client)
    threads[client] = std::thread(work, client);
  for (std::thread& thread : threads) thread.join();
  EXPECT_GT(answers, 300);
}

}  // namespace
}  // namespace halfpipe

// A Status drops its references inside Debian's Abseil, where ThreadSanitizer cannot see it.
extern "C" const char* __tsan_default_suppressions() { return "race:absl::*Status::Unref"; }
