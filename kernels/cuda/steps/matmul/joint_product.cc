#include "kernels/cuda/steps/matmul/joint_product.h"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/matmul/product_step.h"
#include "kernels/cuda/steps/matmul/row_stack.h"

namespace halfpipe::cuda {

// A stack of rows times a weight, as a step of its own that yields the sums. So it has the routes
// of any other product. The weight is always on the right, where the kernel for few rows streams
// it.
class StackedProduct {
 public:
  StackedProduct(DType dtype, int64_t rows, const Lines& weight, FastPaths fast_paths)
      : buffers_{{{.dtype = dtype}, {.dtype = weight.dtype}}},
        nest_{.shape = {rows, weight.count},
              .row_rank = 1,
              .tape = {{.kind = Instruction::Kind::kReceive},
                       {.kind = Instruction::Kind::kYield, .operands = {0, -1, -1}}},
              .accesses = {{.buffer = 0, .layout = {.strides = {StackStride(weight.depth), 0}}},
                           {.buffer = 1, .layout = {.strides = {0, weight.line_stride}}}}},
        step_{.left = {{.access = 0, .depth_stride = 1, .depth_end = weight.depth}},
              .right = {{.access = 1,
                         .depth_stride = weight.depth_stride,
                         .depth_end = weight.depth}},
              .depth = weight.depth},
        product_({buffers_, nest_, fast_paths}, step_) {}
  StackedProduct(const StackedProduct&) = delete;
  StackedProduct& operator=(const StackedProduct&) = delete;

  static OnceCache<StackedProduct>::Result Of(Gpu& gpu, DType dtype, int64_t rows,
                                              const Lines& weight) {
    const std::string key =
        absl::StrCat(DTypeName(dtype), " ", rows, " ", DTypeName(weight.dtype), " ", weight.count,
                     " ", weight.depth, " ", weight.line_stride, " ", weight.depth_stride);
    return gpu.stacked_products().GetOrMake(key, [&] {
      return std::make_shared<const StackedProduct>(dtype, rows, weight, gpu.fast_paths());
    });
  }

  int64_t bytes() const {
    return kBytes<StackedProduct> + HeapBytes(nest_) + step_.heap_bytes() + product_.heap_bytes();
  }

  // Multiplies by `count` lines of the weight, from `first` on.
  absl::Status Enqueue(const LaunchContext& launch, Word stack, Word weight, int64_t first,
                       int64_t count, const View& sums) const {
    const auto view_of = [&](int operand, Word origin) {
      const Shape& strides = nest_.accesses[operand].layout.strides;
      return View{origin, SizeOf(buffers_[operand].dtype), strides}.From({0, first});
    };
    return product_.Enqueue(launch, {nest_.shape.front(), count},
                            std::array{view_of(0, stack), view_of(1, weight)}, sums);
  }

 private:
  const std::array<Buffer, 2> buffers_;
  const LoopNest nest_;
  const ProductStep step_;
  const StepProduct product_;
};

namespace {

// A member's place in the stack, which has a row for each index of its box but for the weight's
// axis.
class StackMember {
 public:
  StackMember(const WeightProduct& member, int64_t first_row)
      : member_(member),
        weight_is_left_(member.side == WeightRead::Side::kLeft),
        weight_axis_(member.shape.size() - (weight_is_left_ ? 2 : 1)),
        first_row_(first_row),
        receiver_(member.kernel.MakeReceiver(member.launch, member.shape, member.views)) {
    Shape shape = member.shape;
    shape[weight_axis_] = 1;
    rows_ = ElementCount(shape);
    row_layout_ = DenseLayout(shape);
  }

  int64_t rows() const { return rows_; }

  Word weight_address() const {
    const ProductStep& product = member_.product;
    return member_.views[(weight_is_left_ ? product.left : product.right).front().access].origin;
  }

  // One for each matrix of each part of the other operand.
  void AddPieces(std::vector<StackPiece>& pieces) const {
    const ProductStep::Factor& operand =
        weight_is_left_ ? member_.product.right : member_.product.left;
    const int batch_rank = static_cast<int>(member_.shape.size()) - 2;
    const int axis = weight_is_left_ ? batch_rank + 1 : batch_rank;
    for (const OperandPart& part :
         PartsOf(member_.context, operand, member_.shape, member_.views)) {
      const View view = part.matrices.view.From(part.box.start);
      const auto add = [&](const Box& matrix) {
        const int64_t row =
            first_row_ + part.box.OffsetIn(row_layout_) + matrix.OffsetIn(row_layout_);
        pieces.push_back({part.matrices.dtype,
                          part.depth_begin,
                          part.depth_end,
                          row,
                          row + matrix.shape[axis],
                          {view.From(matrix.start).origin,
                           view.element_bytes,
                           {view.strides[axis], part.matrices.depth_stride}}});
        return absl::OkStatus();
      };
      ForEachChunk(part.box.shape, LimitLeadingAxes(part.box.shape, batch_rank, 1), add)
          .IgnoreError();
    }
  }

  // `sums` has the whole stack's rows, for `count` lines of the weight from `first` on.
  absl::Status Receive(const View& sums, int64_t first, int64_t count) {
    Box chunk = {Shape(member_.shape.size(), 0), member_.shape};
    chunk.start[weight_axis_] = first;
    chunk.shape[weight_axis_] = count;
    View own = sums.From({first_row_, 0});
    own.strides = row_layout_.strides;
    for (int64_t& stride : own.strides) stride *= sums.strides.front();
    own.strides[weight_axis_] = 1;
    return receiver_->Receive(chunk, own);
  }

 private:
  const WeightProduct& member_;
  const bool weight_is_left_;
  const size_t weight_axis_;
  const int64_t first_row_;
  int64_t rows_ = 0;
  Layout row_layout_;
  std::unique_ptr<SumsReceiver> receiver_;
};

}  // namespace

absl::Status EnqueueJointProduct(std::span<const WeightProduct> members, const Lines& weight) {
  // Chunks are whole tiles of any route, which also keeps them aligned.
  constexpr int64_t kLinesInTile = 256;
  const LaunchContext launch = {members.front().launch.gpu, members.front().launch.stream};
  std::vector<StackMember> stacked;
  std::vector<StackPiece> pieces;
  stacked.reserve(members.size());
  int64_t rows = 0;
  for (const WeightProduct& member : members) {
    stacked.emplace_back(member, rows).AddPieces(pieces);
    rows += stacked.back().rows();
  }
  DType dtype = weight.dtype;
  for (const StackPiece& piece : pieces) dtype = CommonFactorType(dtype, piece.dtype);
  if (IsByte(dtype)) dtype = DType::kF16;
  const int64_t lines =
      std::min(weight.count,
               RoundDownIfAbove(DivideUp(launch.gpu.tuning().chunk_elements, rows), kLinesInTile));

  HP_ASSIGN_OR_RETURN(const auto product, StackedProduct::Of(launch.gpu, dtype, rows, weight));
  HP_ASSIGN_OR_RETURN(const ScratchArray stack,
                      StackRows(launch, dtype, rows, weight.depth, pieces));
  HP_ASSIGN_OR_RETURN(
      const ScratchArray sums,
      ScratchArray::Make(launch, DType::kF32, {rows, RoundUp(lines, kernel::kGroup)}));
  for (int64_t first = 0; first < weight.count; first += lines) {
    const int64_t count = std::min(lines, weight.count - first);
    HP_RETURN_IF_ERROR(product->Enqueue(launch, stack.view.origin, stacked.front().weight_address(),
                                        first, count, sums.view));
    for (StackMember& member : stacked) HP_RETURN_IF_ERROR(member.Receive(sums.view, first, count));
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda
