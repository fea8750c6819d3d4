#include "kernels/tensor/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <list>
#include <new>

#include "absl/base/config.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/mutex.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace halfpipe {
namespace {

constexpr size_t kMinMappedBytes = size_t{256} << 10;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kDefaultIdleBytes = size_t{256} << 20;
constexpr double kSecondsIdleBeforeReplacing = 0.5;
constexpr std::align_val_t kAlignment{kCacheLineBytes};

// AddressSanitizer does not track memory from mmap, so the unused bytes are poisoned by hand.
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr size_t kRedZoneBytes = 4096;
void Forbid(std::byte* data, size_t bytes) { __asan_poison_memory_region(data, bytes); }
void Permit(std::byte* data, size_t bytes) { __asan_unpoison_memory_region(data, bytes); }
#else
constexpr size_t kRedZoneBytes = 0;
void Forbid(std::byte* /*data*/, size_t /*bytes*/) {}
void Permit(std::byte* /*data*/, size_t /*bytes*/) {}
#endif

using Clock = std::chrono::steady_clock;

// Unsigned, because rounding up the largest requests would overflow an int64_t.
size_t AlignUp(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Rounds a size up so that similar requests can reuse one block. That wastes less than an eighth of
// the block, and less than one huge page.
size_t SizeClass(size_t bytes) {
  static const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return AlignUp(bytes, std::clamp(std::bit_floor(bytes) / 8, page_bytes, kHugePageBytes));
}

// Owns one anonymous mapping.
class Block {
 public:
  // data() is null if the system refuses.
  explicit Block(size_t bytes) : bytes_(bytes) {
    const size_t slack = bytes >= kHugePageBytes ? kHugePageBytes : 0;
    void* mapping =
        mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return;
    data_ = static_cast<std::byte*>(mapping);
    if (slack == 0) return;
    const auto address = reinterpret_cast<uintptr_t>(mapping);
    const size_t before = AlignUp(address, kHugePageBytes) - address;
    if (before > 0) munmap(mapping, before);
    data_ += before;
    munmap(data_ + bytes, slack - before);
    madvise(data_, bytes, MADV_HUGEPAGE);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    if (data_ == nullptr) return;
    Permit(data_, bytes_);
    munmap(data_, bytes_);
  }

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  void MarkIdle() { idle_since_ = Clock::now(); }
  double SecondsIdle() const {
    return std::chrono::duration<double>(Clock::now() - idle_since_).count();
  }

 private:
  Clock::time_point idle_since_;
  std::byte* data_ = nullptr;
  size_t bytes_;
};

// Blocks are spliced from list to list, so freeing one never has to allocate.
using Blocks = std::list<Block>;

// Freed blocks, kept for reuse. Each method declares `dropped` before its lock, so that the slow
// munmap of those blocks runs after the lock is released.
class IdleBlocks {
 public:
  // The most recently freed block of this size, which is the likeliest to be in cache, or none.
  Blocks Take(size_t bytes) {
    Blocks taken;
    const MutexLock lock(mutex_);
    const auto found = std::find_if(newest_first_.begin(), newest_first_.end(),
                                    [&](const Block& block) { return block.bytes() == bytes; });
    if (found != newest_first_.end()) {
      taken.splice(taken.end(), newest_first_, found);
      bytes_ -= bytes;
    }
    return taken;
  }

  void Keep(Blocks one_block) {
    Blocks dropped;
    const MutexLock lock(mutex_);
    if (one_block.front().bytes() > limit_) return;
    bytes_ += one_block.front().bytes();
    one_block.front().MarkIdle();
    newest_first_.splice(newest_first_.begin(), one_block);
    dropped = TakeOldestAbove(limit_);
  }

  void SetLimit(size_t bytes) {
    Blocks dropped;
    const MutexLock lock(mutex_);
    limit_ = bytes;
    dropped = TakeOldestAbove(limit_);
  }

  void Expire(double seconds) {
    Blocks dropped;
    const MutexLock lock(mutex_);
    while (bytes_ > 0 && newest_first_.back().SecondsIdle() >= seconds) MoveOldest(dropped);
  }

  size_t bytes() {
    const MutexLock lock(mutex_);
    return bytes_;
  }

 private:
  Blocks TakeOldestAbove(size_t kept_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Blocks taken;
    while (bytes_ > kept_bytes) MoveOldest(taken);
    return taken;
  }

  void MoveOldest(Blocks& to) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    bytes_ -= newest_first_.back().bytes();
    to.splice(to.end(), newest_first_, std::prev(newest_first_.end()));
  }

  Mutex mutex_;
  Blocks newest_first_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t limit_ ABSL_GUARDED_BY(mutex_) = kDefaultIdleBytes;
};

// Never destroyed, because tensors in static storage may be freed later during exit.
IdleBlocks& Idle() {
  static auto* const idle = new IdleBlocks;
  return *idle;
}

// Returns a block to the idle list when the last shared_ptr into it is gone.
struct Lease {
  ~Lease() {
    if (one_block.empty() || one_block.front().data() == nullptr) return;
    Forbid(one_block.front().data(), one_block.front().bytes());
    Idle().Keep(std::move(one_block));
  }

  Blocks one_block;
};

std::shared_ptr<std::byte> AllocateMapped(size_t bytes) {
  const size_t size_class = SizeClass(bytes + kRedZoneBytes);
  const auto lease = std::make_shared<Lease>();
  lease->one_block = Idle().Take(size_class);
  if (lease->one_block.empty()) {
    // No idle block fits, so release the stale ones. Otherwise a workload whose sizes keep changing
    // would pile up blocks that it never reuses.
    Idle().Expire(kSecondsIdleBeforeReplacing);
    lease->one_block.emplace_back(size_class);
  }
  std::byte* data = lease->one_block.front().data();
  if (data == nullptr) return nullptr;
  Forbid(data + bytes, size_class - bytes);
  Permit(data, bytes);
  return {lease, data};
}

std::shared_ptr<std::byte> TryAllocate(size_t bytes) {
  if (bytes >= kMinMappedBytes) return AllocateMapped(bytes);
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow)),
          [](std::byte* data) { ::operator delete(data, kAlignment); }};
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> AllocateBytes(int64_t bytes) {
  if (bytes < 0)
    return absl::InvalidArgumentError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  if (std::shared_ptr<std::byte> data = TryAllocate(bytes)) return data;
  Idle().Expire(0);
  if (std::shared_ptr<std::byte> data = TryAllocate(bytes)) return data;
  return absl::ResourceExhaustedError(
      absl::StrCat("the system refused to allocate ", bytes, " bytes of memory"));
}

void LimitIdleMemory(int64_t bytes) { Idle().SetLimit(std::max<int64_t>(bytes, 0)); }

void ExpireIdleMemory(double seconds) { Idle().Expire(seconds); }

int64_t IdleMemoryBytes() { return static_cast<int64_t>(Idle().bytes()); }

}  // namespace halfpipe
