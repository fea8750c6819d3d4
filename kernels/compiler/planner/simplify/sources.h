// Finds the tensors that already hold a node's elements, so that a kernel can read them in place.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels/compiler/planner/simplify/nodes.h"
#include "kernels/compiler/planner/tactics.h"

namespace halfpipe {

// Each part is an argument of a kernel, and a branch in it.
inline constexpr size_t kMaxParts = 32;

// A node, and a layout from some index space to its elements.
struct Source {
  NodeId node = kNoNode;
  SymLayout layout;
};

// Looks through views and widening casts. The layout is over the shape of `id`.
Source SourceOf(const Nodes& nodes, NodeId id);

// The sources that supply an index space: one, or the parts of a concat, which divide one axis.
struct Parts {
  struct Part {
    // The layout is over the whole index space, but valid only from `begin` to `end` on the axis.
    Source source;
    SymInt begin;
    SymInt end;

    // The layout with the part's first index at 0.
    SymLayout FromBegin(size_t axis) const {
      return {source.layout.offset + begin * source.layout.strides[axis], source.layout.strides};
    }
  };

  std::vector<Part> parts;  // in order, and none empty
  // Set only if there are several.
  std::optional<size_t> seam_axis;

  static Parts Whole(Source source) { return {.parts = {{.source = std::move(source)}}}; }
};

// For a concat that is read over `shape`. Returns nullopt if it has too many parts, or is not read
// forwards along one axis in steps of 1.
std::optional<Parts> PartsOf(const Nodes& nodes, const SymShape& shape, const Source& concat,
                             size_t most_parts = kMaxParts);

// Whether the node is a concat that is cheaper to read part by part than to copy.
bool IsWorthLoading(const Nodes& nodes, NodeId id, const Tactics& tactics);

// If a product's `factor` is a cast of bytes, or views, gathers and concats of such casts, returns
// a u8 or i8 node with the same shape and values. Otherwise returns `factor`. Every byte is exact
// in every float type, so the product can widen bytes as it loads them.
NodeId WithoutByteCasts(const Nodes& nodes, NodeId factor, AddNode add);

}  // namespace halfpipe
