#include "kernels/tensor/file/descriptor.h"

#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "kernels/base/status_macros.h"

namespace halfpipe {

Descriptor::~Descriptor() {
  if (ok()) close(fd_);
}

absl::Status LastError(absl::string_view action) { return absl::ErrnoToStatus(errno, action); }

absl::StatusOr<Descriptor> CreateMemoryFile() {
  Descriptor file(memfd_create("halfpipe", MFD_CLOEXEC));
  if (!file.ok()) return LastError("cannot create a buffer for the pipe");
  return file;
}

absl::Status WriteAll(const Descriptor& file, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return LastError("cannot write");
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status CopyAll(const Descriptor& from, const Descriptor& to) {
  std::vector<std::byte> block(size_t{256} << 10);
  while (true) {
    // `from` may be non-blocking. A named pipe becomes ready only once it has had a writer.
    pollfd readable{.fd = from.get(), .events = POLLIN};
    const ssize_t count =
        poll(&readable, 1, -1) < 0 ? -1 : read(from.get(), block.data(), block.size());
    if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
    if (count < 0) return LastError("cannot read");
    if (count == 0) return absl::OkStatus();
    HP_RETURN_IF_ERROR(WriteAll(to, std::span(block).first(count)));
  }
}

}  // namespace halfpipe
