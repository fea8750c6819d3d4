#include "kernels/compiler/plan/plan.h"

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

int64_t Step::heap_bytes() const {
  const int64_t written_bytes = std::ssize(written) / 4 + kAllocationOverhead;
  return HeapBytes(tape) + HeapBytes(accesses) + written_bytes + HeapBytes(constants) +
         HeapBytes(fused);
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
  int64_t bytes = kBytes<Plan> + lowered_bytes + HeapBytes(bindings) + HeapBytes(literals) +
                  HeapBytes(buffers) + HeapBytes(stages) + HeapBytes(outputs);
  for (const Binding& binding : bindings) bytes += std::ssize(binding.name) + kAllocationOverhead;
  for (const Output& output : outputs) bytes += std::ssize(output.name) + kAllocationOverhead;
  for (const Tensor& literal : literals) bytes += literal.bytes() + kLiteralOverheadBytes;
  for (const Stage& stage : stages) {
    bytes += HeapBytes(stage.steps) + HeapBytes(stage.cell_row_bytes);
    for (const Step& step : stage.steps) bytes += step.heap_bytes();
  }
  return bytes;
}

}  // namespace halfpipe
