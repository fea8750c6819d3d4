// The calls of the fake CUDA driver that make and launch graphs of kernels.
#include <algorithm>
#include <cstring>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "kernels/cuda/testing/fake_state.h"

namespace halfpipe::cuda::fake {
namespace {

struct GraphNode {
  CUDA_KERNEL_NODE_PARAMS description = {};
  std::vector<std::max_align_t> parameter;
  std::vector<CUgraphNode> dependencies;
};

struct FakeGraph {
  std::vector<std::shared_ptr<GraphNode>> nodes;
};

struct ExecutableGraph {
  struct Node {
    std::weak_ptr<GraphNode> original;
    GraphNode copy;
  };
  std::vector<Node> in_order;
};

CUgraphNode HandleOf(const std::shared_ptr<GraphNode>& node) {
  return reinterpret_cast<CUgraphNode>(node.get());
}

// Like the real driver, this copies as many bytes as the kernel declares.
CUresult Describe(const FakeGpu& gpu, const CUDA_KERNEL_NODE_PARAMS& description, GraphNode& node) {
  if (!gpu.Owns(description.func)) return CUDA_ERROR_INVALID_HANDLE;
  if (description.kernelParams == nullptr || description.extra != nullptr) {
    return Reject("a kernel node without parameters, or with both kinds");
  }
  const size_t bytes = ParameterBytes(description.func);
  node.description = description;
  node.parameter.resize(bytes / sizeof(std::max_align_t) + 1);
  std::memcpy(node.parameter.data(), description.kernelParams[0], bytes);
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  HP_ENTER();
  if (flags != 0) return Reject("flags for a graph");
  entry.gpu().Create(graph, new FakeGraph);
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* handle, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* description) {
  HP_ENTER();
  auto* found = entry.gpu().Find<FakeGraph>(graph);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (count > 0 && dependencies == nullptr) return Reject("no list of dependencies");
  const auto node = std::make_shared<GraphNode>();
  for (CUgraphNode dependency : std::span(dependencies, count)) {
    if (std::ranges::count(found->nodes, dependency, HandleOf) == 0 ||
        std::ranges::count(node->dependencies, dependency) > 0) {
      return Reject("a dependency twice, or from another graph");
    }
    node->dependencies.push_back(dependency);
  }
  const CUresult result = Describe(entry.gpu(), *description, *node);
  if (result != CUDA_SUCCESS) return result;
  found->nodes.push_back(node);
  *handle = HandleOf(node);
  return CUDA_SUCCESS;
}

// Of the nodes that are ready, the newest runs first, so that a missing dependency shows.
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  HP_ENTER();
  const auto* found = entry.gpu().Find<FakeGraph>(graph);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (flags != 0) return Reject("flags that the fake lacks, to instantiate a graph");
  auto* made = new ExecutableGraph;
  std::vector<std::shared_ptr<GraphNode>> waiting = found->nodes;
  std::set<CUgraphNode> done;
  const auto is_ready = [&](const std::shared_ptr<GraphNode>& node) {
    return std::ranges::all_of(node->dependencies,
                               [&](auto other) { return done.contains(other); });
  };
  while (!waiting.empty()) {
    const auto next = std::find_if(waiting.rbegin(), waiting.rend(), is_ready);
    made->in_order.push_back({*next, **next});
    done.insert(HandleOf(*next));
    waiting.erase(std::prev(next.base()));
  }
  ++Shared().counts.graphs_made;
  entry.gpu().Create(executable, made);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode handle,
                                        const CUDA_KERNEL_NODE_PARAMS* description) {
  HP_ENTER();
  auto* found = entry.gpu().Find<ExecutableGraph>(executable);
  if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  for (ExecutableGraph::Node& node : found->in_order) {
    if (handle == nullptr || HandleOf(node.original.lock()) != handle) continue;
    ++Shared().counts.nodes_patched;
    if (Shared().faults.forgets_graph_patches) return CUDA_SUCCESS;
    return Describe(entry.gpu(), *description, node.copy);
  }
  return Reject("a node to patch that is not in the original graph, or whose graph is destroyed");
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  std::vector<ExecutableGraph::Node> nodes;
  {
    HP_ENTER();
    const auto* found = entry.gpu().Find<ExecutableGraph>(executable);
    if (found == nullptr) return CUDA_ERROR_INVALID_HANDLE;
    nodes = found->in_order;
    ++Shared().counts.graph_launches;
    Shared().counts.launches_in_graphs += std::ssize(nodes);
  }
  static const auto launch = FakeDriver().cuLaunchKernel;
  for (auto& [original, node] : nodes) {
    const CUDA_KERNEL_NODE_PARAMS& it = node.description;
    void* parameter = node.parameter.data();
    const CUresult result =
        launch(it.func, it.gridDimX, it.gridDimY, it.gridDimZ, it.blockDimX, it.blockDimY,
               it.blockDimZ, it.sharedMemBytes, stream, &parameter, nullptr);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  HP_ENTER(Entry::kReleasing);
  return entry.gpu().Destroy(executable);
}

CUresult cuGraphDestroy(CUgraph graph) {
  HP_ENTER(Entry::kReleasing);
  return entry.gpu().Destroy(graph);
}

}  // namespace

void AddFakeGraphs(Driver& driver) { HP_CUDA_GRAPH_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
