// Opening and reading a data directory.
#include "server/durable/data_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/status_macros.h"
#include "server/store/names.h"

namespace halfpipe::durable {

int64_t DataDirectory::Storage::BytesIn(int64_t chunk) const {
  return std::clamp<int64_t>(bytes - chunk * kChunkBytes, 0, kChunkBytes);
}

bool DataDirectory::Storage::IsCovered() const {
  const auto is_covered = [&](const auto& entry) {
    int64_t end = 0;
    for (const Piece& piece : entry.second.pieces) {
      if (piece.ranges > 0 || piece.offset_in_chunk() > end) continue;
      end = std::max(end, piece.offset_in_chunk() + piece.bytes);
    }
    return BytesIn(entry.first) > 0 && end >= BytesIn(entry.first);
  };
  return std::ssize(chunks) == DivideUp(bytes, kChunkBytes) &&
         std::ranges::all_of(chunks, is_covered);
}

DataDirectory::DataDirectory(std::string path, File lock, SyncObserver on_sync)
    : path_(std::move(path)),
      lock_(std::move(lock)),
      on_sync_(std::move(on_sync)),
      files_(path_, on_sync_) {}

absl::StatusOr<std::unique_ptr<DataDirectory>> DataDirectory::Lock(const std::string& path,
                                                                   SyncObserver on_sync) {
  HP_RETURN_IF_ERROR(MakeFolders(path));
  HP_ASSIGN_OR_RETURN(File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  HP_ASSIGN_OR_RETURN(const bool is_ours, folder.Lock(LOCK_EX | LOCK_NB));
  if (!is_ours) return absl::FailedPreconditionError("it is in use by another server");
  return std::unique_ptr<DataDirectory>(
      new DataDirectory(path, std::move(folder), std::move(on_sync)));
}

int64_t DataDirectory::bytes() const {
  int64_t total = files_.bytes();
  for (const char* suffix : {"", "-wal", "-shm", ".last"}) {
    total += FileBytes(absl::StrCat(path_, "/", kCatalogueName, suffix));
  }
  return total;
}

absl::StatusOr<bool> DataDirectory::HasCatalogue() const {
  HP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path_));
  const auto has = [&](const std::string& name) { return std::ranges::count(names, name) > 0; };
  if (has(kCatalogueName)) return true;
  if (has(kUnfinishedCopyName)) {
    return absl::FailedPreconditionError("it is a backup or a restore that did not finish");
  }
  HP_ASSIGN_OR_RETURN(const std::vector<std::string> pieces, ListFolder(files_.path()));
  if (!pieces.empty() || has(absl::StrCat(kCatalogueName, "-wal")) || has(kLastCommitName)) {
    return absl::DataLossError(absl::StrCat("it has data, but ", kCatalogueName, " is missing"));
  }
  // BeginWriting() would lock everyone else out of a folder such as /tmp or /srv.
  const auto is_foreign = [](const std::string& name) {
    return !name.starts_with(kNewCatalogueName) && name != "lost+found";
  };
  struct stat folder = {};
  if (fstat(lock_.descriptor(), &folder) == 0 && (folder.st_mode & (S_IRWXG | S_IRWXO)) != 0 &&
      std::ranges::any_of(names, is_foreign)) {
    return absl::FailedPreconditionError(
        "it holds other files, and other users have access to it; name a new folder inside it");
  }
  return false;
}

absl::StatusOr<std::vector<DataDirectory::Stored>> DataDirectory::List() {
  std::vector<Stored> list;
  HP_ASSIGN_OR_RETURN(const bool exists, HasCatalogue());
  if (!exists) return list;
  const MutexLock lock(mutex_);
  HP_ASSIGN_OR_RETURN(catalogue_, Catalogue::Open(path_, Database::Access::kAtRest));
  HP_ASSIGN_OR_RETURN(Catalogue::Contents contents, catalogue_->Read());
  std::ranges::sort(contents.tensors, {}, &Catalogue::Entry::storage);
  for (Catalogue::Entry& entry : contents.tensors) {
    if (std::exchange(last_storage_, entry.storage) != entry.storage)
      list.push_back({entry.storage});
    list.back().bytes = std::max(list.back().bytes, entry.type.bytes());
    list.back().tensors.push_back({std::move(entry.name), std::move(entry.type)});
  }
  for (const Stored& stored : list) {
    if (stored.bytes > 0) storages_[stored.storage].bytes = stored.bytes;
  }
  for (const Piece& piece : contents.pieces) {
    if (!storages_.contains(piece.storage)) {
      return absl::DataLossError(absl::StrCat("piece ", piece.id, " belongs to no tensor"));
    }
    AddToIndex(piece);
    last_piece_ = piece.id;
  }
  for (const Stored& stored : list) {
    const NamedType& first = stored.tensors.front();
    const auto agrees = [&](const NamedType& each) { return each.type.dtype == first.type.dtype; };
    if (!std::ranges::all_of(stored.tensors, agrees) ||
        (stored.bytes > 0 && !storages_.at(stored.storage).IsCovered())) {
      return absl::DataLossError(
          absl::StrCat("the tensor ", Quoted(first.name), " does not match its pieces"));
    }
  }
  return list;
}

absl::Status DataDirectory::ReadChunk(int64_t storage, int64_t chunk, std::span<std::byte> to) {
  MutexLock lock(mutex_);
  const std::vector<Piece> pieces = storages_.at(storage).chunks.at(chunk).pieces;
  lock.Unlock();
  return ReadPieces(pieces, to);
}

absl::Status DataDirectory::ReadPieces(std::span<const Piece> pieces, std::span<std::byte> to) {
  std::vector<std::byte> scratch;
  for (const Piece& piece : pieces) {
    const bool fits = piece.ranges == 0 && piece.offset_in_chunk() + piece.bytes <= std::ssize(to);
    if (!fits) scratch.resize(piece.bytes);
    const std::span payload =
        fits ? to.subspan(piece.offset_in_chunk(), piece.bytes) : std::span(scratch);
    if (piece.file != 0) {
      HP_RETURN_IF_ERROR(files_.Read(piece, payload));
    } else {
      const MutexLock lock(mutex_);
      HP_ASSIGN_OR_RETURN(Catalogue* const catalogue, OpenCatalogue());
      HP_RETURN_IF_ERROR(catalogue->ReadPayload(piece, payload));
    }
    if (!fits) HP_RETURN_IF_ERROR(Apply(piece, payload, to));
  }
  return absl::OkStatus();
}

void DataDirectory::SetKey(int64_t storage, Key key) {
  const MutexLock lock(mutex_);
  storages_.at(storage).key = key;
  keys_[key] = storage;
}

absl::Status DataDirectory::BeginWriting() {
  const MutexLock lock(mutex_);
  // This fails on another user's folder, such as a volume's root. The files in it are still ours
  // alone.
  fchmod(lock_.descriptor(), S_IRWXU);
  const std::string log = absl::StrCat(path_, "/", kCatalogueName, "-wal");
  if (!catalogue_) {
    HP_RETURN_IF_ERROR(Catalogue::Create(path_));
  } else if (FileBytes(log) > 0) {
    // A server that was killed may have left a transaction in the page cache, and List() saw it.
    HP_RETURN_IF_ERROR(SyncPath(log));
  }
  catalogue_.reset();
  std::set<int64_t> in_use;
  for (const auto& [id, storage] : storages_) {
    for (const auto& [index, chunk] : storage.chunks) {
      for (const Piece& piece : chunk.pieces) in_use.insert(piece.file);
      NoteIfWasteful(id, index);
    }
  }
  HP_RETURN_IF_ERROR(files_.Prepare(in_use));
  const absl::Status opened = OpenCatalogue().status();
  return absl::IsResourceExhausted(opened) ? absl::OkStatus() : opened;
}

absl::StatusOr<Catalogue*> DataDirectory::OpenCatalogue() {
  if (!catalogue_) {
    HP_ASSIGN_OR_RETURN(catalogue_, Catalogue::Open(path_, Database::Access::kWrite));
  }
  return &*catalogue_;
}

}  // namespace halfpipe::durable
