#include "kernels/compiler/plan/plan.h"

#include <algorithm>

namespace halfpipe {

int64_t Plan::ElementsRead(BufferId input, int stage, int64_t begin, int64_t end) const {
  int64_t elements = 0;
  for (const Buffer::Read& read :
       std::ranges::equal_range(buffers[input].reads, stage, {}, &Buffer::Read::stage)) {
    const Step& step = stages[stage].steps[read.step];
    const int64_t rows = stages[stage].RowsOf(step);
    elements = std::max(elements, step.ExtentOf(read.access, begin * rows, end * rows).highest + 1);
  }
  return elements;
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

int64_t Plan::tables_bytes() const {
  int64_t bytes =
      HeapBytes(bindings) + HeapBytes(literals) + HeapBytes(buffers) + HeapBytes(outputs);
  for (const Binding& binding : bindings) bytes += std::ssize(binding.name) + kAllocationOverhead;
  for (const Output& output : outputs) bytes += std::ssize(output.name) + kAllocationOverhead;
  for (const Tensor& literal : literals) bytes += literal.bytes() + kLiteralOverheadBytes;
  return bytes;
}

int64_t Plan::footprint_bytes() const {
  int64_t bytes =
      kBytes<Plan> + lowered_bytes + tables_bytes() + HeapBytes(stages) + HeapBytes(own_steps);
  for (const Buffer& buffer : buffers) bytes += HeapBytes(buffer.reads);
  for (const Stage& stage : stages) {
    bytes += HeapBytes(stage.steps) + HeapBytes(stage.cell_row_bytes) + HeapBytes(stage.inputs) +
             HeapBytes(stage.allocated) + HeapBytes(stage.released);
  }
  for (const Step& step : own_steps) bytes += step.heap_bytes();
  return bytes;
}

}  // namespace halfpipe
