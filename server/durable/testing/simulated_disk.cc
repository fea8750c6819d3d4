// The definitions below replace the C library's, which _FORTIFY_SOURCE would define inline.
#undef _FORTIFY_SOURCE

#include "server/durable/testing/simulated_disk.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <optional>
#include <utility>

#include "kernels/base/mutex.h"

namespace halfpipe::durable {
namespace {

namespace fs = std::filesystem;

// A file or folder, as of its last sync. It is kept open, so that its inode is not reused.
struct Node {
  int descriptor = -1;
  bool is_folder = false;
  std::string contents;
  std::map<std::string, ino_t> entries;
};

struct Disk {
  std::string root;
  ino_t root_node = 0;
  std::map<ino_t, Node> nodes;
  SimulatedDisk::Hook hook;
  std::optional<int64_t> capacity;
};

std::atomic<bool> is_watching = false;
Mutex disk_mutex;
Disk* disk ABSL_GUARDED_BY(disk_mutex) = nullptr;

int RealOpen(const char* path, int flags, mode_t mode = 0) {
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
}

std::string ContentsOf(int descriptor) {
  struct stat status = {};
  fstat(descriptor, &status);
  std::string contents(status.st_size, '\0');
  syscall(SYS_pread64, descriptor, contents.data(), contents.size(), 0);
  return contents;
}

std::string LinkTo(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

ino_t Track(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_mutex) {
  const int descriptor = RealOpen(path.c_str(), O_PATH);
  struct stat status = {};
  if (fstat(descriptor, &status) != 0) return 0;  // Another thread has removed it.
  if (disk->nodes.contains(status.st_ino)) {
    close(descriptor);
  } else {
    disk->nodes[status.st_ino] = {RealOpen(LinkTo(descriptor).c_str(), O_RDONLY),
                                  S_ISDIR(status.st_mode)};
    close(descriptor);
  }
  return status.st_ino;
}

std::map<std::string, ino_t> EntriesOf(const Node& folder)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_mutex) {
  std::map<std::string, ino_t> entries;
  for (const auto& entry : fs::directory_iterator(LinkTo(folder.descriptor))) {
    if (const ino_t inode = Track(entry.path())) entries[entry.path().filename()] = inode;
  }
  return entries;
}

void Persist(ino_t inode, bool recursively) ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_mutex) {
  Node& node = disk->nodes.at(inode);
  if (!node.is_folder) {
    node.contents = ContentsOf(node.descriptor);
    return;
  }
  node.entries = EntriesOf(node);
  for (const auto& [name, child] : node.entries) {
    if (recursively) Persist(child, recursively);
  }
}

void Collect(const Node& folder, const std::string& prefix, SimulatedDisk::Luck luck, Image& image)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk_mutex) {
  for (const auto& [name, inode] : luck.keeps_entries ? EntriesOf(folder) : folder.entries) {
    const Node& node = disk->nodes.at(inode);
    if (node.is_folder) {
      image[prefix + name + "/"];
      Collect(node, prefix + name + "/", luck, image);
    } else if (!name.ends_with("-shm")) {  // SQLite rebuilds it, and it differs on every run.
      image[prefix + name] = luck.keeps_contents ? ContentsOf(node.descriptor) : node.contents;
    }
  }
}

std::string PathOf(int descriptor) {
  std::error_code error;
  return is_watching ? fs::read_symlink(LinkTo(descriptor), error) : "";
}

// Makes a system call, unless the hook says otherwise.
template <typename Call>
auto Intercept(absl::string_view verb, const std::string& path, int64_t bytes, Call call) {
  using Result = decltype(call());
  if (!is_watching) return call();
  MutexLock lock(disk_mutex);
  if (disk == nullptr || !(path + "/").starts_with(disk->root + "/")) {
    lock.Unlock();
    return call();
  }
  const SimulatedDisk::Hook hook = disk->hook;
  const std::string relative = fs::path(path).lexically_relative(disk->root);
  lock.Unlock();
  const int verdict = hook ? hook({verb, relative, bytes}) : 0;
  if (verdict == SimulatedDisk::kSkip) return Result{0};
  if (verdict != 0) {
    errno = verdict;
    return Result{-1};
  }
  if (verb == "sync") {
    lock.Lock();
    if (const ino_t inode = Track(path)) Persist(inode, /*recursively=*/false);
    return Result{0};
  }
  return call();
}

int Open(const char* path, int flags, va_list rest) {
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  return Intercept("open", path, 0, [&] { return RealOpen(path, flags, mode); });
}

int Simple(absl::string_view verb, const std::string& path, auto... arguments) {
  return Intercept(verb, path, 0, [&] { return static_cast<int>(syscall(arguments...)); });
}

ssize_t Transfer(absl::string_view verb, int number, int descriptor, const void* data, size_t bytes,
                 off_t offset) {
  return Intercept(verb, PathOf(descriptor), static_cast<int64_t>(bytes),
                   [&] { return syscall(number, descriptor, data, bytes, offset); });
}

void ReportCapacity(struct statvfs& status) {
  if (!is_watching) return;
  const MutexLock lock(disk_mutex);
  if (disk == nullptr || !disk->capacity) return;
  int64_t free = *disk->capacity;
  std::error_code gone;
  for (const auto& entry : fs::recursive_directory_iterator(disk->root)) {
    const auto bytes = static_cast<int64_t>(entry.file_size(gone));
    if (!gone) free -= bytes;
  }
  status.f_blocks = *disk->capacity / status.f_frsize;
  status.f_bavail = std::max<int64_t>(free, 0) / status.f_frsize;
}

}  // namespace

SimulatedDisk::SimulatedDisk(const fs::path& root) {
  const MutexLock lock(disk_mutex);
  disk = new Disk{root};
  disk->root_node = Track(root);
  Persist(disk->root_node, /*recursively=*/true);
  is_watching = true;
}

SimulatedDisk::~SimulatedDisk() {
  const MutexLock lock(disk_mutex);
  is_watching = false;
  for (const auto& [inode, node] : disk->nodes) close(node.descriptor);
  delete std::exchange(disk, nullptr);
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): they need the disk to exist.
void SimulatedDisk::SetHook(Hook hook) {
  const MutexLock lock(disk_mutex);
  disk->hook = std::move(hook);
}

void SimulatedDisk::SetCapacity(int64_t bytes) {
  const MutexLock lock(disk_mutex);
  disk->capacity = bytes;
}

Image SimulatedDisk::AfterPowerCut(Luck luck) const {
  const MutexLock lock(disk_mutex);
  Image image;
  Collect(disk->nodes.at(disk->root_node), "", luck, image);
  return image;
}
// NOLINTEND(readability-convert-member-functions-to-static)

// NOLINTBEGIN(readability-*, cert-dcl50-cpp, modernize-avoid-variadic-functions): libc's
// signatures.
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int result = Open(path, flags, rest);
  va_end(rest);
  return result;
}
int open64(const char* path, int flags, ...) __attribute__((alias("open")));

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  return Transfer("read", SYS_pread64, descriptor, data, bytes, offset);
}
ssize_t pread64(int, void*, size_t, off_t) __attribute__((alias("pread")));

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  return Transfer("write", SYS_pwrite64, descriptor, data, bytes, offset);
}
ssize_t pwrite64(int, const void*, size_t, off_t) __attribute__((alias("pwrite")));

int ftruncate(int descriptor, off_t bytes) noexcept {
  return Simple("truncate", PathOf(descriptor), SYS_ftruncate, descriptor, bytes);
}
int ftruncate64(int, off_t) noexcept __attribute__((alias("ftruncate")));

int fsync(int descriptor) { return Simple("sync", PathOf(descriptor), SYS_fsync, descriptor); }
int fdatasync(int) __attribute__((alias("fsync")));

int unlink(const char* path) noexcept {
  return Simple("unlink", path, SYS_unlinkat, AT_FDCWD, path, 0);
}

int rename(const char* from, const char* to) noexcept {
  return Simple("rename", from, SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return Simple("mkdir", path, SYS_mkdirat, AT_FDCWD, path, mode);
}

int fstatvfs(int descriptor, struct statvfs* status) noexcept {
  static const auto real = reinterpret_cast<decltype(&::fstatvfs)>(dlsym(RTLD_NEXT, "fstatvfs"));
  const int result = real(descriptor, status);
  if (result == 0) ReportCapacity(*status);
  return result;
}

}  // extern "C"
// NOLINTEND(readability-*, cert-dcl50-cpp, modernize-avoid-variadic-functions)

}  // namespace halfpipe::durable
