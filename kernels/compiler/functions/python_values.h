// Python's rules for the values that exist only while compiling: truth, equality and iteration.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/functions/value.h"

namespace halfpipe::language {

// Whether `if` takes the value as true. A tensor is an error, since its elements are not known.
absl::StatusOr<bool> IsTrue(const GraphBuilder& graph, const Value& value);

// `==` on anything but tensors.
absl::StatusOr<bool> AreEqual(const GraphBuilder& graph, const Value& a, const Value& b);
// `a is b`, where one is None, True, False or a type.
absl::StatusOr<bool> AreSame(const GraphBuilder& graph, const Value& a, const Value& b);
// `item in list`.
absl::StatusOr<bool> Contains(const GraphBuilder& graph, const Value& list, const Value& item);

// `len(value)`, for a list or a tensor.
absl::StatusOr<SymInt> LengthOf(const GraphBuilder& graph, const Value& value);
// The items of a list, or the parts of a tensor along its first axis, as a new sequence.
absl::StatusOr<Value> ItemsOf(GraphBuilder& graph, const Value& value, Sequence::Kind kind);

}  // namespace halfpipe::language
