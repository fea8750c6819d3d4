// A call that waits for a compile, or for another call's upload, gives its worker back.
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/driver/kernel_loader.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

class WaitingTest : public ::testing::Test {
 protected:
  WaitingTest() { Open(/*compile_threads=*/1); }
  ~WaitingTest() override { Release(); }

  void Open(int compile_threads) {
    Driver driver = fake::FakeDriver();
    driver.nvrtcCompileProgram = [](auto... arguments) {
      ++compiles;
      held.wait(true);
      return refuses ? NVRTC_ERROR_COMPILATION
                     : fake::FakeDriver().nvrtcCompileProgram(arguments...);
    };
    driver.cuMemcpyHtoDAsync = [](auto... arguments) {
      if (during_upload) std::exchange(during_upload, nullptr)();
      return fake::FakeDriver().cuMemcpyHtoDAsync(arguments...);
    };
    gpu_ = OpenGpuDevice(driver, 1, std::make_shared<Compiler>(driver, kMiB),
                         {.compile_threads = compile_threads})
               .value();
    compiles = 0;
  }

  static void Release() {
    held = false;
    held.notify_all();
  }

  static absl::Status Finish(Execution& execution) {
    while (execution.RunTile(0) != TileResult::kFinished) {
    }
    return execution.status();
  }

  static inline std::atomic<int> compiles = 0;
  static inline std::atomic<bool> held = false;
  static inline std::atomic<bool> refuses = false;
  static inline std::function<void()> during_upload;

  std::unique_ptr<Device> gpu_;
  const NamedTensors inputs_ = {{"x", RandomIntegers({kF32, {64}}, 1)}};
};

TEST_F(WaitingTest, OneWorkerRunsAWarmCallAndACancelDuringACompile) {
  ASSERT_EQ(DifferenceOn(*gpu_, "x * 2", inputs_), "");
  held = true;
  std::deque<Execution> cold;
  for (int i = 0; i < 8; ++i) {
    cold.emplace_back(*gpu_, JobFor("x + 1", inputs_, {}, Delivery::kKeep), Execution::Events{});
    for (int turn = 0; turn < 3; ++turn) ASSERT_EQ(cold.back().RunTile(0), TileResult::kRan);
  }
  EXPECT_EQ(DifferenceOn(*gpu_, "x * 2", inputs_), "");
  cold.front().Cancel(absl::CancelledError());
  EXPECT_EQ(Finish(cold.front()), absl::CancelledError());
  cold.pop_front();

  Release();
  for (Execution& execution : cold) {
    ASSERT_EQ(Finish(execution), absl::OkStatus());
    EXPECT_EQ(execution.result(0).Host().value().ValueAt(5), inputs_.at("x").ValueAt(5) + 1);
  }
  EXPECT_EQ(compiles, 2);
}

TEST_F(WaitingTest, ACancelledProgramCompilesNoMoreKernels) {
  held = true;
  {
    Execution execution(*gpu_, JobFor("v, i = topk(x * 2, 3)", inputs_), {});
    while (compiles == 0) ASSERT_EQ(execution.RunTile(0), TileResult::kRan);
    execution.Cancel(absl::CancelledError());
    EXPECT_EQ(Finish(execution), absl::CancelledError());
  }
  Release();
  gpu_.reset();
  EXPECT_EQ(compiles, 1);
}

// Its outputs differ in shape, so each has a kernel of its own.
constexpr const char* kFourKernels =
    "a = x + 1; b = x[:9] * 2; c = -x[:8]; d = abs(x[:7]); return a, b, c, d";

TEST_F(WaitingTest, APlansKernelsCompileSideBySide) {
  Open(/*compile_threads=*/3);
  held = true;
  Execution execution(*gpu_, JobFor(kFourKernels, inputs_, {}, Delivery::kKeep), {});
  while (compiles < 3) ASSERT_EQ(execution.RunTile(0), TileResult::kRan);
  Release();
  EXPECT_EQ(Finish(execution), absl::OkStatus());
  EXPECT_EQ(compiles, 4);
}

TEST_F(WaitingTest, AProgramOfManyKernelsLetsAnotherCompileInBetween) {
  held = true;
  Execution many(*gpu_, JobFor(kFourKernels, inputs_, {}, Delivery::kKeep), {});
  Execution one(*gpu_, JobFor("x * x", inputs_, {}, Delivery::kKeep), {});
  for (Execution* execution : {&many, &one}) {
    for (int turn = 0; turn < 5; ++turn) ASSERT_EQ(execution->RunTile(0), TileResult::kRan);
  }
  Release();
  EXPECT_EQ(Finish(one), absl::OkStatus());
  EXPECT_EQ(compiles, 2);
  EXPECT_EQ(Finish(many), absl::OkStatus());
}

TEST_F(WaitingTest, AFailedCompileFailsItsCallAndIsTriedAgain) {
  refuses = true;
  EXPECT_TRUE(absl::IsInternal(RunToEnd(*gpu_, JobFor("x * 2", inputs_)).status()));
  refuses = false;
  EXPECT_EQ(DifferenceOn(*gpu_, "x * 2", inputs_), "");
}

TEST_F(WaitingTest, FirstCallsShareOneUploadOfAResidentTensor) {
  ASSERT_EQ(DifferenceOn(*gpu_, "x * 2", inputs_), "");
  const Job job = JobFor("w * 2", {}, {{"w", TensorHandle(inputs_.at("x"))}}, Delivery::kKeep);
  Execution first(*gpu_, job, {});
  Execution second(*gpu_, job, {});
  during_upload = [&] {
    for (int turn = 0; turn < 5; ++turn) EXPECT_EQ(second.RunTile(1), TileResult::kRan);
  };
  fake::SetFaults({});
  ASSERT_EQ(Finish(first), absl::OkStatus());
  ASSERT_EQ(Finish(second), absl::OkStatus());
  EXPECT_FALSE(during_upload);
  EXPECT_EQ(fake::GetCounts().uploaded_bytes, 64 * 4);
  EXPECT_EQ(second.result(0).Host().value().ValueAt(5), inputs_.at("x").ValueAt(5) * 2);
}

TEST(KernelLoaderTest, SharesALoadAndDropsOneThatNobodyWants) {
  std::atomic<bool> held = true;
  std::vector<std::string> loaded;
  KernelLoader loader(1, [&](const std::string& source) {
    held.wait(true);
    loaded.push_back(source);
    return absl::OkStatus();
  });
  const auto first = loader.Start("first");
  EXPECT_EQ(loader.Start("first"), first);
  loader.Start("unwanted");
  const auto last = loader.Start("last");
  held = false;
  held.notify_all();
  EXPECT_EQ(last->done.get(), absl::OkStatus());
  EXPECT_EQ(loaded, (std::vector<std::string>{"first", "last"}));
}

}  // namespace
}  // namespace halfpipe::cuda
