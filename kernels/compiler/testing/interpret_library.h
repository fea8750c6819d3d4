// The plain definitions of scans, sorts, scatters and sliding windows, for the interpreter.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/compiler/graph/graph.h"

namespace halfpipe {

// `values` has the elements of each of the `nodes` before `node`, and `out` has the node's size.
absl::Status InterpretLibraryNode(const Node& node, const Nodes& nodes,
                                  std::span<const std::vector<Scalar>> values,
                                  std::vector<Scalar>& out);

}  // namespace halfpipe
