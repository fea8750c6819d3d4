#include "server/durable/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace halfpipe::durable {

absl::Status DiskError(int error, absl::string_view action) {
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  return {is_full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
          absl::StrCat("cannot ", action, ": ", std::generic_category().message(error))};
}

absl::StatusOr<File> File::Open(const std::string& path, int flags) {
  File file;
  file.name_ = std::filesystem::path(path).filename();
  file.descriptor_ = open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file.descriptor_ < 0) return file.Failure("open");
  return file;
}

File& File::operator=(File other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  name_.swap(other.name_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::Failure(absl::string_view verb) const {
  const int error = errno;
  return DiskError(error, absl::StrCat(verb, " ", name_));
}

absl::Status File::Read(int64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), offset);
    if (count == 0) return absl::DataLossError(absl::StrCat(name_, " is cut short"));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure("read");
    offset += count;
    to = to.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status File::Write(Bytes contents) const {
  constexpr size_t kBlockBytes = 4096;
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(contents.data()) | contents.size()) % kBlockBytes == 0;
  bool is_direct = is_aligned && fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  for (int64_t offset = 0; !contents.empty();) {
    const ssize_t count = pwrite(descriptor_, contents.data(), contents.size(), offset);
    if (count >= 0) {
      offset += count;
      contents = contents.subspan(count);
    } else if (errno == EINVAL && std::exchange(is_direct, false)) {
      fcntl(descriptor_, F_SETFL, 0);  // This file system wants another alignment.
    } else if (errno != EINTR) {
      return Failure("write");
    }
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : Failure("sync");
}

absl::StatusOr<bool> File::Lock(int operation) const {
  while (flock(descriptor_, operation) != 0) {
    if (errno == EWOULDBLOCK) return false;
    if (errno != EINTR) return Failure("lock");
  }
  return true;
}

absl::Status SyncPath(const std::string& path) {
  HP_ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  return file.Sync();
}

absl::Status MakeFolders(const std::string& path) {
  std::filesystem::path parent = ".";
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    const std::filesystem::path folder = parent / part;
    if (access(folder.c_str(), F_OK) != 0) {
      if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
        const int error = errno;
        return DiskError(error, absl::StrCat("make the folder ", part.string()));
      }
      if (absl::Status synced = SyncPath(parent); !synced.ok()) {
        rmdir(folder.c_str());  // or the next attempt would take it for durable
        return synced;
      }
    }
    parent = folder;
  }
  return absl::OkStatus();
}

absl::Status Rename(const std::string& folder, absl::string_view from, absl::string_view to) {
  const std::string action = absl::StrCat("rename ", from);
  if (rename(absl::StrCat(folder, "/", from).c_str(), absl::StrCat(folder, "/", to).c_str()) != 0) {
    return DiskError(errno, action);
  }
  return SyncPath(folder);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT) return DiskError(error.value(), "list a folder");
  return names;
}

int64_t FileBytes(const std::string& path) {
  struct stat status = {};
  return stat(path.c_str(), &status) == 0 ? status.st_size : 0;
}

}  // namespace halfpipe::durable
