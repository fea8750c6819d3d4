#include "server/store/resident_tensor.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "kernels/tensor/memory.h"
#include "server/memory/byte_size.h"

namespace halfpipe {
namespace {

// A larger tensor has enough pages to itself for the allocator to return most of them.
constexpr int64_t kMostPackedBytes = 32 * kKiB;
// An entry's objects in its slab, with their padding, and its nodes in the store's indexes.
constexpr int64_t kBookkeepingBytes = kKiB;
static_assert(sizeof(ResidentTensor) + sizeof(Storage) + sizeof(Reservation) +
                  4 * kCacheLineBytes <=
              kBookkeepingBytes);

uint64_t NextUse() {
  static std::atomic<uint64_t> uses = 0;
  return ++uses;
}

TensorHandle CopyIntoSlab(const Tensor& tensor, std::shared_ptr<Slab> slab) {
  std::byte* const elements = slab->Allocate(tensor.bytes(), kCacheLineBytes);
  std::copy_n(tensor.data(), tensor.bytes(), elements);
  auto* const storage = new (slab->Allocate(sizeof(Storage), alignof(Storage)))
      Storage(std::shared_ptr<std::byte>(slab, elements), tensor.bytes());
  // Not allocate_shared(), with which the weak pointers in a GPU's cache would pin the slab.
  auto destroy = [slab = std::move(slab)](Storage* dead) mutable {
    dead->~Storage();
    slab.reset();
  };
  return {tensor.type(), std::shared_ptr<Storage>(storage, std::move(destroy))};
}

}  // namespace

int64_t ResidentTensor::OverheadBytes(absl::string_view name, const TensorType& type) {
  const int64_t copy_bytes = type.bytes() <= kMostPackedBytes ? type.bytes() : 0;
  return kBookkeepingBytes + std::ssize(name) + copy_bytes;
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ResidentTensor::Make(SlabHeap& heap,
                                                                           Label label,
                                                                           ChargedTensor tensor,
                                                                           Reservation overhead) {
  const TensorType type = tensor.handle.type();
  HP_ASSIGN_OR_RETURN(const std::shared_ptr<Slab> slab,
                      heap.SlabWithRoom(OverheadBytes(label.name, type)));
  const SlabAllocator<std::byte> allocator(slab);
  label.name = slab->BeginEntry(label.name);
  if (type.bytes() <= kMostPackedBytes) {
    tensor.charge = std::allocate_shared<Reservation>(allocator, overhead.Split(type.bytes()));
    if (tensor.handle.storage()->on_host())
      tensor.handle = CopyIntoSlab(*tensor.handle.Host(), slab);
  }
  auto resident = std::allocate_shared<ResidentTensor>(allocator, label, std::move(tensor),
                                                       std::move(overhead), *slab);
  resident->slab_bytes_ = slab->EndEntry();
  return resident;
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ResidentTensor::Relocated(
    SlabHeap& heap, MemoryBudget& budget) const {
  const std::lock_guard lock(mutex_);
  HP_ASSIGN_OR_RETURN(auto copy,
                      Make(heap, label_, tensor_, budget.Overdraw(OverheadBytes(name(), type_))));
  copy->last_use_ = last_use();
  return copy;
}

ResidentTensor::ResidentTensor(Label label, ChargedTensor tensor, Reservation overhead, Slab& slab)
    : label_(label),
      type_(tensor.handle.type()),
      is_evictable_(label.expiry != absl::InfiniteDuration() &&
                    absl::StartsWith(label.name, kContentNamePrefix)),
      overhead_(std::move(overhead)),
      slab_(slab),
      last_use_(NextUse()),
      tensor_(std::move(tensor)) {}

ResidentTensor::~ResidentTensor() { slab_.Release(slab_bytes_); }

ChargedTensor ResidentTensor::Read() const {
  if (!is_evictable_) return tensor_;  // which then never changes
  const std::lock_guard lock(mutex_);
  last_use_ = NextUse();
  return tensor_;
}

bool ResidentTensor::has_reader() const {
  const std::lock_guard lock(mutex_);
  return tensor_.charge.use_count() > 1;
}

ChargedTensor ResidentTensor::Evict() const {
  const std::lock_guard lock(mutex_);
  if (tensor_.charge.use_count() > 1) return {};
  return std::exchange(tensor_, {});
}

}  // namespace halfpipe
