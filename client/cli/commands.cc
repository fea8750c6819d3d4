#include "client/cli/commands.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/inputs.h"
#include "client/cli/listing.h"
#include "client/cli/outputs.h"
#include "client/cli/print.h"
#include "client/cli/profile.h"
#include "halfpipe/client.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"
#include "proto/text_file.h"

namespace halfpipe::cli {
namespace {

// Shows a long transfer's progress on a terminal, and wipes it away at the end.
class ProgressLine {
 public:
  ~ProgressLine() {
    if (shown_) std::cerr << kWipe;
  }

  ProgressCallback Callback() {
    if (isatty(STDERR_FILENO) == 0) return nullptr;
    return [this](const Progress& progress) { Show(progress); };
  }

 private:
  static constexpr const char* kWipe = "\r\x1b[K";
  static constexpr int64_t kLongTransferBytes = int64_t{32} << 20;

  static std::string Part(const char* verb, int64_t done, int64_t all) {
    if (all == 0) return "";
    return absl::StrCat(verb, " ", FormatBytes(done), " of ", FormatBytes(all), "  ");
  }

  void Show(const Progress& progress) {
    const absl::Time now = absl::Now();
    if (progress.to_send + progress.to_receive < kLongTransferBytes || now < next_) return;
    next_ = now + absl::Milliseconds(100);
    shown_ = true;
    std::cerr << absl::StrCat(kWipe, Part("sent", progress.sent, progress.to_send),
                              Part("received", progress.received, progress.to_receive));
  }

  absl::Time next_ = absl::InfinitePast();
  bool shown_ = false;
};

absl::StatusOr<Client> Connect(const Invocation& call) {
  return Client::Connect(call.server, call.client, call.deadline);
}

struct Job {
  Program program = "";
  Inputs inputs;
};

absl::StatusOr<Job> ReadJob(const Invocation& call) {
  Job job;
  std::span<const std::string> inputs = call.arguments;
  if (!call.file.empty() && !call.name.empty()) {
    return absl::InvalidArgumentError("give --file or --name, not both");
  }
  if (!call.file.empty()) {
    HP_ASSIGN_OR_RETURN(job.program, ReadTextFile(PathOf(call.file)));
  } else if (!call.name.empty()) {
    job.program = Program::Named(call.name);
  } else if (inputs.empty()) {
    return absl::InvalidArgumentError("give a program's text, --file or --name");
  } else if (absl::EndsWithIgnoreCase(inputs[0], ".hp") && access(inputs[0].c_str(), F_OK) == 0) {
    return absl::InvalidArgumentError("to use a program in a file, give --file=" + inputs[0]);
  } else {
    job.program = inputs[0];
    inputs = inputs.subspan(1);
  }
  HP_ASSIGN_OR_RETURN(job.inputs, InputReader(call.dtype, call.has_header).ReadInputs(inputs));
  return job;
}

absl::StatusOr<RunOptions> ReadRunOptions(const Invocation& call) {
  RunOptions options{
      .ttl = call.ttl, .device = call.device, .deadline = call.deadline, .profile = call.profile};
  for (const std::string& entry : call.store) {
    const size_t equals = entry.find('=');
    const std::string source = entry.substr(0, equals);
    const std::string name = equals == std::string::npos ? entry : entry.substr(equals + 1);
    if (!options.store.emplace(source, name).second) {
      return absl::InvalidArgumentError(absl::StrCat("--store names '", source, "' twice"));
    }
  }
  if (call.ttl && call.store.empty()) return absl::InvalidArgumentError("--ttl needs --store");
  return options;
}

// Explain has no `store`, so it refuses an input that is sent only to be stored. It names the first
// such input, so leaving out a later one changes nothing, and leaving out the last one that remains
// succeeds. An input whose absence makes any other difference is one that the program reads.
absl::StatusOr<Explanation> ExplainRun(const Client& client, const Job& job,
                                       const RunOptions& options) {
  Inputs inputs = job.inputs;
  absl::StatusOr<Explanation> plan = client.Explain(job.program, inputs, {options.deadline});
  for (auto stored = options.store.rbegin(); stored != options.store.rend(); ++stored) {
    if (!absl::IsInvalidArgument(plan.status())) break;
    auto input = inputs.extract(stored->first);
    if (input.empty()) continue;
    absl::StatusOr<Explanation> without = client.Explain(job.program, inputs, {options.deadline});
    if (without.ok()) return without;
    if (without.status() != plan.status()) inputs.insert(std::move(input));
  }
  return plan;
}

// A call that stores cannot be undone, so check before it runs that its outputs can be delivered.
absl::Status CheckRoomForOutputs(const Client& client, const Job& job, const RunOptions& options,
                                 const Destination& destination) {
  if (destination.takes_anything()) return absl::OkStatus();
  absl::StatusOr<Explanation> plan = ExplainRun(client, job, options);
  // The run itself will say what is wrong with the program.
  if (!plan.ok()) return absl::OkStatus();
  std::erase_if(plan->outputs,
                [&](const TensorInfo& output) { return options.store.contains(output.name); });
  return destination.Check(plan->outputs);
}

absl::StatusOr<Outputs> RunWithProgress(const Client& client, const Job& job, RunOptions options) {
  ProgressLine progress;
  options.on_progress = progress.Callback();
  return client.Run(job.program, job.inputs, options);
}

absl::Status Run(const Invocation& call) {
  HP_ASSIGN_OR_RETURN(const auto destination, Destination::Choose(call.out, call.format));
  HP_ASSIGN_OR_RETURN(const RunOptions options, ReadRunOptions(call));
  HP_ASSIGN_OR_RETURN(const Job job, ReadJob(call));
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_RETURN_IF_ERROR(CheckRoomForOutputs(client, job, options, destination));
  HP_ASSIGN_OR_RETURN(const Outputs outputs, RunWithProgress(client, job, options));
  if (call.stats) {
    const RunStats& stats = outputs.stats;
    std::cerr << absl::StrFormat("device %s, kernels %d, queued %.3f ms, computed %.3f ms\n",
                                 stats.device, stats.kernel_count,
                                 absl::ToDoubleMilliseconds(stats.queue_time),
                                 absl::ToDoubleMilliseconds(stats.compute_time));
  }
  absl::Status delivered = destination.Deliver(outputs.tensors);
  // After the outputs, so that on a terminal they do not scroll it away.
  if (call.profile) std::cerr << FormatProfile(outputs.stats, job.program, job.inputs);
  return delivered;
}

absl::Status Explain(const Invocation& call) {
  HP_ASSIGN_OR_RETURN(const Job job, ReadJob(call));
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_ASSIGN_OR_RETURN(const Explanation plan,
                      client.Explain(job.program, job.inputs, {call.deadline}));
  for (const TensorInfo& output : plan.outputs) PrintType(output.name, output.type);
  for (size_t i = 0; i < plan.kernels.size(); ++i) {
    std::cout << "kernel " << i + 1 << ": " << plan.kernels[i] << '\n';
  }
  std::cout << absl::StrFormat("flops: %.4g\npeak memory: %s\n", plan.flops,
                               FormatBytes(plan.peak_memory_bytes));
  return absl::OkStatus();
}

// One call, so that all are stored or none.
absl::Status PutCheckpoint(const Client& client, const std::string& prefix, const TensorFile& file,
                           const Invocation& call) {
  Job job{.program = "0"};
  RunOptions options{.ttl = call.ttl, .device = call.device, .deadline = call.deadline};
  for (const FileTensor& entry : file.tensors) {
    const std::string input = absl::StrCat("t", job.inputs.size());
    job.inputs.emplace(input, entry.tensor);
    options.store.emplace(input, ResidentName(prefix, entry));
  }
  return RunWithProgress(client, job, std::move(options)).status();
}

absl::Status Put(const Invocation& call) {
  const std::string& name = call.arguments[0];
  const std::string& source = call.arguments[1];
  if (name.empty()) return absl::InvalidArgumentError("the name is empty");
  HP_ASSIGN_OR_RETURN(const TensorFile file,
                      InputReader(call.dtype, call.has_header).ReadSource(source));
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  if (file.is_checkpoint) return PutCheckpoint(client, name, file, call);
  ProgressLine progress;
  return client.Put(name, file.tensors[0].tensor,
                    {call.ttl, call.device, call.deadline, progress.Callback()});
}

absl::StatusOr<std::map<std::string, Tensor>> GetWithProgress(const Client& client,
                                                              const Invocation& call) {
  ProgressLine progress;
  const CallOptions options{call.deadline, progress.Callback()};
  return call.prefix.empty() ? client.GetMany(call.arguments, options)
                             : client.GetPrefix(call.prefix, options);
}

// The names that `put PREFIX` and `--load=PREFIX=...` turn back into these: without the prefix and
// its dot. The tensor named `prefix` itself gets the empty name.
absl::StatusOr<std::map<std::string, Tensor>> WithoutPrefix(
    const std::string& prefix, const std::map<std::string, Tensor>& tensors) {
  if (tensors.contains(prefix + ".")) {
    return absl::InvalidArgumentError(absl::StrCat("'", prefix, ".' would come back as '", prefix,
                                                   "'; store it under another name first"));
  }
  std::map<std::string, Tensor> renamed;
  for (const auto& [name, tensor] : tensors) {
    renamed.emplace(name == prefix ? "" : name.substr(prefix.size() + 1), tensor);
  }
  return renamed;
}

absl::Status Get(const Invocation& call) {
  if (call.prefix.empty() == call.arguments.empty()) {
    return absl::InvalidArgumentError(
        "usage: halfpipe get NAME..., or halfpipe get --prefix=PREFIX");
  }
  HP_ASSIGN_OR_RETURN(const auto destination, Destination::Choose(call.out, call.format));
  const bool saves_prefix = !call.prefix.empty() && !call.out.empty();
  if (saves_prefix && !destination.is_checkpoint()) {
    return absl::InvalidArgumentError(
        "--prefix saves tensors with their names, which takes a .npz or .safetensors file");
  }
  if (call.prefix.empty()) {
    std::vector<TensorInfo> wanted;
    for (const auto& name : std::set(call.arguments.begin(), call.arguments.end())) {
      wanted.push_back({name, {}});
    }
    HP_RETURN_IF_ERROR(destination.Check(wanted));
  }
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_ASSIGN_OR_RETURN(auto tensors, GetWithProgress(client, call));
  if (saves_prefix) {
    HP_ASSIGN_OR_RETURN(tensors, WithoutPrefix(call.prefix, tensors));
  }
  return destination.Deliver(tensors);
}

absl::Status List(const Invocation& call) {
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  const std::string prefix = call.arguments.empty() ? "" : call.arguments[0];
  HP_ASSIGN_OR_RETURN(const std::vector<TensorInfo> infos, client.List(prefix, {call.deadline}));
  // The total goes to stderr, so that a script still reads one line for each tensor.
  std::cout << FormatListing(infos) << std::flush;
  std::cerr << FormatTotal(infos) << '\n';
  return absl::OkStatus();
}

absl::Status RemovePrefix(const Invocation& call) {
  const std::string& prefix = call.prefix;
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_ASSIGN_OR_RETURN(const int deleted, client.DeletePrefix(prefix, {call.deadline}));
  if (deleted == 0) {
    return absl::NotFoundError(absl::StrCat("no tensor is named '", prefix, "' or starts with '",
                                            prefix, ".'",
                                            prefix.ends_with('.') ? "; leave out the dot" : ""));
  }
  std::cerr << "deleted " << deleted << '\n';
  return absl::OkStatus();
}

absl::Status Remove(const Invocation& call) {
  if (call.prefix.empty() == call.arguments.empty()) {
    return absl::InvalidArgumentError("usage: halfpipe rm NAME..., or halfpipe rm --prefix=PREFIX");
  }
  if (!call.prefix.empty()) return RemovePrefix(call);
  const std::set<std::string> names(call.arguments.begin(), call.arguments.end());
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_ASSIGN_OR_RETURN(const int deleted,
                      client.Delete({names.begin(), names.end()}, {call.deadline}));
  if (std::cmp_equal(deleted, names.size())) return absl::OkStatus();
  if (names.size() == 1) {
    return absl::NotFoundError(absl::StrCat("'", *names.begin(), "' is not resident"));
  }
  return absl::NotFoundError(
      absl::StrCat("deleted ", deleted, " of ", names.size(), "; the rest were not resident"));
}

absl::Status Info(const Invocation& call) {
  HP_ASSIGN_OR_RETURN(const Client client, Connect(call));
  HP_ASSIGN_OR_RETURN(const ServerInfo info, client.Info({call.deadline}));
  std::cout << absl::StrFormat("version: %s\ninstance: %s\nactive runs: %d\n", info.version,
                               info.instance_id, info.active_runs);
  std::cout << (info.durable ? "durable: yes\n"
                             : "durable: no, there is no data directory (--data_dir)\n");
  for (const ServerInfo::Device& device : info.devices) {
    std::cout << absl::StrFormat(
        "%s: %s, %d %s, %s of %s in use\n", device.name, device.description, device.parallelism,
        device.name == "cpu" ? "threads" : "streams", FormatBytes(device.memory_used_bytes),
        FormatBytes(device.memory_limit_bytes));
  }
  return absl::OkStatus();
}

absl::Status Health(const Invocation& call) {
  const std::string service = call.arguments.empty() ? "" : call.arguments[0];
  HP_RETURN_IF_ERROR(CheckHealth(call.server, call.client, call.deadline, service));
  std::cout << "SERVING\n";
  return absl::OkStatus();
}

}  // namespace

std::vector<Command> Commands() {
  constexpr size_t kAny = SIZE_MAX;
  // clang-format off
  return {
      {"run", "PROGRAM [INPUT...]", "Runs a program and prints or saves its outputs", 0, kAny,
       {"file", "name", "dtype", "header", "out", "format", "store", "ttl", "device", "stats",
        "profile"}, Run},
      {"explain", "PROGRAM [INPUT...]", "Shows a program's outputs and kernels", 0, kAny,
       {"file", "name", "dtype", "header"}, Explain},
      {"put", "NAME FILE", "Makes a tensor, or a checkpoint under a prefix, resident", 2, 2,
       {"dtype", "header", "ttl", "device"}, Put},
      {"get", "NAME...", "Prints or saves resident tensors", 0, kAny,
       {"prefix", "out", "format"}, Get},
      {"ls", "[PREFIX]", "Lists resident tensors, with sizes and times to live", 0, 1, {}, List},
      {"rm", "NAME...", "Deletes resident tensors", 0, kAny, {"prefix"}, Remove},
      {"info", "", "Shows the server's version, devices and load", 0, 0, {}, Info},
      {"health", "[SERVICE]", "Succeeds if the server is ready; with liveness, if it is alive", 0, 1,
       {}, Health},
  };
  // clang-format on
}

}  // namespace halfpipe::cli
