#include "kernels/cuda/driver/graph_cache.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

// Launching a graph costs about as much as launching two kernels.
constexpr int64_t kShortestRun = 4;
constexpr int64_t kFirstRun = 16;
constexpr int64_t kMostRunDoublings = 3;
constexpr int64_t kMostCachedLaunches = 4096;
// A guess from above: the largest parameter, and as much again for the driver's own records.
constexpr int64_t kBytesPerNode = int64_t{2} * kernel::kMaxParameterBytes;

}  // namespace

// A chain of kernel nodes. It keeps their kernels loaded.
class GraphCache::Graph {
 public:
  explicit Graph(Context& context) : context_(context), driver_(context.driver()) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  ~Graph() {
    const Context::Scope scope(context_);
    if (executable_ != nullptr) driver_.cuGraphExecDestroy(executable_);
    if (graph_ != nullptr) driver_.cuGraphDestroy(graph_);
  }

  absl::Status Build(const LaunchRun& run) {
    HP_RETURN_IF_ERROR(Check(driver_.cuGraphCreate(&graph_, 0)));
    for (const LaunchRun::Launch& launch : run.launches) {
      Node node = {launch.kernel};
      const CUgraphNode* previous = nodes_.empty() ? nullptr : &nodes_.back().handle;
      HP_RETURN_IF_ERROR(Set(node, run, launch, [&](const CUDA_KERNEL_NODE_PARAMS& description) {
        return driver_.cuGraphAddKernelNode(&node.handle, graph_, previous,
                                            previous != nullptr ? 1 : 0, &description);
      }));
      nodes_.push_back(std::move(node));
    }
    CUgraphExec executable = nullptr;
    HP_RETURN_IF_ERROR(Check(driver_.cuGraphInstantiate(&executable, graph_, 0)));
    executable_ = executable;
    return absl::OkStatus();
  }

  // `run` has the graph's kernels.
  absl::Status Patch(const LaunchRun& run) {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      Node& node = nodes_[i];
      const LaunchRun::Launch& launch = run.launches[i];
      if (node.grid == launch.grid && node.parameter.size() == launch.bytes &&
          std::memcmp(node.parameter.data(), run.ParameterOf(launch), launch.bytes) == 0) {
        continue;
      }
      HP_RETURN_IF_ERROR(Set(node, run, launch, [&](const CUDA_KERNEL_NODE_PARAMS& description) {
        return driver_.cuGraphExecKernelNodeSetParams(executable_, node.handle, &description);
      }));
    }
    return absl::OkStatus();
  }

  absl::Status Launch(CUstream stream) {
    return context_.Check(driver_.cuGraphLaunch(executable_, stream), "launching a graph");
  }

 private:
  // The grid and the parameter are those that the executable graph has.
  struct Node {
    std::shared_ptr<const Kernel> kernel;
    CUgraphNode handle = nullptr;
    Grid grid;
    std::vector<std::byte> parameter;
  };

  absl::Status Check(CUresult result) { return context_.Check(result, "making a graph"); }

  absl::Status Set(Node& node, const LaunchRun& run, const LaunchRun::Launch& launch,
                   absl::FunctionRef<CUresult(const CUDA_KERNEL_NODE_PARAMS&)> tell_driver) {
    node.grid = launch.grid;
    node.parameter.assign(run.ParameterOf(launch), run.ParameterOf(launch) + launch.bytes);
    void* parameter = node.parameter.data();
    CUDA_KERNEL_NODE_PARAMS description = {};
    description.func = node.kernel->function();
    description.gridDimX = static_cast<unsigned>(node.grid.blocks);
    description.blockDimX = node.grid.threads;
    description.gridDimY = description.gridDimZ = description.blockDimY = description.blockDimZ = 1;
    description.sharedMemBytes = node.grid.shared_bytes;
    description.kernelParams = &parameter;
    return Check(tell_driver(description));
  }

  Context& context_;
  const Driver& driver_;
  // Outlives the instantiation, because a patch names its node by the handle in this graph.
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  std::vector<Node> nodes_;
};

GraphCache::GraphCache(Context& context) : context_(context) {}
GraphCache::~GraphCache() = default;

void GraphCache::BeginJob() {
  // The last job's runs stay, so a job with more launches than fit does not rebuild them for ever.
  if (std::exchange(is_full_, false)) {
    absl::erase_if(entries_, [&](const auto& entry) { return entry.second.last_job != job_; });
    launches_ = kernel_bytes_ = 0;
    counted_.clear();
    for (const auto& [key, entry] : entries_) {
      launches_ += std::ssize(key.second);
      if (entry.graph != nullptr) CountKernels(key);
    }
  }
  ++job_;
  runs_in_job_ = 0;
}

int64_t GraphCache::run_length() const {
  return kFirstRun << std::min(runs_in_job_, kMostRunDoublings);
}

int64_t GraphCache::bytes() const { return launches_ * kBytesPerNode + kernel_bytes_; }

// Only a graph keeps the kernels of its key alive.
void GraphCache::CountKernels(const Key& key) {
  for (const Kernel* kernel : key.second) {
    if (counted_.insert(kernel).second) kernel_bytes_ += kernel->bytes();
  }
}

absl::StatusOr<bool> GraphCache::Launch(const LaunchRun& run, CUstream stream) {
  const int64_t length = std::ssize(run.launches);
  if (length < kShortestRun) return false;
  Key key;
  key.first = runs_in_job_++;
  key.second.reserve(length);
  for (const LaunchRun::Launch& launch : run.launches) key.second.push_back(launch.kernel.get());

  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    if (launches_ + length > kMostCachedLaunches) {
      is_full_ = true;
    } else {
      launches_ += length;
      entries_.emplace(std::move(key), Entry{.last_job = job_});
    }
    return false;
  }

  Entry& entry = found->second;
  entry.last_job = job_;
  const bool is_new = entry.graph == nullptr;
  if (is_new) entry.graph = std::make_unique<Graph>(context_);
  absl::Status status = is_new ? entry.graph->Build(run) : entry.graph->Patch(run);
  if (!status.ok()) {
    entry.graph = nullptr;
    if (absl::IsResourceExhausted(status)) return false;
    return status;
  }
  if (is_new) CountKernels(key);
  HP_RETURN_IF_ERROR(entry.graph->Launch(stream));
  return true;
}

}  // namespace halfpipe::cuda
