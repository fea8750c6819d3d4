// Appends nodes to a Graph, keeping track of which values are exact.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/sizes/size_trace.h"

namespace halfpipe::language {

// Nothing here returns an error: callers have checked types and shapes, and debug checks confirm
// it. A method may return an existing node when there is nothing to do. References to nodes and
// their types stay valid until Finish().
class GraphBuilder {
 public:
  explicit GraphBuilder(CompileMeter& meter) : charge_(meter) {}

  // The graph's memory is charged to this meter, and stays charged after Finish(). If its guard
  // fails, building continues until a caller next checks the meter.
  CompileMeter& meter() const { return charge_.meter(); }

  const SymType& type(NodeId id) const { return nodes_[id].type; }
  DType dtype(NodeId id) const { return type(id).dtype; }
  const SymShape& shape(NodeId id) const { return type(id).shape; }
  // The name of the tensor, for a node that Bind() returned.
  const std::string& BoundName(NodeId id) const { return graph_.bindings[nodes_[id].index].name; }
  // The size that limits apply to: the nodes, plus the operands of each concat, which has any
  // number.
  int64_t size() const { return static_cast<int64_t>(nodes_.size()) + joined_operands_; }

  // Sets Node::origin for the nodes added from now on.
  void set_origin(absl::string_view origin) { origin_ = origin; }
  // The same for Node::position.
  void set_position(int32_t position) { position_ = position; }

  // With a `trace`, the tensor's sizes become its next arguments.
  NodeId Bind(Binding binding, SizeTrace* trace);
  NodeId Literal(Tensor tensor);
  NodeId Fill(const SymType& type, Scalar value);
  // `bits` is as in Node::constant.
  NodeId FillWithBits(const SymType& type, SymInt bits);
  NodeId Iota(SymInt count);

  NodeId View(NodeId x, const SymShape& shape, SymLayout layout);
  NodeId Reshape(NodeId x, const SymShape& shape);
  NodeId Broadcast(NodeId x, const SymShape& shape);
  // Axis i of the result is axis `order[i]` of `x`.
  NodeId Permute(NodeId x, const Shape& order);
  // `indices` has the result's shape and picks along `axis` of the table; `layout` does the rest.
  NodeId Gather(NodeId table, size_t axis, NodeId indices, SymLayout layout);
  // The same along any `limit` elements of the table that are `stride` apart.
  NodeId Gather(NodeId table, NodeId indices, SymLayout layout, SymInt stride, SymInt limit);
  // Integer indices as i64, counted from the start. One outside `limit` ends the run.
  NodeId CheckedIndices(NodeId indices, SymInt limit);
  NodeId Contains(NodeId key_set, NodeId keys);
  NodeId Concat(const std::vector<NodeId>& parts, size_t axis, const SymShape& shape);

  // The operands have one shape. Arithmetic with an i32 result wraps.
  NodeId Apply(Op op, DType dtype, std::vector<NodeId> operands);
  // Promotes `x` to `dtype`. Unlike Cast(), it never rounds to 16 bits, so the result may be
  // inexact.
  NodeId Promote(NodeId x, DType dtype);
  // Rounds `x` to its own type.
  NodeId Round(NodeId x);
  NodeId Cast(NodeId x, DType dtype);

  NodeId Product(NodeId left, NodeId right, const SymType& type);
  // `operands` are as for NodeKind::kAttention.
  NodeId Attention(std::vector<NodeId> operands, const SymType& type, SymInt scale_bits,
                   bool causal);
  // Reduces the last `axis_count` axes, which must not be empty. Promote integers to i64 before a
  // sum.
  NodeId Reduce(Op op, NodeId x, size_t axis_count);
  NodeId TopIndices(NodeId x, SymInt k);
  NodeId TopValues(NodeId indices);
  // Promote integers to i64 before a scan.
  NodeId Scan(Op op, NodeId x, size_t axis);
  NodeId Sort(NodeId x, size_t axis);
  NodeId Argsort(NodeId x, size_t axis);
  // The operands of these three are as for their NodeKind, except that images may be empty.
  NodeId Scatter(NodeId table, NodeId ids, NodeId updates, bool adds);
  NodeId Conv(NodeId images, NodeId weights, const SlidingWindow& window, int groups,
              const SymType& type);
  NodeId Pool(Op op, NodeId images, const SlidingWindow& window, const SymShape& shape);

  void Output(absl::string_view name, NodeId x, bool is_cast);
  Graph Finish() &&;

 private:
  NodeId Add(Node node);
  NodeId Convert(Op op, DType dtype, NodeId x);
  NodeId RoundInPlace(NodeId x);
  NodeId CastToByte(NodeId x, DType dtype);
  bool AllExact(const std::vector<NodeId>& ids) const;

  MemoryCharge charge_;  // the builder's own memory, which is released with it
  Nodes nodes_;
  Graph graph_;
  int64_t joined_operands_ = 0;
  absl::string_view origin_;
  int32_t position_ = kNoPosition;
  absl::flat_hash_map<NodeId, NodeId> rounded_;
};

}  // namespace halfpipe::language
