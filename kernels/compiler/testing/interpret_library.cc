#include "kernels/compiler/testing/interpret_library.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/ops/evaluate.h"

namespace halfpipe {
namespace {

using Scalars = std::vector<Scalar>;

// Calls `visit(first, stride, length)` for each line of elements along the node's axis.
template <typename Visit>
void ForEachLine(const Node& node, Visit visit) {
  const Shape shape = HintOf(node.type.shape);
  const int64_t length = shape[node.index];
  const int64_t stride = ElementCount(Shape(shape.begin() + node.index + 1, shape.end()));
  for (int64_t line = 0; line < ElementCount(shape) / length; ++line) {
    visit(line / stride * stride * length + line % stride, stride, length);
  }
}

void ScanLines(const Node& node, const Scalars& in, Scalars& out) {
  ForEachLine(node, [&](int64_t first, int64_t stride, int64_t length) {
    out[first] = in[first];
    double total = in[first].real;
    for (int64_t at = first + stride; at < first + length * stride; at += stride) {
      if (IsInteger(node.type.dtype)) {
        out[at] = Evaluate(node.op, out[at - stride], in[at]);
      } else {
        total = node.op == Op::kAdd ? total + in[at].real : total * in[at].real;
        out[at].real = static_cast<float>(total);
      }
    }
  });
}

void SortLines(const Node& node, const Scalars& in, Scalars& out) {
  ForEachLine(node, [&](int64_t first, int64_t stride, int64_t length) {
    std::vector<int64_t> order(length);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, [&](int64_t i, int64_t j) {
      const Scalar a = in[first + i * stride];
      const Scalar b = in[first + j * stride];
      if (std::isnan(a.real) != std::isnan(b.real)) return std::isnan(b.real);
      if (a.real < b.real || b.real < a.real) return a.real < b.real;
      return a.integer != b.integer ? a.integer < b.integer : i < j;
    });
    for (int64_t i = 0; i < length; ++i) {
      out[first + i * stride] = node.kind == NodeKind::kSort ? in[first + order[i] * stride]
                                                             : Scalar{.integer = order[i]};
    }
  });
}

absl::Status ScatterRows(const Node& node, const Scalars& ids, const Scalars& updates,
                         Scalars& table) {
  const int64_t height = node.type.shape[0].hint();
  const int64_t width = node.type.shape[1].hint();
  std::vector<double> sums(table.size());
  std::ranges::transform(table, sums.begin(), &Scalar::real);
  for (int64_t i = 0; i < std::ssize(updates); ++i) {
    const int64_t id = ids[i / width].integer;
    if (id < -height || id >= height) {
      return absl::OutOfRangeError(
          absl::StrCat("index ", id, " is outside a table of length ", height));
    }
    const int64_t at = (id < 0 ? id + height : id) * width + i % width;
    if (node.index == 0) {
      table[at] = updates[i];
    } else if (IsInteger(node.type.dtype)) {
      table[at] = Evaluate(Op::kIntAdd, table[at], updates[i]);
    } else {
      table[at].real = static_cast<float>(sums[at] += updates[i].real);
    }
  }
  return absl::OkStatus();
}

// Calls `visit(tap, position)` for each tap of the window of element `index` of the result. The
// position is within a plane of `images`, or -1 in the padding.
template <typename Visit>
void ForEachTap(const Node& node, const Shape& images, int64_t index, Visit visit) {
  const SlidingWindow& window = node.window;
  const int64_t width = node.type.shape[3].hint();
  const int64_t row = index / width % node.type.shape[2].hint();
  for (int64_t tap = 0; tap < window.taps(); ++tap) {
    const int64_t y =
        row * window.stride[0] - window.padding[0] + tap / window.size[1] * window.dilation[0];
    const int64_t x = index % width * window.stride[1] - window.padding[1] +
                      tap % window.size[1] * window.dilation[1];
    visit(tap, y >= 0 && y < images[2] && x >= 0 && x < images[3] ? y * images[3] + x : -1);
  }
}

void ConvolveImages(const Node& node, const Shape& images, const Scalars& x, const Scalars& w,
                    Scalars& out) {
  const Shape shape = HintOf(node.type.shape);
  const int64_t channels = images[1] / node.index;
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t plane = i / (shape[2] * shape[3]);
    const int64_t filter = plane % shape[1];
    const int64_t first =
        plane / shape[1] * images[1] + filter / (shape[1] / node.index) * channels;
    double sum = 0;
    for (int64_t channel = 0; channel < channels; ++channel) {
      ForEachTap(node, images, i, [&](int64_t tap, int64_t at) {
        const double pixel = at < 0 ? 0 : x[(first + channel) * images[2] * images[3] + at].real;
        sum += pixel * w[(filter * channels + channel) * node.window.taps() + tap].real;
      });
    }
    out[i].real = static_cast<float>(sum);
  }
}

void PoolImages(const Node& node, const Shape& images, const Scalars& x, Scalars& out) {
  const int64_t plane_size = (node.type.shape[2] * node.type.shape[3]).hint();
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    double sum = 0;
    Scalar peak{.real = -std::numeric_limits<float>::infinity()};
    ForEachTap(node, images, i, [&](int64_t /*tap*/, int64_t at) {
      if (at < 0) return;
      const Scalar pixel = x[i / plane_size * images[2] * images[3] + at];
      sum += pixel.real;
      peak = Evaluate(Op::kMaximum, peak, pixel);
    });
    out[i].real = node.op == Op::kAdd ? static_cast<float>(sum) : peak.real;
  }
}

}  // namespace

absl::Status InterpretLibraryNode(const Node& node, const Nodes& nodes,
                                  std::span<const Scalars> values, Scalars& out) {
  const auto in = [&](size_t operand) -> const Scalars& { return values[node.operands[operand]]; };
  const Shape source = HintOf(nodes[node.operands[0]].type.shape);
  absl::Status status;
  if (node.kind == NodeKind::kScan) {
    ScanLines(node, in(0), out);
  } else if (node.kind == NodeKind::kScatter) {
    out = in(0);
    status = ScatterRows(node, in(1), in(2), out);
  } else if (node.kind == NodeKind::kConv) {
    ConvolveImages(node, source, in(0), in(1), out);
  } else if (node.kind == NodeKind::kPool) {
    PoolImages(node, source, in(0), out);
  } else {
    SortLines(node, in(0), out);
  }
  const bool sums = node.kind == NodeKind::kScan || node.kind == NodeKind::kScatter;
  if (const std::optional<Op> narrow = NarrowingOp(node.type.dtype); narrow && sums && node.exact) {
    for (Scalar& element : out) element = Evaluate(*narrow, element);
  }
  return status;
}

}  // namespace halfpipe
