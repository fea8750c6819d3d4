// Computes only the elements of a node that its users read, as in `f32(table)[ids]`: each slice or
// gather moves from the node to its operands.
#pragma once

#include "kernels/compiler/planner/simplify/graph_editor.h"

namespace halfpipe {

// For the node that is being visited. Replaces its readers wherever that is no more work than
// computing the node once. Returns whether the node itself is still needed.
bool PushSelections(GraphEditor& editor, NodeId id, const GraphEditor::Users& users,
                    const Tactics& tactics);

}  // namespace halfpipe
