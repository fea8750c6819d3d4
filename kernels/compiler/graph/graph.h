// A compiled program: typed operations in which every promotion, broadcast and rounding of the
// language is explicit, so nothing downstream knows its rules.
#pragma once

#include <bit>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/graph/layout.h"
#include "kernels/compiler/graph/sliding_window.h"
#include "kernels/ops/op.h"

namespace halfpipe {

using NodeId = int32_t;

// In place of a byte offset into the program's text.
inline constexpr int32_t kNoPosition = -1;

// A lane's value as one integer: an i64 itself, or the bits of an f32.
inline int64_t BitsOf(Scalar value, Lane lane) {
  return lane == Lane::kInteger ? value.integer : std::bit_cast<uint32_t>(value.real);
}
inline Scalar ScalarOf(int64_t bits, Lane lane) {
  if (lane == Lane::kInteger) return {.integer = bits};
  return {.real = std::bit_cast<float>(static_cast<uint32_t>(bits))};
}

enum class NodeKind : uint8_t {
  kBinding,   // Graph::bindings[index]
  kLiteral,   // Graph::literals[index]
  kConstant,  // `constant` in every element
  kIota,      // each element's row-major index, as i64

  // Element i is element layout(i) of the operand, counted in row-major order. Every reshape,
  // transpose, slice and broadcast is one of these.
  kView,
  // The operands are a table, and integer indices with this node's shape. Element i is element
  // layout(i) + indices[i] * index_stride of the table. `index_limit` is the length of the gathered
  // axis: a negative index counts from its end, and one out of range ends the run with
  // OUT_OF_RANGE.
  kGather,
  // The operands are a key set, as kernels/ops/key_set.h lays it out, and i64 keys with this node's
  // shape. Each element is a bool: whether its key is in the set.
  kContains,
  // The operands, all of this dtype, side by side along axis `index`.
  kConcat,

  // Operands of these three have this node's shape.
  kRetype,  // the same lanes under another dtype, as from f16 to f32 or i32 to i64
  kApply,   // `op`
  kLookup,  // RoundedTable(op, dtype) of an exact operand of this dtype

  // [batch..., M, K] by [batch..., K, N]: exact float operands with equal batch shapes.
  kProduct,
  // The operands are exact floats: queries [batch..., S, D], keys [batch..., T, D] and values
  // [batch..., T, E], with equal batch shapes, and D and T not 0. An optional fourth is a bool or
  // float mask [batch..., S, T]. The result is [batch..., S, E]. `constant` has the f32 scale, and
  // `index` is 1 for causal attention.
  kAttention,
  // Combines the last `index` axes, which stay with size 1, by `op`: kAdd, kMaximum, kMinimum or
  // an integer twin. Those axes hold at least one element. `constant` is 1 if the elements are the
  // sums of a longer row's segments; see SegmentSumStep.
  kReduce,
  // The positions of the largest elements along the last axis, as many as this node's last size.
  // Descending; NaN ranks highest, -0 equals 0, and ties go to the lowest position.
  kTopIndices,
  kTopValues,  // the elements that its operand, a kTopIndices, chose

  // These three work along axis `index` of an operand of this node's shape. That axis is longer
  // than 1. A scan has the running totals by `op`: kAdd, kMultiply or an integer twin.
  kScan,
  // Ascending and stable; -0 equals 0, and NaN comes last.
  kSort,
  kArgsort,  // the positions of the elements in that order
  // The operands are a table with this node's type, [N, W]; integer ids [n]; and updates [n, W] of
  // the table's dtype. None is empty. Update i replaces row ids[i], or is added to it if `index` is
  // 1. Ids are checked as a gather's are.
  kScatter,
  // The operands are exact floats: images [N, C, H, W] and weights [O, C / index, height, width],
  // for `index` groups. Neither is empty. The result is [N, O, H', W'].
  kConv,
  // Combines each `window` of float images [N, C, H, W] by `op`: kMaximum or kAdd.
  kPool,
};

struct Node {
  NodeKind kind = NodeKind::kConstant;
  SymType type;
  // Whether every element is representable in `type.dtype`. Only f16 and bf16 values can be
  // inexact: they are carried in f32 until something rounds them. A kScan or a kScatter that is
  // exact rounds its elements as it writes them.
  bool exact = true;
  // For profiles: the byte offset of the operation in the program's text. Inside the prelude it is
  // that of the program's own call. Nodes that differ only in this are equal.
  int32_t position = kNoPosition;
  std::vector<NodeId> operands;

  Op op = Op::kAdd;
  int index = 0;
  SymInt constant;  // as BitsOf() gives it, since it may be computed from sizes
  SymLayout layout;
  SymInt index_stride;
  SymInt index_limit;
  SlidingWindow window;

  // The built-in function that expanded into this node, such as "softmax", if there is one. It
  // points to static text.
  absl::string_view origin;

  // The memory that the node takes, including its share of the container.
  int64_t footprint_bytes() const {
    return kBytes<Node> + kAllocationOverhead + HeapBytes(operands);
  }
};

// A deque, because growing one moves nothing: references stay valid, and a large graph is never in
// memory twice.
using Nodes = std::deque<Node>;

// A tensor that the program reads.
struct Binding {
  std::string name;
  bool resident = false;  // else an input of the call
  TensorType type;
};

// The memory that a literal takes beyond its elements, for alignment and its reference count.
inline constexpr int64_t kLiteralOverheadBytes = 160;

struct Graph {
  // The start of an output that is taken from a resident tensor, and not computed.
  struct Prefix {
    int binding = 0;
    SymInt elements;
    SymType whole;  // the type of the output, prefix included
  };
  struct Output {
    std::string name;
    NodeId node = 0;  // exact
    // Whether the value came straight from a cast, so that the program chose its type explicitly.
    bool is_cast = false;
    // Set by SplitAppend(). `node` then has only the elements that follow the prefix.
    std::optional<Prefix> prefix;
    // Set by SplitPatch(), as in Plan::Output.
    int patch = -1;
  };

  // Operands come before their users. Some nodes may be unused.
  Nodes nodes;
  // Each tensor that the program names, once, whether or not an output depends on it.
  std::vector<Binding> bindings;
  // The bindings whose sizes are symbolic. Those sizes, in order, are the arguments of the trace.
  std::vector<int> variable_bindings;
  std::vector<Tensor> literals;
  std::vector<Output> outputs;
};

}  // namespace halfpipe
