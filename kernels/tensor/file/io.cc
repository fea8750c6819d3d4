#include "kernels/tensor/file/io.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe {
namespace {

using Pieces = std::span<const std::span<const std::byte>>;

absl::Status LastError(absl::string_view action) { return absl::ErrnoToStatus(errno, action); }

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() {
    if (ok()) close(fd_);
  }

  bool ok() const { return fd_ >= 0; }
  int get() const { return fd_; }

 private:
  int fd_;
};

// Reads rather than maps: a mapping would double the resident memory, and would kill the process
// if the file shrank.
class FileSource final : public ByteSource {
 public:
  FileSource(Descriptor file, int64_t size) : ByteSource(size), file_(std::move(file)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const ssize_t count = pread(file_.get(), out.data(), out.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return LastError("cannot read");
      if (count == 0) return absl::InvalidArgumentError("the file shrank while it was being read");
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  Descriptor file_;
};

class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(std::span<const std::byte> bytes)
      : ByteSource(std::ssize(bytes)), bytes_(bytes) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    std::copy_n(bytes_.begin() + offset, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  std::span<const std::byte> bytes_;
};

absl::Status WriteAll(const Descriptor& file, Pieces pieces) {
  for (std::span<const std::byte> piece : pieces) {
    while (!piece.empty()) {
      const ssize_t count = write(file.get(), piece.data(), piece.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return LastError("cannot write");
      piece = piece.subspan(count);
    }
  }
  return absl::OkStatus();
}

absl::Status WriteThenRename(const std::filesystem::path& target, const struct stat* replaced,
                             Pieces pieces) {
  const std::filesystem::path draft =
      target.parent_path() / absl::StrCat(".halfpipe-", absl::Hex(std::random_device()()), ".tmp");
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.ok()) return LastError("cannot create");
  if (replaced != nullptr) fchmod(file.get(), replaced->st_mode & 0777);
  absl::Status status = WriteAll(file, pieces);
  if (status.ok() && fsync(file.get()) != 0) status = LastError("cannot write");
  if (status.ok() && rename(draft.c_str(), target.c_str()) != 0) {
    status = LastError("cannot replace");
  }
  if (!status.ok()) unlink(draft.c_str());
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ByteSource>> ByteSource::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.ok() || fstat(file.get(), &info) != 0) return LastError("cannot open");
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError("not a regular file");
  return std::make_unique<FileSource>(std::move(file), info.st_size);
}

std::unique_ptr<ByteSource> ByteSource::Over(std::span<const std::byte> bytes) {
  return std::make_unique<MemorySource>(bytes);
}

absl::StatusOr<std::string> ByteSource::ReadText(int64_t offset, int64_t max_bytes) const {
  if (offset >= size_) return std::string();
  std::string text(std::min(max_bytes, size_ - offset), '\0');
  HP_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status ReplaceFile(const std::string& path, Pieces pieces) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return WriteThenRename(path, nullptr, pieces);
  if (!S_ISREG(info.st_mode)) {
    const Descriptor stream(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    return stream.ok() ? WriteAll(stream, pieces) : LastError("cannot open");
  }
  std::error_code error;
  const std::filesystem::path target = std::filesystem::canonical(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot open");
  return WriteThenRename(target, &info, pieces);
}

}  // namespace halfpipe
