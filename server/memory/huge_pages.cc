#include "server/memory/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "kernels/base/arithmetic.h"
#include "kernels/tensor/memory.h"
#include "server/memory/byte_size.h"

namespace halfpipe {

void GatherOnHugePages(std::span<FileTensor> tensors) {
  constexpr int64_t kHugePageBytes = 2 * kMiB;
  constexpr int64_t kLeastBytes = 32 * kKiB;  // the store packs smaller ones in its slabs
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  // 0 for a tensor that stays where it is.
  const auto room_for = [&](const FileTensor& file_tensor) {
    const int64_t bytes = file_tensor.tensor.bytes();
    return bytes > kLeastBytes && bytes < kHugePageBytes ? RoundUp(bytes, page_bytes) : 0;
  };
  int64_t total = 0;
  for (const FileTensor& each : tensors) total += room_for(each);
  if (total < 2 * kHugePageBytes) return;
  const absl::StatusOr<std::shared_ptr<std::byte>> block = AllocateBytes(total);
  if (!block.ok()) return;

  std::byte* next = block->get();
  for (FileTensor& each : tensors) {
    const int64_t room = room_for(each);
    if (room == 0) continue;
    std::copy_n(each.tensor.data(), each.tensor.bytes(), next);
    const auto release = [block = *block, room](std::byte* data) {
      madvise(data, room, MADV_DONTNEED);
    };
    each.tensor = Tensor(each.tensor.type(), std::shared_ptr<std::byte>(next, release));
    next += room;
    ExpireIdleMemory(0);  // or the old copies would pile up, waiting for reuse
  }
}

}  // namespace halfpipe
