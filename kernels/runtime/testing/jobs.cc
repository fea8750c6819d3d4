#include "kernels/runtime/testing/jobs.h"

#include <random>
#include <span>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/runtime/run.h"

namespace halfpipe {
namespace {

template <typename Draw>
Tensor Drawn(const TensorType& type, uint64_t seed, Draw draw) {
  std::minstd_rand random(seed + 1);
  std::vector<double> values(type.elements());
  for (double& value : values) value = draw(random());
  return Tensor::FromValues(type, values).value();
}

}  // namespace

absl::StatusOr<Job> MakeJob(absl::string_view text, const NamedTensors& inputs, Delivery delivery,
                            const Tactics& tactics) {
  HP_ASSIGN_OR_RETURN(Graph graph, Compile(text, {}, FakeResidents(TypesOf(inputs))));
  return MakeJob(std::make_shared<Plan>(MakePlan(std::move(graph), tactics)), inputs, delivery);
}

Job MakeJob(std::shared_ptr<const Plan> plan, const NamedTensors& inputs, Delivery delivery) {
  Job job{.plan = std::move(plan)};
  for (const Tensor& tensor : BindTensors(job.plan->bindings, inputs, inputs)) {
    job.arguments.push_back({.handle = TensorHandle(tensor)});
  }
  job.deliveries.assign(job.plan->outputs.size(), delivery);
  return job;
}

absl::StatusOr<NamedTensors> RunProgram(Device& device, absl::string_view text,
                                        const NamedTensors& inputs, Delivery delivery,
                                        const Tactics& tactics) {
  HP_ASSIGN_OR_RETURN(const Job job, MakeJob(text, inputs, delivery, tactics));
  return RunJob(device, job);
}

absl::StatusOr<NamedTensors> RunJob(Device& device, const Job& job) {
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                      RunToEnd(device, job, device.description().parallelism));
  NamedTensors named;
  for (size_t index = 0; index < outputs.size(); ++index) {
    named[job.plan->outputs[index].name] = outputs[index];
  }
  return named;
}

TensorHandle Interleaved(const Tensor& tensor, int64_t row_length, int64_t most_groups) {
  const std::span bytes(tensor.data(), tensor.bytes());
  TensorHandle copy(Tensor::FromBytes(tensor.type(), bytes).value());
  const LayoutWish wish{SizeOf(tensor.dtype()), row_length};
  while (most_groups-- > 0 && copy.storage()->Rearrange(wish, tensor.bytes(), 1) > 0) {
  }
  return copy;
}

// Bytes wrap, so with a `most` of 128 they take every value.
Tensor RandomIntegers(const TensorType& type, uint64_t seed, int most) {
  return Drawn(type, seed, [&](int64_t bits) -> int64_t {
    const int64_t value = bits / 64 % (2 * most + 1) - most;
    if (type.dtype == DType::kU8) return static_cast<uint8_t>(value);
    return type.dtype == DType::kI8 ? static_cast<int8_t>(value) : value;
  });
}

Tensor RandomReals(const TensorType& type, uint64_t seed) {
  return Drawn(type, seed, [](int64_t bits) { return static_cast<double>(bits) * 0x1p-30 - 1; });
}

}  // namespace halfpipe
