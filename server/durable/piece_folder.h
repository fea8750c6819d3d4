// The folder that has a file for each large piece.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/durable/file.h"
#include "server/durable/piece.h"

namespace halfpipe::durable {

class PieceFolder;

// Told how many seconds each sync took, from any thread.
using SyncObserver = std::function<void(double)>;

// A file that is written and synced. It is removed after this is gone, unless the catalogue has it.
struct NewFile {
  NewFile(PieceFolder& owner, int64_t file_number, uint64_t file_checksum)
      : folder(owner), number(file_number), checksum(file_checksum) {}
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  PieceFolder& folder;
  const int64_t number;
  const uint64_t checksum;
  bool is_in_catalogue = false;
};

// Files are named by number, and never change. Thread-safe, once Prepare() has returned.
class PieceFolder {
 public:
  // `directory` is the data directory. This touches no file.
  explicit PieceFolder(const std::string& directory, SyncObserver on_sync = nullptr)
      : path_(directory + "/pieces"), on_sync_(std::move(on_sync)) {}

  const std::string& path() const { return path_; }
  // Of all its files.
  int64_t bytes() const { return bytes_; }

  // Checks the payload. `to` has the piece's size.
  absl::Status Read(const Piece& piece, std::span<std::byte> to) const;
  // For another process. No file is removed while the result is open.
  absl::StatusOr<File> Freeze() const;

  // Needed before all that follow. Makes the folder, and discards the files that are not `in_use`.
  absl::Status Prepare(const std::set<int64_t>& in_use);
  // RESOURCE_EXHAUSTED unless the disk can take `bytes` and keep room to record deletions.
  absl::Status CheckRoom(int64_t bytes);
  // The file's entry is durable only after SyncEntries().
  absl::StatusOr<std::shared_ptr<NewFile>> Write(Bytes payload);
  // The same, for a copy of another directory's file.
  absl::Status WriteAs(int64_t number, Bytes payload);
  absl::Status SyncEntries() const { return folder_.Sync(); }
  // Does not block. The file goes at the next RemoveDiscarded() that finds no backup running.
  void Discard(int64_t number);
  absl::Status RemoveDiscarded();

 private:
  std::string PathOf(int64_t number) const;

  const std::string path_;
  const SyncObserver on_sync_;
  File folder_;
  std::atomic<int64_t> last_number_ = 0;
  std::atomic<int64_t> bytes_ = 0;
  std::atomic<int64_t> bytes_under_way_ = 0;

  // Held while files are removed, so that a caller who needs their space waits for it.
  Mutex removal_mutex_;
  std::vector<int64_t> doomed_ ABSL_GUARDED_BY(removal_mutex_);
  Mutex mutex_;
  std::vector<int64_t> discarded_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe::durable
