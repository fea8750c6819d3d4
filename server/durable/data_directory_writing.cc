// Committing to a data directory, and giving its space back.
//
// The order that makes a change safe: sync each new file, sync their folder, commit the catalogue,
// and only then remove the files that it no longer names.
#include <algorithm>

#include "absl/time/clock.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"
#include "server/durable/data_directory.h"

namespace halfpipe::durable {
namespace {

absl::StatusOr<Piece> Insert(Catalogue& catalogue, const NewPiece& fresh, int64_t id,
                             int64_t storage) {
  std::vector<std::byte> scratch;
  const Bytes payload = fresh.file != nullptr ? Bytes() : fresh.payload(scratch);
  const Piece piece{fresh, id, storage, fresh.file != nullptr ? fresh.file->number : 0,
                    fresh.file != nullptr ? fresh.file->checksum : Checksum(payload)};
  HP_RETURN_IF_ERROR(catalogue.AddPiece(piece, payload));
  return piece;
}

// The entries of a storage's `chunks` that lie wholly beyond `bytes`.
auto ChunksBeyond(auto& chunks, int64_t bytes) {
  return std::pair(chunks.lower_bound(DivideUp(bytes, kChunkBytes)), chunks.end());
}

}  // namespace

int64_t DataDirectory::BytesOf(Key key) const {
  const MutexLock lock(mutex_);
  const auto found = keys_.find(key);
  return found == keys_.end() ? 0 : storages_.at(found->second).bytes;
}

absl::StatusOr<std::shared_ptr<NewFile>> DataDirectory::WriteFile(const NewPiece& piece) {
  std::vector<std::byte> scratch;
  return files_.Write(piece.payload(scratch));
}

absl::Status DataDirectory::Commit(std::span<const Change* const> changes) {
  std::vector<std::shared_ptr<NewFile>> files;
  int64_t inline_bytes = 0;
  bool stores = false;
  for (const Change* change : changes) {
    for (const Write& write : change->writes) {
      stores = true;
      for (const NewPiece& piece : write.pieces) {
        if (piece.file != nullptr) files.push_back(piece.file);
        if (piece.file == nullptr) inline_bytes += piece.bytes;
      }
    }
  }
  // Once in the log, and once in the database.
  if (stores) HP_RETURN_IF_ERROR(files_.CheckRoom(2 * inline_bytes));
  const MutexLock lock(mutex_);
  Effects effects;
  const absl::Status status = Transact(files, [&](Catalogue& catalogue) {
    mutex_.AssumeHeld();
    effects = {};
    return Record(changes, catalogue, effects);
  });
  if (status.ok()) Adopt(effects);
  return absl::IsDataLoss(status) ? absl::UnavailableError(status.message()) : status;
}

absl::Status DataDirectory::Transact(std::span<const std::shared_ptr<NewFile>> files,
                                     absl::FunctionRef<absl::Status(Catalogue&)> changes) {
  HP_ASSIGN_OR_RETURN(Catalogue* const catalogue, OpenCatalogue());
  const absl::Time start = absl::Now();
  if (!files.empty()) HP_RETURN_IF_ERROR(files_.SyncEntries());
  const auto attempt = [&] { return catalogue->Transact([&] { return changes(*catalogue); }); };
  absl::Status status = attempt();
  if (absl::IsResourceExhausted(status)) {
    // The log may only need to start again from its beginning.
    files_.RemoveDiscarded().IgnoreError();
    if (catalogue->Checkpoint().ok()) status = attempt();
  }
  if (status.ok()) {
    if (on_sync_) on_sync_(absl::ToDoubleSeconds(absl::Now() - start));
    may_shrink_ = true;
  }
  // An empty transaction overwrites whatever the failed one left in the log.
  if (status.ok() || catalogue->Transact(absl::OkStatus).ok()) {
    in_doubt_.reset();
  } else {
    if (!in_doubt_) in_doubt_.emplace();
    in_doubt_->insert(in_doubt_->end(), files.begin(), files.end());
  }
  return status;
}

int64_t DataDirectory::StorageFor(Key key, Effects& effects) {
  if (key == nullptr) return ++last_storage_;
  if (const auto found = keys_.find(key); found != keys_.end()) return found->second;
  const auto [entry, is_new] = effects.new_keys.try_emplace(key);
  if (is_new) entry->second = ++last_storage_;
  return entry->second;
}

absl::Status DataDirectory::Record(std::span<const Change* const> changes, Catalogue& catalogue,
                                   Effects& effects) {
  const auto remove = [&](const std::string& name) {
    HP_ASSIGN_OR_RETURN(const std::optional<int64_t> storage, catalogue.RemoveTensor(name));
    if (storage) effects.lengths.try_emplace(*storage);
    return absl::OkStatus();
  };
  std::vector<std::pair<int64_t, const NewPiece*>> pieces;
  for (const Change* change : changes) {
    for (const std::string& name : change->erased) HP_RETURN_IF_ERROR(remove(name));
    for (const Write& write : change->writes) {
      const int64_t storage = StorageFor(write.key, effects);
      effects.lengths.try_emplace(storage);
      for (const NewPiece& piece : write.pieces) pieces.emplace_back(storage, &piece);
      for (const NamedType& tensor : write.tensors) {
        HP_RETURN_IF_ERROR(remove(tensor.name));
        HP_RETURN_IF_ERROR(catalogue.AddTensor(tensor, storage));
      }
    }
  }
  // Only now, since a later change may extend what an earlier one left without a name.
  for (auto& [storage, bytes] : effects.lengths) {
    HP_ASSIGN_OR_RETURN(bytes, catalogue.BytesInUse(storage));
    const auto found = storages_.find(storage);
    if (found == storages_.end()) continue;
    for (auto [chunk, end] = ChunksBeyond(found->second.chunks, bytes); chunk != end; ++chunk) {
      for (const Piece& piece : chunk->second.pieces) {
        HP_RETURN_IF_ERROR(catalogue.RemovePiece(piece));
      }
    }
  }
  for (const auto& [storage, piece] : pieces) {
    if (piece->offset >= effects.lengths.at(storage)) continue;
    HP_ASSIGN_OR_RETURN(effects.added.emplace_back(),
                        Insert(catalogue, *piece, ++last_piece_, storage));
    if (piece->file != nullptr) effects.files.push_back(piece->file);
  }
  return absl::OkStatus();
}

void DataDirectory::Adopt(const Effects& effects) {
  for (const std::shared_ptr<NewFile>& file : effects.files) file->is_in_catalogue = true;
  for (const auto& [key, id] : effects.new_keys) {
    storages_[id].key = key;
    keys_[key] = id;
  }
  for (const auto& [id, bytes] : effects.lengths) {
    Storage& storage = storages_[id];
    storage.bytes = bytes;
    const auto [begin, end] = ChunksBeyond(storage.chunks, bytes);
    for (auto chunk = begin; chunk != end; ++chunk) DiscardFiles(chunk->second.pieces);
    storage.chunks.erase(begin, end);
    if (bytes > 0) {
      NoteIfWasteful(id, (bytes - 1) / kChunkBytes);
    } else {
      keys_.erase(storage.key);
      storages_.erase(id);
    }
  }
  for (const Piece& piece : effects.added) {
    AddToIndex(piece);
    NoteIfWasteful(piece.storage, piece.chunk());
  }
}

void DataDirectory::AddToIndex(const Piece& piece) {
  Chunk& chunk = storages_.at(piece.storage).chunks[piece.chunk()];
  chunk.pieces.push_back(piece);
  chunk.payload_bytes += piece.bytes;
}

void DataDirectory::DiscardFiles(std::span<const Piece> pieces) {
  for (const Piece& piece : pieces) {
    if (piece.file != 0) files_.Discard(piece.file);
  }
}

DataDirectory::Chunk* DataDirectory::FindChunk(int64_t storage, int64_t chunk) {
  const auto owner = storages_.find(storage);
  if (owner == storages_.end()) return nullptr;
  const auto found = owner->second.chunks.find(chunk);
  return found == owner->second.chunks.end() ? nullptr : &found->second;
}

void DataDirectory::NoteIfWasteful(int64_t storage, int64_t chunk) {
  // What a piece costs in space and start-up time, besides its payload.
  constexpr int64_t kPieceCostBytes = kKiB;
  constexpr int64_t kLeastWasteBytes = 64 * kKiB;
  const Chunk* const found = FindChunk(storage, chunk);
  if (found == nullptr) return;
  const int64_t bytes = storages_.at(storage).BytesIn(chunk);
  const int64_t count = std::ssize(found->pieces);
  // So a merge writes at most twice what it frees.
  const bool is_bloated =
      found->payload_bytes + count * kPieceCostBytes - bytes > bytes / 2 + kLeastWasteBytes;
  // Small appends have filled it. Its bytes are read faster from a file than from the catalogue.
  const bool is_filled = bytes == kChunkBytes && found->pieces.front().bytes < kChunkBytes &&
                         count > kChunkBytes / kMostInlineBytes + 1;
  if (is_bloated || is_filled) {
    wasteful_.emplace(storage, chunk);
  } else {
    wasteful_.erase({storage, chunk});
  }
}

// Commits go on meanwhile. Their pieces come after the merged one, which takes the id of the last
// piece that it replaces, and covers the others until they are removed.
absl::Status DataDirectory::Merge(int64_t storage, int64_t chunk) {
  // Each may lie on a page of its own, and commits wait for a transaction's pages to be synced.
  constexpr size_t kPiecesPerTransaction = 64;
  MutexLock lock(mutex_);
  if (FindChunk(storage, chunk) == nullptr) return absl::OkStatus();
  const std::vector<Piece> old = FindChunk(storage, chunk)->pieces;
  const int64_t bytes = storages_.at(storage).BytesIn(chunk);
  lock.Unlock();

  HP_ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> memory, AllocateBytes(bytes));
  const std::span<std::byte> contents(memory.get(), bytes);
  NewPiece merged{{chunk * kChunkBytes, bytes}, [&](auto&) { return Bytes(contents); }};
  const absl::Status written = [&] {
    HP_RETURN_IF_ERROR(ReadPieces(old, contents));
    if (!merged.needs_file()) return files_.CheckRoom(bytes);
    HP_ASSIGN_OR_RETURN(merged.file, WriteFile(merged));
    return absl::OkStatus();
  }();

  // From the last piece to the first, so the first one's id shows that the chunk is still the same.
  for (std::span<const Piece> rest = old; !rest.empty();) {
    const bool is_first_step = rest.size() == old.size();
    if (!is_first_step) absl::SleepFor(absl::Milliseconds(1));  // The mutex is not fair.
    const MutexLock step_lock(mutex_);
    Chunk* const current = FindChunk(storage, chunk);
    if (current == nullptr || current->pieces.front().id != old.front().id) break;
    HP_RETURN_IF_ERROR(written);
    const auto removed = rest.last(std::min(rest.size(), kPiecesPerTransaction));
    rest = rest.first(rest.size() - removed.size());
    Piece piece;
    const std::span files(&merged.file, is_first_step && merged.file != nullptr ? 1 : 0);
    HP_RETURN_IF_ERROR(Transact(files, [&](Catalogue& catalogue) {
      for (const Piece& each : removed) HP_RETURN_IF_ERROR(catalogue.RemovePiece(each));
      if (!is_first_step) return absl::OkStatus();
      HP_ASSIGN_OR_RETURN(piece, Insert(catalogue, merged, old.back().id, storage));
      return absl::OkStatus();
    }));
    for (const std::shared_ptr<NewFile>& file : files) file->is_in_catalogue = true;
    DiscardFiles(removed);
    for (const Piece& each : removed) current->payload_bytes -= each.bytes;
    const auto first = current->pieces.begin() + std::ssize(rest);
    const auto gap = current->pieces.erase(first, first + std::ssize(removed));
    if (is_first_step) {
      current->pieces.insert(gap, piece);
      current->payload_bytes += piece.bytes;
    }
    NoteIfWasteful(storage, chunk);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> DataDirectory::Tidy() {
  HP_RETURN_IF_ERROR(files_.RemoveDiscarded());
  MutexLock lock(mutex_);
  if (in_doubt_) {
    HP_RETURN_IF_ERROR(Transact({}, [](Catalogue&) { return absl::OkStatus(); }));
    return true;
  }
  // In turn, so that neither a busy chunk nor a damaged one keeps the others waiting.
  auto next = wasteful_.upper_bound(last_merged_);
  if (next == wasteful_.end()) next = wasteful_.begin();
  if (next != wasteful_.end()) {
    const auto [storage, chunk] = last_merged_ = *next;
    if (FindChunk(storage, chunk) == nullptr) wasteful_.erase(next);
    lock.Unlock();
    HP_RETURN_IF_ERROR(Merge(storage, chunk));
    return true;
  }
  if (!may_shrink_) return false;
  HP_ASSIGN_OR_RETURN(Catalogue* const catalogue, OpenCatalogue());
  HP_ASSIGN_OR_RETURN(may_shrink_, catalogue->Shrink());
  return may_shrink_;
}

}  // namespace halfpipe::durable
