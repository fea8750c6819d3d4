#include "kernels/runtime/run.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <thread>

#include "kernels/base/status_macros.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

absl::StatusOr<std::vector<Tensor>> RunToEnd(Device& device, const Job& job, int workers) {
  std::vector<Tensor> outputs(job.deliveries.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (job.deliveries[index] != Delivery::kStream) continue;
    HP_ASSIGN_OR_RETURN(outputs[index], Tensor::Allocate(job.plan->outputs[index].type));
  }

  Execution execution(device, job, {});
  const auto work = [&](int worker) {
    using enum TileResult;
    for (TileResult result = kRan; result != kFinished;) {
      result = execution.RunTile(worker);
      if (result == kRan) continue;
      while (const std::optional<Piece> piece = execution.TakePiece()) {
        Tensor& output = outputs[piece->output];
        std::memcpy(output.mutable_data() + piece->offset * SizeOf(output.dtype()),
                    piece->elements.data(), piece->elements.bytes());
      }
      if (!execution.worth_a_turn()) std::this_thread::yield();
    }
  };
  {
    std::vector<std::jthread> threads;
    workers = std::min(workers, device.description().parallelism);
    for (int worker = 1; worker < workers; ++worker) threads.emplace_back(work, worker);
    work(0);
  }

  HP_RETURN_IF_ERROR(execution.status());
  for (int index = 0; index < std::ssize(outputs); ++index) {
    if (job.deliveries[index] != Delivery::kKeep) continue;
    HP_ASSIGN_OR_RETURN(outputs[index], execution.result(index).Host());
  }
  return outputs;
}

}  // namespace halfpipe
