#include "kernels/tensor/file/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <random>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

// The drafts that have a file name, and so would outlive the process. The mutex is held from
// creating such a file until it is listed, so that RemoveDraftsBeforeExit() misses none.
struct NamedDrafts {
  // After RemoveDraftsBeforeExit(), parks the calling thread until the process dies.
  void BlockIfExiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    while (exiting) never_notified.Wait(mutex);
  }

  Mutex mutex;
  CondVar never_notified;
  std::set<std::string> paths ABSL_GUARDED_BY(mutex);
  bool exiting ABSL_GUARDED_BY(mutex) = false;
};

// Never destroyed, since a signal may come while the program exits.
NamedDrafts& Drafts() {
  static auto* const drafts = new NamedDrafts;
  return *drafts;
}

fs::path FolderOf(const fs::path& path) { return fs::path(path).replace_filename("."); }

std::string NewDraftPath(const fs::path& target) {
  return FolderOf(target) / absl::StrCat(".halfpipe-", absl::Hex(std::random_device()()), ".tmp");
}

// The only path by which an unprivileged process can link a file that has no name.
std::string ProcPath(const Descriptor& file) { return absl::StrCat("/proc/self/fd/", file.get()); }

bool Link(const Descriptor& file, const std::string& path) {
  return linkat(AT_FDCWD, ProcPath(file).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

// Unlike canonical(), also follows a link to a file that does not exist yet.
fs::path FollowLinks(fs::path path) {
  constexpr int kMaxLinks = 40;  // As in the kernel.
  std::error_code not_a_link;
  for (int i = 0; i < kMaxLinks; ++i) {
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

// What is at `path` now, if anything. Fails if that must not be written.
absl::StatusOr<std::optional<struct stat>> FindWritable(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) {
    if (errno == ENOENT) return std::nullopt;
    return LastError("cannot write");
  }
  if (S_ISDIR(info.st_mode)) return absl::ErrnoToStatus(EISDIR, "cannot write");
  // rename() ignores the file's own permissions, and access() always says yes to root.
  const mode_t write_bits = geteuid() == 0 ? S_IWUSR : S_IWUSR | S_IWGRP | S_IWOTH;
  if ((info.st_mode & write_bits) == 0) return absl::PermissionDeniedError("the file is read-only");
  if (faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0) return LastError("cannot write");
  return info;
}

// In a sticky folder such as /tmp, only the owner of the file or of the folder may replace a file.
absl::Status CheckReplaceable(const fs::path& target, const struct stat& file) {
  const uid_t user = geteuid();
  struct stat folder{};
  if (stat(FolderOf(target).c_str(), &folder) != 0) return LastError("cannot write");
  if ((folder.st_mode & S_ISVTX) == 0 || user == 0 || user == file.st_uid ||
      user == folder.st_uid) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError("cannot replace another user's file in a sticky folder");
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Open(const std::string& path,
                                                             Access access) {
  HP_ASSIGN_OR_RETURN(const std::optional<struct stat> old, FindWritable(path));
  std::unique_ptr<OutputFile> file(new OutputFile);
  if (old && !S_ISREG(old->st_mode)) {
    HP_RETURN_IF_ERROR(file->OpenStream(path, access));
    return file;
  }
  file->target_ = FollowLinks(path);
  if (old) HP_RETURN_IF_ERROR(CheckReplaceable(file->target_, *old));
  HP_RETURN_IF_ERROR(file->CreateDraft(old ? 0600 : 0666));
  if (old) {
    // Copies the old file's group, mode and owner, each as far as this user and the file system
    // allow.
    const int draft = file->draft_.get();
    std::ignore = fchown(draft, static_cast<uid_t>(-1), old->st_gid);
    fchmod(draft, old->st_mode & 0777);
    std::ignore = fchown(draft, old->st_uid, static_cast<gid_t>(-1));
  }
  return file;
}

absl::Status OutputFile::Check(const std::string& path) {
  HP_ASSIGN_OR_RETURN(const std::optional<struct stat> old, FindWritable(path));
  // Opening a pipe and closing it again would end its reader's input.
  if (old && !S_ISREG(old->st_mode)) return absl::OkStatus();
  return Open(path, Access::kSequential).status();
}

OutputFile::~OutputFile() {
  if (draft_path_.empty()) return;
  NamedDrafts& drafts = Drafts();
  const MutexLock lock(drafts.mutex);
  drafts.BlockIfExiting();
  unlink(draft_path_.c_str());
  drafts.paths.erase(draft_path_);
}

absl::StatusOr<int64_t> OutputFile::Seek(int64_t offset, int whence) {
  const int64_t position = lseek(draft_.get(), offset, whence);
  if (position < 0) return LastError("cannot seek");
  return position;
}

absl::Status OutputFile::Commit() {
  if (stream_.ok()) {
    HP_RETURN_IF_ERROR(Seek(0, SEEK_SET).status());
    return CopyAll(draft_, stream_);
  }
  if (target_.empty()) return absl::OkStatus();
  if (fsync(draft_.get()) != 0) return LastError("cannot write");
  return Rename();
}

absl::Status OutputFile::OpenStream(const std::string& path, Access access) {
  draft_ = Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!draft_.ok()) return LastError("cannot open");
  if (access == Access::kSequential) return absl::OkStatus();
  stream_ = std::move(draft_);
  HP_ASSIGN_OR_RETURN(draft_, CreateMemoryFile());
  return absl::OkStatus();
}

absl::Status OutputFile::CreateDraft(mode_t mode) {
  draft_ = Descriptor(open(FolderOf(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (draft_.ok() && access(ProcPath(draft_).c_str(), F_OK) == 0) return absl::OkStatus();

  const std::string path = NewDraftPath(target_);
  NamedDrafts& drafts = Drafts();
  const MutexLock lock(drafts.mutex);
  drafts.BlockIfExiting();
  Descriptor named(open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
  if (!named.ok()) return LastError("cannot create");
  draft_ = std::move(named);
  draft_path_ = path;
  drafts.paths.insert(path);
  return absl::OkStatus();
}

absl::Status OutputFile::Rename() {
  NamedDrafts& drafts = Drafts();
  const MutexLock lock(drafts.mutex);
  drafts.BlockIfExiting();
  if (draft_path_.empty()) {
    if (Link(draft_, target_)) return absl::OkStatus();
    // linkat() cannot replace a file, so the draft is linked under a temporary name and renamed.
    const std::string path = NewDraftPath(target_);
    if (!Link(draft_, path)) return LastError("cannot create");
    draft_path_ = path;
    drafts.paths.insert(path);
  }
  if (rename(draft_path_.c_str(), target_.c_str()) != 0) return LastError("cannot replace");
  drafts.paths.erase(std::exchange(draft_path_, ""));
  return absl::OkStatus();
}

void RemoveDraftsBeforeExit() {
  NamedDrafts& drafts = Drafts();
  const MutexLock lock(drafts.mutex);
  drafts.exiting = true;
  for (const std::string& path : drafts.paths) unlink(path.c_str());
}

}  // namespace halfpipe
