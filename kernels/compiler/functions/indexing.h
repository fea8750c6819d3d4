// Subscripts, and the attributes of a tensor.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// `value[index]` for a tensor or a list.
absl::StatusOr<Value> Index(GraphBuilder& graph, const Value& value, const Value& index);

// The `count` items of a list, or the parts of a tensor along its first axis, as a sequence.
absl::StatusOr<Value> Unpack(GraphBuilder& graph, const Value& value, int64_t count);

// T, mT and shape, which never continue a dotted name.
bool IsReservedAttribute(absl::string_view name);
// Those, and ndim, size and dtype, which a tensor of the full name hides.
bool IsTensorAttribute(absl::string_view name);
inline constexpr absl::string_view kTensorAttributes = ".T, .mT, .shape, .ndim, .size and .dtype";
absl::StatusOr<Value> TensorAttribute(GraphBuilder& graph, NodeId x, absl::string_view name);

}  // namespace halfpipe::language
