#include "bench/gpu/timer_case.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/execution.h"

namespace halfpipe::cuda {
namespace {

// Plainer data would draw less power, and so run at a higher clock. Element i is the top of i * i
// times a multiplier, wrapped to 64 bits. cases.py makes the same numbers for PyTorch. They are
// within 1 of zero, or for i8 within 128.
std::string Noise(absl::string_view dtype, absl::string_view sizes, int input) {
  uint64_t multiplier = 1;
  for (int i = 0; i <= input; ++i) multiplier *= 6364136223846793005U;
  return absl::StrCat("i = reshape(arange(", absl::StrReplaceAll(sizes, {{",", "*"}}), ") + 1, [",
                      sizes, "]); ", dtype, "(f32(i * i * ", multiplier << 1 >> 1, ") * 2 ** ",
                      dtype == "i8" ? -56 : -63, ")");
}

std::string ProgramFor(absl::string_view value, int input) {
  const std::pair<absl::string_view, absl::string_view> type =
      absl::StrSplit(absl::StripAsciiWhitespace(value), absl::MaxSplits('[', 1));
  absl::string_view sizes = type.second;
  if (!ParseDType(type.first).ok() || !absl::ConsumeSuffix(&sizes, "]")) return std::string(value);
  return Noise(type.first, sizes, input);
}

}  // namespace

absl::StatusOr<TimerCase> TimerCase::Parse(absl::string_view text) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(" with ", 1));
  TimerCase parsed;
  NamedTensors types;
  for (const absl::string_view input : absl::StrSplit(parts.second, ';', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> sides =
        absl::StrSplit(input, absl::MaxSplits('=', 1));
    const std::string name(absl::StripAsciiWhitespace(sides.first));
    const std::string program = ProgramFor(sides.second, static_cast<int>(types.size()));
    HP_ASSIGN_OR_RETURN(parsed.inputs_[name], MakeJob(program, {}));
    types[name] = Tensor(parsed.inputs_[name].plan->outputs.front().type, nullptr);
  }
  HP_ASSIGN_OR_RETURN(parsed.job_, MakeJob(parts.first, types));
  return parsed;
}

std::vector<const Plan*> TimerCase::plans() const {
  std::vector<const Plan*> all = {job_.plan.get()};
  for (const auto& [name, job] : inputs_) all.push_back(job.plan.get());
  return all;
}

absl::StatusOr<Job> TimerCase::MakeResident(Device& device) const {
  Job job = job_;
  for (size_t i = 0; i < job.arguments.size(); ++i) {
    HP_ASSIGN_OR_RETURN(job.arguments[i].handle,
                        RunAndKeep(device, inputs_.at(job.plan->bindings[i].name)));
    job.arguments[i].resident = true;
  }
  return job;
}

absl::StatusOr<std::vector<TensorHandle>> RunAndKeepAll(Device& device, const Job& job) {
  Execution execution(device, job, {});
  while (execution.RunTile(0) != TileResult::kFinished) {
  }
  HP_RETURN_IF_ERROR(execution.status());
  std::vector<TensorHandle> outputs(job.deliveries.size());
  for (int i = 0; i < std::ssize(outputs); ++i) outputs[i] = execution.result(i);
  return outputs;
}

absl::StatusOr<Sample> TakeSample(Device& device, const TensorHandle& output) {
  // With a prime count and an odd stride, the sample falls in every position of a tile.
  constexpr int64_t kCount = 20011;
  Sample sample = {.stride = output.type().elements() / kCount | 1};
  const std::string program = absl::StrCat("reshape(y, [-1])[::", sample.stride, "]");
  HP_ASSIGN_OR_RETURN(const TensorHandle taken,
                      RunAndKeep(device, JobFor(program, {}, {{"y", output}})));
  HP_ASSIGN_OR_RETURN(const Tensor host, taken.Host());
  for (int64_t i = 0; i < host.elements(); ++i) sample.values.push_back(host.ValueAt(i));
  return sample;
}

}  // namespace halfpipe::cuda
