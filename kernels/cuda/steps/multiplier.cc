#include "kernels/cuda/steps/multiplier.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/gemm.h"

namespace halfpipe::cuda {
namespace {

// Chunks are cut at multiples of a tensor-core tile, which also keeps them aligned.
constexpr int64_t kTensorCoreSide = 128;
// With this many rows, a chunk of a wide product is about square.
constexpr int64_t kPreferredRows = 2048;

// The left operand, the right one and the result.
struct Views {
  View left;
  View right;
  View result;
  int64_t left_depth_stride = 0;
  int64_t right_depth_stride = 0;
};

// Moves the size of axis `outer` into `inner`, if one stride can step through both in each view.
void TryMerge(Shape& shape, Views& views, int outer, int inner, int64_t most) {
  if (shape[outer] == 1 || shape[outer] * shape[inner] > most) return;
  const std::array all = {&views.left, &views.right, &views.result};
  for (const View* view : all) {
    if (shape[inner] > 1 && view->strides[outer] != shape[inner] * view->strides[inner]) return;
  }
  if (shape[inner] == 1) {
    for (View* view : all) view->strides[inner] = view->strides[outer];
  }
  shape[inner] *= std::exchange(shape[outer], 1);
}

// The row-major result is the column-major product of the transposes: right' * left'.
absl::Status MultiplyBatches(const LaunchContext& launch, Shape shape, Views views, Gemm gemm) {
  const int m = static_cast<int>(shape.size()) - 2;
  const int n = m + 1;
  // Batch axes that share their right operand fold into M, which makes one larger product.
  for (int axis = m - 1; axis >= 0 && shape[m] > 1; --axis) {
    TryMerge(shape, views, axis, m, kLongestGemmSide);
  }
  for (int inner = m - 1; inner > 0; --inner) {
    for (int outer = inner - 1; outer >= 0; --outer) {
      TryMerge(shape, views, outer, inner, kMaxElements);
    }
  }
  gemm.m = shape[n];
  gemm.n = shape[m];
  const auto a = AnyLayout(gemm.m, gemm.k, views.right.strides[n], views.right_depth_stride);
  const auto b = AnyLayout(gemm.k, gemm.n, views.left_depth_stride, views.left.strides[m]);
  const auto d =
      ColumnMajorLayout(gemm.m, gemm.n, views.result.strides[n], views.result.strides[m]);
  if (!a || !b || !d) return absl::UnimplementedError("cuBLASLt cannot address a product");
  gemm.a.layout = *a;
  gemm.b.layout = *b;
  gemm.d.layout = *d;

  // cuBLASLt takes one batch axis. It gets the longest, and a loop runs over the others.
  const auto batch = std::max_element(shape.begin(), shape.begin() + m) - shape.begin();
  Shape limit = LimitLeadingAxes(shape, m, 1);
  if (batch < m) limit[batch] = kMostGemmBatches;
  return ForEachChunk(shape, limit, [&](const Box& box) {
    gemm.batches = batch < m ? box.shape[batch] : 1;
    const auto place = [&](Gemm::Matrix& matrix, const View& view) {
      matrix.address = view.From(box.start).origin;
      matrix.batch_stride = gemm.batches > 1 ? view.strides[batch] : 0;
    };
    place(gemm.a, views.right);
    place(gemm.b, views.left);
    place(gemm.d, views.result);
    return LaunchGemm(launch, gemm);
  });
}

bool HasBatchStrideBelow(const View& view, const Shape& shape, int64_t least) {
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) {
    if (shape[axis] > 1 && view.strides[axis] < least) return true;
  }
  return false;
}

}  // namespace

DType MultipliedType(DType left, DType right, int architecture) {
  if (left != right || (left == DType::kBf16 && architecture < 80)) return DType::kF32;
  return left;
}

Multiplier::Multiplier(const LaunchContext& launch, const Shape& shape, int64_t depth,
                       Matrices left, Matrices right, bool conservative)
    : launch_(launch),
      shape_(shape),
      depth_(depth),
      slice_depth_(std::min(depth_, launch.gpu.tuning().slice_depth)),
      conservative_(conservative),
      dtype_(conservative
                 ? DType::kF32
                 : MultipliedType(left.dtype, right.dtype, launch.gpu.properties().architecture)),
      left_{std::move(left), static_cast<int>(shape.size()) - 2},
      right_{std::move(right), static_cast<int>(shape.size()) - 1} {
  left_.staged = NeedsStaging(left_);
  right_.staged = NeedsStaging(right_);
}

bool Multiplier::NeedsStaging(const Operand& operand) const {
  const View& view = operand.matrices.view;
  return conservative_ || operand.matrices.dtype != dtype_ ||
         HasBatchStrideBelow(view, shape_, 0) ||
         !AnyLayout(std::min(shape_[operand.axis], kLongestGemmSide), slice_depth_,
                    view.strides[operand.axis], operand.matrices.depth_stride);
}

bool Multiplier::CanWrite(const Matrices& target) const {
  const bool rounds_once =
      target.dtype == DType::kF32 || (target.dtype == dtype_ && depth_ == slice_depth_);
  const Shape& strides = target.view.strides;
  return !conservative_ && rounds_once && !HasBatchStrideBelow(target.view, shape_, 1) &&
         ColumnMajorLayout(shape_[right_.axis], shape_[left_.axis], strides[right_.axis],
                           strides[left_.axis]);
}

Shape Multiplier::ChunkLimit(int64_t elements) const {
  // Bounds a staged copy of an operand to about twice `chunk_elements`.
  const int64_t staged_lines =
      DivideUp(2 * launch_.gpu.tuning().chunk_elements, RoundUp(slice_depth_, kernel::kGroup));
  const auto side = [&](const Operand& operand, int64_t most) {
    most = std::clamp<int64_t>(most, 1, kLongestGemmSide);
    if (operand.staged) most = std::min(most, staged_lines);
    return std::min(shape_[operand.axis], RoundDownIfAbove(most, kTensorCoreSide));
  };
  const int64_t least_rows =
      side(left_, std::min(kPreferredRows, DivideUp(elements, kTensorCoreSide)));
  const int64_t columns = side(right_, elements / least_rows);
  const int64_t rows = side(left_, elements / columns);
  int64_t batches = elements / (rows * columns);
  if (left_.staged) batches = std::min(batches, staged_lines / rows);
  if (right_.staged) batches = std::min(batches, staged_lines / columns);

  Shape limit = LimitLeadingAxes(shape_, left_.axis, batches);
  limit[left_.axis] = rows;
  limit[right_.axis] = columns;
  return limit;
}

absl::StatusOr<Matrices> Multiplier::Slice(const Operand& operand, const Box& chunk, int64_t first,
                                           int64_t depth, DeviceMemory& copy) const {
  const int64_t depth_stride = operand.matrices.depth_stride;
  View source = operand.matrices.view.From(chunk.start);
  source.origin += first * depth_stride * source.element_bytes;
  if (!operand.staged) return Matrices{source, dtype_, depth_stride};

  // The copy's last two axes are M or N, and K. The one with the smaller stride goes last, so that
  // the copy reads memory in order.
  const int64_t own_stride = source.strides[operand.axis];
  const bool depth_last = chunk.shape[operand.axis] == 1 ||
                          (depth > 1 && std::abs(depth_stride) <= std::abs(own_stride));
  const int own_axis = depth_last ? left_.axis : right_.axis;
  const int depth_axis = depth_last ? right_.axis : left_.axis;
  Shape shape = chunk.shape;
  shape[own_axis] = chunk.shape[operand.axis];
  shape[depth_axis] = depth;
  source.strides[own_axis] = own_stride;
  source.strides[depth_axis] = depth_stride;
  for (int axis = 0; axis < left_.axis; ++axis) {
    if (source.strides[axis] == 0) shape[axis] = 1;
  }

  Shape padded = shape;
  padded.back() = RoundUp(padded.back(), kernel::kGroup);
  HP_ASSIGN_OR_RETURN(copy, launch_.stream.Scratch(ElementCount(padded) * SizeOf(dtype_)));
  const View target = DenseView(copy.address(), dtype_, padded);
  const int rank = static_cast<int>(shape.size());
  HP_RETURN_IF_ERROR(LaunchTape(launch_, MakeCopyKernel(operand.matrices.dtype, dtype_, rank),
                                shape, std::array{source, target}));

  View staged = target;
  staged.strides[left_.axis] = staged.strides[right_.axis] = 0;
  staged.strides[operand.axis] = target.strides[own_axis];
  return Matrices{staged, dtype_, target.strides[depth_axis]};
}

absl::Status Multiplier::Multiply(const Box& chunk, const Matrices& target) const {
  Gemm gemm;
  gemm.a.dtype = gemm.b.dtype = dtype_;
  gemm.d.dtype = target.dtype;
  for (int64_t first = 0; first < depth_; first += slice_depth_) {
    gemm.k = std::min(slice_depth_, depth_ - first);
    gemm.add_to_d = first > 0;
    DeviceMemory left_copy;
    DeviceMemory right_copy;
    HP_ASSIGN_OR_RETURN(const Matrices left, Slice(left_, chunk, first, gemm.k, left_copy));
    HP_ASSIGN_OR_RETURN(const Matrices right, Slice(right_, chunk, first, gemm.k, right_copy));
    HP_RETURN_IF_ERROR(MultiplyBatches(
        launch_, chunk.shape,
        {left.view, right.view, target.view, left.depth_stride, right.depth_stride}, gemm));
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
