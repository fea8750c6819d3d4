#include "kernels/compiler/plan/traffic.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <optional>

namespace halfpipe {
namespace {

// A kind may write fewer results than its rows have elements, as a top-k does. The extent of one
// row tells how many.
int64_t WrittenAlongLastAxis(const Step& step, int access, Box box) {
  const int64_t stride = std::abs(step.accesses[access].layout.strides.back());
  if (stride == 0) return 1;
  std::fill(box.shape.begin(), box.shape.end() - 1, 1);
  const Extent row = step.Visit([&](const auto& kind) { return kind.ExtentOf(step, access, box); });
  return (row.highest - row.lowest) / stride + 1;
}

StridedElements WrittenIn(const Step& step, int index, Box box) {
  const Access& access = step.accesses[index];
  StridedElements written{.buffer = access.buffer, .layout = {box.OffsetIn(access.layout)}};
  box.shape.back() = WrittenAlongLastAxis(step, index, box);
  std::vector<BufferAxis> axes;
  for (size_t axis = 0; axis < box.shape.size(); ++axis) {
    const int64_t size = box.shape[axis];
    const int64_t stride = access.layout.strides[axis];
    // A value of a whole row is stored with a stride of 0 along it.
    if (size == 1 || stride == 0) continue;
    if (stride < 0) written.layout.offset += (size - 1) * stride;
    axes.push_back({size, std::abs(stride)});
  }
  if (axes.empty()) axes.push_back({1, 1});
  std::ranges::sort(axes, std::greater(), &BufferAxis::stride);
  for (const auto& [size, stride] : axes) {
    if (!written.shape.empty() && written.layout.strides.back() == size * stride) {
      written.shape.back() *= size;
      written.layout.strides.back() = stride;
    } else {
      written.shape.push_back(size);
      written.layout.strides.push_back(stride);
    }
  }
  return written;
}

// How many elements an access addresses at different points of the index space.
int64_t DistinctPoints(const Step& step, const Access& access) {
  std::optional<Box> box = Box{Shape(step.shape.size(), 0), step.shape};
  if (access.window) box = box->Within(step, *access.window);
  if (!box) return 0;
  int64_t points = 1;
  for (size_t axis = 0; axis < box->shape.size(); ++axis) {
    if (access.layout.strides[axis] != 0) points *= box->shape[axis];
  }
  return points;
}

int64_t DistinctReads(const Step& step, int index) {
  const Access& access = step.accesses[index];
  const Extent extent = step.ExtentOf(index, 0, step.row_count());
  if (extent.highest < 0) return 0;
  const int64_t span = extent.highest - extent.lowest + 1;
  if (const ProductStep* product = step.product()) {
    for (const ProductStep::Factor* factor : {&product->left, &product->right}) {
      const auto part = std::ranges::find(*factor, index, &ProductStep::Part::access);
      if (part == factor->end()) continue;
      const int64_t depth = part->depth_stride == 0 ? 1 : part->depth_end - part->depth_begin;
      const int64_t points = DistinctPoints(step, access);
      return points > span / depth ? span : points * depth;
    }
  }
  const auto is_read_by = [&](Instruction::Kind kind) {
    return std::ranges::any_of(step.tape, [&](const Instruction& instruction) {
      return instruction.kind == kind && instruction.argument == index;
    });
  };
  if (is_read_by(Instruction::Kind::kGather)) return std::min(span, step.elements());
  const bool is_loaded = access.window || is_read_by(Instruction::Kind::kLoad);
  return is_loaded ? std::min(span, DistinctPoints(step, access)) : span;
}

}  // namespace

std::vector<StridedElements> WritesOf(const Step& step, int64_t begin, int64_t end) {
  std::vector<StridedElements> written;
  for (const Box& box : BoxesOf(step, begin, end)) {
    for (int index = 0; index < std::ssize(step.accesses); ++index) {
      if (step.accesses[index].is_written) written.push_back(WrittenIn(step, index, box));
    }
  }
  return written;
}

int64_t BytesReadAndWritten(const Step& step, std::span<const Buffer> buffers) {
  std::map<BufferId, int64_t> read;
  for (int index = 0; index < std::ssize(step.accesses); ++index) {
    const Access& access = step.accesses[index];
    if (access.buffer != kNoBuffer && !access.is_written)
      read[access.buffer] += DistinctReads(step, index);
  }
  int64_t bytes = 0;
  for (const auto& [id, elements] : read) {
    bytes += std::min(elements, buffers[id].elements) * SizeOf(buffers[id].dtype);
  }
  for (const StridedElements& written : WritesOf(step, 0, step.row_count())) {
    bytes += ElementCount(written.shape) * SizeOf(buffers[written.buffer].dtype);
  }
  return bytes;
}

}  // namespace halfpipe
