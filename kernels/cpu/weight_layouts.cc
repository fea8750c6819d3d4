#include "kernels/cpu/weight_layouts.h"

#include <algorithm>
#include <optional>
#include <variant>

#include "kernels/runtime/filter_lines.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe::cpu {
namespace {

// The row length with which interleaving would speed up a read of these lines, or 0.
int64_t RowLengthFor(const Lines& weight) {
  // A shorter row is too little work for a call of the microkernel, and a longer one makes a group
  // too large to convert in a tile's time.
  constexpr int64_t kLeastRowLength = 16;
  constexpr int64_t kMostRowBytes = 128 << 10;
  const int64_t length = weight.line_stride;
  const bool fits = weight.depth_stride == 1 && length >= kLeastRowLength &&
                    length <= kMostRowBytes / SizeOf(weight.dtype) &&
                    weight.offset % length + weight.depth <= length &&
                    weight.offset / length % Interleaving::kRows == 0;
  return fits ? length : 0;
}

// The lines that a step reads through `access`, if it would multiply by them in groups.
std::optional<Lines> MultipliedLines(const Plan& plan, const Step& step, int access) {
  if (const auto* conv = std::get_if<ConvStep>(&step.kind)) {
    if (access != conv->weights.access || !HasContiguousFilters(*conv)) return std::nullopt;
    const Access& filters = step.accesses[access];
    return Lines{.dtype = plan.buffers[filters.buffer].dtype,
                 .offset = filters.layout.offset,
                 .line_stride = filters.layout.strides[1],
                 .depth_stride = 1,
                 .count = step.shape[1],
                 .depth = conv->depth()};
  }
  // A left operand is read as interleaved groups only if the product is computed transposed.
  constexpr int64_t kMostRowsOnRight = 32;
  const std::optional<WeightRead> read = WeightReadOf(plan, step);
  if (!read || read->access != access ||
      (read->side == WeightRead::Side::kLeft && read->rows > kMostRowsOnRight)) {
    return std::nullopt;
  }
  return read->weight;
}

// Packing an operand of `@` costs about the same in either layout. Any other read is slower in an
// interleaved one. For those this is an upper bound, which counts an element again for each use.
double ElementsReadSlowly(const Step& step, int access) {
  if (const ProductStep* product = step.product()) {
    const auto is_part = [access](const ProductStep::Part& part) { return part.access == access; };
    if (std::ranges::any_of(product->left, is_part) || std::ranges::any_of(product->right, is_part))
      return 0;
  }
  const auto is_access = [access](const Instruction& instruction) {
    return instruction.has_access() && instruction.argument == access;
  };
  const auto elements = static_cast<double>(step.elements());
  return std::ranges::any_of(step.tape, is_access) ? elements
                                                   : std::max(step.flops() / 2, elements);
}

std::optional<LayoutWish> WishFor(const Plan& plan, BufferId binding) {
  // In multiples of a product's gain. One row on its own brings in the 16 of its group, while a
  // scan uses them all.
  constexpr double kLossPerElement = 16;
  constexpr double kLossOfScan = 3;
  constexpr int64_t kLeastBytes = 48 << 10;
  const Buffer& buffer = plan.buffers[binding];
  const bool can_be_factor = IsFloat(buffer.dtype) || IsByte(buffer.dtype);
  if (!can_be_factor || buffer.bytes() < kLeastBytes) return std::nullopt;
  int64_t row_length = 0;
  double multiplied = 0;
  double slow = 0;
  for (const Buffer::Read& read : buffer.reads) {
    const Step& step = plan.stages[read.stage].steps[read.step];
    const std::optional<Lines> weight = MultipliedLines(plan, step, read.access);
    const int64_t length = weight ? RowLengthFor(*weight) : 0;
    if (length > 0 && (row_length == 0 || row_length == length)) {
      row_length = length;
      multiplied += static_cast<double>(weight->elements());
    } else {
      slow += ElementsReadSlowly(step, read.access);
    }
  }
  const auto elements = static_cast<double>(buffer.elements);
  const auto balance = static_cast<float>(std::min(multiplied / elements, 1.0) -
                                          std::min(kLossPerElement * slow / elements, kLossOfScan));
  if (balance > 0) return LayoutWish{SizeOf(buffer.dtype), row_length, balance};
  if (balance < 0) return LayoutWish{.strength = -balance};
  return std::nullopt;
}

}  // namespace

std::vector<BindingWish> WishesOf(const Plan& plan, const std::vector<BindingWish>* base) {
  std::vector<bool> is_new(plan.bindings.size(), base == nullptr);
  for (const Step& step : plan.own_steps) {
    for (const Access& access : step.accesses) {
      if (access.buffer != kNoBuffer && access.buffer < std::ssize(is_new))
        is_new[access.buffer] = true;
    }
  }
  std::vector<BindingWish> wishes;
  if (base != nullptr) {
    wishes = *base;
    std::erase_if(wishes, [&](const BindingWish& wish) { return is_new[wish.binding]; });
  }
  for (BufferId id = 0; id < std::ssize(is_new); ++id) {
    if (!is_new[id]) continue;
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
