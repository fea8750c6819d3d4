#include "kernels/cuda/steps/matmul/multiplier.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <span>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/gemm.h"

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

  // cuBLASLt takes one batch axis. It gets the longest that it can, and a loop runs over the
  // others.
  int batch = m;
  for (int axis = 0; axis < m; ++axis) {
    const bool broadcasts = views.left.strides[axis] == 0 || views.right.strides[axis] == 0;
    if (broadcasts && !CanBroadcastBatches(launch.gpu)) continue;
    if (batch == m || shape[axis] > shape[batch]) batch = axis;
  }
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

std::optional<Box> Intersection(Box a, const Box& b) {
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    const int64_t end = std::min(a.start[axis] + a.shape[axis], b.start[axis] + b.shape[axis]);
    a.start[axis] = std::max(a.start[axis], b.start[axis]);
    a.shape[axis] = end - a.start[axis];
    if (a.shape[axis] <= 0) return std::nullopt;
  }
  return a;
}

// `index` as seen from `origin`.
Shape RelativeTo(const Shape& origin, Shape index) {
  for (size_t axis = 0; axis < index.size(); ++axis) index[axis] -= origin[axis];
  return index;
}

// The part with index 0 at `start`, from depth `k` on.
Matrices MatricesFrom(const OperandPart& part, const Shape& start, int64_t k) {
  Matrices matrices = part.matrices;
  matrices.view = matrices.view.From(start);
  matrices.view.origin +=
      (k - part.depth_begin) * matrices.depth_stride * matrices.view.element_bytes;
  return matrices;
}

// The largest chunk of `shape` that has at most about `elements` elements, and needs at most so
// many rows of the left operand and columns of the right one, counted across the batch.
Shape LimitChunk(const Shape& shape, int64_t elements, int64_t left_lines, int64_t right_lines) {
  const int m = static_cast<int>(shape.size()) - 2;
  const int n = m + 1;
  const auto side = [&](int axis, int64_t most) {
    most = std::clamp<int64_t>(most, 1, kLongestGemmSide);
    most = std::min(most, axis == m ? left_lines : right_lines);
    return std::min(shape[axis], RoundDownIfAbove(most, kTensorCoreSide));
  };
  const int64_t least_rows = side(m, std::min(kPreferredRows, DivideUp(elements, kTensorCoreSide)));
  const int64_t columns = side(n, elements / least_rows);
  const int64_t rows = side(m, elements / columns);
  Shape limit = LimitLeadingAxes(
      shape, m, std::min({elements / (rows * columns), left_lines / rows, right_lines / columns}));
  limit[m] = rows;
  limit[n] = columns;
  return limit;
}

}  // namespace

DType CommonFactorType(DType left, DType right) {
  if (IsByte(left)) return right;
  return left == right || IsByte(right) ? left : DType::kF32;
}

DType MultipliedType(DType left, DType right, int architecture) {
  const DType common = CommonFactorType(left, right);
  if (IsByte(common)) return DType::kF16;
  return common == DType::kBf16 && architecture < 80 ? DType::kF32 : common;
}

Shape ProductChunkLimit(const Shape& shape, int64_t elements) {
  return LimitChunk(shape, elements, kMaxElements, kMaxElements);
}

// Its methods are those of Multiplier, with indices that count from the start of box().
class Multiplier::Piece {
 public:
  Piece(const LaunchContext& launch, const Box& box, int64_t depth, Matrices left, Matrices right,
        bool adds, bool conservative);

  const Box& box() const { return box_; }
  bool CanWrite(const Matrices& target) const;
  Shape ChunkLimit(int64_t elements) const;
  absl::Status Multiply(const Box& chunk, const Matrices& target) const;

 private:
  struct Operand {
    Matrices matrices;
    int axis = 0;  // M or N
    bool staged = false;
  };

  bool NeedsStaging(const Operand& operand) const;
  // The operand for one chunk and one slice of K, in `copy` if it is staged.
  absl::StatusOr<Matrices> Slice(const Operand& operand, const Box& chunk, int64_t first,
                                 int64_t depth, DeviceMemory& copy) const;

  const LaunchContext& launch_;
  const Box box_;
  const int64_t depth_;
  const int64_t slice_depth_;
  // Whether the target already holds the sums over earlier parts of K.
  const bool adds_;
  const bool conservative_;
  const DType dtype_;
  Operand left_;
  Operand right_;
};

Multiplier::Piece::Piece(const LaunchContext& launch, const Box& box, int64_t depth, Matrices left,
                         Matrices right, bool adds, bool conservative)
    : launch_(launch),
      box_(box),
      depth_(depth),
      slice_depth_(std::min(depth_, launch.gpu.tuning().slice_depth)),
      adds_(adds),
      conservative_(conservative),
      dtype_(conservative
                 ? DType::kF32
                 : MultipliedType(left.dtype, right.dtype, launch.gpu.properties().architecture)),
      left_{std::move(left), static_cast<int>(box.shape.size()) - 2},
      right_{std::move(right), static_cast<int>(box.shape.size()) - 1} {
  left_.staged = NeedsStaging(left_);
  right_.staged = NeedsStaging(right_);
}

bool Multiplier::Piece::NeedsStaging(const Operand& operand) const {
  const View& view = operand.matrices.view;
  return conservative_ || operand.matrices.dtype != dtype_ ||
         HasBatchStrideBelow(view, box_.shape, 0) ||
         !AnyLayout(std::min(box_.shape[operand.axis], kLongestGemmSide), slice_depth_,
                    view.strides[operand.axis], operand.matrices.depth_stride);
}

bool Multiplier::Piece::CanWrite(const Matrices& target) const {
  const bool rounds_once =
      target.dtype == DType::kF32 || (target.dtype == dtype_ && depth_ == slice_depth_ && !adds_);
  const Shape& strides = target.view.strides;
  return !conservative_ && rounds_once && !HasBatchStrideBelow(target.view, box_.shape, 1) &&
         ColumnMajorLayout(box_.shape[right_.axis], box_.shape[left_.axis], strides[right_.axis],
                           strides[left_.axis]);
}

Shape Multiplier::Piece::ChunkLimit(int64_t elements) const {
  // Bounds a staged copy of an operand to about twice `chunk_elements`.
  const int64_t staged_lines =
      DivideUp(2 * launch_.gpu.tuning().chunk_elements, RoundUp(slice_depth_, kernel::kGroup));
  return LimitChunk(box_.shape, elements, left_.staged ? staged_lines : kMaxElements,
                    right_.staged ? staged_lines : kMaxElements);
}

absl::StatusOr<Matrices> Multiplier::Piece::Slice(const Operand& operand, const Box& chunk,
                                                  int64_t first, int64_t depth,
                                                  DeviceMemory& copy) const {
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

absl::Status Multiplier::Piece::Multiply(const Box& chunk, const Matrices& target) const {
  Gemm gemm;
  gemm.a.dtype = gemm.b.dtype = dtype_;
  gemm.d.dtype = target.dtype;
  for (int64_t first = 0; first < depth_; first += slice_depth_) {
    gemm.k = std::min(slice_depth_, depth_ - first);
    gemm.add_to_d = adds_ || first > 0;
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

Multiplier::Multiplier(const LaunchContext& launch, const Shape& shape, int64_t depth,
                       Matrices left, Matrices right, bool conservative)
    : shape_(shape) {
  pieces_.emplace_back(launch, Box{Shape(shape.size(), 0), shape}, depth, std::move(left),
                       std::move(right), /*adds=*/false, conservative);
}

Multiplier::Multiplier(const LaunchContext& launch, const Shape& shape,
                       std::span<const OperandPart> left, std::span<const OperandPart> right,
                       bool conservative)
    : shape_(shape) {
  for (const OperandPart& a : left) {
    for (const OperandPart& b : right) {
      const int64_t begin = std::max(a.depth_begin, b.depth_begin);
      const int64_t end = std::min(a.depth_end, b.depth_end);
      const std::optional<Box> box = Intersection(a.box, b.box);
      if (!box || begin >= end) continue;
      pieces_.emplace_back(launch, *box, end - begin, MatricesFrom(a, box->start, begin),
                           MatricesFrom(b, box->start, begin), /*adds=*/begin > 0, conservative);
    }
  }
}

Multiplier::Multiplier(const Multiplier&) = default;
Multiplier::~Multiplier() = default;

bool Multiplier::CanWrite(const Matrices& target) const {
  return std::ranges::all_of(pieces_, [&](const Piece& piece) { return piece.CanWrite(target); });
}

Shape Multiplier::ChunkLimit(int64_t elements) const {
  if (pieces_.size() == 1) return pieces_.front().ChunkLimit(elements);
  return ProductChunkLimit(shape_, elements);
}

absl::Status Multiplier::Multiply(const Box& chunk, const Matrices& target) const {
  if (pieces_.size() == 1) return pieces_.front().Multiply(chunk, target);
  for (const Piece& piece : pieces_) {
    const std::optional<Box> shared = Intersection(chunk, piece.box());
    if (!shared) continue;
    // Each piece bounds its own staged copies, so that one odd part does not shrink every chunk.
    HP_RETURN_IF_ERROR(ForEachChunk(shared->shape, piece.ChunkLimit(kMaxElements), [&](Box box) {
      for (size_t axis = 0; axis < box.start.size(); ++axis) box.start[axis] += shared->start[axis];
      return piece.Multiply({RelativeTo(piece.box().start, box.start), box.shape},
                            {target.view.From(RelativeTo(chunk.start, box.start)), target.dtype});
    }));
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
