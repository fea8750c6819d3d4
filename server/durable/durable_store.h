// Keeps a TensorStore and a DataDirectory in step.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/base/mutex.h"
#include "server/durable/data_directory.h"
#include "server/durable/file_writers.h"
#include "server/store/patch.h"
#include "server/store/tensor_store.h"

namespace halfpipe::durable {

// Every store and delete goes through this. A change reaches the disk first and the TensorStore
// afterwards, so calls see only what is durable. One thread commits, and all that arrive while it
// waits for a sync share the next one. Thread-safe, and no method waits for the disk.
class DurableStore {
 public:
  struct Request {
    std::vector<TensorStore::Write> writes;
    absl::Duration ttl = absl::InfiniteDuration();
    // Rows that the caller will overwrite in the storages of `writes`, once they are committed.
    std::map<const Storage*, ChangedRows> patches;
    // Null, or the files that were written early.
    std::shared_ptr<Draft> draft;
    // An error from either gives the request up. After OK from `seal`, only the disk can refuse it.
    std::function<absl::Status()> wanted;
    std::function<absl::Status()> seal;
    // Called once, on one of this object's threads, which it should not keep for long.
    std::function<void(absl::Status)> done;
  };
  using Erased = std::function<void(absl::StatusOr<int>)>;

  // All three outlive it, and LoadDirectory() has made them agree. `on_error` hears why space could
  // not be given back.
  DurableStore(DataDirectory& directory, MemoryBudget& budget, TensorStore& store,
               std::function<void(const absl::Status&)> on_error);
  // Every request must be done.
  ~DurableStore();

  std::shared_ptr<Draft> NewDraft() { return std::make_shared<Draft>(file_writers_); }

  // If the writes have a ttl and replace nothing durable, does as TensorStore::Commit() does.
  // Otherwise returns none, and leaves them for Commit().
  std::optional<absl::Status> CommitInMemory(std::vector<TensorStore::Write>& writes,
                                             absl::Duration ttl);
  // Nobody may change the tensors' rows until it is done.
  void Commit(Request request);
  // As TensorStore::Erase(). It may call `done` at once.
  void Erase(std::vector<std::string> names, std::string prefix, Erased done);

 private:
  struct Operation;
  using Batch = std::vector<std::shared_ptr<Operation>>;

  bool NeedsDisk(const Snapshot& snapshot, const std::string& name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enqueue(std::shared_ptr<Operation> operation);

  // The rest run on the committing thread.
  void CommitLoop();
  absl::Status Join(const std::shared_ptr<Operation>& operation, Batch& batch);
  absl::Status PlanWrites(Operation& operation);
  absl::Status ChargeLoadedRows(const DataDirectory::Change& change);
  void RefundLoadedRows();
  bool IsStale(const Operation& operation) const;
  bool DependsOnClaims(const Operation& operation);
  absl::Status Claim(Operation& operation);
  void Flush(Batch& batch);
  void Publish(Operation& operation);

  void TidyLoop();

  DataDirectory& directory_;
  MemoryBudget& budget_;
  TensorStore& store_;
  const std::function<void(const absl::Status&)> on_error_;
  // A durable tensor may share the rows of a --load tensor, but a restart gives it memory of its
  // own. That is charged from the start, so that the directory opens under the same limit.
  const std::map<DataDirectory::Key, int64_t> loaded_bytes_;
  std::map<DataDirectory::Key, Reservation> loaded_charges_;  // for the committing thread

  Mutex mutex_;
  CondVar has_work_;
  CondVar stops_;
  std::deque<std::shared_ptr<Operation>> queue_ ABSL_GUARDED_BY(mutex_);
  // The names in the transaction that is under way. No change to them may overtake it.
  std::set<std::string> claimed_ ABSL_GUARDED_BY(mutex_);
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;

  FileWriters file_writers_{directory_};
  std::jthread committer_{[this] { CommitLoop(); }};
  std::jthread tidier_{[this] { TidyLoop(); }};
};

}  // namespace halfpipe::durable
