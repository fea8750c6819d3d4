#include "kernels/plan/plan.h"

#include <utility>

#include "kernels/plan/fuse.h"
#include "kernels/plan/simplify.h"
#include "kernels/plan/stages.h"

namespace halfpipe {

int64_t Step::row_length() const {
  int64_t length = 1;
  for (size_t axis = shape.size() - row_rank; axis < shape.size(); ++axis) length *= shape[axis];
  return length;
}

double Step::flops() const {
  double each = kind == Kind::kProduct ? 2.0 * static_cast<double>(depth()) : 0;
  for (const Instruction& instruction : tape) {
    using enum Instruction::Kind;
    const bool rounds = instruction.op == Op::kRoundToF16 || instruction.op == Op::kRoundToBf16;
    if (instruction.kind == kReduce || instruction.kind == kLookup ||
        (instruction.kind == kApply && !instruction.per_row && !rounds)) {
      each += 1;
    }
  }
  return each * static_cast<double>(ElementCount(shape));
}

int Plan::kernel_count() const {
  size_t count = 0;
  for (const Stage& stage : stages) count += stage.steps.size();
  return static_cast<int>(count);
}

double Plan::flops() const {
  double total = 0;
  for (const Stage& stage : stages) {
    for (const Step& step : stage.steps) total += step.flops();
  }
  return total;
}

int64_t Plan::footprint_bytes() const {
  size_t bytes = sizeof(Plan) + buffers.size() * sizeof(Buffer);
  for (const Binding& binding : bindings) bytes += sizeof(Binding) + binding.name.size();
  for (const Output& output : outputs) bytes += sizeof(Output) + output.name.size();
  for (const Tensor& literal : literals) bytes += sizeof(Tensor) + literal.bytes();
  // The steps count again for what a device derives from them.
  constexpr size_t kCopies = 3;
  for (const Stage& stage : stages) {
    for (const Step& step : stage.steps) {
      bytes += kCopies * (sizeof(Step) + step.tape.size() * sizeof(Instruction) +
                          step.accesses.size() * sizeof(Access));
    }
  }
  return static_cast<int64_t>(bytes);
}

Plan MakePlan(Graph graph) {
  graph = Simplify(std::move(graph));
  Plan plan{.bindings = std::move(graph.bindings), .literals = std::move(graph.literals)};
  ArrangeStages(Fuse(graph, plan), plan);
  return plan;
}

}  // namespace halfpipe
