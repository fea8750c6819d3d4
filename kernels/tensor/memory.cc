#include "kernels/tensor/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <list>
#include <new>
#include <utility>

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

// How much address space a block maps.
struct Span {
  size_t reach = 0;  // the size that the block can grow to
  // The part beyond the block's size is inaccessible. So the system does not count it as committed,
  // and backs no byte of it with a huge page.
  bool reserved = false;
};

// Rations the address space that blocks reserve, and the mappings that this takes: Linux allows a
// process 65,530 by default, and a reservation keeps neighbouring ones from merging.
class AddressSpace {
 public:
  void SetCeiling(int64_t bytes) {
    // The stack lies at the top of the address space, of which this takes a quarter.
    most_bytes_ = std::bit_floor(reinterpret_cast<uintptr_t>(__builtin_frame_address(0))) / 2;
    rlimit limit{};
    const bool is_unlimited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
    ceiling_ = is_unlimited ? AlignUp(std::max<int64_t>(bytes, 0), kHugePageBytes) : 0;
  }

  // The reach to reserve for a block, or 0.
  size_t ReachFor(size_t bytes) const {
    constexpr size_t kGrowth = 64;
    constexpr int kMostBlocks = 8192;
    const size_t ceiling = ceiling_;
    // Outgrowing a reservation takes a copy, and memory for both copies. So a block either can
    // reach the ceiling, or must move while it is still far below it. Few are of the first kind.
    const bool is_large = bytes >= ceiling / kGrowth;
    const size_t reach = is_large ? ceiling : SizeClass(std::min(kGrowth * bytes, ceiling / 32));
    const bool fits = bytes_ + reach <= most_bytes_ && (is_large || blocks_ < kMostBlocks);
    return fits && reach > bytes ? reach : 0;
  }

  void Add(size_t reach) {
    bytes_ += reach;
    ++blocks_;
  }
  void Remove(size_t reach) {
    bytes_ -= reach;
    --blocks_;
  }

 private:
  std::atomic<size_t> ceiling_ = 0;
  std::atomic<size_t> most_bytes_ = 0;
  std::atomic<size_t> bytes_ = 0;
  std::atomic<int> blocks_ = 0;
};

constinit AddressSpace address_space;

// Owns one anonymous mapping.
class Block {
 public:
  // data() is null if the system refuses.
  Block(size_t bytes, Span span) : span_(span) {
    const size_t slack = span.reach >= kHugePageBytes ? kHugePageBytes : 0;
    void* mapping = mmap(nullptr, span.reach + slack, span.reserved ? PROT_NONE : kReadWrite,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return;
    data_ = static_cast<std::byte*>(mapping);
    if (slack > 0) {
      const auto address = reinterpret_cast<uintptr_t>(mapping);
      const size_t before = AlignUp(address, kHugePageBytes) - address;
      if (before > 0) munmap(mapping, before);
      data_ += before;
      munmap(data_ + span.reach, slack - before);
      const size_t huge_bytes = span.reserved ? span.reach : bytes;
      if (huge_bytes >= kHugePageBytes) madvise(data_, huge_bytes, MADV_HUGEPAGE);
    }
    if (span.reserved) address_space.Add(span.reach);
    if (!Resize(bytes)) Unmap();
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { Unmap(); }

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  size_t reach() const { return span_.reach; }

  // `bytes` is a whole number of pages.
  bool Resize(size_t bytes) {
    if (bytes > span_.reach) return false;
    if (bytes > bytes_ && span_.reserved) {
      if (mprotect(data_ + bytes_, bytes - bytes_, kReadWrite) != 0) return false;
    } else if (bytes < bytes_) {
      if (madvise(data_ + bytes, bytes_ - bytes, MADV_DONTNEED) != 0) return false;
      Permit(data_ + bytes, bytes_ - bytes);
      if (span_.reserved) mprotect(data_ + bytes, bytes_ - bytes, PROT_NONE);
    }
    bytes_ = bytes;
    return true;
  }

  void MarkIdle() { idle_since_ = Clock::now(); }
  double SecondsIdle() const {
    return std::chrono::duration<double>(Clock::now() - idle_since_).count();
  }

 private:
  static constexpr int kReadWrite = PROT_READ | PROT_WRITE;

  void Unmap() {
    if (data_ == nullptr) return;
    Permit(data_, bytes_);
    munmap(std::exchange(data_, nullptr), span_.reach);
    if (span_.reserved) address_space.Remove(span_.reach);
  }

  const Span span_;
  Clock::time_point idle_since_;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

// Blocks are spliced from list to list, so freeing one never has to allocate.
using Blocks = std::list<Block>;

// Freed blocks, kept for reuse. Each method declares `dropped` before its lock, so that the slow
// munmap of those blocks runs after the lock is released.
class IdleBlocks {
 public:
  // The most recently freed block of this size and at least this reach, which is the likeliest to
  // be in cache, or none.
  Blocks Take(size_t bytes, size_t reach) {
    Blocks taken;
    const MutexLock lock(mutex_);
    const auto found = std::ranges::find_if(newest_first_, [&](const Block& block) {
      return block.bytes() == bytes && block.reach() >= reach;
    });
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

// The deleter of the shared_ptrs into a block, which returns it to the idle list.
struct Lease {
  void operator()(std::byte* /*data*/) {
    Forbid(one_block.front().data(), one_block.front().bytes());
    // Smaller ones exist only to grow, and would lengthen every search of the list.
    if (one_block.front().bytes() >= kMinMappedBytes) Idle().Keep(std::move(one_block));
    one_block.clear();
    token.reset();
  }

  Blocks one_block;
  size_t used_bytes = 0;
  std::shared_ptr<const void> token;
};

// The deleter that Attachable() gives to any other memory.
struct Sublease {
  void operator()(std::byte* /*data*/) {
    memory.reset();
    token.reset();
  }

  std::shared_ptr<std::byte> memory;
  std::shared_ptr<const void> token;
};

// An idle block or a new one, or none if the system refuses.
Blocks TakeOrMap(size_t bytes, Span span) {
  Blocks one_block = Idle().Take(bytes, span.reach);
  if (!one_block.empty()) return one_block;
  // No idle block fits, so release the stale ones. Otherwise a workload whose sizes keep changing
  // would pile up blocks that it never reuses.
  Idle().Expire(kSecondsIdleBeforeReplacing);
  if (one_block.emplace_back(bytes, span).data() == nullptr) one_block.clear();
  return one_block;
}

std::shared_ptr<std::byte> AllocateMapped(size_t bytes, bool growable) {
  const size_t size_class = SizeClass(bytes + kRedZoneBytes);
  const bool reserves = growable || size_class >= kHugePageBytes;
  const size_t reach = reserves ? address_space.ReachFor(size_class) : 0;
  Blocks one_block = reach > 0 ? TakeOrMap(size_class, {reach, /*reserved=*/true}) : Blocks();
  if (one_block.empty())
    one_block = TakeOrMap(size_class, {growable ? 2 * size_class : size_class});
  if (one_block.empty()) return nullptr;
  std::byte* data = one_block.front().data();
  Forbid(data + bytes, size_class - bytes);
  Permit(data, bytes);
  return {data, Lease{std::move(one_block), bytes}};
}

std::shared_ptr<std::byte> TryAllocate(size_t bytes) {
  if (bytes >= kMinMappedBytes) return AllocateMapped(bytes, /*growable=*/false);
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

absl::StatusOr<std::shared_ptr<std::byte>> AllocateGrowableBytes(int64_t bytes) {
  if (bytes > 0) {
    if (std::shared_ptr<std::byte> data = AllocateMapped(bytes, /*growable=*/true)) return data;
  }
  return AllocateBytes(bytes);
}

void AllowGrowthUpTo(int64_t limit_bytes) { address_space.SetCeiling(limit_bytes); }

bool ResizeInPlace(const std::shared_ptr<std::byte>& data, int64_t bytes) {
  Lease* const lease = std::get_deleter<Lease>(data);
  if (lease == nullptr || bytes <= 0) return false;
  Block& block = lease->one_block.front();
  if (block.data() != data.get()) return false;
  const size_t used = std::min<size_t>(lease->used_bytes, bytes);
  if (!block.Resize(SizeClass(bytes + kRedZoneBytes))) return false;
  Permit(block.data() + used, bytes - used);
  Forbid(block.data() + bytes, block.bytes() - bytes);
  lease->used_bytes = bytes;
  return true;
}

std::shared_ptr<std::byte> Attachable(std::shared_ptr<std::byte> data) {
  if (std::get_deleter<Lease>(data) != nullptr) return data;
  std::byte* const address = data.get();
  return {address, Sublease{std::move(data)}};
}

bool IsSoleOwner(const std::shared_ptr<std::byte>& data) {
  if (data.use_count() != 1) return false;
  // use_count() orders nothing. Dropping a reference does: it acquires what earlier drops released.
  std::shared_ptr(data).reset();
  const Sublease* const sublease = std::get_deleter<Sublease>(data);
  return sublease == nullptr || IsSoleOwner(sublease->memory);
}

void AttachTo(const std::shared_ptr<std::byte>& data, std::shared_ptr<const void> token) {
  Lease* const lease = std::get_deleter<Lease>(data);
  (lease != nullptr ? lease->token : std::get_deleter<Sublease>(data)->token) = std::move(token);
}

void LimitIdleMemory(int64_t bytes) { Idle().SetLimit(std::max<int64_t>(bytes, 0)); }

void ExpireIdleMemory(double seconds) { Idle().Expire(seconds); }

int64_t IdleMemoryBytes() { return static_cast<int64_t>(Idle().bytes()); }

}  // namespace halfpipe
