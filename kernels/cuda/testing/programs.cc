#include "kernels/cuda/testing/programs.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/stages.h"
#include "kernels/ops/testing.h"
#include "kernels/runtime/cohort.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {

Job JobFor(absl::string_view program, NamedTensors inputs, const Residents& residents,
           Delivery delivery) {
  for (const auto& [name, value] : residents) inputs[name] = Tensor(value.type(), nullptr);
  Job job = MakeJob(program, inputs, delivery).value();
  for (size_t i = 0; i < job.arguments.size(); ++i) {
    const auto found = residents.find(job.plan->bindings[i].name);
    if (found != residents.end()) job.arguments[i] = {.handle = found->second, .resident = true};
  }
  return job;
}

Job InManyStages(Job job) {
  const Plan& old = *job.plan;
  // The steps stay the old plan's, which must therefore last as long.
  const std::shared_ptr<Plan> plan(new Plan{.bindings = old.bindings,
                                            .literals = old.literals,
                                            .outputs = old.outputs,
                                            .base = old.base != nullptr ? old.base : job.plan},
                                   [owner = job.plan](Plan* made) mutable {
                                     delete made;
                                     owner.reset();
                                   });
  for (const Buffer& buffer : old.buffers) {
    plan->buffers.push_back(
        {buffer.role, buffer.index, buffer.dtype, buffer.elements, buffer.is_output});
  }
  std::vector<std::reference_wrapper<const Step>> steps;
  for (const Stage& stage : old.stages) {
    steps.insert(steps.end(), stage.steps.begin(), stage.steps.end());
  }
  CompileMeter unguarded;
  ArrangeStages(steps, *plan, unguarded, /*light_row_bytes=*/0).IgnoreError();
  job.plan = plan;
  return job;
}

absl::StatusOr<TensorHandle> RunAndKeep(Device& device, Job job) {
  job.deliveries.assign(job.deliveries.size(), Delivery::kKeep);
  Execution execution(device, std::move(job), {});
  while (execution.RunTile(0) != TileResult::kFinished) {
  }
  HP_RETURN_IF_ERROR(execution.status());
  return execution.result(0);
}

std::vector<Outputs> RunAsCohort(Device& device, std::span<const Job> jobs) {
  Cohort cohort(device, [] {});
  std::vector<std::shared_ptr<Execution>> members;
  std::vector<Outputs> outputs;
  for (const Job& job : jobs) {
    members.push_back(std::make_shared<Execution>(device, job, JobProgress::Events()));
    cohort.Add({members.back(), [] {}});
    outputs.emplace_back(std::vector<Tensor>(job.plan->outputs.size()));
  }
  // Pieces are taken after each tile, so no member leaves early to wait for its caller.
  while (cohort.RunTile(0) != TileResult::kFinished) {
    for (size_t member = 0; member < jobs.size(); ++member) {
      while (const std::optional<Piece> piece = members[member]->TakePiece()) {
        const TensorType& type = jobs[member].plan->outputs[piece->output].type;
        Tensor& whole = (*outputs[member])[piece->output];
        if (piece->offset == 0) whole = Tensor::Allocate(type).value();
        std::copy_n(piece->elements.data(), piece->elements.bytes(),
                    whole.mutable_data() + piece->offset * SizeOf(type.dtype));
      }
    }
  }
  for (size_t member = 0; member < jobs.size(); ++member) {
    if (const absl::Status status = members[member]->status(); !status.ok())
      outputs[member] = status;
  }
  return outputs;
}

std::string FirstSignedDifference(const Tensor& got, const Tensor& want) {
  for (int64_t i = 0; IsFloat(want.dtype()) && i < want.elements(); ++i) {
    if (SameFloat(static_cast<float>(got.ValueAt(i)), static_cast<float>(want.ValueAt(i))))
      continue;
    return absl::StrCat("element ", i, " is ", got.ValueAt(i), ", not ", want.ValueAt(i));
  }
  return "";
}

std::string DifferenceOn(Device& device, absl::string_view program, const NamedTensors& inputs,
                         Zeros zeros) {
  const Job job = JobFor(program, inputs);
  const absl::StatusOr<std::vector<Tensor>> got = RunToEnd(device, job);
  std::string difference = got.ok() ? "" : got.status().ToString();
  const NamedTensors want = InterpretProgram(program, inputs).value();
  for (size_t i = 0; i < want.size() && difference.empty(); ++i) {
    const std::string& name = job.plan->outputs[i].name;
    difference = FirstDifference((*got)[i], want.at(name));
    if (difference.empty() && zeros == Zeros::kSigned) {
      difference = FirstSignedDifference((*got)[i], want.at(name));
    }
    if (!difference.empty()) absl::StrAppend(&difference, " for ", name);
  }
  if (difference.empty()) return difference;
  absl::StrAppend(&difference, " in\n", program);
  for (const auto& [name, tensor] : inputs) {
    absl::StrAppend(&difference, "\n", name, ": ", tensor.type().ToString());
  }
  return difference;
}

}  // namespace halfpipe::cuda
