// One run of a program, from its request to its stored results.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "kernels/runtime/execution.h"
#include "server/engine/bound_request.h"
#include "server/engine/engine.h"
#include "server/engine/pending_writes.h"
#include "server/engine/request.h"
#include "server/schedule/tasks.h"

namespace halfpipe {

class CallProfile;
namespace durable {
class Draft;
}  // namespace durable

// A protocol adapter creates a call with std::make_shared and starts it, fills the inputs that are
// streamed in, takes the outputs, and ends with Commit() or Cancel(). Nothing is stored before
// Commit(), so a reply that cannot be encoded leaves the store unchanged. Thread-safe, and no
// method blocks.
//
// Calls that replace a tensor that they read take turns. One that needs nothing more from its
// client waits before it runs. Any other runs at once, waits in Commit(), and runs again if the
// tensor has changed by then; so does any call that a plain store or a delete has overtaken.
//
// A call that overwrites rows of a resident tensor first waits in Commit() for their readers. Calls
// that would read them meanwhile wait before they run.
//
// With a data directory, Commit() also waits for the disk, and takes no thread for that either.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // An output that is not stored.
  struct Output {
    int index = 0;  // as in Piece::output
    std::string name;
    TensorType type;

    friend bool operator==(const Output&, const Output&) = default;
  };
  // What committing the call will do to the resident tensors.
  enum class Effect : uint8_t {
    kNone,
    kStore,
    kUpdate,  // it replaces a tensor that it reads, so it is not safe to repeat
  };
  struct Stats {
    std::string device;  // empty until the call is placed on a device
    int kernel_count = 0;
    double queue_seconds = 0;
    double compute_seconds = 0;
    // With Request::profile. It is set from OnPlanned() on, and filled in by OnComputed().
    std::shared_ptr<const CallProfile> profile;
  };
  // The methods are called in this order, with no lock held, on any thread including the one in
  // Start(). An error skips to OnComputed(), which is called exactly once for each run.
  class Observer {
   public:
    virtual ~Observer() = default;

    // The job's memory is not reserved yet, and nothing has run. An error ends the call.
    virtual absl::Status OnPlanned(const std::vector<Output>& outputs, Effect effect) = 0;
    // `room` has a buffer for the adapter to fill for each non-empty input that is streamed in.
    virtual void OnAdmitted(const std::map<std::string, Tensor>& /*room*/) {}
    // A piece is ready: the first, or the first since TakePiece() found none.
    virtual void OnPieceReady() {}
    // If `status` is OK, pieces may remain to be taken. If not, the call has ended.
    virtual void OnComputed(const absl::Status& status) = 0;
    // One of these two follows each Commit(). After the first, the call has ended.
    virtual void OnCommitted(const absl::Status& status) = 0;
    // The outputs are void, and the call runs again from OnPlanned() on, but with no OnAdmitted().
    // With Delivery::kStream it does so only if the outputs have no elements and keep their types.
    virtual void OnRerun() {}
  };

  Call(Engine& engine, const Caller& caller)
      : engine_(engine),
        caller_(caller),
        reads_(engine.locks_, StorageLocks::Mode::kRead, this),
        overwrites_(engine.locks_, StorageLocks::Mode::kWrite, this) {}

  void Start(Request request, std::shared_ptr<Observer> observer);
  // The first `elements` elements of an input have been written to its buffer.
  void InputArrived(const std::string& name, int64_t elements);
  // With Delivery::kStream. Pieces, input buffers and outputs keep the call's memory charged to the
  // budget for as long as anyone holds them.
  std::optional<Piece> TakePiece();
  // With Delivery::kKeep, after OnComputed(): the outputs in the order of OnPlanned().
  absl::StatusOr<std::vector<Tensor>> TakeOutputs();
  // After OnComputed(), and once every piece is taken: stores all that the request asked for, or
  // nothing, and tells `observer`.
  void Commit(std::shared_ptr<Observer> observer);
  // At any time. Work stops within a tile, and nothing more is stored.
  void Cancel(const absl::Status& reason);

  Stats stats() const;

 private:
  // A call goes through these in order, with these exceptions: it may skip kStreaming and kStored,
  // it returns from kRunning to kAdmitted to retry a GPU's job on the CPU, it returns from
  // kCommitting to kPlanning to run again, and an error leads from any phase to kEnded. Outside
  // kComputed, Cancel() only records its reason and stops the current task; the phase changes when
  // that task or the next one reports the error.
  enum class Phase : uint8_t {
    kPlanning,    // not started, finding or compiling its plan, or waiting for its turn
    kAdmitted,    // its memory is reserved and `bound_` is set, but it has no job
    kRunning,     // `job_` is set, and is queued or running on a device
    kStreaming,   // the same, but the adapter has taken a piece, so the job cannot be retried
    kVerifying,   // `results_` is set, and any content names to be stored are being checked
    kComputed,    // it waits for Commit() or Cancel()
    kCommitting,  // waiting for its turn or for readers, or copying rows, or writing files
    kStored,      // it cannot be cancelled; it awaits the disk's sync, or overwrites rows
    kEnded,       // it holds no memory, and `status_` is final
  };
  struct Results {
    std::vector<TensorHandle> kept;  // one for each output of the plan; null if it was streamed
    std::vector<Tensor> returned;    // for TakeOutputs()
  };

  static bool CanFollow(Phase from, Phase to);
  absl::StatusOr<Results> Collect(BoundRequest& bound, const JobProgress& execution);

  // The call's continuations. One runs at a time, and passes control to the next, directly or
  // through a task, until one calls Report(). One that returns an error has not passed control on.
  // `bound` is `*bound_`, which lives until Report() or Rerun(), so they need no lock to use it.
  absl::Status Begin(Request request);
  absl::Status FindPlan(ChargedRequest charged);
  absl::Status Compile(ChargedRequest& waiting, const std::optional<Snapshot>& moment,
                       const CompileQueue::Checkpoint& checkpoint);
  absl::Status Bind(ChargedRequest charged, std::shared_ptr<const Plan> plan,
                    std::optional<Snapshot>& snapshot);
  absl::Status Admit(std::shared_ptr<BoundRequest> bound);
  absl::Status Launch(BoundRequest& bound, const Dispatcher::Placement& placement);
  absl::Status AfterJob(BoundRequest& bound, JobTask& job);
  absl::Status FallBack(BoundRequest& bound, const absl::Status& failure);
  absl::Status Verify(const BoundRequest& bound, Results results);
  // `next` goes on once the callback that `subscribe` is given has been called, or at `wake_time`.
  absl::Status Await(absl::FunctionRef<void(std::function<void()>)> subscribe, bool admitted,
                     std::function<absl::Status()> next, double wake_time = kNever);
  // The same, until `place_` has its turn.
  absl::Status AwaitTurn(bool admitted, std::function<absl::Status()> next);
  absl::Status BeginCommit(BoundRequest& bound);
  absl::Status PrepareWrites(BoundRequest& bound);
  // These two take turns until nothing is left to copy, and no reader is left to wait for. Readers
  // that wait for their clients have held the call up for `stalled_seconds` so far.
  absl::Status CopyRows(BoundRequest& bound, double stalled_seconds);
  absl::Status AwaitReaders(BoundRequest& bound, double stalled_seconds);
  absl::Status Store(BoundRequest& bound);
  absl::Status StoreDurably(BoundRequest& bound, std::vector<TensorStore::Write> writes);
  absl::Status AfterStore(BoundRequest& bound, absl::Status stored);
  absl::Status Rerun(BoundRequest& bound, absl::Status conflict);
  // Runs `next` once `writes_` has nothing left.
  absl::Status Copy(bool can_cancel, std::function<absl::Status()> next);
  // Calls OnComputed(), or OnCommitted() if the call was committing.
  void Report(absl::Status status);

  void ReportIfError(absl::Status status);
  // Drops a failed job and returns true, if it may be retried on the CPU.
  bool AbandonForCpu(const absl::Status& failure);
  // Makes `task` the one that Cancel() stops, unless the call is cancelled already.
  absl::Status Adopt(std::shared_ptr<Task> task, WorkerPool& pool);
  void Enter(Phase next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Enters kEnded, and frees the call's memory after unlocking.
  void End() ABSL_UNLOCK_FUNCTION(mutex_);

  Engine& engine_;
  const Caller caller_;

  // Only Start(), Commit(), the current continuation and End() use these, one after another, so
  // they need no lock.
  std::shared_ptr<Observer> observer_;
  bool insists_on_device_ = false;
  Dispatcher::DeviceQueue* device_queue_ = nullptr;
  double launch_time_ = 0;
  double waited_seconds_ = 0;  // for its turn
  bool is_admitted_ = false;   // a queue has accepted it, so no other refuses it
  std::optional<WriteQueue::Place> place_;
  StorageLocks::Lock reads_;
  StorageLocks::Lock overwrites_;
  uint64_t writes_seen_ = 0;  // StorageLocks::writes() before the latest snapshot
  PendingWrites writes_;
  std::vector<Output> outputs_;
  std::shared_ptr<CallProfile> profile_;
  absl::Status conflict_;  // the ABORTED that made it run again, if it did

  mutable Mutex mutex_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kPlanning;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);  // the first error, or the reason for Cancel()
  std::shared_ptr<BoundRequest> bound_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<JobTask> job_ ABSL_GUARDED_BY(mutex_);
  // The latest task, such as a compile, the job or a wait, and the pool that runs it.
  std::shared_ptr<Task> task_ ABSL_GUARDED_BY(mutex_);
  WorkerPool* task_pool_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Results results_ ABSL_GUARDED_BY(mutex_);
  // The files of uploads that go to the disk while they arrive, if there are any.
  std::shared_ptr<durable::Draft> draft_ ABSL_GUARDED_BY(mutex_);
  Stats stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
