#include "server/durable/backup.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "server/durable/data_directory.h"
#include "server/store/names.h"

namespace halfpipe::durable {
namespace {

absl::Status NameTheTensor(const absl::Status& status, const Catalogue::Contents& contents,
                           const Piece& piece) {
  const auto owner = std::ranges::find(contents.tensors, piece.storage, &Catalogue::Entry::storage);
  if (owner == contents.tensors.end()) return status;
  return {status.code(), absl::StrCat("the tensor ", Quoted(owner->name), ": ", status.message())};
}

absl::Status CheckEmpty(const std::string& folder) {
  HP_ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(folder));
  std::erase(names, "lost+found");
  if (names.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(folder, " is not empty"));
}

absl::StatusOr<CopyReport> CopyDirectory(const std::string& from, Database::Access access,
                                         const std::string& to) {
  if (FileBytes(absl::StrCat(from, "/", kCatalogueName)) == 0) {
    return absl::NotFoundError(absl::StrCat(from, " has no ", kCatalogueName, " to read"));
  }
  // Before the catalogue is read, so that every file that it names stays.
  const PieceFolder source(from);
  HP_ASSIGN_OR_RETURN(const File frozen, source.Freeze());

  HP_RETURN_IF_ERROR(CheckEmpty(to));
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<DataDirectory> lock, DataDirectory::Lock(to));
  HP_RETURN_IF_ERROR(CheckEmpty(to));  // A server may have come and gone.
  chmod(to.c_str(), S_IRWXU);
  PieceFolder target(to);
  const std::string unfinished = absl::StrCat(to, "/", kUnfinishedCopyName);
  absl::Cleanup undo = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(target.path(), ignored);
    std::filesystem::remove(unfinished, ignored);
  };

  Catalogue::Contents contents;
  std::vector<std::byte> payload;
  {
    // The server's log cannot be reused while this is open, so the files are copied afterwards.
    HP_ASSIGN_OR_RETURN(Catalogue catalogue, Catalogue::Open(from, access));
    HP_ASSIGN_OR_RETURN(contents, catalogue.Read());
    HP_RETURN_IF_ERROR(catalogue.CopyTo(unfinished));
    for (const Piece& piece : contents.pieces) {
      if (piece.file != 0) continue;
      payload.resize(piece.bytes);
      const absl::Status read = catalogue.ReadPayload(piece, payload);
      if (!read.ok()) return NameTheTensor(read, contents, piece);
    }
  }
  HP_RETURN_IF_ERROR(target.Prepare({}));
  for (const Piece& piece : contents.pieces) {
    if (piece.file == 0) continue;
    payload.resize(piece.bytes);
    const absl::Status read = source.Read(piece, payload);
    if (!read.ok()) return NameTheTensor(read, contents, piece);
    HP_RETURN_IF_ERROR(target.WriteAs(piece.file, payload));
  }
  HP_RETURN_IF_ERROR(target.SyncEntries());
  std::move(undo).Cancel();
  HP_RETURN_IF_ERROR(Rename(to, kUnfinishedCopyName, kCatalogueName));
  return CopyReport{std::ssize(contents.tensors), lock->bytes() + target.bytes()};
}

}  // namespace

absl::StatusOr<CopyReport> BackUp(const std::string& from, const std::string& to) {
  return CopyDirectory(from, Database::Access::kRead, to);
}

absl::StatusOr<CopyReport> RestoreBackup(const std::string& from, const std::string& to) {
  HP_ASSIGN_OR_RETURN(const File folder, File::Open(from, O_RDONLY | O_DIRECTORY));
  HP_ASSIGN_OR_RETURN(const bool is_at_rest, folder.Lock(LOCK_SH | LOCK_NB));
  if (!is_at_rest) return absl::FailedPreconditionError(absl::StrCat(from, " is in use"));
  return CopyDirectory(from, Database::Access::kAtRest, to);
}

}  // namespace halfpipe::durable
