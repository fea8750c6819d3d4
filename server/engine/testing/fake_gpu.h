// A stand-in for a GPU. It computes on the CPU and keeps its results as device copies, and a test
// sets its estimates and failures.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

class FakeGpu final : public Device {
 public:
  explicit FakeGpu(int index) : description_{"cuda:" + std::to_string(index), "fake", 2} {}

  const Description& description() const override { return description_; }

  absl::Status health() const override {
    return lost ? absl::UnavailableError("an illegal address") : absl::OkStatus();
  }

  Estimate EstimateJob(const Job& job) const override {
    return {seconds, cpu_->EstimateJob(job).host_bytes};
  }

  void NotePassedOver(const Job& /*job*/) override { ++times_passed_over; }

  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    if (out_of_memory) return absl::ResourceExhaustedError("the GPU is out of memory");
    if (refuses) return absl::InternalError("no such kernel");
    HP_ASSIGN_OR_RETURN(std::unique_ptr<Runner> runner, cpu_->Prepare(job));
    return std::make_unique<FakeRunner>(*this, std::move(runner));
  }

  std::atomic<double> seconds = 0;  // that it expects any job to take
  std::atomic<bool> out_of_memory = false;
  std::atomic<bool> refuses = false;
  std::atomic<bool> lost = false;
  std::atomic<bool> paused = false;  // tiles begin, but do not end
  std::atomic<int> tiles_run = 0;
  std::atomic<int> times_passed_over = 0;

 private:
  class Copy final : public DeviceCopy {
   public:
    Copy(const FakeGpu& gpu, Tensor elements) : gpu_(gpu), elements_(std::move(elements)) {}

    absl::Status Download(std::byte* to, int64_t bytes) const override {
      if (gpu_.lost) return absl::DataLossError("the GPU is lost");
      std::copy_n(elements_.data(), bytes, to);
      return absl::OkStatus();
    }

   private:
    const FakeGpu& gpu_;
    const Tensor elements_;
  };

  class FakeRunner final : public Runner {
   public:
    FakeRunner(FakeGpu& gpu, std::unique_ptr<Runner> cpu) : gpu_(gpu), cpu_(std::move(cpu)) {}

    absl::StatusOr<Readiness> GetReady() override { return cpu_->GetReady(); }
    absl::StatusOr<Banding> BeginStage(int stage) override { return cpu_->BeginStage(stage); }
    absl::Status BeginBand(const Band& band) override { return cpu_->BeginBand(band); }
    int64_t TileCount(const Band& band, int pass) const override {
      return cpu_->TileCount(band, pass);
    }

    absl::Status RunTile(const Band& band, int pass, int64_t tile, int worker) override {
      ++gpu_.tiles_run;
      while (gpu_.paused) std::this_thread::yield();
      HP_RETURN_IF_ERROR(gpu_.health());
      return cpu_->RunTile(band, pass, tile, worker);
    }

    absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first, int64_t count,
                                 int worker) override {
      return cpu_->Fetch(band, buffer, first, count, worker);
    }

    absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) override {
      HP_ASSIGN_OR_RETURN(const TensorHandle kept, cpu_->Keep(output));
      HP_ASSIGN_OR_RETURN(Tensor elements, kept.Host());
      auto copy = std::make_shared<Copy>(gpu_, std::move(elements));
      return TensorHandle(kept.type(),
                          std::make_shared<Storage>(&gpu_, std::move(copy), kept.type().bytes()));
    }

   private:
    FakeGpu& gpu_;
    const std::unique_ptr<Runner> cpu_;
  };

  const Description description_;
  const std::unique_ptr<Device> cpu_ = MakeCpuDevice(description_.parallelism);
};

}  // namespace halfpipe
