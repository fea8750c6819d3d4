// bench-timer THREADS: times programs on the CPU device with no server in the way. bench/timer.py
// drives it over a pipe, with these commands:
//
//   tensor NAME DTYPE RESIDENT RANK SIZE...  the elements follow the line
//   program BYTES                            the text follows the line
//   output                                   prints the bytes in the first output, then those
//   run SECONDS, compile SECONDS             print the best time of a run, or of both steps
//   fma SECONDS FLOPS                        prints the best time of that much arithmetic
//   read SECONDS BYTES, add SECONDS BYTES    print the best time to move that many bytes

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "bench/limits.h"
#include "hwy/cache_control.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe::bench {
namespace {

[[noreturn]] void Fail(const absl::Status& status) {
  std::cerr << "bench-timer: " << status << '\n';
  std::_Exit(EXIT_FAILURE);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Fail(result.status());
  return *std::move(result);
}

template <typename T>
T Read() {
  T value{};
  if (!(std::cin >> value)) Fail(absl::InvalidArgumentError("a command lacks an argument"));
  return value;
}

void ReadAfterLine(void* to, int64_t bytes) {
  std::cin.ignore();
  std::cin.read(static_cast<char*>(to), bytes);
}

double BestSeconds(double budget, const std::function<void()>& work) {
  double best = INFINITY;
  for (double spent = 0; spent <= budget;) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    best = std::min(best, time.count());
    spent += time.count();
  }
  return best;
}

// Threads that spin between runs, as the peers' do. A run waits for none that took no part in it.
class Team {
 public:
  explicit Team(int size) {
    for (int worker = 1; worker < size; ++worker) {
      threads_.emplace_back([this, worker](const std::stop_token& stop) {
        for (; !stop.stop_requested(); hwy::Pause()) {
          if (work_ == nullptr) continue;
          ++busy_;
          if (const auto* work = work_.load()) (*work)(worker);
          --busy_;
        }
      });
    }
  }

  // `work` returns once nothing is left to start, and may be called again after that.
  void Run(const std::function<void(int)>& work) {
    work_ = &work;
    work(0);
    work_ = nullptr;
    while (busy_ > 0) hwy::Pause();
  }

 private:
  std::atomic<const std::function<void(int)>*> work_ = nullptr;
  std::atomic<int> busy_ = 0;
  std::vector<std::jthread> threads_;
};

class Timer {
 public:
  explicit Timer(int threads) : threads_(threads), device_(MakeCpuDevice(threads)) {}

  void Obey(const std::string& command) {
    if (command == "tensor") return ReadTensor();
    if (command == "program") return ReadProgram();
    if (command == "output") return WriteOutput();
    const auto budget = Read<double>();
    double seconds = 0;
    if (command == "run" || command == "compile") {
      seconds = TimeProgram(budget, command == "compile");
    } else if (command == "fma") {
      seconds = TimeArithmetic(budget, Read<int64_t>());
    } else if (command == "read" || command == "add") {
      seconds = TimeMemory(budget, Read<int64_t>(), command == "add");
    } else {
      Fail(absl::InvalidArgumentError("there is no command " + command));
    }
    std::cout << seconds << '\n' << std::flush;
  }

 private:
  void ReadTensor() {
    const auto name = Read<std::string>();
    TensorType type{Must(ParseDType(Read<std::string>()))};
    residents_.erase(name);
    const bool is_resident = Read<bool>();
    for (int rank = Read<int>(); rank > 0; --rank) type.shape.push_back(Read<int64_t>());
    Tensor& tensor = tensors_[name] = Must(Tensor::Allocate(type));
    ReadAfterLine(tensor.mutable_data(), tensor.bytes());
    if (!is_resident) return;
    // A copy, since a weight is interleaved only if nobody else holds its memory.
    const std::span bytes(tensor.data(), tensor.bytes());
    residents_[name] = TensorHandle(Must(Tensor::FromBytes(type, bytes)));
  }

  void ReadProgram() {
    text_.resize(Read<size_t>());
    ReadAfterLine(text_.data(), std::ssize(text_));
    job_ = Must(MakeJob(text_, tensors_));
  }

  void WriteOutput() const {
    const Tensor output = Must(RunToEnd(*device_, job_, threads_)).front();
    std::cout << output.bytes() << '\n';
    std::cout.write(reinterpret_cast<const char*>(output.data()), output.bytes()).flush();
  }

  // Only a resident tensor keeps its Storage, and so whatever the device has cached on it.
  void RenewArguments() {
    for (size_t index = 0; index < job_.arguments.size(); ++index) {
      const std::string& name = job_.plan->bindings[index].name;
      Job::Argument& argument = job_.arguments[index];
      argument.resident = residents_.contains(name);
      argument.handle = argument.resident ? residents_.at(name) : TensorHandle(tensors_.at(name));
    }
  }

  double TimeProgram(double budget, bool compile) {
    Team team(threads_);
    return BestSeconds(budget, [&] {
      if (compile) job_ = Must(MakeJob(text_, tensors_));
      RenewArguments();
      Execution execution(*device_, job_, {});
      team.Run([&](int worker) {
        using enum TileResult;
        for (TileResult turn = kRan; turn != kFinished; turn = execution.RunTile(worker)) {
          while (turn != kRan && !execution.worth_a_turn()) hwy::Pause();
        }
      });
      if (!execution.status().ok()) Fail(execution.status());
    });
  }

  // Threads take small pieces as they come free, so a slow core holds up no other.
  double TimePieces(double budget, int64_t pieces, const std::function<void(int64_t)>& work) const {
    Team team(threads_);
    return BestSeconds(budget, [&] {
      std::atomic<int64_t> next = 0;
      team.Run([&](int /*worker*/) {
        for (int64_t piece = next++; piece < pieces; piece = next++) work(piece);
      });
    });
  }

  double TimeArithmetic(double budget, int64_t flops) const {
    constexpr int64_t kPieces = 256;
    const int64_t rounds = flops / kPieces / MultiplyAdd(1);
    return TimePieces(budget, kPieces, [&](int64_t /*piece*/) { MultiplyAdd(rounds); });
  }

  // The best of several ways to read one array, or to add two into a third.
  double TimeMemory(double budget, int64_t bytes, bool add) const {
    constexpr int64_t kPiece = 256 * kGranule;
    const int64_t length = bytes / SizeOf(DType::kF32) / (add ? 3 : 1);
    if (length % kPiece != 0) Fail(absl::InvalidArgumentError("an array is not whole MiB"));
    Tensor memory = Must(Tensor::Allocate({DType::kF32, {length * (add ? 3 : 1)}}));
    const std::span<float> all = memory.mutable_view<float>();
    std::ranges::fill(all, 1);
    const std::vector<int> ways = add ? std::vector{0, 1} : std::vector{1, 4, 8, 16};
    double best = INFINITY;
    for (const int way : ways) {
      for (const bool prefetch : {false, true}) {
        const auto work = [&](int64_t piece) {
          const auto part = [&](int array) {
            return all.subspan(array * length + piece * kPiece, kPiece);
          };
          if (add) return Add(part(0), part(1), part(2), /*bypass_cache=*/way != 0, prefetch);
          if (Sum(part(0), way, prefetch) != kPiece) Fail(absl::InternalError("a wrong sum"));
        };
        best = std::min(best, TimePieces(budget / 2 / std::ssize(ways), length / kPiece, work));
      }
    }
    return best;
  }

  const int threads_;
  const std::unique_ptr<Device> device_;
  NamedTensors tensors_;
  std::map<std::string, TensorHandle> residents_;
  std::string text_;
  Job job_;
};

}  // namespace
}  // namespace halfpipe::bench

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  int threads = 1;
  if (argc > 1 && (!absl::SimpleAtoi(argv[1], &threads) || threads < 1)) {
    std::cerr << "the argument must be a number of threads\n";
    return 2;
  }
  halfpipe::bench::Timer timer(threads);
  for (std::string command; std::cin >> command;) timer.Obey(command);
}
