// Some of a node's elements, as a view or a gather reads them.
#pragma once

#include <optional>

#include "kernels/compiler/planner/simplify/sources.h"

namespace halfpipe {

// Element i is element layout(i) + index(i) * index->stride of the node.
struct Selection {
  struct Index {
    Source source;  // over the selection's shape
    SymInt stride;
    SymInt limit;
  };

  SymShape shape;
  SymLayout layout;
  std::optional<Index> index;  // set for a gather
  // Whether it is one of the blocks into which a sum was cut. Those are worth computing separately
  // even if they cover the whole node.
  bool is_block = false;
  // The axis along which the reader reduces, and which is therefore best contiguous.
  int row_axis = kNoAxis;

  static Selection All(const SymShape& shape);
  // What a kView or a kGather reads of its first operand.
  static Selection Of(const Nodes& nodes, const Node& reader);

  // Whether a step along `axis` can lead to another element.
  bool Moves(size_t axis) const;
  // The axes that move, from the longest stride to the shortest. Permuted() by these, the selection
  // has no broadcast axis and is in the node's own order.
  Shape MovingAxes() const;
  // Axis i of the result is axis `order[i]`, or has size 1 for kNoAxis. An axis that is left out
  // stays at its first position.
  Selection Permuted(const Shape& order) const;
  // For a selection from a view with this shape and layout: the same elements of the view's
  // operand, if strides can express them.
  std::optional<Selection> Through(const SymShape& view_shape, const SymLayout& view_layout) const;
  bool HasSameElements(const Selection& other) const;
};

// The layout over `shape` that undoes Selection::Permuted(), for a dense node that has the permuted
// axes.
SymLayout Unpermuted(const SymShape& shape, const Shape& order);

// A selection from a particular node.
struct Pick {
  NodeId node = kNoNode;
  Selection selection;

  // The same elements, taken from beneath as many views as strides can express.
  Pick BelowViews(const Nodes& nodes) &&;
};

}  // namespace halfpipe
