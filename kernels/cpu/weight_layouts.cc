#include "kernels/cpu/weight_layouts.h"

#include <algorithm>
#include <optional>

#include "kernels/runtime/weight_read.h"

namespace halfpipe::cpu {
namespace {

// The row length with which interleaving would speed up a read, or 0.
int64_t RowLengthFor(const WeightRead& read) {
  // A shorter row is too little work for a call of the microkernel, and a longer one makes a group
  // too large to convert in a tile's time.
  constexpr int64_t kLeastRowLength = 16;
  constexpr int64_t kMostRowBytes = 128 << 10;
  // A left operand is read as interleaved groups only if the product is computed transposed.
  constexpr int64_t kMostRowsOnRight = 32;
  const Lines& weight = read.weight;
  const int64_t length = weight.line_stride;
  const bool fits = weight.depth_stride == 1 && length >= kLeastRowLength &&
                    length <= kMostRowBytes / SizeOf(weight.dtype) &&
                    weight.offset % length + weight.depth <= length &&
                    weight.offset / length % Interleaving::kRows == 0;
  return fits && (read.side == WeightRead::Side::kRight || read.rows <= kMostRowsOnRight) ? length
                                                                                          : 0;
}

// An upper bound, which counts an element again for each use.
double ElementsTouched(const Step& step, int access) {
  const auto is_access = [access](const Instruction& instruction) {
    return instruction.has_access() && instruction.argument == access;
  };
  return std::ranges::any_of(step.tape, is_access)
             ? static_cast<double>(step.elements())
             : std::max(step.flops() / 2, static_cast<double>(step.elements()));
}

std::optional<LayoutWish> WishFor(const Plan& plan, BufferId binding) {
  // Reading an element against its layout costs about this many times what a product gains.
  constexpr double kPenalty = 16;
  const Buffer& buffer = plan.buffers[binding];
  const auto elements = static_cast<double>(buffer.elements);
  int64_t row_length = 0;
  double multiplied = 0;
  double other = 0;
  for (const Buffer::Read& read : buffer.reads) {
    const Step& step = plan.stages[read.stage].steps[read.step];
    const std::optional<WeightRead> weight = WeightReadOf(plan, step);
    const int64_t length = weight && weight->access == read.access ? RowLengthFor(*weight) : 0;
    if (length > 0 && (row_length == 0 || row_length == length)) {
      row_length = length;
      multiplied += static_cast<double>(weight->weight.elements());
    } else {
      other += std::min(elements, ElementsTouched(step, read.access));
    }
  }
  if (multiplied > kPenalty * other) return LayoutWish{SizeOf(buffer.dtype), row_length};
  if (kPenalty * other >= elements) return LayoutWish{};
  return std::nullopt;
}

}  // namespace

std::vector<BindingWish> WishesOf(const Plan& plan) {
  constexpr int64_t kLeastBytes = 48 << 10;
  std::vector<BindingWish> wishes;
  for (BufferId id = 0; id < std::ssize(plan.bindings); ++id) {
    if (!IsFloat(plan.buffers[id].dtype) || plan.buffers[id].bytes() < kLeastBytes) continue;
    if (const std::optional<LayoutWish> wish = WishFor(plan, id)) wishes.push_back({id, *wish});
  }
  return wishes;
}

Rearranger::Rearranger(const Job& job, const std::vector<BindingWish>& wishes) : job_(job) {
  for (const BindingWish& wish : wishes) {
    const Job::Argument& argument = job.arguments[wish.binding];
    if (argument.resident &&
        argument.handle.storage()->Vote(wish.layout, argument.handle.type().bytes())) {
      due_.push_back(wish);
    }
  }
}

bool Rearranger::Step() {
  constexpr int64_t kTileBytes = 512 << 10;
  for (; !due_.empty() && allowance_bytes_ > 0; due_.pop_back()) {
    const TensorHandle& handle = job_.arguments[due_.back().binding].handle;
    const int64_t bytes =
        handle.storage()->Rearrange(due_.back().layout, handle.type().bytes(), kTileBytes);
    allowance_bytes_ -= bytes;
    if (bytes > 0) return true;
  }
  return false;
}

}  // namespace halfpipe::cpu
