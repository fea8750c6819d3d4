// The threads that write large pieces, so that a large store holds up no commit but its own.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "kernels/base/mutex.h"
#include "kernels/runtime/tensor_handle.h"
#include "server/durable/data_directory.h"

namespace halfpipe::durable {

// Drafts take turns, a file at a time. It must outlive them.
class FileWriters {
 public:
  explicit FileWriters(DataDirectory& directory);
  ~FileWriters();

 private:
  friend class Draft;
  // A storage, an offset, a size, and a number that tells scattered pieces apart.
  using Slot = std::tuple<DataDirectory::Key, int64_t, int64_t, int64_t>;
  // A draft's state, which its running jobs share. `mutex_` guards it.
  struct Progress {
    std::map<Slot, std::shared_ptr<NewFile>> files;  // null until written
    int64_t unwritten = 0;
    int64_t last_turn = 0;
    absl::Status status;
    std::function<absl::Status()> wanted;
    std::function<void(absl::Status)> done;
  };
  struct Job {
    std::shared_ptr<Progress> progress;
    Slot slot;
    NewPiece piece;
  };

  // Does nothing if the slot is taken.
  void Start(const std::shared_ptr<Progress>& progress, const Slot& slot, const NewPiece& piece)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work();

  DataDirectory& directory_;
  Mutex mutex_;
  CondVar has_work_;
  std::multimap<int64_t, Job> jobs_ ABSL_GUARDED_BY(mutex_);  // by turn
  int64_t turn_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

// The files of one call. Destroying it stops their writing, and removes those that no commit took.
// No method blocks. Not thread-safe.
class Draft {
 public:
  explicit Draft(FileWriters& writers) : writers_(writers) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  // For an upload that will be stored whole: starts on the chunks among its first `bytes`, so that
  // the disk works while the network does.
  void WriteEarly(const TensorHandle& tensor, int64_t bytes);
  // Gives each piece of `change` that needs a file the one that was written for it, and starts on
  // the others. Returns whether none is missing.
  bool Provide(DataDirectory::Change& change);
  // Calls `done` from any thread once no file is under way, with the first error if there was one.
  // `wanted` may be null, and is asked before each file.
  void WhenWritten(std::function<absl::Status()> wanted, std::function<void(absl::Status)> done);

 private:
  FileWriters& writers_;
  const std::shared_ptr<FileWriters::Progress> progress_ =
      std::make_shared<FileWriters::Progress>();
  std::map<const Storage*, int64_t> early_bytes_;
};

}  // namespace halfpipe::durable
