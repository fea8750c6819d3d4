#include "kernels/cuda/self_check.h"

#include <algorithm>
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
  std::optional<FastPath> path;
};

constexpr absl::string_view kProducts =
    "p = f32(h @ h[:136].T) - 0.5; q = f32(g[:72, :200] @ g) - 0.5; return p, q";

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
    Check{"a convolution", "f32(conv(a[:4], reshape(a[:5, :12], [5, 4, 3]), padding=1))"},
    Check{"a long sum", "sum(f32(a[:, None] * a))"},
    Check{"a gather and a top-k", "values, places = topk(x[ids], 5)"},

    // Each size leaves a partial tile, and K is long enough to reuse every stage of a pipeline.
    Check{"f16 and bf16 products", kProducts, 0, FastPath::kWideWarpgroupProduct},
    Check{"f16 and bf16 products", kProducts, 0, FastPath::kWarpgroupProduct},
    Check{"f16 and bf16 products", kProducts, 0, FastPath::kLargeTiledProduct},
    Check{"f16 and bf16 products", kProducts, 0, FastPath::kTiledProduct},
    Check{"a tiled convolution",
          "f32(conv(reshape(h[:8, :90], [2, 8, 5, 9]), reshape(h[:70, :72], [70, 8, 3, 3]), 1, 1))",
          0, FastPath::kTiledProduct},
    Check{"products of 1 and 11 rows",
          "p = f32(h[:1] @ h.T) - 0.5; q = f32(g[:11, :200] @ g) - 0.5; return p, q", 0,
          FastPath::kFewRowProduct},
    Check{"products with byte weights",
          "p = f32(h[:1] @ f16(i8(h * 40)).T); q = f32(g[:11, :200] @ bf16(u8(y * 100))); return "
          "p, q",
          0, FastPath::kFewRowProduct},
    // The 8 keeps results away from zero, where a relative tolerance is no use.
    Check{"causal attention, and that of one query",
          R"(def heads(t): return transpose(reshape(t[:, :256], [-1, 4, 64]), [1, 0, 2])
p = f32(attention(heads(h)[:, 60:], heads(h)[2:], heads(h)[:2], causal=True)) + 8
cache = reshape(g, [1, -1, 64])
q = f32(attention(heads(g)[:, 1:2], cache, cache)) + 8
return p, q)",
          0x1p-7, FastPath::kFlashAttention},
    Check{"a top-k of a long row, and of short ones",
          "v, i = topk(reshape(y, [-1]), 40); w, j = topk(h[:, :60], 3); return v, i, w, j", 0,
          FastPath::kSelection},
    Check{"a transpose", "h.T", 0, FastPath::kTiledTranspose},
    Check{"two passes over rows", "sum(f32(h) - max(h, -1, keepdims=True), -1)", 0,
          FastPath::kShortRows},
    Check{"column sums", "sum(f32(h), axis=0)", 0, FastPath::kColumnReduction},
};

struct NoResidents final : ResidentTypes {
  std::optional<TensorType> Find(absl::string_view /*name*/) const override { return std::nullopt; }
  bool HasPrefix(absl::string_view /*prefix*/) const override { return false; }
  void ForEachName(absl::string_view /*prefix*/,
                   const std::function<bool(absl::string_view)>& /*visit*/) const override {}
};

// Rows of 75 start at every alignment. Rows of 24 and of 328 suit tensor cores.
absl::StatusOr<Inputs> MakeInputs() {
  const Shape small = {40, 75};
  const Shape large = {200, 328};
  std::minstd_rand random;
  const auto integer = [&] { return static_cast<double>(random() % 7) - 3; };
  const auto fraction = [&] { return 0.5 + std::ldexp(random(), -30); };
  const auto drawn = [](const TensorType& type, const auto& draw) {
    std::vector<double> values(type.elements());
    std::ranges::generate(values, draw);
    return Tensor::FromValues(type, values);
  };
  Inputs inputs;
  HP_ASSIGN_OR_RETURN(inputs["a"], drawn({DType::kF16, small}, integer));
  HP_ASSIGN_OR_RETURN(inputs["b"], drawn({DType::kBf16, small}, integer));
  HP_ASSIGN_OR_RETURN(inputs["x"], drawn({DType::kF32, small}, fraction));
  HP_ASSIGN_OR_RETURN(inputs["h"], drawn({DType::kF16, large}, integer));
  HP_ASSIGN_OR_RETURN(inputs["g"], drawn({DType::kBf16, large}, integer));
  HP_ASSIGN_OR_RETURN(inputs["y"], drawn({DType::kF32, large}, fraction));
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

absl::Status CompareRuns(const Job& job, std::optional<double> tolerance, Device& gpu,
                         Device& cpu) {
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> want, RunToEnd(cpu, job));
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> got, RunToEnd(gpu, job));
  for (size_t i = 0; i < want.size(); ++i) {
    HP_RETURN_IF_ERROR(Compare(got[i], want[i], tolerance));
  }
  return absl::OkStatus();
}

}  // namespace

bool Agrees(double got, double want, std::optional<double> tolerance) {
  if (!tolerance) return got == want && std::signbit(got) == std::signbit(want);
  return std::abs(got - want) <= *tolerance * std::abs(want);
}

absl::Status SelfCheck::Run(Device& gpu, Device& cpu) const {
  absl::Status status = CompareRuns(job, tolerance, gpu, cpu);
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("in ", what, ": ", status.message())};
}

absl::Status CheckGraphs(Device& gpu, Device& cpu) {
  // Results of different shapes take a launch each.
  constexpr absl::string_view kProgram =
      "p, q, r, s = x[:5] + 1, x[:6] + 1, x[:7] + 1, x + 1; return p, q, r, s";
  // They all stay on the GPU, so that each has another address.
  std::vector<TensorHandle> operands;
  Job job;
  for (const double value : {1.0, 2.0, 3.0}) {
    HP_ASSIGN_OR_RETURN(const Tensor x,
                        Tensor::FromValues({DType::kF32, {8}}, std::vector(8, value)));
    if (job.plan == nullptr) {
      HP_ASSIGN_OR_RETURN(job, MakeJob(kProgram, {{"x", x}}));
    }
    job.arguments.front() = {.handle = operands.emplace_back(x), .resident = true};
    HP_RETURN_IF_ERROR(CompareRuns(job, 0, gpu, cpu));
  }
  return absl::OkStatus();
}

Tuning TuningToCheck(FastPaths paths, Tuning usual) {
  usual.streams = 1;
  usual.times_products = false;
  usual.staging_bytes = std::min(usual.staging_bytes, kMiB / 16);
  usual.switched_off = FastPaths::All().Without(paths);
  return usual;
}

absl::StatusOr<std::vector<SelfCheck>> MakeSelfChecks() {
  HP_ASSIGN_OR_RETURN(const Inputs inputs, MakeInputs());
  std::vector<SelfCheck> checks;
  for (const Check& check : kChecks) {
    HP_ASSIGN_OR_RETURN(Job job, MakeJob(check.program, inputs));
    checks.push_back({check.what, check.path, std::move(job), check.tolerance});
  }
  return checks;
}

}  // namespace halfpipe::cuda
