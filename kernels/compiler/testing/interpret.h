// The plain, unfused meaning of a Graph, for tests to compare with.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

using NamedTensors = std::map<std::string, Tensor>;

// Computes in full each node that an output needs, and returns the outputs in order. Sums and
// products accumulate in double. A bad gathered index is OUT_OF_RANGE, and a graph that breaks an
// invariant of graph.h is INTERNAL.
absl::StatusOr<std::vector<Tensor>> Interpret(const Graph& graph,
                                              const std::vector<Tensor>& bindings);

// Checks the promises of graph.h that concern types, shapes and layouts.
absl::Status CheckGraph(const Graph& graph);

InputTypes TypesOf(const NamedTensors& tensors);

// The tensor for each of `bindings`, all of which must be there.
std::vector<Tensor> BindTensors(const std::vector<Binding>& bindings, const NamedTensors& inputs,
                                const NamedTensors& residents = {});

// Compiles and interprets.
absl::StatusOr<NamedTensors> InterpretProgram(absl::string_view text,
                                              const NamedTensors& inputs = {},
                                              const NamedTensors& residents = {});

// Describes the first difference in type or elements; empty if there is none. All NaNs count as
// one value, and so do the two zeros.
std::string FirstDifference(const Tensor& got, const Tensor& want);

}  // namespace halfpipe
