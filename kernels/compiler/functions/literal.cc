#include "kernels/compiler/functions/literal.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "halfpipe/half.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

// Visits the constants of `value`, which must have `shape`, in row-major order.
absl::Status ForEachConstant(const GraphBuilder& graph, const Value& value,
                             std::span<const int64_t> shape,
                             absl::FunctionRef<absl::Status(const Value&)> visit) {
  constexpr int64_t kNanosecondsPerItem = 25;
  HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerItem));
  if (value.tensor() != nullptr) {
    return Invalid("a literal holds only constants, not ", Describe(graph, value),
                   "; to stack tensors, write stack([a, b])");
  }
  if (shape.empty()) {
    if (!value.is_constant()) {
      return WrongKind(graph, value, "an innermost item of the literal", "a number");
    }
    return visit(value);
  }
  const Sequence* list = value.list();
  if (list == nullptr || std::ssize(list->items()) != shape[0]) {
    return Invalid("the literal is ragged: ", Describe(graph, value), " stands beside a list of ",
                   shape[0]);
  }
  for (const Value& item : list->items()) {
    HP_RETURN_IF_ERROR(ForEachConstant(graph, item, shape.subspan(1), visit));
  }
  return absl::OkStatus();
}

// Each item becomes a constant of its own, which may follow a size, as in i64([N - 1]).
absl::StatusOr<NodeId> JoinConstants(GraphBuilder& graph, const Value& lists,
                                     const TensorType& type) {
  std::vector<NodeId> items;
  const auto add = [&](const Value& constant) -> absl::Status {
    HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(constant, type.dtype));
    items.push_back(graph.FillWithBits({type.dtype, {1}}, lane));
    return absl::OkStatus();
  };
  HP_RETURN_IF_ERROR(ForEachConstant(graph, lists, {type.shape.data(), type.shape.size()}, add));
  return graph.Reshape(graph.Concat(items, 0, {type.elements()}), SymType::Of(type).shape);
}

}  // namespace

bool IsLiteral(const Value& value) {
  return value.list() != nullptr &&
         std::ranges::all_of(value.list()->items(), [](const Value& item) {
           return item.is_constant() || IsLiteral(item);
         });
}

DType DefaultLiteralType(const Value& lists) {
  if (lists.is_constant()) return DefaultType(lists.hint());
  DType dtype = lists.list()->items().empty() ? DType::kF32 : DType::kBool;
  for (const Value& item : lists.list()->items()) {
    const DType own = DefaultLiteralType(item);
    if (own == DType::kF32) return own;
    if (own == DType::kI64) dtype = own;
  }
  return dtype;
}

absl::StatusOr<NodeId> MakeLiteral(GraphBuilder& graph, const Value& lists, DType dtype) {
  Shape shape;
  for (const Sequence* list = lists.list(); list != nullptr;) {
    shape.push_back(std::ssize(list->items()));
    list = list->items().empty() ? nullptr : list->items()[0].list();
  }
  HP_RETURN_IF_ERROR(CheckShape(shape));
  // The shape came from each level's first list only. Check that all lists match it before
  // allocating, so that a small ragged literal cannot claim a huge tensor.
  const std::span<const int64_t> sizes(shape.data(), shape.size());
  bool can_vary = false;
  HP_RETURN_IF_ERROR(ForEachConstant(graph, lists, sizes, [&](const Value& constant) {
    can_vary |= !IsWide(constant.hint()) && constant.bits().can_vary();
    return absl::OkStatus();
  }));
  const TensorType type{dtype, shape};
  // Each joined item is a kernel, so a longer literal is compiled for its values instead.
  constexpr int64_t kMostJoinedItems = 16;
  if (can_vary && type.elements() <= kMostJoinedItems) return JoinConstants(graph, lists, type);
  graph.meter().Hold(type.bytes() + kLiteralOverheadBytes);
  HP_RETURN_IF_ERROR(graph.meter().Spend(0));
  HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(type));
  int64_t index = 0;
  const auto store = [&](const Value& constant) -> absl::Status {
    HP_ASSIGN_OR_RETURN(const Scalar lane, CastConstant(constant.Specialize(), dtype));
    StoreLane(lane, index++, tensor);
    return absl::OkStatus();
  };
  HP_RETURN_IF_ERROR(ForEachConstant(graph, lists, sizes, store));
  return graph.Literal(std::move(tensor));
}

void StoreLane(Scalar lane, int64_t index, Tensor& tensor) {
  switch (tensor.dtype()) {
    case DType::kF16:
      tensor.mutable_view<Half>()[index] = Half(lane.real);
      break;
    case DType::kBf16:
      tensor.mutable_view<BFloat16>()[index] = BFloat16(lane.real);
      break;
    case DType::kF32:
      tensor.mutable_view<float>()[index] = lane.real;
      break;
    case DType::kI32:
      tensor.mutable_view<int32_t>()[index] = static_cast<int32_t>(lane.integer);
      break;
    case DType::kI64:
      tensor.mutable_view<int64_t>()[index] = lane.integer;
      break;
    case DType::kU8:
      tensor.mutable_view<uint8_t>()[index] = static_cast<uint8_t>(lane.integer);
      break;
    case DType::kI8:
      tensor.mutable_view<int8_t>()[index] = static_cast<int8_t>(lane.integer);
      break;
    case DType::kBool:
      tensor.mutable_view<bool>()[index] = lane.real != 0;
      break;
  }
}

}  // namespace halfpipe::language
