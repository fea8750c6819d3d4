#include "kernels/compiler/plan/step.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/compiler/compile_meter.h"

namespace halfpipe {
namespace {

void EraseAxis(LoopNest& nest, size_t axis) {
  nest.shape.erase(nest.shape.begin() + axis);
  for (Access& access : nest.accesses) {
    access.layout.strides.erase(access.layout.strides.begin() + axis);
  }
}

}  // namespace

Extent Step::ExtentOf(int access, int64_t begin_row, int64_t end_row) const {
  const std::optional<Window>& window = accesses[access].window;
  Extent whole{std::numeric_limits<int64_t>::max(), -1};
  for (const Box& rows : BoxesOf(*this, begin_row, end_row)) {
    const std::optional<Box> box = window ? rows.Within(*this, *window) : rows;
    if (!box) continue;
    const Extent part = Visit([&](const auto& own) { return own.ExtentOf(*this, access, *box); });
    whole = {std::min(whole.lowest, part.lowest), std::max(whole.highest, part.highest)};
  }
  return whole;
}

bool Step::NeedsWhole(int access) const {
  return Visit([&](const auto& own) { return own.NeedsWhole(access); });
}

const ProductStep* Step::product() const {
  return Visit([](const auto& own) { return own.product(); });
}

void Step::MergeAxes() {
  const size_t first_row_axis = shape.size() - row_rank;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (axis < first_row_axis && shape[axis] == 1) {
      EraseAxis(*this, axis);
      continue;
    }
    const size_t inner = axis + 1;
    const bool starts_row = axis < first_row_axis && inner + row_rank == shape.size();
    if (inner == shape.size() || starts_row) continue;
    const auto has_one_stride = [&](const Access& access) {
      return access.layout.strides[axis] == access.layout.strides[inner] * shape[inner];
    };
    if (!std::ranges::all_of(accesses, has_one_stride)) continue;
    shape[inner] *= shape[axis];
    EraseAxis(*this, axis);
    if (axis >= first_row_axis) --row_rank;
  }
  if (shape.empty()) InsertUnitAxis(0);
  Visit([&](const auto& own) { own.RestoreAxes(*this); });
}

void Step::ForEachSize(SizeVisitor visit) {
  std::ranges::for_each(shape, visit);
  for (Access& access : accesses) {
    visit(access.layout.offset);
    std::ranges::for_each(access.layout.strides, visit);
    visit(access.gathered.size);
    visit(access.gathered.stride);
    if (!access.window) continue;
    visit(access.window->begin);
    visit(access.window->end);
  }
  std::visit([&](auto& own) { own.ForEachSize(visit); }, kind);
}

double Step::flops() const {
  double each = Visit([&](const auto& own) { return own.FlopsPerElement(*this); });
  for (const Instruction& instruction : tape) {
    using enum Instruction::Kind;
    const bool rounds = instruction.op == Op::kRoundToF16 || instruction.op == Op::kRoundToBf16;
    if (instruction.kind == kReduce || instruction.kind == kLookup ||
        (instruction.kind == kApply && !instruction.per_row && !rounds)) {
      each += 1;
    }
  }
  return each * static_cast<double>(elements());
}

bool Step::IsTwinOf(const Step& other, std::span<const Buffer> buffers) const {
  const auto are_alike = [&](BufferId a, BufferId b) {
    if (a == kNoBuffer || b == kNoBuffer) return a == b;
    return buffers[a].dtype == buffers[b].dtype && buffers[a].elements == buffers[b].elements &&
           (buffers[a].cell >= 0) == (buffers[b].cell >= 0);
  };
  // Naming every member makes a new one fail to compile here.
  const auto same_access = [&](const Access& a, const Access& b) {
    const auto& [buffer, layout, is_written, gathered, window] = a;
    return are_alike(buffer, b.buffer) && layout == b.layout && is_written == b.is_written &&
           gathered == b.gathered && window == b.window;
  };
  const auto bits = [](Scalar value) {
    return std::pair(std::bit_cast<uint32_t>(value.real), value.integer);
  };
  return shape == other.shape && row_rank == other.row_rank && tape == other.tape &&
         kind == other.kind && std::ranges::equal(accesses, other.accesses, same_access) &&
         std::ranges::equal(constants, other.constants, {}, bits, bits);
}

int64_t Step::heap_bytes() const {
  return HeapBytes(*this) + HeapBytes(fused) +
         Visit([](const auto& own) { return own.heap_bytes(); });
}

void Step::Verify(std::span<const Buffer> buffers) const {
  HP_DCHECK(!shape.empty() && elements() > 0 && row_rank <= std::ssize(shape));
  for (int index = 0; index < std::ssize(tape); ++index) {
    const Instruction& instruction = tape[index];
    HP_DCHECK(std::ranges::max(instruction.operands) < index);
    HP_DCHECK(instruction.kind != Instruction::Kind::kStore ||
              accesses[instruction.argument].is_written);
  }
  for (int index = 0; index < std::ssize(accesses); ++index) {
    const Access& access = accesses[index];
    HP_DCHECK(access.layout.strides.size() == shape.size());
    if (access.window) {
      const Access& position = accesses[access.window->position];
      HP_DCHECK(!access.is_written && position.buffer == kNoBuffer);
      HP_DCHECK(std::ranges::count(position.layout.strides, 1) == 1 &&
                std::ranges::count(position.layout.strides, 0) == std::ssize(shape) - 1);
    }
    if (access.buffer == kNoBuffer) continue;
    const Buffer& buffer = buffers[access.buffer];
    HP_DCHECK(!access.is_written || buffer.role == Buffer::Role::kComputed);
    const Extent extent = ExtentOf(index, 0, row_count());
    HP_DCHECK(extent.lowest >= 0 && extent.highest < buffer.elements);
  }
  Visit([&](const auto& own) { own.Verify(*this); });
}

}  // namespace halfpipe
