#include "kernels/compiler/library/attention.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

// The sizes of q [batch..., H, S, D], k [batch..., G, T, D] and v [batch..., G, T, E].
struct AttentionSizes {
  SymShape batch;
  SymInt heads;
  SymInt groups;
  SymInt queries;
  SymInt keys;
  SymInt depth;
  SymInt width;

  SymShape With(std::initializer_list<SymInt> last) const {
    SymShape shape = batch;
    shape.insert(shape.end(), last);
    return shape;
  }
};

// The error says only what is wrong. The caller adds the shapes.
absl::StatusOr<AttentionSizes> SizesOfAttention(const SymShape& q, const SymShape& k,
                                                const SymShape& v) {
  if (std::min({q.size(), k.size(), v.size()}) < 3) {
    return Invalid("each needs the axes [heads, positions, features]; for one head, write q[None]");
  }
  const auto batch_of = [](const SymShape& shape) {
    return SymShape(shape.begin(), shape.end() - 3);
  };
  std::optional<SymShape> batch = BroadcastShapes(batch_of(q), batch_of(k));
  if (batch) batch = BroadcastShapes(*batch, batch_of(v));
  if (!batch) return Invalid("their batch axes do not broadcast");
  AttentionSizes sizes{.batch = *batch,
                       .heads = q.rbegin()[2],
                       .groups = k.rbegin()[2],
                       .queries = q.rbegin()[1],
                       .keys = k.rbegin()[1],
                       .depth = q.back(),
                       .width = v.back()};
  if (k.back() != sizes.depth) return Invalid("q and k differ in their last axis");
  if (v.rbegin()[2] != sizes.groups) return Invalid("k and v differ in their number of heads");
  if (v.rbegin()[1] != sizes.keys) return Invalid("k and v differ in their number of positions");
  if (sizes.heads != 0 && (sizes.groups == 0 || sizes.heads % sizes.groups != 0)) {
    return Invalid("the ", sizes.groups.hint(), " heads of k do not divide the ",
                   sizes.heads.hint(), " of q");
  }
  const SymInt features = Max(sizes.depth, sizes.width);
  if (features > kMaxAttentionFeatures) {
    return Invalid("a head may have at most ", kMaxAttentionFeatures, " features");
  }
  for (const auto& [rows, columns] :
       {std::pair(sizes.queries, features), std::pair(sizes.keys, features),
        std::pair(sizes.queries, sizes.keys)}) {
    if (CheckShape(sizes.With({sizes.heads, rows, columns})).ok()) continue;
    return Invalid("all heads together may have at most 2^40 scores, and as many features");
  }
  return sizes;
}

// A SizeFormula.
std::optional<int64_t> InverseRootOf(int64_t depth, int64_t /*b*/, int64_t /*c*/,
                                     int /*parameter*/) {
  return BitsOf({.real = static_cast<float>(1 / std::sqrt(static_cast<double>(depth)))},
                Lane::kFloat);
}

// The bits of an f32.
absl::StatusOr<SymInt> ScaleOf(const GraphBuilder& graph, const Value& scale, SymInt depth) {
  if (scale.is_none()) return SymInt::Apply(InverseRootOf, Max(depth, 1));
  if (!scale.is_constant()) return WrongKind(graph, scale, "scale", "a constant");
  return CastToLane(scale, DType::kF32);
}

// The mask, broadcast to the scores' `shape`.
absl::StatusOr<NodeId> MaskOf(GraphBuilder& graph, const Value& value, const SymShape& shape) {
  HP_ASSIGN_OR_RETURN(const NodeId mask, ToTensor(graph, value, "mask"));
  if (IsInteger(graph.dtype(mask))) {
    return Invalid("the mask must be bool or float, not ", Describe(graph, value),
                   "; write mask != 0");
  }
  if (BroadcastShapes(graph.shape(mask), shape) != shape) {
    return Invalid("the mask ", Describe(graph, value), " does not broadcast to the scores, ",
                   ToString(shape));
  }
  return graph.Broadcast(mask, shape);
}

}  // namespace

absl::StatusOr<Value> Attention(GraphBuilder& graph, Arguments arguments) {
  const Arguments tensors = arguments.first(3);
  const Value& mask = arguments[3];
  const auto refuse = [&](absl::string_view why) {
    return Invalid("q is ", Describe(graph, tensors[0]), ", k is ", Describe(graph, tensors[1]),
                   " and v is ", Describe(graph, tensors[2]), ": ", why);
  };
  std::vector<NodeId> operands;
  for (const Value& value : tensors) {
    HP_ASSIGN_OR_RETURN(const NodeId node, ToTensor(graph, value, "each of q, k and v"));
    if (!IsFloat(graph.dtype(node))) return refuse("all must be floats");
    operands.push_back(graph.Round(node));
  }
  const absl::StatusOr<AttentionSizes> sizes = SizesOfAttention(
      graph.shape(operands[0]), graph.shape(operands[1]), graph.shape(operands[2]));
  if (!sizes.ok()) return refuse(sizes.status().message());
  HP_ASSIGN_OR_RETURN(const bool causal, ToFlag(graph, arguments[4], "causal"));
  HP_ASSIGN_OR_RETURN(const SymInt scale, ScaleOf(graph, arguments[5], sizes->depth));
  const auto& [batch, heads, groups, queries, keys, depth, width] = *sizes;
  if (!mask.is_none()) {
    HP_ASSIGN_OR_RETURN(operands.emplace_back(),
                        MaskOf(graph, mask, sizes->With({heads, queries, keys})));
  }
  const SymType result{CommonType(graph, tensors), sizes->With({heads, queries, width})};
  if (keys == 0 || result.elements() == 0) return Value::Of(graph.Fill(result, {}));

  // The heads become two axes, the groups and the heads of each, so that sharing keys is a
  // broadcast.
  const SymInt per_group = heads / groups;
  const auto grouped = [&](SymInt rows, SymInt columns) {
    return sizes->With({groups, per_group, rows, columns});
  };
  const auto shared = [&](NodeId x) {
    SymShape shape = graph.shape(x);
    shape.insert(shape.end() - 2, 1);
    return graph.Broadcast(graph.Reshape(x, shape), grouped(keys, shape.back()));
  };
  if (depth == 0) {
    // Every score is an empty sum, which one feature of zeros gives too.
    operands[0] = graph.Fill({DType::kF32, grouped(queries, 1)}, {});
    operands[1] = graph.Fill({DType::kF32, grouped(keys, 1)}, {});
  } else {
    operands[0] = graph.Reshape(graph.Broadcast(operands[0], sizes->With({heads, queries, depth})),
                                grouped(queries, depth));
    operands[1] = shared(operands[1]);
  }
  operands[2] = shared(operands[2]);
  if (!mask.is_none()) operands[3] = graph.Reshape(operands[3], grouped(queries, keys));
  const NodeId mixed =
      graph.Attention(std::move(operands), {result.dtype, grouped(queries, width)}, scale, causal);
  return Value::Of(graph.Reshape(mixed, result.shape));
}

}  // namespace halfpipe::language
