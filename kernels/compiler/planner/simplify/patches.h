// Rewrites that spare a copy of a large table in which a program changes a few rows.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kernels/compiler/planner/simplify/nodes.h"

namespace halfpipe {

// If `outputs[index]` is one or more such scatters into a binding that `is_resident`, makes that
// binding its prefix, adds the two outputs of its patch, and returns true.
bool SplitPatch(const Nodes& nodes, absl::FunctionRef<bool(int binding)> is_resident, AddNode add,
                std::vector<Graph::Output>& outputs, size_t index);

// If the gather takes a few rows from such scatters into a binding, returns an equal node that
// computes only the rows that any of them names.
std::optional<NodeId> GatherFromPatch(const Nodes& nodes, const Node& gather, AddNode add);
// The same for a view that lies within a few consecutive rows.
std::optional<NodeId> SliceOfPatch(const Nodes& nodes, const Node& view, AddNode add);

}  // namespace halfpipe
