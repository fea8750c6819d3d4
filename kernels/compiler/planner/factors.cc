#include "kernels/compiler/planner/factors.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

// Looks through views and widening casts for the tensor that already holds an operand.
std::pair<NodeId, Layout> SourceOf(const Nodes& nodes, NodeId id) {
  // Deep enough for any real operand. The bound keeps planning linear on an adversarial chain.
  constexpr int kMaxDepth = 8;
  const Shape& shape = nodes[id].type.shape;
  Layout layout = DenseLayout(shape);
  for (int depth = 0; depth < kMaxDepth; ++depth) {
    const Node& node = nodes[id];
    if (node.kind == NodeKind::kView) {
      std::optional<Layout> composed = Compose(shape, layout, node.type.shape, node.layout);
      if (!composed) break;
      layout = *std::move(composed);
    } else if (node.kind != NodeKind::kRetype || !IsFloat(nodes[node.operands[0]].type.dtype)) {
      break;
    }
    id = node.operands[0];
  }
  return {id, layout};
}

constexpr int kNoAxis = -1;

// The axis of the group along which the product's `axis` varies: kNoAxis if there is none, and
// nullopt if there are several or strides cannot express it.
std::optional<int> AxisFollowing(const Shape& product_shape, size_t axis, const Group& group,
                                 const Layout& layout) {
  Layout coordinate{.strides = Shape(product_shape.size(), 0)};
  coordinate.strides[axis] = product_shape[axis] > 1 ? 1 : 0;
  const std::optional<Layout> seen = Compose(group.shape(), layout, product_shape, coordinate);
  if (!seen) return std::nullopt;
  int found = kNoAxis;
  for (size_t candidate = 0; candidate < seen->strides.size(); ++candidate) {
    if (seen->strides[candidate] == 0) continue;
    if (found != kNoAxis) return std::nullopt;
    found = static_cast<int>(candidate);
  }
  return found;
}

}  // namespace

std::optional<FactorSources> FindFactors(const Nodes& nodes, const Node& product,
                                         const Group& group, const Layout& layout) {
  if (std::ranges::count(layout.strides, 0) > 0) return std::nullopt;
  const Shape& shape = product.type.shape;
  const size_t m = shape.size() - 2;
  const size_t n = shape.size() - 1;
  const std::optional<int> m_axis = AxisFollowing(shape, m, group, layout);
  const std::optional<int> n_axis = AxisFollowing(shape, n, group, layout);
  if (!m_axis || !n_axis) return std::nullopt;
  const int last = static_cast<int>(group.shape().size()) - 1;
  const int later = std::max(*m_axis, *n_axis);
  const int earlier = std::min(*m_axis, *n_axis);
  if (later != kNoAxis && later != last) return std::nullopt;
  if (earlier != kNoAxis && earlier != last - 1) return std::nullopt;
  if (later == kNoAxis && group.is<Group::TopK>()) return std::nullopt;

  const int64_t depth = nodes[product.operands[0]].type.shape.back();
  const auto factor = [&](NodeId operand, size_t depth_axis, NodeId& source) {
    auto [id, strided] = SourceOf(nodes, operand);
    source = id;
    const int64_t depth_stride = std::exchange(strided.strides[depth_axis], 0);
    std::optional<Group::Factor> found;
    if (std::optional<Layout> seen = Compose(group.shape(), layout, shape, strided)) {
      found = {{.layout = *std::move(seen)}, depth_stride};
    }
    return found;
  };
  FactorSources result;
  std::optional<Group::Factor> left = factor(product.operands[0], n, result.left);
  std::optional<Group::Factor> right = factor(product.operands[1], m, result.right);
  if (!left || !right) return std::nullopt;

  // If the group reads the product transposed, it computes b.T @ a.T, which has the same bits. A
  // single column is not turned into a single row, which could not be cut into bands.
  const bool transposed = *m_axis > *n_axis && (*n_axis != kNoAxis || group.is<Group::TopK>());
  result.product = {*std::move(left), *std::move(right), depth, transposed || *n_axis != kNoAxis};
  if (transposed) {
    std::swap(result.product.left, result.product.right);
    std::swap(result.left, result.right);
  }
  return result;
}

}  // namespace halfpipe
