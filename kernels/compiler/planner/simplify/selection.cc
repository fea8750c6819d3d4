#include "kernels/compiler/planner/simplify/selection.h"

#include <algorithm>
#include <utility>

namespace halfpipe {

Selection Selection::All(const SymShape& shape) { return {shape, DenseLayout(shape)}; }

Selection Selection::Of(const Nodes& nodes, const Node& reader) {
  Selection selection{reader.type.shape, reader.layout};
  if (reader.kind == NodeKind::kGather) {
    selection.index = {SourceOf(nodes, reader.operands[1]), reader.index_stride,
                       reader.index_limit};
  }
  return selection;
}

bool Selection::Moves(size_t axis) const {
  return shape[axis] != 1 &&
         (layout.strides[axis] != 0 || (index && index->source.layout.strides[axis] != 0));
}

Shape Selection::MovingAxes() const {
  Shape axes;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (Moves(axis)) axes.push_back(axis);
  }
  const auto reach = [&](int64_t axis) {
    const bool is_gathered = index && index->source.layout.strides[axis] != 0;
    return Max(Abs(layout.strides[axis]), is_gathered ? Abs(index->stride) : 0);
  };
  // Ties keep their order.
  std::ranges::sort(axes, [&](int64_t a, int64_t b) {
    return a < b ? reach(a) >= reach(b) : reach(a) > reach(b);
  });
  return axes;
}

Selection Selection::Permuted(const Shape& order) const {
  const auto permuted = [&](const SymShape& items, SymInt absent) {
    SymShape result;
    for (const int64_t axis : order) result.push_back(axis == kNoAxis ? absent : items[axis]);
    return result;
  };
  Selection result{
      permuted(shape, 1), {layout.offset, permuted(layout.strides, 0)}, index, is_block};
  if (result.index) {
    SymShape& strides = result.index->source.layout.strides;
    strides = permuted(strides, 0);
  }
  const auto* const row = std::ranges::find(order, row_axis);
  if (row_axis != kNoAxis && row != order.end()) {
    result.row_axis = static_cast<int>(row - order.begin());
  }
  return result;
}

std::optional<Selection> Selection::Through(const SymShape& view_shape,
                                            const SymLayout& view_layout) const {
  // The gathered axis is composed as one more axis of the selection.
  SymShape outer_shape = shape;
  SymLayout outer = layout;
  if (index) {
    outer_shape.push_back(index->limit);
    outer.strides.push_back(index->stride);
  }
  std::optional<SymLayout> composed = Compose(outer_shape, outer, view_shape, view_layout);
  if (!composed) return std::nullopt;
  Selection result = *this;
  result.layout = *std::move(composed);
  if (result.index) {
    result.index->stride = result.layout.strides.back();
    result.layout.strides.pop_back();
  }
  return result;
}

bool Selection::HasSameElements(const Selection& other) const {
  if (shape != other.shape || layout != other.layout) return false;
  if (!index || !other.index) return !index && !other.index;
  return index->source.node == other.index->source.node &&
         index->source.layout == other.index->source.layout &&
         index->stride == other.index->stride && index->limit == other.index->limit;
}

SymLayout Unpermuted(const SymShape& shape, const Shape& order) {
  SymLayout layout{0, SymShape(shape.size(), 0)};
  SymInt stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    if (order[i] == kNoAxis || shape[order[i]] == 1) continue;
    layout.strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return layout;
}

Pick Pick::BelowViews(const Nodes& nodes) && {
  for (int depth = 0; depth < kMaxWalkDepth && nodes[node].kind == NodeKind::kView; ++depth) {
    const Node& view = nodes[node];
    std::optional<Selection> below = selection.Through(view.type.shape, view.layout);
    if (!below) break;
    selection = *std::move(below);
    node = view.operands[0];
  }
  return std::move(*this);
}

}  // namespace halfpipe
