// Gradient averaging on the SDK. Each of several processes uploads an f16 gradient and fetches the
// mean of all, summed in f32 and rounded once. As in mixed-precision training, gradients are scaled
// up to save their small values, and a step that overflows is done again at half the scale.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "absl/time/clock.h"
#include "halfpipe/client.h"
#include "halfpipe/half.h"
#include "halfpipe/tensor_file.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051", "The server's address.");
ABSL_FLAG(int, workers, 4, "How many processes take part.");
ABSL_FLAG(int64_t, elements, 1'000'000, "The length of a gradient.");
ABSL_FLAG(std::string, out, "", "A folder for each worker's last gradient and mean, if wanted.");

namespace {

using halfpipe::Client;
using halfpipe::Tensor;

// $0 is the step's name prefix, and $1 the number of workers.
constexpr absl::string_view kAverage = R"(
    total = 0.0
    for rank in range($1):
        total += $0[rank]
    average = total / $1
    finite = min(isfinite(average))
    return average, finite
)";

// How long a step may take, and so how long the server keeps its gradients.
constexpr absl::Duration kStepTime = absl::Minutes(1);

// Stands in for a backward pass.
absl::StatusOr<Tensor> ComputeGradient(int rank, float scale) {
  absl::StatusOr<Tensor> gradient =
      Tensor::Allocate({halfpipe::DType::kF16, {absl::GetFlag(FLAGS_elements)}});
  if (!gradient.ok()) return gradient;
  std::mt19937 random(rank);
  std::normal_distribution<float> normal(0, scale);
  std::ranges::generate(gradient->mutable_view<halfpipe::Half>(),
                        [&] { return halfpipe::Half(normal(random)); });
  return gradient;
}

absl::StatusOr<halfpipe::Outputs> Average(const Client& client, const std::string& step, int rank,
                                          const Tensor& gradient) {
  const int workers = absl::GetFlag(FLAGS_workers);
  const absl::Time deadline = absl::Now() + kStepTime;
  absl::Status stored =
      client.Put(absl::StrCat(step, ".", rank), gradient, {.ttl = kStepTime, .deadline = deadline});
  if (!stored.ok()) return stored;
  while (true) {
    const auto arrived = client.List(step + ".", {.deadline = deadline});
    if (!arrived.ok()) return arrived.status();
    if (std::ssize(*arrived) == workers) break;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return client.Run(absl::Substitute(kAverage, step, workers), {}, {.deadline = deadline});
}

absl::Status Save(int rank, const Tensor& gradient, const Tensor& average) {
  const std::string folder = absl::GetFlag(FLAGS_out);
  if (folder.empty()) return absl::OkStatus();
  const std::vector<halfpipe::FileTensor> tensors = {{"gradient", gradient}, {"average", average}};
  return halfpipe::WriteSafetensors(absl::StrCat(folder, "/", rank, ".safetensors"), tensors);
}

absl::Status Work(const std::string& job, int rank) {
  const absl::StatusOr<Client> client = Client::Connect(absl::GetFlag(FLAGS_server));
  if (!client.ok()) return client.status();
  // Every worker sees the same `finite`, so all agree on the scale without talking to each other.
  for (int scale = 1 << 16; scale > 0; scale /= 2) {
    const absl::StatusOr<Tensor> gradient = ComputeGradient(rank, static_cast<float>(scale));
    if (!gradient.ok()) return gradient.status();
    const auto outputs = Average(*client, absl::StrCat(job, ".", scale), rank, *gradient);
    if (!outputs.ok()) return outputs.status();
    const bool finite = outputs->at("finite").view<bool>()[0];
    if (rank == 0) {
      std::cout << "scale " << scale << ": " << (finite ? "averaged " : "overflow in ")
                << outputs->at("average").type().ToString() << " on " << outputs->stats.device
                << "\n";
    }
    if (finite) return Save(rank, *gradient, outputs->at("average"));
  }
  return absl::OutOfRangeError("the gradients overflow at every scale");
}

}  // namespace

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("Averages f16 gradients across processes.");
  absl::ParseCommandLine(argc, argv);
  if (absl::GetFlag(FLAGS_workers) < 1 || absl::GetFlag(FLAGS_elements) < 1) {
    std::cerr << "--workers and --elements must be at least 1\n";
    return 1;
  }
  const std::string job = absl::StrCat("gradients.run", std::random_device()());

  // gRPC does not survive a fork, so each worker connects after it.
  for (int rank = 0; rank < absl::GetFlag(FLAGS_workers); ++rank) {
    const pid_t child = fork();
    if (child > 0) continue;
    const absl::Status done = child == 0 ? Work(job, rank) : absl::ErrnoToStatus(errno, "fork");
    if (!done.ok()) std::cerr << absl::StrCat("worker ", rank, ": ", done.ToString(), "\n");
    return done.ok() ? 0 : 1;
  }
  bool failed = false;
  for (int status = 0; wait(&status) > 0;) failed |= status != 0;
  return failed ? 1 : 0;
}
