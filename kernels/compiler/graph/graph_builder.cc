#include "kernels/compiler/graph/graph_builder.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/compiler/graph/checked_indices.h"
#include "kernels/ops/evaluate.h"

namespace halfpipe::language {
namespace {

Op RoundingTo(DType dtype) {
  const std::optional<Op> rounding = NarrowingOp(dtype);
  if (!rounding) HP_UNREACHABLE();
  return *rounding;
}

// A SizeFormula: whether the 16-bit type `dtype` can represent the f32 with these bits.
std::optional<int64_t> HalfHolds(int64_t bits, int64_t /*b*/, int64_t /*c*/, int dtype) {
  const Scalar value = ScalarOf(bits, Lane::kFloat);
  return std::isnan(value.real) ||
         Evaluate(RoundingTo(static_cast<DType>(dtype)), value).real == value.real;
}

bool Fits(SymInt bits, DType dtype) {
  return !IsHalf(dtype) || SymInt::Apply(HalfHolds, bits, 0, 0, static_cast<int>(dtype)) != 0;
}

// A SizeFormula that applies the unary operation `op` to a lane's bits.
std::optional<int64_t> ConvertBits(int64_t bits, int64_t /*b*/, int64_t /*c*/, int op) {
  const OpInfo& info = InfoOf(static_cast<Op>(op));
  return BitsOf(Evaluate(info.op, ScalarOf(bits, info.lane(0))), info.result_lane());
}

// Whether the result is representable in any type that the operands are.
bool KeepsPrecision(Op op) { return InfoOf(op).has(OpTrait::kKeepsPrecision); }

}  // namespace

NodeId GraphBuilder::Add(Node node) {
  node.exact |= !IsHalf(node.type.dtype);
  node.origin = origin_;
  node.position = position_;
  constexpr int64_t kNanosecondsPerNode = 250;
  meter().Hold(node.footprint_bytes());
  meter().Spend(kNanosecondsPerNode).IgnoreError();
  nodes_.push_back(std::move(node));
  return static_cast<NodeId>(nodes_.size() - 1);
}

bool GraphBuilder::AllExact(const std::vector<NodeId>& ids) const {
  return std::ranges::all_of(ids, [&](NodeId id) { return nodes_[id].exact; });
}

NodeId GraphBuilder::Bind(Binding binding, SizeTrace* trace) {
  const auto index = static_cast<int>(graph_.bindings.size());
  meter().Hold(kGrowingBytes<Binding> + kGrowingBytes<int> + std::ssize(binding.name) +
               kAllocationOverhead);
  SymType type = SymType::Of(binding.type);
  if (trace != nullptr) {
    graph_.variable_bindings.push_back(index);
    for (SymInt& size : type.shape) size = trace->AddArgument(size.hint());
  }
  graph_.bindings.push_back(std::move(binding));
  return Add({.kind = NodeKind::kBinding, .type = std::move(type), .index = index});
}

NodeId GraphBuilder::Literal(Tensor tensor) {
  const auto index = static_cast<int>(graph_.literals.size());
  meter().Hold(kGrowingBytes<Tensor>);
  graph_.literals.push_back(std::move(tensor));
  return Add({.kind = NodeKind::kLiteral,
              .type = SymType::Of(graph_.literals.back().type()),
              .index = index});
}

NodeId GraphBuilder::Fill(const SymType& type, Scalar value) {
  return FillWithBits(type, BitsOf(value, LaneOf(type.dtype)));
}

NodeId GraphBuilder::FillWithBits(const SymType& type, SymInt bits) {
  return Add({.kind = NodeKind::kConstant,
              .type = type,
              .exact = Fits(bits, type.dtype),
              .constant = bits});
}

NodeId GraphBuilder::Iota(SymInt count) {
  return Add({.kind = NodeKind::kIota, .type = {DType::kI64, {count}}});
}

NodeId GraphBuilder::View(NodeId x, const SymShape& shape, SymLayout layout) {
  HP_DCHECK(layout.strides.size() == shape.size());
  const Node& source = nodes_[x];
  if (IsDense(shape, layout) && shape == source.type.shape) return x;
  const SymType type{source.type.dtype, shape};
  if (source.kind == NodeKind::kConstant) return FillWithBits(type, source.constant);
  const bool empty = type.elements() == 0;
  if (empty) layout.offset = 0;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (empty || shape[i] == 1) layout.strides[i] = 0;
  }
  return Add({.kind = NodeKind::kView,
              .type = type,
              .exact = source.exact,
              .operands = {x},
              .layout = std::move(layout)});
}

NodeId GraphBuilder::Reshape(NodeId x, const SymShape& shape) {
  HP_DCHECK(ElementCount(HintOf(shape)) == HintOf(type(x)).elements());
  return View(x, shape, DenseLayout(shape));
}

NodeId GraphBuilder::Broadcast(NodeId x, const SymShape& shape) {
  HP_DCHECK(shape.size() >= type(x).shape.size());
  if (shape == type(x).shape) return x;
  SymLayout layout = DenseLayout(type(x).shape);
  layout.strides.insert(layout.strides.begin(), shape.size() - layout.strides.size(), 0);
  return View(x, shape, std::move(layout));
}

NodeId GraphBuilder::Permute(NodeId x, const Shape& order) {
  HP_DCHECK(order.size() == shape(x).size());
  const SymLayout dense = DenseLayout(shape(x));
  SymShape sizes;
  SymLayout layout;
  for (const int64_t axis : order) {
    sizes.push_back(shape(x)[axis]);
    layout.strides.push_back(dense.strides[axis]);
  }
  return View(x, sizes, std::move(layout));
}

NodeId GraphBuilder::Gather(NodeId table, size_t axis, NodeId indices, SymLayout layout) {
  return Gather(table, indices, std::move(layout), DenseLayout(shape(table)).strides[axis],
                shape(table)[axis]);
}

NodeId GraphBuilder::Gather(NodeId table, NodeId indices, SymLayout layout, SymInt stride,
                            SymInt limit) {
  HP_DCHECK(IsInteger(dtype(indices)) && layout.strides.size() == shape(indices).size());
  for (size_t axis = 0; axis < layout.strides.size(); ++axis) {
    if (shape(indices)[axis] == 1) layout.strides[axis] = 0;
  }
  if (type(table).elements() == 0) {
    // Every index into an empty table is out of range, but a kernel may load before it reports
    // that. A dummy element gives it something to load.
    table = Fill({dtype(table), {1}}, {});
    layout = {0, SymShape(layout.strides.size(), 0)};
    stride = 0;
  }
  return Add({.kind = NodeKind::kGather,
              .type = {dtype(table), shape(indices)},
              .exact = nodes_[table].exact,
              .operands = {table, indices},
              .layout = std::move(layout),
              .index_stride = stride,
              .index_limit = limit});
}

NodeId GraphBuilder::CheckedIndices(NodeId indices, SymInt limit) {
  return AddCheckedIndices(nodes_, indices, limit,
                           [this](Node node) { return Add(std::move(node)); });
}

NodeId GraphBuilder::Contains(NodeId key_set, NodeId keys) {
  HP_DCHECK(dtype(key_set) == DType::kI64 && dtype(keys) == DType::kI64);
  HP_DCHECK(type(key_set).elements().hint() > 0 && type(key_set).elements().hint() % 2 == 0);
  return Add({.kind = NodeKind::kContains,
              .type = {DType::kBool, shape(keys)},
              .operands = {key_set, keys}});
}

NodeId GraphBuilder::Concat(const std::vector<NodeId>& parts, size_t axis, const SymShape& shape) {
  HP_DCHECK(!parts.empty() && axis < shape.size());
  HP_DCHECK(
      std::ranges::all_of(parts, [&](NodeId part) { return dtype(part) == dtype(parts[0]); }));
  joined_operands_ += static_cast<int64_t>(parts.size());
  std::vector<NodeId> filled = parts;
  std::erase_if(filled, [&](NodeId part) { return type(part).elements() == 0; });
  if (filled.empty()) return Fill({dtype(parts[0]), shape}, {});
  if (filled.size() == 1) return filled[0];
  return Add({.kind = NodeKind::kConcat,
              .type = {dtype(parts[0]), shape},
              .exact = AllExact(filled),
              .operands = std::move(filled),
              .index = static_cast<int>(axis)});
}

NodeId GraphBuilder::Apply(Op op, DType dtype, std::vector<NodeId> operands) {
  HP_DCHECK(std::ssize(operands) == InfoOf(op).arity() &&
            LaneOf(dtype) == InfoOf(op).result_lane());
  for (int i = 0; i < std::ssize(operands); ++i) {
    HP_DCHECK(LaneOf(type(operands[i]).dtype) == InfoOf(op).lane(i));
    HP_DCHECK(HintOf(shape(operands[i])) == HintOf(shape(operands[0])));
  }
  const std::optional<Op> wrap =
      InfoOf(op).has(OpTrait::kMayOverflow) ? NarrowingOp(dtype) : std::nullopt;
  const NodeId result = Add({.kind = NodeKind::kApply,
                             .type = {wrap ? DType::kI64 : dtype, shape(operands[0])},
                             .exact = InfoOf(op).has(OpTrait::kRoundsToHalf) ||
                                      (KeepsPrecision(op) && AllExact(operands)),
                             .operands = std::move(operands),
                             .op = op});
  return wrap ? Convert(*wrap, dtype, result) : result;
}

// Converted constants stay constants, so `f16(ones(shape))` takes no work.
NodeId GraphBuilder::Convert(Op op, DType dtype, NodeId x) {
  if (nodes_[x].kind != NodeKind::kConstant) return Apply(op, dtype, {x});
  return FillWithBits({dtype, shape(x)},
                      SymInt::Apply(ConvertBits, nodes_[x].constant, 0, 0, static_cast<int>(op)));
}

NodeId GraphBuilder::Promote(NodeId x, DType dtype) {
  const Node& source = nodes_[x];
  if (source.type.dtype == dtype) return x;
  if (LaneOf(source.type.dtype) != LaneOf(dtype)) {
    switch (dtype) {
      case DType::kF16:
      case DType::kBf16:
      case DType::kF32:
        return Convert(Op::kIntToF32, dtype, x);
      case DType::kI32:
        return Convert(Op::kFloatToI32, dtype, x);
      case DType::kI64:
        return Convert(Op::kFloatToI64, dtype, x);
      case DType::kBool:
      case DType::kU8:
      case DType::kI8:
        HP_UNREACHABLE();  // Nothing promotes to these.
    }
  }
  if (source.kind == NodeKind::kConstant) return FillWithBits({dtype, shape(x)}, source.constant);
  return Add({.kind = NodeKind::kRetype,
              .type = {dtype, shape(x)},
              .exact = source.type.dtype == DType::kBool,
              .operands = {x}});
}

// Rounds the value underneath any views, and then applies the views again. Whatever computes the
// value can then store it in 16 bits, once for all its views, and a rounded function can still be
// recognized and replaced by its table.
NodeId GraphBuilder::Round(NodeId x) {
  if (nodes_[x].exact) return x;
  std::vector<NodeId> views;
  for (; nodes_[x].kind == NodeKind::kView && !rounded_.contains(x); x = nodes_[x].operands[0]) {
    views.push_back(x);
  }
  charge_.Add((std::ssize(views) + 1) * kGrowingBytes<std::pair<NodeId, NodeId>>);
  if (!rounded_.contains(x)) {
    // The new node may replace `x`, so it belongs to the line of `x`, not to that of its user.
    const int32_t user = std::exchange(position_, nodes_[x].position);
    rounded_.emplace(x, RoundInPlace(x));
    position_ = user;
  }
  NodeId result = rounded_.at(x);
  for (; !views.empty(); views.pop_back()) {
    // The compile has failed and the graph will be dropped, so any node of the right type will do.
    if (!meter().status().ok()) return views.front();
    result = View(result, shape(views.back()), nodes_[views.back()].layout);
    rounded_.emplace(views.back(), result);
  }
  return result;
}

NodeId GraphBuilder::RoundInPlace(NodeId x) {
  const Node& node = nodes_[x];
  if (node.kind == NodeKind::kApply && IsRoundedFunction(node.op) && AllExact(node.operands) &&
      dtype(node.operands[0]) == node.type.dtype) {
    return Add(
        {.kind = NodeKind::kLookup, .type = node.type, .operands = node.operands, .op = node.op});
  }
  // These two can round as they write, which saves a pass over the result.
  if (node.kind == NodeKind::kScan ||
      (node.kind == NodeKind::kScatter && nodes_[node.operands[0]].exact)) {
    Node rounded = node;
    rounded.exact = true;
    const absl::string_view outer = std::exchange(origin_, node.origin);
    const NodeId id = Add(std::move(rounded));
    origin_ = outer;
    return id;
  }
  return Convert(RoundingTo(node.type.dtype), node.type.dtype, x);
}

// A float saturates, and an integer wraps.
NodeId GraphBuilder::CastToByte(NodeId x, DType dtype) {
  const int64_t lowest = dtype == DType::kU8 ? 0 : -128;
  const auto with = [&](Op op, NodeId a, int64_t b, DType result) {
    return Apply(op, result, {a, Fill({DType::kI32, shape(a)}, {.integer = b})});
  };
  if (!IsInteger(type(x).dtype)) {
    const NodeId floored = with(Op::kIntMaximum, Promote(x, DType::kI32), lowest, DType::kI32);
    return with(Op::kIntMinimum, floored, lowest + 255, dtype);
  }
  if (lowest == 0) return with(Op::kIntAnd, x, 255, dtype);
  const NodeId flipped =
      with(Op::kIntXor, with(Op::kIntAnd, x, 255, DType::kI32), 128, DType::kI32);
  return with(Op::kIntAdd, flipped, lowest, dtype);
}

NodeId GraphBuilder::Cast(NodeId x, DType dtype) {
  const DType from = type(x).dtype;
  if (from == dtype) return Round(x);
  const auto to_half = [&](Op from_integer) {
    if (from == DType::kBool) return Promote(x, dtype);
    return Convert(IsInteger(from) ? from_integer : RoundingTo(dtype), dtype, x);
  };
  switch (dtype) {
    case DType::kF16:
      return to_half(Op::kIntToF16);
    case DType::kBf16:
      return to_half(Op::kIntToBf16);
    case DType::kI32:
      return from == DType::kI64 ? Convert(Op::kWrapToI32, dtype, x) : Promote(x, dtype);
    case DType::kU8:
    case DType::kI8:
      return CastToByte(x, dtype);
    case DType::kBool:
      return Apply(IsInteger(from) ? Op::kIntNotEqual : Op::kNotEqual, dtype,
                   {x, Fill(type(x), {})});
    case DType::kF32:
    case DType::kI64:
      break;
  }
  return Promote(x, dtype);
}

NodeId GraphBuilder::Product(NodeId left, NodeId right, const SymType& type) {
  HP_DCHECK(shape(left).size() >= 2 && shape(right).size() == shape(left).size());
  HP_DCHECK(shape(left).back().hint() == shape(right).rbegin()[1].hint());
  if (shape(left).back() == 0) return Fill(type, {});
  return Add({.kind = NodeKind::kProduct, .type = type, .exact = false, .operands = {left, right}});
}

NodeId GraphBuilder::Attention(std::vector<NodeId> operands, const SymType& type, SymInt scale_bits,
                               bool causal) {
  return Add({.kind = NodeKind::kAttention,
              .type = type,
              .exact = false,
              .operands = std::move(operands),
              .index = causal ? 1 : 0,
              .constant = scale_bits});
}

NodeId GraphBuilder::Reduce(Op op, NodeId x, size_t axis_count) {
  HP_DCHECK(axis_count <= shape(x).size());
  HP_DCHECK(ElementCount(SymShape(shape(x).end() - axis_count, shape(x).end())).hint() > 0);
  SymType reduced = type(x);
  std::fill_n(reduced.shape.rbegin(), axis_count, 1);
  if (reduced == type(x)) return x;
  return Add({.kind = NodeKind::kReduce,
              .type = std::move(reduced),
              .exact = KeepsPrecision(op) && nodes_[x].exact,
              .operands = {x},
              .op = op,
              .index = static_cast<int>(axis_count)});
}

NodeId GraphBuilder::TopIndices(NodeId x, SymInt k) {
  HP_DCHECK(!shape(x).empty() && k.hint() >= 0 && k.hint() <= shape(x).back().hint());
  SymType best{DType::kI64, shape(x)};
  best.shape.back() = k;
  return Add({.kind = NodeKind::kTopIndices, .type = std::move(best), .operands = {x}});
}

NodeId GraphBuilder::TopValues(NodeId indices) {
  HP_DCHECK(nodes_[indices].kind == NodeKind::kTopIndices);
  const Node& ranked = nodes_[nodes_[indices].operands[0]];
  return Add({.kind = NodeKind::kTopValues,
              .type = {ranked.type.dtype, shape(indices)},
              .exact = ranked.exact,
              .operands = {indices}});
}

NodeId GraphBuilder::Scan(Op op, NodeId x, size_t axis) {
  if (shape(x)[axis] <= 1) return x;
  return Add({.kind = NodeKind::kScan,
              .type = type(x),
              .exact = false,
              .operands = {x},
              .op = op,
              .index = static_cast<int>(axis)});
}

NodeId GraphBuilder::Sort(NodeId x, size_t axis) {
  if (shape(x)[axis] <= 1) return x;
  return Add({.kind = NodeKind::kSort,
              .type = type(x),
              .exact = nodes_[x].exact,
              .operands = {x},
              .index = static_cast<int>(axis)});
}

NodeId GraphBuilder::Argsort(NodeId x, size_t axis) {
  const SymType positions{DType::kI64, shape(x)};
  if (shape(x)[axis] <= 1) return Fill(positions, {});
  return Add({.kind = NodeKind::kArgsort,
              .type = positions,
              .operands = {x},
              .index = static_cast<int>(axis)});
}

NodeId GraphBuilder::Scatter(NodeId table, NodeId ids, NodeId updates, bool adds) {
  HP_DCHECK(dtype(updates) == dtype(table) && IsInteger(dtype(ids)));
  return Add({.kind = NodeKind::kScatter,
              .type = type(table),
              .exact = !adds && AllExact({table, updates}),
              .operands = {table, ids, updates},
              .index = adds ? 1 : 0});
}

NodeId GraphBuilder::Conv(NodeId images, NodeId weights, const SlidingWindow& window, int groups,
                          const SymType& type) {
  if (type.elements() == 0 || shape(weights)[1] == 0) return Fill(type, {});
  return Add({.kind = NodeKind::kConv,
              .type = type,
              .exact = false,
              .operands = {images, weights},
              .index = groups,
              .window = window});
}

NodeId GraphBuilder::Pool(Op op, NodeId images, const SlidingWindow& window,
                          const SymShape& shape) {
  return Add({.kind = NodeKind::kPool,
              .type = {dtype(images), shape},
              .exact = KeepsPrecision(op) && nodes_[images].exact,
              .operands = {images},
              .op = op,
              .window = window});
}

void GraphBuilder::Output(absl::string_view name, NodeId x, bool is_cast) {
  meter().Hold(kGrowingBytes<Graph::Output> + std::ssize(name) + kAllocationOverhead);
  graph_.outputs.push_back({std::string(name), Round(x), is_cast});
}

Graph GraphBuilder::Finish() && {
  graph_.nodes = std::move(nodes_);
  return std::move(graph_);
}

}  // namespace halfpipe::language
