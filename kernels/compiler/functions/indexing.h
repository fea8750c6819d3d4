// Subscripts, and the attributes of a tensor.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// `value[index]` for a tensor or a list.
absl::StatusOr<Value> Index(GraphBuilder& graph, const Value& value, const Value& index);

// The `count` items of a list, or the parts of a tensor along its first axis.
absl::StatusOr<std::vector<Value>> Unpack(GraphBuilder& graph, const Value& value, int64_t count);

// T, mT and shape.
bool IsTensorAttribute(absl::string_view name);
absl::StatusOr<Value> TensorAttribute(GraphBuilder& graph, NodeId x, absl::string_view name);

}  // namespace halfpipe::language
