#include "kernels/cuda/self_check.h"

#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

using Inputs = std::map<std::string, Tensor>;

struct Check {
  absl::string_view what;
  absl::string_view program;
  // Relative; nullopt demands the same sign of zero too. The sums are of small integers and so are
  // exact, but their order may change the sign of a zero.
  std::optional<double> tolerance = 0;
};

constexpr std::array kChecks = {
    Check{"f32 arithmetic",
          "p = (x * x + x / 3 - sqrt(x)) * 2 ** -126; zeros = -x * f32(a); return p, zeros",
          std::nullopt},
    Check{"rounding",
          "p = gelu(f16(x)); q = bf16(x); zeros = f16(-x * 2 ** -40); return p, q, zeros",
          std::nullopt},
    Check{"the math library", "sin(x)", 0x1p-19},
    Check{"an f16 product", "m = reshape(a, [125, 24])[:120]; m @ m.T"},
    Check{"a bf16 product", "f32(b @ b.T) + 0.5"},
    Check{"an f32 product", "reshape(x, [125, 24]) @ f32(arange(24)[:, None] == arange(24))"},
    Check{"a long sum", "sum(f32(a[:, None] * a))"},
    Check{"a gather and a top-k", "values, places = topk(x[ids], 5)"},
};

struct NoResidents final : ResidentTypes {
  std::optional<TensorType> Find(absl::string_view /*name*/) const override { return std::nullopt; }
  bool HasPrefix(absl::string_view /*prefix*/) const override { return false; }
  void ForEachName(absl::string_view /*prefix*/,
                   const std::function<bool(absl::string_view)>& /*visit*/) const override {}
};

// Rows of 75 start at every alignment, and rows of 24 suit tensor cores.
absl::StatusOr<Inputs> MakeInputs() {
  const Shape shape = {40, 75};
  std::minstd_rand random;
  std::vector<double> integers;
  std::vector<double> fractions;
  for (int64_t i = 0; i < ElementCount(shape); ++i) {
    integers.push_back(static_cast<double>(random() % 7) - 3);
    fractions.push_back(0.5 + std::ldexp(random(), -30));
  }
  Inputs inputs;
  HP_ASSIGN_OR_RETURN(inputs["a"], Tensor::FromValues({DType::kF16, shape}, integers));
  HP_ASSIGN_OR_RETURN(inputs["b"], Tensor::FromValues({DType::kBf16, shape}, integers));
  HP_ASSIGN_OR_RETURN(inputs["x"], Tensor::FromValues({DType::kF32, shape}, fractions));
  HP_ASSIGN_OR_RETURN(inputs["ids"],
                      Tensor::FromValues({DType::kI64, {3}}, std::array{39.0, 0.0, -7.0}));
  return inputs;
}

absl::StatusOr<Job> MakeJob(absl::string_view program, const Inputs& inputs) {
  InputTypes types;
  for (const auto& [name, tensor] : inputs) types[name] = tensor.type();
  HP_ASSIGN_OR_RETURN(Graph graph, Compile(program, types, NoResidents()));
  Job job;
  job.plan = std::make_shared<const Plan>(MakePlan(std::move(graph)));
  for (const Binding& binding : job.plan->bindings) {
    job.arguments.push_back({TensorHandle(inputs.at(binding.name))});
  }
  job.deliveries.assign(job.plan->outputs.size(), Delivery::kStream);
  return job;
}

absl::Status Compare(const Tensor& got, const Tensor& want, std::optional<double> tolerance) {
  for (int64_t i = 0; i < want.elements(); ++i) {
    if (Agrees(got.ValueAt(i), want.ValueAt(i), tolerance)) continue;
    return absl::InternalError(absl::StrFormat("element %d is %.9g, and on the CPU %.9g", i,
                                               got.ValueAt(i), want.ValueAt(i)));
  }
  return absl::OkStatus();
}

absl::Status RunCheck(const Check& check, const Inputs& inputs, Device& gpu, Device& cpu) {
  HP_ASSIGN_OR_RETURN(const Job job, MakeJob(check.program, inputs));
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> want, RunToEnd(cpu, job));
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> got, RunToEnd(gpu, job));
  for (size_t i = 0; i < want.size(); ++i) {
    HP_RETURN_IF_ERROR(Compare(got[i], want[i], check.tolerance));
  }
  return absl::OkStatus();
}

}  // namespace

bool Agrees(double got, double want, std::optional<double> tolerance) {
  if (!tolerance) return got == want && std::signbit(got) == std::signbit(want);
  return std::abs(got - want) <= *tolerance * std::abs(want);
}

absl::Status SelfCheck(Device& gpu, Device& cpu) {
  HP_ASSIGN_OR_RETURN(const Inputs inputs, MakeInputs());
  for (const Check& check : kChecks) {
    const absl::Status status = RunCheck(check, inputs, gpu, cpu);
    if (!status.ok()) {
      return {status.code(), absl::StrCat("in ", check.what, ": ", status.message())};
    }
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
