#include "kernels/tensor/file/byte_source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/descriptor.h"

namespace halfpipe {
namespace {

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
    HP_DCHECK(offset >= 0 && offset + std::ssize(out) <= size());
    std::copy_n(bytes_.begin() + offset, out.size(), out.begin());
    return absl::OkStatus();
  }

 private:
  std::span<const std::byte> bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ByteSource>> ByteSource::Open(const std::string& path,
                                                             bool accept_pipe) {
  // Standard input cannot be opened again by name if it is a socket or another user's pipe.
  // Without O_NONBLOCK, opening a named pipe that is to be refused would wait for a writer.
  Descriptor file(path == "/dev/stdin" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                       : open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.ok() || fstat(file.get(), &info) != 0) return LastError("cannot open");
  if (S_ISREG(info.st_mode)) return std::make_unique<FileSource>(std::move(file), info.st_size);
  if (!accept_pipe) return absl::InvalidArgumentError("not a regular file");
  if (!S_ISFIFO(info.st_mode) && !S_ISSOCK(info.st_mode)) {
    return absl::InvalidArgumentError("neither a regular file nor a pipe");
  }
  HP_ASSIGN_OR_RETURN(Descriptor copy, CreateMemoryFile());
  HP_RETURN_IF_ERROR(CopyAll(file, copy));
  const int64_t size = lseek(copy.get(), 0, SEEK_CUR);
  return std::make_unique<FileSource>(std::move(copy), size);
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

}  // namespace halfpipe
