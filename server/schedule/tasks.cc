#include "server/schedule/tasks.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/tensor/status_macros.h"
#include "server/store/byte_size.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

constexpr int64_t kHashTileBytes = 256 * kKiB;
constexpr double kHashBytesPerSecond = 1e9;

}  // namespace

JobTask::JobTask(Device& device, WorkerPool& pool, Coalescer* coalescer, Job job, Events events)
    : finished_(std::move(events.finished)) {
  JobProgress::Events own{[this, &pool] { pool.Wake(*this); }, std::move(events.piece_ready)};
  execution_ = coalescer != nullptr
                   ? coalescer->Join(std::move(job), std::move(own))
                   : std::make_shared<Execution>(device, std::move(job), std::move(own));
}

Task::Turn JobTask::RunTile(int worker) {
  if (double unset = 0; start_time_ == unset) start_time_.compare_exchange_strong(unset, Now());
  return execution_->RunTile(worker);
}

void SerialTask::Cancel(absl::Status reason) {
  const std::lock_guard lock(mutex_);
  status_.Update(std::move(reason));
}

absl::Status SerialTask::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void SerialTask::OnFinished() { std::exchange(finished_, nullptr)(status()); }

ContentCheck::ContentCheck(std::vector<Claim> claims, Finished finished)
    : SerialTask(std::move(finished)), claims_(std::move(claims)) {}

double ContentCheck::seconds() const {
  double bytes = 0;
  for (const Claim& claim : claims_) bytes += static_cast<double>(claim.value->type().bytes());
  return bytes / kHashBytesPerSecond;
}

Task::Turn ContentCheck::RunTile(int /*worker*/) {
  if (claims_.empty() || !status().ok()) return Turn::kFinished;
  const absl::StatusOr<Turn> turn = HashSome(claims_.back());
  if (!turn.ok()) Cancel(turn.status());
  return turn.value_or(Turn::kFinished);
}

absl::StatusOr<Task::Turn> ContentCheck::HashSome(const Claim& claim) {
  HP_ASSIGN_OR_RETURN(const Tensor tensor, claim.value->Host());
  if (!hasher_) hasher_.emplace(tensor.type());
  if (hashed_bytes_ < tensor.bytes()) {
    const int64_t ready = claim.arrived ? *claim.arrived * SizeOf(tensor.dtype()) : tensor.bytes();
    const int64_t bytes = std::min(ready - hashed_bytes_, kHashTileBytes);
    if (bytes == 0) return Turn::kWaitingForCaller;
    hasher_->Add({tensor.data() + hashed_bytes_, static_cast<size_t>(bytes)});
    hashed_bytes_ += bytes;
    return Turn::kRan;
  }
  if (const std::string name = hasher_->Name(); name != claim.name) {
    return absl::InvalidArgumentError(
        absl::StrCat("the name ", Quoted(claim.name), " is not that of its content, an ",
                     tensor.type().ToString(), " whose name is ", Quoted(name)));
  }
  hasher_.reset();
  hashed_bytes_ = 0;
  claims_.pop_back();
  return Turn::kRan;
}

}  // namespace halfpipe
