// Times one program with resident inputs and outputs: on a device in this process, and as a whole
// RPC to a server. Prints the medians as JSON.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "halfpipe/client.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/gpu_device.h"
#include "kernels/cuda/testing/event_timer.h"
#include "kernels/cuda/testing/programs.h"

ABSL_FLAG(std::string, program, "", "An expression over the inputs.");
ABSL_FLAG(std::string, inputs, "", "NAME=EXPRESSION;...: what the device makes beforehand.");
ABSL_FLAG(bool, cpu, false, "Use one CPU thread and the host's clock, not cuda:0 and its events.");
ABSL_FLAG(std::string, server, "127.0.0.1:50051", "The server's address.");
ABSL_FLAG(int, repeats, 20, "Timed runs, which follow three that are not.");

namespace halfpipe::cuda {
namespace {

using Expressions = std::map<std::string, std::string>;
using Seconds = absl::StatusOr<double>;

Seconds Clocked(absl::FunctionRef<absl::Status()> work) {
  const auto start = std::chrono::steady_clock::now();
  HP_RETURN_IF_ERROR(work());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Seconds Median(absl::FunctionRef<Seconds()> run) {
  constexpr int kWarmUps = 3;
  std::vector<double> times(kWarmUps + std::max(absl::GetFlag(FLAGS_repeats), 1));
  for (double& time : times) {
    HP_ASSIGN_OR_RETURN(time, run());
  }
  times.erase(times.begin(), times.begin() + kWarmUps);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

absl::StatusOr<std::unique_ptr<Device>> OpenTimedDevice() {
  if (absl::GetFlag(FLAGS_cpu)) return MakeCpuDevice(1);
  HP_ASSIGN_OR_RETURN(const Driver driver, LoadSystemDriver());
  return OpenGpuDevice(WithEventTimer(driver), 0,
                       std::make_shared<Compiler>(driver, Tuning().kernel_cache_bytes));
}

Seconds TimeOnDevice(const std::string& program, const Expressions& inputs) {
  HP_ASSIGN_OR_RETURN(const auto device, OpenTimedDevice());
  Residents residents;
  for (const auto& [name, expression] : inputs) {
    HP_ASSIGN_OR_RETURN(residents[name], RunAndKeep(*device, JobFor(expression, {})));
  }
  const Job job = JobFor(program, {}, residents);
  return Median([&] {
    Seconds clocked = Clocked([&] { return RunAndKeep(*device, job).status(); });
    return !clocked.ok() || absl::GetFlag(FLAGS_cpu) ? clocked : TakeTimedSeconds();
  });
}

absl::Status Run() {
  const std::string program = absl::GetFlag(FLAGS_program);
  Expressions inputs;
  for (const absl::string_view input : absl::StrSplit(absl::GetFlag(FLAGS_inputs), ';')) {
    inputs.insert(absl::StrSplit(input, absl::MaxSplits('=', 1)));
  }

  // The server goes first, since its messages explain a bad program.
  HP_ASSIGN_OR_RETURN(const Client client, Client::Connect(absl::GetFlag(FLAGS_server)));
  const auto store = [&](const std::string& name, const std::string& expression) {
    const std::string device = absl::GetFlag(FLAGS_cpu) ? "cpu" : "cuda:0";
    // Without a ttl, each result would be copied to the host.
    const RunOptions options{.store = {{"result", name}}, .ttl = absl::Hours(1), .device = device};
    return client.Run(expression, {}, options).status();
  };
  std::vector<std::string> names = {"output"};
  for (const auto& [name, expression] : inputs) {
    HP_RETURN_IF_ERROR(store(name, expression));
    names.push_back(name);
  }
  const auto call = [&] { return Clocked([&] { return store("output", program); }); };
  HP_ASSIGN_OR_RETURN(const double first_rpc, call());
  HP_ASSIGN_OR_RETURN(const double rpc, Median(call));
  HP_RETURN_IF_ERROR(client.Delete(names).status());

  HP_ASSIGN_OR_RETURN(const double device, TimeOnDevice(program, inputs));
  absl::PrintF("{\"device_ms\": %.6g, \"rpc_ms\": %.6g, \"first_rpc_ms\": %.6g}\n", device * 1e3,
               rpc * 1e3, first_rpc * 1e3);
  return absl::OkStatus();
}

}  // namespace
}  // namespace halfpipe::cuda

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = halfpipe::cuda::Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
