// Rewrites a graph from its outputs back, and keeps track of what each node's users read of it.
#pragma once

#include <vector>

#include "kernels/compiler/planner/simplify/selection.h"

namespace halfpipe {

// A node is only ever replaced by an equal one, and new nodes go to the end, so the graph loses its
// topological order. Only the original nodes are visited.
class GraphEditor {
 public:
  // A view or a gather that reads part of a node. The other members are as in Selection.
  struct Reader {
    NodeId node = kNoNode;
    bool is_block = false;
    int row_axis = kNoAxis;
  };
  struct Users {
    std::vector<Reader> readers;
    bool need_whole = false;
  };

  // Check the meter before using the result.
  GraphEditor(Graph& graph, CompileMeter& meter);

  const Nodes& nodes() const { return nodes_; }
  CompileMeter& meter() const { return charge_.meter(); }
  // For an original node.
  const Origin& origin(NodeId id) const { return origins_[id]; }
  bool has_changed() const { return nodes_.size() > origins_.size(); }
  // Whether the graph may grow further. The bound keeps a compile linear in its program.
  bool has_room() const;

  // Visits the original nodes, the last one first. A node's users are all known by then.
  Users Visit(NodeId id);
  // Makes a visited node, which is needed after all, a user of its operands.
  void Keep(NodeId id) { NoteUses({id}); }
  void Replace(NodeId id, Node node);

  NodeId Add(Node node);
  Node ViewOf(NodeId id, SymShape shape, SymLayout layout) const;
  NodeId Reshape(NodeId id, const SymShape& shape);
  // A kView or a kGather that is exactly `pick`.
  Node ReaderOf(const Pick& pick);
  // Adds a reader of the distinct elements of `pick`, and returns them in the selection's shape.
  NodeId Read(Pick pick);

 private:
  NodeId Append(Node node);
  void NoteUses(Reader user);

  Nodes& nodes_;
  MemoryCharge charge_;  // for all but the nodes
  std::vector<Origin> origins_;
  std::vector<Users> users_;        // of the nodes that are not yet visited
  int32_t position_ = kNoPosition;  // of the node being visited, for those that are added
};

}  // namespace halfpipe
