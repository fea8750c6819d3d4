// Times programs on cuda:0 with resident inputs and outputs, and with no server in the way.
//
//   gpu-timer --off=none/timing/all 'x @ w.T with x=f16[64, 4096]; w=f16[4096, 4096]' ...
//
// It prints the medians of each case, and how far each variant's results are from the first's.
// With --driven it answers commands instead, each with one line of JSON, for benchmark.py:
//
//   open INDEX   makes that case's inputs, and prints a sample of each output
//   time COUNT   prints the times of so many runs
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "bench/gpu/timer_case.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/gpu_device.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/event_timer.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/cuda/tuning_without.h"

ABSL_FLAG(std::string, cases, "", "A file of more cases, one a line. # starts a comment line.");
ABSL_FLAG(std::string, off, "none",
          "The variants to time in turn, separated by /. Each lists, with commas, what it switches "
          "off: none, graphs, timing (so that a product's own kernel always serves), the names of "
          "fast paths, or all of those paths.");
ABSL_FLAG(int, repeats, 30, "Timed runs of each variant.");
ABSL_FLAG(bool, cold, true, "Empty L2 before each timed run, which also hides the first launch.");
ABSL_FLAG(std::string, kernel_cache, "", "A folder that keeps compiled kernels.");
ABSL_FLAG(bool, cpu, false, "Use one CPU thread and the host's clock, not cuda:0 and its events.");
ABSL_FLAG(int, cohort, 0, "Also time so many calls of each case: in turn, and as one cohort.");
ABSL_FLAG(bool, driven, false, "Take commands from standard input, for the first variant.");

namespace halfpipe::cuda {
namespace {

using absl::GetFlag;

// Reads 1 GiB of zeros. That leaves no operand in L2, and no dirty line to write back. It also
// keeps the GPU busy while the host queues the work behind it.
class CacheFlusher {
 public:
  static absl::StatusOr<CacheFlusher> Create(Gpu& gpu) {
    const std::string source = absl::StrCat(
        "struct alignas(16) Pair { long long a, b; };\n"
        "extern \"C\" __global__ void ",
        kKernelName,
        "(Pair* zeros) {\n"
        "  const Pair pair = zeros[blockIdx.x * blockDim.x + threadIdx.x];\n"
        "  if (pair.a != pair.b) zeros->a = 0;  // Never, but the load must stay.\n"
        "}\n");
    CacheFlusher flusher;
    HP_ASSIGN_OR_RETURN(flusher.kernel_, gpu.KernelFor(source));
    HP_ASSIGN_OR_RETURN(flusher.zeros_, gpu.context().Allocate(kBytes));
    HP_RETURN_IF_ERROR(
        gpu.WithStream([&](Stream& stream) { return stream.Clear(flusher.zeros_); }));
    return flusher;
  }

  absl::Status Enqueue(const Driver& driver, CUstream stream) const {
    constexpr int kThreads = 256;
    Word address = zeros_.address();
    std::array<void*, 1> parameters = {&address};
    return ToStatus(driver,
                    driver.cuLaunchKernel(kernel_->function(), kBytes / 16 / kThreads, 1, 1,
                                          kThreads, 1, 1, 0, stream, parameters.data(), nullptr),
                    "emptying L2");
  }

 private:
  static constexpr int64_t kBytes = 1024 * kMiB;

  std::shared_ptr<const Kernel> kernel_;
  DeviceMemory zeros_;
};

struct Times {
  // By CUDA events: from the first kernel to the last.
  std::vector<double> device_ms;
  // By the host's clock: whole calls, with L2 left as it was.
  std::vector<double> call_ms;
  // How often a call queues kernels and waits for them.
  int waits = 0;
};

// The devices of all variants. They share one context and one compiler.
class Bench {
 public:
  absl::Status Open(const std::vector<std::string>& variants, const std::vector<TimerCase>& cases) {
    std::vector<Tuning> tunings;
    for (const std::string& variant : variants) {
      HP_ASSIGN_OR_RETURN(tunings.emplace_back(), TuningWithout(variant));
      if (GetFlag(FLAGS_cpu)) devices_.push_back(MakeCpuDevice(1));
    }
    if (GetFlag(FLAGS_cpu)) return absl::OkStatus();

    HP_ASSIGN_OR_RETURN(const Driver driver, LoadSystemDriver());
    Tuning own;
    own.compile_threads = std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
    const auto compiler = std::make_shared<Compiler>(driver, own.kernel_cache_bytes,
                                                     KernelFolder(GetFlag(FLAGS_kernel_cache)));
    HP_ASSIGN_OR_RETURN(gpu_, Gpu::Open(driver, 0, compiler, own));
    HP_ASSIGN_OR_RETURN(flusher_, CacheFlusher::Create(*gpu_));
    const Driver timed = WithEventTimer(driver, [this](CUstream stream) {
      ++waits_;
      if (std::exchange(must_flush_, false)) {
        flushed_.Update(flusher_.Enqueue(gpu_->context().driver(), stream));
      }
    });
    for (const Tuning& tuning : tunings) {
      HP_ASSIGN_OR_RETURN(devices_.emplace_back(), OpenGpuDevice(timed, 0, compiler, tuning));
    }
    CompileSideBySide(tunings, cases);
    return absl::OkStatus();
  }

  Device& device(size_t variant) const { return *devices_[variant]; }

  // Adds `count` runs to `times`.
  absl::Status Time(Device& device, const Job& job, int count, Times& times) {
    for (int i = 0; i < count; ++i) {
      waits_ = 0;
      const auto start = std::chrono::steady_clock::now();
      HP_RETURN_IF_ERROR(RunAndKeepAll(device, job).status());
      const std::chrono::duration<double, std::milli> call =
          std::chrono::steady_clock::now() - start;
      times.call_ms.push_back(call.count());
      times.waits = waits_;
      if (gpu_ == nullptr) {
        times.device_ms.push_back(call.count());
        continue;
      }
      HP_RETURN_IF_ERROR(TakeTimedSeconds().status());
      must_flush_ = GetFlag(FLAGS_cold);
      HP_RETURN_IF_ERROR(RunAndKeepAll(device, job).status());
      HP_ASSIGN_OR_RETURN(const double seconds, TakeTimedSeconds());
      times.device_ms.push_back(seconds * 1e3);
    }
    return flushed_;
  }

  // The time of `work` by the host's clock.
  absl::StatusOr<double> Milliseconds(absl::FunctionRef<absl::Status()> work) const {
    const auto start = std::chrono::steady_clock::now();
    HP_RETURN_IF_ERROR(work());
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (gpu_ != nullptr) HP_RETURN_IF_ERROR(TakeTimedSeconds().status());
    return time.count();
  }

 private:
  // A kernel that does not compile is left for its own case to report.
  void CompileSideBySide(const std::vector<Tuning>& tunings, const std::vector<TimerCase>& cases) {
    std::vector<std::shared_ptr<const KernelLoader::Request>> requests;
    for (const TimerCase& timed : cases) {
      for (const Plan* plan : timed.plans()) {
        for (const Tuning& tuning : tunings) {
          const auto lowered = Lower(*plan, gpu_->fast_paths().Without(tuning.switched_off));
          for (const std::string& source : lowered->sources) {
            if (auto request = gpu_->StartLoading(source)) requests.push_back(std::move(request));
          }
        }
      }
    }
    for (const auto& request : requests) request->done.wait();
  }

  std::shared_ptr<Gpu> gpu_;  // null on the CPU
  CacheFlusher flusher_;
  std::vector<std::unique_ptr<Device>> devices_;
  bool must_flush_ = false;
  absl::Status flushed_;
  int waits_ = 0;
};

// A case on one device.
struct Contender {
  Job job;
  std::vector<Sample> samples;  // by output
  Times times;
};

// The samples are of a repeated call, since that is what is timed.
absl::StatusOr<Contender> WarmUp(const TimerCase& timed, Device& device) {
  constexpr int kWarmUps = 4;
  Contender contender;
  HP_ASSIGN_OR_RETURN(contender.job, timed.MakeResident(device));
  for (int i = 0; i < kWarmUps; ++i) {
    HP_RETURN_IF_ERROR(RunAndKeepAll(device, contender.job).status());
  }
  HP_ASSIGN_OR_RETURN(const auto outputs, RunAndKeepAll(device, contender.job));
  for (const TensorHandle& output : outputs) {
    HP_ASSIGN_OR_RETURN(contender.samples.emplace_back(), TakeSample(device, output));
  }
  return contender;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// The norm of the difference over that of `want`, for the first output.
double Distance(const Contender& got, const Contender& want) {
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < want.samples.front().values.size(); ++i) {
    const double wanted = want.samples.front().values[i];
    difference = std::hypot(difference, got.samples.front().values[i] - wanted);
    norm = std::hypot(norm, wanted);
  }
  return difference == 0 ? 0 : difference / norm;
}

// The median hides the first rounds, which compile and make graphs.
absl::Status PrintCohortMedians(const Bench& bench, Device& device, const Job& job) {
  const std::vector<Job> jobs(GetFlag(FLAGS_cohort), job);
  const auto in_turn = [&] {
    absl::Status status;
    for (const Job& one : jobs) status.Update(RunAndKeepAll(device, one).status());
    return status;
  };
  const auto together = [&] {
    absl::Status status;
    for (const Outputs& outputs : RunAsCohort(device, jobs)) status.Update(outputs.status());
    return status;
  };
  std::vector<double> in_turn_ms;
  std::vector<double> together_ms;
  for (int round = 0; round < std::max(GetFlag(FLAGS_repeats), 1); ++round) {
    HP_ASSIGN_OR_RETURN(in_turn_ms.emplace_back(), bench.Milliseconds(in_turn));
    HP_ASSIGN_OR_RETURN(together_ms.emplace_back(), bench.Milliseconds(together));
  }
  absl::PrintF("    %d calls in turn %9.4f ms  as a cohort %9.4f ms\n", jobs.size(),
               Median(in_turn_ms), Median(together_ms));
  return absl::OkStatus();
}

// The variants take turns, so that all meet the same clock speeds.
absl::Status PrintMedians(Bench& bench, const std::vector<std::string>& variants,
                          const TimerCase& timed) {
  std::vector<Contender> contenders(variants.size());
  for (size_t i = 0; i < variants.size(); ++i) {
    HP_ASSIGN_OR_RETURN(contenders[i], WarmUp(timed, bench.device(i)));
  }
  for (int round = 0; round < std::max(GetFlag(FLAGS_repeats), 1); ++round) {
    for (size_t i = 0; i < variants.size(); ++i) {
      HP_RETURN_IF_ERROR(bench.Time(bench.device(i), contenders[i].job, 1, contenders[i].times));
    }
  }
  for (size_t i = 0; i < variants.size(); ++i) {
    const Times& times = contenders[i].times;
    absl::PrintF("  device %9.4f ms  call %9.4f ms  waits %d  distance %.1e  off: %s\n",
                 Median(times.device_ms), Median(times.call_ms), times.waits,
                 Distance(contenders[i], contenders.front()), variants[i]);
    if (GetFlag(FLAGS_cohort) <= 0) continue;
    HP_RETURN_IF_ERROR(PrintCohortMedians(bench, bench.device(i), contenders[i].job));
  }
  return absl::OkStatus();
}

// Python's json reads NaN, which stands for the infinities too.
std::string Json(const std::vector<double>& values) {
  const auto append = [](std::string* out, double value) {
    absl::StrAppend(out, std::isfinite(value) ? absl::StrFormat("%.17g", value) : "NaN");
  };
  return absl::StrCat("[", absl::StrJoin(values, ",", append), "]");
}

absl::Status Obey(Bench& bench, const std::vector<TimerCase>& cases) {
  std::optional<Contender> open;
  std::string command;
  for (int number = 0; std::cin >> command >> number; std::cout << '\n' << std::flush) {
    if (command == "open" && number >= 0 && number < std::ssize(cases)) {
      open.reset();
      HP_ASSIGN_OR_RETURN(open, WarmUp(cases[number], bench.device(0)));
      const auto append = [](std::string* out, const Sample& sample) {
        absl::StrAppendFormat(out, R"({"stride":%d,"values":%s})", sample.stride,
                              Json(sample.values));
      };
      std::cout << '[' << absl::StrJoin(open->samples, ",", append) << ']';
    } else if (command == "time" && open) {
      Times times;
      HP_RETURN_IF_ERROR(bench.Time(bench.device(0), open->job, number, times));
      std::cout << absl::StrFormat(R"({"device_ms":%s,"call_ms":%s})", Json(times.device_ms),
                                   Json(times.call_ms));
    } else {
      return absl::InvalidArgumentError(absl::StrCat("cannot ", command, " ", number));
    }
  }
  return absl::OkStatus();
}

absl::Status Run(std::vector<std::string> texts) {
  if (const std::string path = GetFlag(FLAGS_cases); !path.empty()) {
    std::ifstream file(path);
    if (!file) return absl::NotFoundError(absl::StrCat("cannot read ", path));
    for (std::string line; std::getline(file, line);) {
      if (!line.empty() && line.front() != '#') texts.push_back(line);
    }
  }
  if (texts.empty()) return absl::InvalidArgumentError("give a case: 'x * 2 with x=f16[8, 8]'");
  std::vector<TimerCase> cases;
  for (const std::string& text : texts) {
    absl::StatusOr<TimerCase> parsed = TimerCase::Parse(text);
    if (!parsed.ok()) {
      return absl::InvalidArgumentError(absl::StrCat(text, ": ", parsed.status().message()));
    }
    cases.push_back(*std::move(parsed));
  }

  const std::vector<std::string> variants = absl::StrSplit(GetFlag(FLAGS_off), '/');
  Bench bench;
  HP_RETURN_IF_ERROR(bench.Open(variants, cases));
  if (GetFlag(FLAGS_driven)) return Obey(bench, cases);
  absl::Status first_failure;
  for (size_t i = 0; i < cases.size(); ++i) {
    std::cout << texts[i] << '\n' << std::flush;
    const absl::Status status = PrintMedians(bench, variants, cases[i]);
    if (!status.ok()) std::cout << "  " << status << '\n';
    first_failure.Update(status);
  }
  return first_failure;
}

}  // namespace
}  // namespace halfpipe::cuda

int main(int argc, char** argv) {
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  const absl::Status status = halfpipe::cuda::Run({words.begin() + 1, words.end()});
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
