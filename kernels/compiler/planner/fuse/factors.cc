#include "kernels/compiler/planner/fuse/factors.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

// The axis of the group along which the product's `axis` varies: kNoAxis if there is none, and
// nullopt if there are several or strides cannot express it.
std::optional<int> AxisFollowing(const SymShape& product_shape, size_t axis, const Group& group,
                                 const SymLayout& layout) {
  const std::optional<SymLayout> seen =
      Compose(group.shape(), layout, product_shape, CoordinateLayout(product_shape, axis));
  if (!seen) return std::nullopt;
  int found = kNoAxis;
  for (size_t candidate = 0; candidate < seen->strides.size(); ++candidate) {
    if (seen->strides[candidate] == 0) continue;
    if (found != kNoAxis) return std::nullopt;
    found = static_cast<int>(candidate);
  }
  return found;
}

// Whether the group is a map whose index space is the node's own.
bool IsMapOver(const Node& node, const Group& group, const SymLayout& layout) {
  return group.is<Group::Map>() && group.shape() == WithoutUnitAxes(node.type.shape) &&
         IsDense(group.shape(), layout);
}

}  // namespace

bool IsTallOperand(const Nodes& nodes, const Node& product, size_t side, const Tactics& tactics) {
  const size_t m = product.type.shape.size() - 2;
  const SymInt depth = nodes[product.operands[0]].type.shape.back();
  const SymInt lines = product.type.shape[m + side];
  const SymInt others = product.type.shape[m + 1 - side];
  const Source source = SourceOf(nodes, product.operands[side]);
  const SymShape& strides = source.layout.strides;
  // The sums are f32, and may now be held whole in place of a 16-bit operand.
  return IsComputedWhole(nodes[source.node]) && lines * depth >= tactics.large_elements &&
         Abs(strides[m + side]) > Abs(strides[m + 1 - side]) && 2 * others <= depth &&
         others < lines;
}

std::optional<Group::Product> FindFactors(const Nodes& nodes, const Node& product,
                                          const Group& group, const SymLayout& layout,
                                          const Tactics& tactics) {
  if (std::ranges::count(layout.strides, SymInt(0)) > 0) return std::nullopt;
  const SymShape& shape = product.type.shape;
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

  const SymInt depth = nodes[product.operands[0]].type.shape.back();
  SymShape with_depth = group.shape();
  with_depth.push_back(depth);
  const auto factor = [&](NodeId operand, size_t depth_axis) -> std::optional<Operand> {
    Source source = SourceOf(nodes, operand);
    const SymInt depth_stride = std::exchange(source.layout.strides[depth_axis], 0);
    std::optional<SymLayout> seen = Compose(group.shape(), layout, shape, source.layout);
    if (!seen) return std::nullopt;
    source.layout = *std::move(seen);
    source.layout.strides.push_back(depth_stride);
    std::optional<Parts> parts;
    if (IsWorthLoading(nodes, source.node, tactics)) parts = PartsOf(nodes, with_depth, source);
    return Operand{parts.value_or(Parts::Whole(source))};
  };
  std::optional<Operand> left = factor(product.operands[0], n);
  std::optional<Operand> right = factor(product.operands[1], m);
  if (!left || !right) return std::nullopt;

  // If the group reads the product transposed, it computes b.T @ a.T, which has the same bits. A
  // single column is not turned into a single row, which could not be cut into bands.
  bool transposed = *m_axis > *n_axis && (*n_axis != kNoAxis || group.is<Group::TopK>());
  if (later != kNoAxis && (transposed ? *m_axis : *n_axis) == later &&
      IsTallOperand(nodes, product, transposed ? 0 : 1, tactics)) {
    // It must not be on the right. Only a single row can still become a single column.
    if (earlier != kNoAxis || group.is<Group::TopK>()) return std::nullopt;
    transposed = !transposed;
  }
  if (transposed) std::swap(left, right);
  return Group::Product{*std::move(left), *std::move(right), depth,
                        (transposed ? *m_axis : *n_axis) != kNoAxis};
}

std::optional<Group::Attention> FindAttentionOperands(const Nodes& nodes, const Node& attention,
                                                      const Group& group, const SymLayout& layout) {
  const SymShape& shape = attention.type.shape;
  if (!IsMapOver(attention, group, layout)) return std::nullopt;
  const size_t rows = shape.size() - 2;
  const size_t columns = shape.size() - 1;
  // Moves an operand's last two strides to where they belong among the queries, the positions of
  // the keys and the features.
  enum class Axes : uint8_t { kQueriesByFeatures, kKeysByFeatures, kQueriesByKeys };
  const auto operand = [&](size_t index, Axes axes) {
    const NodeId id = attention.operands[index];
    const bool is_per_key = axes == Axes::kKeysByFeatures;
    const Source source = SourceOf(nodes, id);
    std::optional<Parts> found;
    if (is_per_key && nodes[source.node].kind == NodeKind::kConcat) {
      found = PartsOf(nodes, nodes[id].type.shape, source);
    }
    if (!found || found->seam_axis.value_or(rows) != rows) found = Parts::Whole(source);
    if (found->seam_axis) found->seam_axis = group.shape().size();
    for (Parts::Part& part : found->parts) {
      SymLayout& own = part.source.layout;
      const SymInt last = std::exchange(own.strides[columns], 0);
      const SymInt per_key = is_per_key ? std::exchange(own.strides[rows], 0) : 0;
      own = group.Squeeze(shape, own);
      own.strides.push_back(axes == Axes::kQueriesByKeys ? last : per_key);
      own.strides.push_back(axes == Axes::kQueriesByKeys ? 0 : last);
    }
    return Operand{*std::move(found)};
  };
  const SymShape& keys = nodes[attention.operands[1]].type.shape;
  Group::Attention result{.query = operand(0, Axes::kQueriesByFeatures),
                          .keys = operand(1, Axes::kKeysByFeatures),
                          .values = operand(2, Axes::kKeysByFeatures),
                          .depth = keys[columns],
                          .key_count = keys[rows],
                          .value_type = nodes[attention.operands[2]].type.dtype,
                          .scale_bits = attention.constant,
                          .has_columns = shape[columns] != 1};
  if (attention.operands.size() > 3) result.mask = operand(3, Axes::kQueriesByKeys);
  // A single query is the last one, which sees every key.
  if (attention.index != 0 && shape[rows] > 1) {
    result.last_key = group.Squeeze(shape, CoordinateLayout(shape, rows));
    result.last_key->offset = keys[rows] - shape[rows];
  }
  return result;
}

std::optional<Group::Sliding> FindSlidingOperands(const Nodes& nodes, const Node& node,
                                                  const Group& group, const SymLayout& layout) {
  if (!IsMapOver(node, group, layout)) return std::nullopt;
  const bool pools = node.kind == NodeKind::kPool;
  // The operand's first axis follows `axis` of the result.
  const auto planes = [&](NodeId id, size_t axis) {
    Source source = SourceOf(nodes, id);
    const SymShape strides = std::exchange(source.layout.strides, SymShape(4, 0));
    source.layout.strides[axis] = strides[0];
    if (pools) source.layout.strides[1] = strides[1];
    source.layout = group.Squeeze(node.type.shape, source.layout);
    source.layout.strides.insert(source.layout.strides.end(),
                                 {pools ? 0 : strides[1], strides[2], strides[3]});
    const SymShape& sizes = nodes[id].type.shape;
    return Group::Sliding::Planes{{Parts::Whole(source)},
                                  {pools ? 1 : sizes[1], sizes[2], sizes[3]}};
  };
  Group::Sliding found{&node, planes(node.operands[0], 0)};
  if (!pools) found.weights = planes(node.operands[1], 1);
  return found;
}

}  // namespace halfpipe
