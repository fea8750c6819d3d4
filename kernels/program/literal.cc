#include "kernels/program/literal.h"

#include <span>
#include <vector>

#include "halfpipe/half.h"
#include "kernels/program/diagnostics.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe::language {
namespace {

// Appends the constants of `value`, which must have `shape`.
absl::Status Flatten(const GraphBuilder& graph, const Value& value, std::span<const int64_t> shape,
                     std::vector<Constant>& constants) {
  if (value.tensor() != nullptr) {
    return Invalid("a literal holds only constants, not ", Describe(graph, value),
                   "; to stack tensors, write concat([a[None], b[None]])");
  }
  if (shape.empty()) {
    if (value.constant() == nullptr) {
      return WrongKind(graph, value, "an innermost item of the literal", "a number");
    }
    constants.push_back(*value.constant());
    return absl::OkStatus();
  }
  const Sequence* list = value.list();
  if (list == nullptr || std::ssize(list->items()) != shape[0]) {
    return Invalid("the literal is ragged: ", Describe(graph, value), " stands beside a list of ",
                   shape[0]);
  }
  for (const Value& item : list->items()) {
    HP_RETURN_IF_ERROR(Flatten(graph, item, shape.subspan(1), constants));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Tensor> MakeLiteral(const GraphBuilder& graph, const Value& lists, DType dtype) {
  Shape shape;
  for (const Sequence* list = lists.list(); list != nullptr;) {
    shape.push_back(std::ssize(list->items()));
    list = list->items().empty() ? nullptr : list->items()[0].list();
  }
  HP_RETURN_IF_ERROR(CheckShape(shape));
  // The shape is trusted with an allocation only once every list has matched it.
  std::vector<Constant> constants;
  HP_RETURN_IF_ERROR(Flatten(graph, lists, {shape.data(), shape.size()}, constants));
  HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate({dtype, shape}));
  for (int64_t i = 0; i < std::ssize(constants); ++i) {
    HP_ASSIGN_OR_RETURN(const Scalar lane, CastConstant(constants[i], dtype));
    StoreLane(lane, i, tensor);
  }
  return tensor;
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
    case DType::kBool:
      tensor.mutable_view<bool>()[index] = lane.real != 0;
      break;
  }
}

}  // namespace halfpipe::language
