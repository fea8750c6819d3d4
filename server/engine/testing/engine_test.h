// An engine to test, and a client for its calls.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"
#include "server/engine/call.h"
#include "server/engine/testing/fake_gpu.h"
#include "server/memory/byte_size.h"

namespace halfpipe {

// Plays the adapter's part in one call.
class Client final : public Call::Observer, public std::enable_shared_from_this<Client> {
 public:
  Client(Engine& engine, const Caller& caller) : call(std::make_shared<Call>(engine, caller)) {}

  absl::Status AwaitComputed() {
    const MutexLock lock(mutex_);
    while (!status_) changed_.Wait(mutex_);
    return *status_;
  }

  // Empty if the call fails first.
  std::map<std::string, Tensor> AwaitRoom() {
    const MutexLock lock(mutex_);
    while (room_.empty() && !status_) changed_.Wait(mutex_);
    return std::exchange(room_, {});
  }

  // None once the call has failed or has no more.
  std::optional<Piece> AwaitPiece() {
    while (true) {
      MutexLock lock(mutex_);
      while (!status_ && !std::exchange(has_piece_, false)) changed_.Wait(mutex_);
      const bool is_over = status_.has_value();
      lock.Unlock();
      std::optional<Piece> piece = call->TakePiece();
      if (piece) OnPieceReady();  // more may follow without another event
      if (piece || is_over) return piece;
    }
  }

  absl::Status Commit() {
    while (true) {
      if (const std::optional<absl::Status> status = TryCommit()) return *status;
      HP_RETURN_IF_ERROR(AwaitComputed());
    }
  }

  absl::StatusOr<std::vector<Tensor>> AwaitOutputs() {
    while (true) {
      HP_RETURN_IF_ERROR(AwaitComputed());
      HP_ASSIGN_OR_RETURN(std::vector<Tensor> outputs, call->TakeOutputs());
      if (const std::optional<absl::Status> status = TryCommit()) {
        HP_RETURN_IF_ERROR(*status);
        return outputs;
      }
    }
  }

  const std::shared_ptr<Call> call;
  std::atomic<Call::Effect> effect = Call::Effect::kNone;

 private:
  // None if the call runs again.
  std::optional<absl::Status> TryCommit() {
    call->Commit(shared_from_this());
    const MutexLock lock(mutex_);
    while (!committed_ && !reruns_) changed_.Wait(mutex_);
    if (std::exchange(reruns_, false)) return std::nullopt;
    return committed_;
  }

  absl::Status OnPlanned(const std::vector<Call::Output>& /*outputs*/,
                         Call::Effect planned) override {
    effect = planned;
    return absl::OkStatus();
  }
  void OnAdmitted(const std::map<std::string, Tensor>& room) override {
    const MutexLock lock(mutex_);
    room_ = room;
    changed_.NotifyAll();
  }
  void OnPieceReady() override {
    const MutexLock lock(mutex_);
    has_piece_ = true;
    changed_.NotifyAll();
  }
  void OnComputed(const absl::Status& status) override {
    const MutexLock lock(mutex_);
    EXPECT_FALSE(status_.has_value()) << "a call ended twice";
    status_ = status;
    changed_.NotifyAll();
  }
  void OnCommitted(const absl::Status& status) override {
    const MutexLock lock(mutex_);
    committed_ = status;
    changed_.NotifyAll();
  }
  void OnRerun() override {
    const MutexLock lock(mutex_);
    status_.reset();
    reruns_ = true;
    changed_.NotifyAll();
  }

  Mutex mutex_;
  CondVar changed_;
  std::map<std::string, Tensor> room_ ABSL_GUARDED_BY(mutex_);
  bool has_piece_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> committed_ ABSL_GUARDED_BY(mutex_);
  bool reruns_ ABSL_GUARDED_BY(mutex_) = false;
};

class EngineTest : public testing::Test {
 protected:
  void StartEngine(int gpu_count = 0, bool gpu_only = false) {
    std::vector<std::unique_ptr<Device>> devices;
    devices.push_back(MakeCpuDevice(3));
    for (int index = 0; index < gpu_count; ++index) {
      auto gpu = std::make_unique<FakeGpu>(index);
      gpus_.push_back(gpu.get());
      devices.push_back(std::move(gpu));
    }
    engine_.emplace(std::move(devices),
                    Engine::Options{.memory_limit = 256 * kMiB,
                                    .dispatch = {.gpu_only = gpu_only},
                                    .on_fallback = [this](auto&&...) { ++fallbacks_; },
                                    .on_device_lost = [this](auto&&) { ++losses_; }});
  }

  // Every test also shows that all memory comes back.
  void TearDown() override {
    engine_->WaitUntilIdle();
    std::vector<std::string> names;
    engine_->store().snapshot().ForEachName("", [&](absl::string_view name) {
      names.emplace_back(name);
      return true;
    });
    ASSERT_TRUE(engine_->store().Erase({names.begin(), names.end()}).ok());
    EXPECT_EQ(engine_->budget().used_bytes(), 0);
  }

  std::shared_ptr<Client> Start(Request request, const Caller& caller = {}) {
    auto client = std::make_shared<Client>(*engine_, caller);
    client->call->Start(std::move(request), client);
    return client;
  }

  absl::Status StatusOf(Request request) {
    return Start(std::move(request))->AwaitOutputs().status();
  }

  std::vector<FakeGpu*> gpus_;
  std::atomic<int> fallbacks_ = 0;
  int losses_ = 0;
  std::optional<Engine> engine_;
};

}  // namespace halfpipe
