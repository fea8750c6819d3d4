// The files that keep tensors across restarts. docs/data-directory.md describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "server/durable/catalogue.h"
#include "server/durable/piece.h"
#include "server/durable/piece_folder.h"

namespace halfpipe::durable {

// A piece that is about to be committed.
struct NewPiece : Placement {
  bool needs_file() const { return bytes > kMostInlineBytes && file == nullptr; }

  // Returns the payload, which it may build in the vector.
  std::function<Bytes(std::vector<std::byte>&)> payload;
  // If this is null, the payload goes into the catalogue.
  std::shared_ptr<NewFile> file;
};

// As in memory, a tensor is the leading bytes of a storage, which its versions share. The caller
// knows a storage by a key of its own choice. A key is forgotten with its storage's last tensor.
//
// Call Lock(), List(), ReadChunk() and BeginWriting() in that order. No file changes before the
// last. Thread-safe, and every method but bytes() may wait for the disk.
class DataDirectory {
 public:
  using Key = const void*;

  struct Stored {
    int64_t storage = 0;
    int64_t bytes = 0;
    std::vector<NamedType> tensors;  // at least one, and all of one dtype
  };
  struct Write {
    // Null for a storage that no later write will share.
    Key key = nullptr;
    // With the BytesOf(key) that are there, they must cover the tensors.
    std::vector<NewPiece> pieces;
    // Each replaces any tensor of its name.
    std::vector<NamedType> tensors;
  };
  struct Change {
    std::vector<Write> writes;
    std::vector<std::string> erased;
  };

  // Makes the folder if need be. FAILED_PRECONDITION if another process has it.
  static absl::StatusOr<std::unique_ptr<DataDirectory>> Lock(const std::string& path,
                                                             SyncObserver on_sync = nullptr);

  ~DataDirectory() { files_.RemoveDiscarded().IgnoreError(); }

  const std::string& path() const { return path_; }
  // Of all its files.
  int64_t bytes() const;

  absl::StatusOr<std::vector<Stored>> List();
  // `to` is as long as the storage's part of that chunk.
  absl::Status ReadChunk(int64_t storage, int64_t chunk, std::span<std::byte> to);
  void SetKey(int64_t storage, Key key);
  // A directory that exists is usable even if this finds its disk full.
  absl::Status BeginWriting();

  int64_t BytesOf(Key key) const;
  absl::StatusOr<std::shared_ptr<NewFile>> WriteFile(const NewPiece& piece);
  // Makes the changes durable, in order, in one transaction. RESOURCE_EXHAUSTED or UNAVAILABLE if
  // it made none.
  absl::Status Commit(std::span<const Change* const> changes);
  // Takes one step to give space back, and returns whether another may be due. One thread at a time
  // calls it.
  absl::StatusOr<bool> Tidy();

 private:
  struct Chunk {
    std::vector<Piece> pieces;  // by id
    int64_t payload_bytes = 0;
  };
  struct Storage {
    Key key = nullptr;
    int64_t bytes = 0;
    std::map<int64_t, Chunk> chunks;

    int64_t BytesIn(int64_t chunk) const;
    bool IsCovered() const;
  };
  // What a transaction does to the members, which change only once it has succeeded.
  struct Effects {
    std::map<Key, int64_t> new_keys;
    std::map<int64_t, int64_t> lengths;  // by storage
    std::vector<Piece> added;
    std::vector<std::shared_ptr<NewFile>> files;  // of the added pieces
  };

  DataDirectory(std::string path, File lock, SyncObserver on_sync);
  absl::StatusOr<bool> HasCatalogue() const;
  absl::Status ReadPieces(std::span<const Piece> pieces, std::span<std::byte> to);
  absl::Status Merge(int64_t storage, int64_t chunk);

  absl::StatusOr<Catalogue*> OpenCatalogue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // `files` are those that the changes may refer to.
  absl::Status Transact(std::span<const std::shared_ptr<NewFile>> files,
                        absl::FunctionRef<absl::Status(Catalogue&)> changes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Record(std::span<const Change* const> changes, Catalogue& catalogue,
                      Effects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t StorageFor(Key key, Effects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Adopt(const Effects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddToIndex(const Piece& piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DiscardFiles(std::span<const Piece> pieces);
  Chunk* FindChunk(int64_t storage, int64_t chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteIfWasteful(int64_t storage, int64_t chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string path_;
  const File lock_;
  const SyncObserver on_sync_;
  PieceFolder files_;

  mutable Mutex mutex_;
  std::optional<Catalogue> catalogue_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, Storage> storages_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, int64_t> keys_ ABSL_GUARDED_BY(mutex_);
  int64_t last_storage_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t last_piece_ ABSL_GUARDED_BY(mutex_) = 0;
  // The storage and chunk of each merge that is due.
  std::set<std::pair<int64_t, int64_t>> wasteful_ ABSL_GUARDED_BY(mutex_);
  std::pair<int64_t, int64_t> last_merged_ ABSL_GUARDED_BY(mutex_);
  bool may_shrink_ ABSL_GUARDED_BY(mutex_) = true;
  // Set while the log may hold a transaction that failed. It keeps that one's files.
  std::optional<std::vector<std::shared_ptr<NewFile>>> in_doubt_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe::durable
