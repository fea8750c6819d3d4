// One run of a program, from its request to its stored results.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/runtime/execution.h"
#include "server/engine/bound_request.h"
#include "server/engine/engine.h"
#include "server/engine/request.h"
#include "server/schedule/tasks.h"

namespace halfpipe {

// An adapter makes a shared call and starts it, fills the inputs that arrive later, takes the
// outputs, and ends with Commit() or Cancel(). Nothing is stored before Commit(), so an adapter
// that cannot encode its reply loses nothing. Thread-safe, and no method waits.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // An output that is not stored.
  struct Output {
    int index = 0;  // as in Piece::output
    std::string name;
    TensorType type;
  };
  // What committing the call will do to the resident tensors.
  enum class Effect : uint8_t {
    kNone,
    kStore,
    kUpdate,  // it replaces a tensor that it reads, so it is not safe to repeat
  };
  struct Stats {
    std::string device;  // empty until it has one
    int kernel_count = 0;
    double queue_seconds = 0;
    double compute_seconds = 0;
  };
  // Called in this order, from any thread, Start()'s too, with no lock held. An error skips to
  // OnComputed(), which is called exactly once.
  class Observer {
   public:
    virtual ~Observer() = default;

    // Nothing has been reserved or run yet. An error ends the call.
    virtual absl::Status OnPlanned(const std::vector<Output>& outputs, Effect effect) = 0;
    // `room` is for the elements of each non-empty input that had only a type.
    virtual void OnAdmitted(const std::map<std::string, Tensor>& /*room*/) {}
    // There is a piece again after TakePiece() found none, or for the first time.
    virtual void OnPieceReady() {}
    // If `status` is OK, pieces may remain to be taken. If not, the call has ended.
    virtual void OnComputed(const absl::Status& status) = 0;
  };

  Call(Engine& engine, const Caller& caller) : engine_(engine), caller_(caller) {}

  void Start(Request request, std::shared_ptr<Observer> observer);
  // The first `elements` elements of an input are in its room.
  void InputArrived(const std::string& name, int64_t elements);
  // With Delivery::kStream. Pieces, like room and outputs, stay charged for as long as anyone holds
  // them.
  std::optional<Piece> TakePiece();
  // With Delivery::kKeep, after OnComputed(): the outputs in the order of OnPlanned().
  absl::StatusOr<std::vector<Tensor>> TakeOutputs();
  // After OnComputed(): stores all that the request asked for, or nothing, and ends the call.
  absl::Status Commit();
  // At any time. Work stops within a tile, and nothing is stored unless it already is.
  void Cancel(const absl::Status& reason);

  Stats stats() const;

 private:
  // Each step hands the call to the next, directly or through a task, and one of them ends with
  // Report(). A step that returns an error has not handed it on.
  absl::Status Begin(Request request);
  absl::Status Compile(ChargedRequest& waiting, const CompileQueue::Checkpoint& checkpoint);
  absl::Status Admit(const Request& request, std::shared_ptr<const Plan> plan,
                     std::optional<Snapshot>& snapshot, Reservation charge);
  absl::Status Launch(const Dispatcher::Placement& placement, bool is_retry);
  absl::Status AfterJob(JobTask& job);
  absl::Status Collect(JobProgress& execution);
  bool AbandonForCpu(const absl::Status& failure);
  absl::Status FallBack(const absl::Status& failure);
  absl::Status CheckContentNames();
  void Report(absl::Status status);

  void ReportIfError(absl::Status status);
  // Makes `task` the one that Cancel() stops, unless the call is cancelled already.
  absl::Status Adopt(std::shared_ptr<Task> task, WorkerPool& pool);
  // Lets go of all memory and unlocks.
  void End(std::unique_lock<std::mutex>& lock);

  Engine& engine_;
  const Caller caller_;

  // The steps alone change these, one step at a time, and may read them without the lock.
  bool insists_on_device_ = false;
  Dispatcher::DeviceQueue* device_queue_ = nullptr;
  double launch_time_ = 0;

  mutable std::mutex mutex_;
  std::shared_ptr<Observer> observer_;
  std::shared_ptr<BoundRequest> bound_;
  std::shared_ptr<JobTask> job_;
  std::shared_ptr<Task> task_;
  WorkerPool* task_pool_ = nullptr;
  std::vector<TensorHandle> results_;
  std::vector<Tensor> outputs_;
  absl::Status status_;
  Stats stats_;
  bool has_sent_ = false;
  bool computed_ = false;
  bool ended_ = false;
};

}  // namespace halfpipe
