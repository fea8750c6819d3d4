#include "kernels/compiler/library/sliding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

absl::StatusOr<int32_t> InRange(SymInt written, absl::string_view what, int64_t least) {
  const int64_t number = written.Specialize();
  if (number >= least && number <= kMaxWindowSize) return static_cast<int32_t>(number);
  return Invalid(what, " must be from ", least, " to ", kMaxWindowSize, ", not ", number);
}

// Reads one member of a window, given once or for each of `dimensions`. A window in one dimension
// has only a width, and its height stays as it is.
absl::Status ReadPair(const GraphBuilder& graph, const Value& value, absl::string_view what,
                      size_t dimensions, int64_t least, SlidingWindow::Pair& pair) {
  HP_ASSIGN_OR_RETURN(const SymShape given, ToIntegers(graph, value, what));
  if (given.size() != 1 && given.size() != dimensions) {
    return Invalid(what, " must be one integer", dimensions == 2 ? " or two" : "", ", not ",
                   ToString(given));
  }
  for (size_t i = 0; i < dimensions; ++i) {
    HP_ASSIGN_OR_RETURN(pair[pair.size() - dimensions + i],
                        InRange(given[i % given.size()], what, least));
  }
  return absl::OkStatus();
}

// A tensor's shape as [images, channels, height, width]. It may lack the images and the height.
SymShape AsImages(SymShape shape, size_t dimensions) {
  if (dimensions == 1) shape.insert(shape.end() - 1, 1);
  if (shape.size() == 3) shape.insert(shape.begin(), 1);
  return shape;
}

// The inverse of AsImages(), for a result that is to have `rank` axes.
SymShape FromImages(SymShape shape, size_t dimensions, size_t rank) {
  if (dimensions == 1) shape.erase(shape.end() - 2);
  if (shape.size() > rank) shape.erase(shape.begin());
  return shape;
}

// The shape of the result, with the channels of `images`.
absl::StatusOr<SymShape> Slide(const SlidingWindow& window, SymShape images) {
  for (const int axis : {0, 1}) {
    SymInt& size = images[2 + axis];
    const SymInt padded = size + 2 * int64_t{window.padding[axis]};
    if (size == 0 || padded < window.span(axis)) {
      return Invalid("the window spans ", window.span(axis), " positions, and the input has ",
                     size.hint(), " plus a padding of ", window.padding[axis], " on each side");
    }
    size = (padded - window.span(axis)) / window.stride[axis] + 1;
  }
  HP_RETURN_IF_ERROR(CheckShape(images));
  return images;
}

absl::StatusOr<NodeId> Convolve(GraphBuilder& graph, NodeId x, NodeId w, Arguments arguments) {
  if (!IsFloat(graph.dtype(x)) || !IsFloat(graph.dtype(w))) {
    return Invalid("both must be floats; cast with f32(", IsFloat(graph.dtype(x)) ? "w" : "x", ")");
  }
  const size_t rank = graph.shape(w).size();
  if ((rank != 3 && rank != 4) ||
      (graph.shape(x).size() != rank && graph.shape(x).size() != rank - 1)) {
    return Invalid(
        "x must be [N, C, L] with w [O, C / groups, K], or [N, C, H, W] with w [O, C / groups, "
        "KH, KW]");
  }
  const size_t dimensions = rank - 2;
  const SymShape images = AsImages(graph.shape(x), dimensions);
  const SymShape weights = AsImages(graph.shape(w), dimensions);
  SlidingWindow window;
  for (const int axis : {0, 1}) {
    HP_ASSIGN_OR_RETURN(window.size[axis], InRange(weights[2 + axis], "the window's size", 1));
  }
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[2], "stride", dimensions, 1, window.stride));
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[3], "padding", dimensions, 0, window.padding));
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[4], "dilation", dimensions, 1, window.dilation));
  HP_ASSIGN_OR_RETURN(const SymInt written_groups, ToInteger(graph, arguments[5], "groups"));
  const int64_t groups = written_groups.Specialize();
  if (groups < 1 || groups > kMaxWindowSize || images[1] % groups != 0 ||
      weights[0] % groups != 0) {
    return Invalid("groups is ", groups, ", but must divide both the ", images[1].hint(),
                   " input channels and the ", weights[0].hint(), " output channels");
  }
  if (weights[1] != images[1] / groups) {
    return Invalid("x has ", images[1].hint(), " channels, and w with groups=", groups, " takes ",
                   weights[1].hint() * groups);
  }
  SymShape like_result = images;
  like_result[1] = weights[0];
  HP_ASSIGN_OR_RETURN(const SymShape result, Slide(window, like_result));
  const DType dtype = CommonType(graph, arguments.first(2));
  const NodeId sums =
      graph.Conv(graph.Reshape(graph.Round(x), images), graph.Reshape(graph.Round(w), weights),
                 window, static_cast<int>(groups), {dtype, result});
  return graph.Reshape(sums, FromImages(result, dimensions, graph.shape(x).size()));
}

// A pooling kernel spreads the results over lanes or threads, and a reduction each result's taps.
// The latter suits a window that is large, is the whole plane, or is wide and far from the next.
bool PoolsByReduction(const SlidingWindow& window, const SymShape& images) {
  constexpr int32_t kLargestSize = 256;
  constexpr int64_t kMostTaps = 4096;
  constexpr int32_t kLeastWideStride = 8;
  const auto [height, width] = window.size;
  return std::max(height, width) > kLargestSize || window.taps() > kMostTaps ||
         (height == 1 && std::min(width, window.stride[1]) >= kLeastWideStride) ||
         (window.padding == SlidingWindow::Pair{} && images[2] == height && images[3] == width);
}

// Reduces a view of the padded images that has an axis for each of the window's.
absl::StatusOr<NodeId> ReduceWindows(GraphBuilder& graph, Op op, NodeId images,
                                     const SlidingWindow& window, const SymShape& result) {
  const Scalar identity{.real = op == Op::kAdd ? 0 : -std::numeric_limits<float>::infinity()};
  for (const size_t axis : {2, 3}) {
    SymShape margin = graph.shape(images);
    SymShape padded = margin;
    margin[axis] = window.padding[axis - 2];
    padded[axis] += 2 * margin[axis];
    HP_RETURN_IF_ERROR(CheckShape(padded));
    const NodeId fill = graph.Fill({graph.dtype(images), margin}, identity);
    images = graph.Concat({fill, images, fill}, axis, padded);
  }
  SymShape taps = result;
  SymLayout layout = DenseLayout(graph.shape(images));
  for (const size_t axis : {2, 3}) {
    const SymInt stride = layout.strides[axis];
    taps.push_back(window.size[axis - 2]);
    layout.strides.push_back(stride);
    layout.strides[axis] = stride * window.stride[axis - 2];
  }
  HP_RETURN_IF_ERROR(CheckShape(taps));
  return graph.Reshape(graph.Reduce(op, graph.View(images, taps, layout), 2), result);
}

absl::StatusOr<NodeId> Pool(GraphBuilder& graph, NodeId x, Arguments arguments, Op op) {
  const size_t rank = graph.shape(x).size();
  if (rank < 2 || rank > 4) return Invalid("x must be [N, C, L] or [N, C, H, W]");
  const Sequence* sizes = arguments[1].list();
  const size_t dimensions =
      rank == 4 || (rank == 3 && sizes != nullptr && sizes->items().size() == 2) ? 2 : 1;
  const DType dtype = graph.dtype(x);
  if (op == Op::kMaximum && IsInteger(dtype) && !IsByte(dtype)) {
    return Invalid("it takes floats, bytes or bools; cast with f32(x), which is exact up to 2**24");
  }
  SlidingWindow window;
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[1], "size", dimensions, 1, window.size));
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[arguments[2].is_none() ? 1 : 2], "stride",
                              dimensions, 1, window.stride));
  HP_RETURN_IF_ERROR(ReadPair(graph, arguments[3], "padding", dimensions, 0, window.padding));
  for (const int axis : {0, 1}) {
    if (window.padding[axis] <= window.size[axis] / 2) continue;
    return Invalid("a padding of ", window.padding[axis], " is more than half of the size, ",
                   window.size[axis]);
  }
  const SymShape images = AsImages(graph.shape(x), dimensions);
  HP_ASSIGN_OR_RETURN(const SymShape result, Slide(window, images));
  // Bytes and bools are exact in f16, which is half as much to hold as f32.
  const NodeId floats =
      IsFloat(dtype) ? x : graph.Cast(x, SizeOf(dtype) == 1 ? DType::kF16 : DType::kF32);
  NodeId pooled = graph.Reshape(floats, images);
  if (PoolsByReduction(window, images)) {
    HP_ASSIGN_OR_RETURN(pooled, ReduceWindows(graph, op, pooled, window, result));
  } else {
    pooled = graph.Pool(op, pooled, window, result);
  }
  if (op == Op::kAdd) {
    const DType mean_type = IsFloat(dtype) ? dtype : DType::kF32;
    // Multiplying is several times faster, and the reciprocal of a power of two is exact.
    const auto taps = static_cast<float>(window.taps());
    const bool multiplies = std::has_single_bit(static_cast<uint64_t>(window.taps()));
    const NodeId scale = graph.Fill({DType::kF32, result}, {.real = multiplies ? 1 / taps : taps});
    pooled = graph.Apply(multiplies ? Op::kMultiply : Op::kDivide, mean_type, {pooled, scale});
  } else if (!IsFloat(dtype)) {
    pooled = graph.Cast(pooled, IsByte(dtype) ? DType::kI32 : dtype);
  }
  return graph.Reshape(pooled, FromImages(result, dimensions, rank));
}

absl::StatusOr<Value> PoolOrRefuse(GraphBuilder& graph, Arguments arguments, Op op) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  const absl::StatusOr<NodeId> pooled = Pool(graph, x, arguments, op);
  if (pooled.ok()) return Value::Of(*pooled);
  return Invalid("cannot pool ", graph.type(x).ToString(), ": ", pooled.status().message());
}

}  // namespace

absl::StatusOr<Value> Conv(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId x, ToTensor(graph, arguments[0], "x"));
  HP_ASSIGN_OR_RETURN(const NodeId w, ToTensor(graph, arguments[1], "w"));
  const absl::StatusOr<NodeId> result = Convolve(graph, x, w, arguments);
  if (result.ok()) return Value::Of(*result);
  return Invalid("cannot convolve ", graph.type(x).ToString(), " with ", graph.type(w).ToString(),
                 ": ", result.status().message());
}

absl::StatusOr<Value> MaxPool(GraphBuilder& graph, Arguments arguments) {
  return PoolOrRefuse(graph, arguments, Op::kMaximum);
}

absl::StatusOr<Value> AvgPool(GraphBuilder& graph, Arguments arguments) {
  return PoolOrRefuse(graph, arguments, Op::kAdd);
}

}  // namespace halfpipe::language
