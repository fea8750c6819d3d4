#include "server/durable/piece_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::durable {
namespace {

std::string FileNameOf(int64_t number) { return absl::StrFormat("%012d.bin", number); }

bool StartsInPageCache(const File& file) {
  void* const page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (page == MAP_FAILED) return true;
  unsigned char state = 1;
  mincore(page, 1, &state);
  munmap(page, 1);
  return (state & 1) != 0;
}

// Has the disk write straight into `to`, which saves a copy and leaves the page cache alone.
bool TryReadDirectly(const File& file, std::span<std::byte> to) {
  if (StartsInPageCache(file) || fcntl(file.descriptor(), F_SETFL, O_DIRECT) != 0) return false;
  // It fails if the memory or the size is not aligned.
  const bool is_read = file.Read(0, to).ok();
  fcntl(file.descriptor(), F_SETFL, 0);
  return is_read;
}

}  // namespace

NewFile::~NewFile() {
  if (!is_in_catalogue) folder.Discard(number);
}

std::string PieceFolder::PathOf(int64_t number) const {
  return absl::StrCat(path_, "/", FileNameOf(number));
}

absl::Status PieceFolder::Read(const Piece& piece, std::span<std::byte> to) const {
  HP_ASSIGN_OR_RETURN(const File file, File::Open(PathOf(piece.file), O_RDONLY));
  if (!TryReadDirectly(file, to)) HP_RETURN_IF_ERROR(file.Read(0, to));
  if (Checksum(to) == piece.checksum) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(FileNameOf(piece.file), " does not match its checksum"));
}

absl::StatusOr<File> PieceFolder::Freeze() const {
  // Tools such as Git leave out an empty folder.
  if (access(path_.c_str(), F_OK) != 0 && errno == ENOENT) return File();
  HP_ASSIGN_OR_RETURN(File folder, File::Open(path_, O_RDONLY | O_DIRECTORY));
  HP_RETURN_IF_ERROR(folder.Lock(LOCK_SH).status());
  return folder;
}

absl::Status PieceFolder::Prepare(const std::set<int64_t>& in_use) {
  HP_RETURN_IF_ERROR(MakeFolders(path_));
  HP_ASSIGN_OR_RETURN(folder_, File::Open(path_, O_RDONLY | O_DIRECTORY));
  HP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path_));
  int64_t last = in_use.empty() ? 0 : *in_use.rbegin();
  for (const std::string& name : names) {
    int64_t number = 0;
    const bool is_ours = absl::SimpleAtoi(absl::StripSuffix(name, ".bin"), &number) &&
                         name == FileNameOf(number) && number < int64_t{1} << 62;
    if (!is_ours) continue;
    last = std::max(last, number);
    bytes_ += FileBytes(PathOf(number));
    if (!in_use.contains(number)) Discard(number);
  }
  last_number_ = last;
  return absl::OkStatus();
}

absl::Status PieceFolder::CheckRoom(int64_t bytes) {
  const auto has_room = [&] {
    struct statvfs disk = {};
    if (fstatvfs(folder_.descriptor(), &disk) != 0 || disk.f_blocks == 0) return true;
    const uint64_t margin = std::min<uint64_t>(16 * kMiB, disk.f_blocks * disk.f_frsize / 8);
    return disk.f_bavail * disk.f_frsize >= margin + bytes;
  };
  if (has_room()) return absl::OkStatus();
  RemoveDiscarded().IgnoreError();
  return has_room() ? absl::OkStatus() : DiskError(ENOSPC, "store more");
}

absl::StatusOr<std::shared_ptr<NewFile>> PieceFolder::Write(Bytes payload) {
  const int64_t under_way = bytes_under_way_ += std::ssize(payload);
  const absl::Cleanup done = [&] { bytes_under_way_ -= std::ssize(payload); };
  HP_RETURN_IF_ERROR(CheckRoom(under_way));
  auto file = std::make_shared<NewFile>(*this, ++last_number_, Checksum(payload));
  HP_RETURN_IF_ERROR(WriteAs(file->number, payload));
  return file;
}

absl::Status PieceFolder::WriteAs(int64_t number, Bytes payload) {
  HP_ASSIGN_OR_RETURN(const File file, File::Open(PathOf(number), O_WRONLY | O_CREAT | O_EXCL));
  const absl::Status written = file.Write(payload);
  bytes_ += FileBytes(PathOf(number));
  HP_RETURN_IF_ERROR(written);
  const absl::Time start = absl::Now();
  HP_RETURN_IF_ERROR(file.Sync());
  if (on_sync_) on_sync_(absl::ToDoubleSeconds(absl::Now() - start));
  return absl::OkStatus();
}

void PieceFolder::Discard(int64_t number) {
  const MutexLock lock(mutex_);
  discarded_.push_back(number);
}

// A removal needs no sync: a file that comes back is discarded again at start-up.
absl::Status PieceFolder::RemoveDiscarded() {
  const MutexLock removing(removal_mutex_);
  MutexLock lock(mutex_);
  doomed_.insert(doomed_.end(), discarded_.begin(), discarded_.end());
  discarded_.clear();
  lock.Unlock();
  if (doomed_.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const bool is_thawed, folder_.Lock(LOCK_EX | LOCK_NB));
  if (!is_thawed) return absl::OkStatus();
  // A backup that starts from here on reads a catalogue that has none of these.
  absl::Status status = folder_.Lock(LOCK_UN).status();
  for (const int64_t number : std::exchange(doomed_, {})) {
    const std::string path = PathOf(number);
    const int64_t bytes = FileBytes(path);
    if (unlink(path.c_str()) == 0) {
      bytes_ -= bytes;
    } else if (errno != ENOENT) {
      status.Update(DiskError(errno, "remove a file"));
      doomed_.push_back(number);
    }
  }
  return status;
}

}  // namespace halfpipe::durable
