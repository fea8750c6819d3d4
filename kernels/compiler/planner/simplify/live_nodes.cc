#include "kernels/compiler/planner/simplify/live_nodes.h"

#include <span>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

constexpr int64_t kNanosecondsPerNode = 100;

// The nodes that `roots` depend on, depth first, with operands before their users.
std::vector<NodeId> PostOrder(const Nodes& nodes, std::span<const NodeId> roots,
                              CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerEdge = 30;
  std::vector<NodeId> order;
  std::vector<bool> seen(nodes.size());
  std::vector<std::pair<NodeId, uint32_t>> stack;  // with the next operand of each
  const auto reach = [&](NodeId id) {
    if (!seen[id]) stack.emplace_back(id, 0);
    seen[id] = true;
  };
  for (const NodeId root : roots) {
    for (reach(root); !stack.empty() && meter.Spend(kNanosecondsPerEdge).ok();) {
      auto& [id, next] = stack.back();
      if (next < nodes[id].operands.size()) {
        reach(nodes[id].operands[next++]);
      } else {
        order.push_back(id);
        stack.pop_back();
      }
    }
  }
  return order;
}

}  // namespace

absl::Status SortLiveNodes(Graph& graph, CompileMeter& meter) {
  // For the roots, the order, the stack and the new ids.
  const MemoryCharge charge(meter, 5 * std::ssize(graph.nodes) * kGrowingBytes<NodeId>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  std::vector<NodeId> roots;
  roots.reserve(graph.outputs.size());
  for (const Graph::Output& output : graph.outputs) roots.push_back(output.node);
  std::vector<bool> is_live(graph.nodes.size());
  for (const NodeId id : PostOrder(graph.nodes, roots, meter)) is_live[id] = true;
  roots.clear();
  for (NodeId id = 0; id < std::ssize(is_live); ++id) {
    if (is_live[id]) roots.push_back(id);
  }

  Nodes sorted;
  std::vector<NodeId> renamed(graph.nodes.size());
  for (const NodeId id : PostOrder(graph.nodes, roots, meter)) {
    meter.Hold(graph.nodes[id].footprint_bytes());
    HP_RETURN_IF_ERROR(meter.Spend(2 * kNanosecondsPerNode));
    renamed[id] = static_cast<NodeId>(sorted.size());
    for (NodeId& operand : sorted.emplace_back(graph.nodes[id]).operands)
      operand = renamed[operand];
  }
  HP_RETURN_IF_ERROR(FreeNodes(graph.nodes, meter));
  for (Graph::Output& output : graph.outputs) output.node = renamed[output.node];
  graph.nodes = std::move(sorted);
  return absl::OkStatus();
}

absl::Status FreeNodes(Nodes& nodes, CompileMeter& meter) {
  for (; !nodes.empty(); nodes.pop_back()) {
    HP_RETURN_IF_ERROR(meter.Spend(kNanosecondsPerNode));
    meter.Release(nodes.back().footprint_bytes());
  }
  return absl::OkStatus();
}

}  // namespace halfpipe
