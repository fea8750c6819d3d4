#include "server/store/resident_tensor.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "kernels/tensor/memory.h"
#include "server/memory/byte_size.h"

namespace halfpipe {
namespace {

// An entry's objects in its slab, with their padding, and its nodes in the store's indexes.
constexpr int64_t kBookkeepingBytes = kKiB;
static_assert(sizeof(ResidentTensor) + sizeof(Storage) + sizeof(TensorCharge) +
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
  // Not allocate_shared(): that puts the control block in the slab, and the weak pointers in a
  // GPU's cache would then keep the whole slab alive.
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
    tensor.charge = std::allocate_shared<TensorCharge>(allocator, overhead.Split(type.bytes()));
    if (tensor.handle.storage()->on_host())
      tensor.handle = CopyIntoSlab(*tensor.handle.Host(), slab);
  }
  auto resident = std::allocate_shared<ResidentTensor>(allocator, label, std::move(tensor),
                                                       std::move(overhead), *slab);
  resident->slab_bytes_ = slab->EndEntry();
  HP_DCHECK(resident->slab_bytes_ <= OverheadBytes(label.name, type));
  return resident;
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> ResidentTensor::Relocated(
    SlabHeap& heap, MemoryBudget& budget) const {
  const auto relocate =
      [&](const ChargedTensor& tensor) -> absl::StatusOr<std::shared_ptr<const ResidentTensor>> {
    HP_ASSIGN_OR_RETURN(auto copy,
                        Make(heap, label_, tensor, budget.Overdraw(OverheadBytes(name(), type_))));
    copy->last_use_ = last_use();
    return copy;
  };
  if (!is_evictable()) return relocate(std::get<ChargedTensor>(contents_));
  const auto& evictable = std::get<Evictable>(contents_);
  const MutexLock lock(evictable.mutex);
  return relocate(evictable.tensor);
}

ResidentTensor::Contents ResidentTensor::MakeContents(const Label& label, ChargedTensor tensor) {
  if (label.expiry != absl::InfiniteDuration() &&
      absl::StartsWith(label.name, kContentNamePrefix)) {
    return Contents(std::in_place_type<Evictable>, std::move(tensor));
  }
  return Contents(std::in_place_type<ChargedTensor>, std::move(tensor));
}

ResidentTensor::ResidentTensor(Label label, ChargedTensor tensor, Reservation overhead, Slab& slab)
    : label_(label),
      type_(tensor.handle.type()),
      shareable_storage_(type_.bytes() > kMostPackedBytes ? tensor.handle.storage().get()
                                                          : nullptr),
      overhead_(std::move(overhead)),
      slab_(slab),
      last_use_(NextUse()),
      contents_(MakeContents(label, std::move(tensor))) {}

ResidentTensor::~ResidentTensor() { slab_.Release(slab_bytes_); }

ChargedTensor ResidentTensor::Read() const {
  if (!is_evictable()) return std::get<ChargedTensor>(contents_);
  const auto& evictable = std::get<Evictable>(contents_);
  const MutexLock lock(evictable.mutex);
  last_use_ = NextUse();
  return evictable.tensor;
}

bool ResidentTensor::has_reader() const {
  const auto& evictable = std::get<Evictable>(contents_);
  const MutexLock lock(evictable.mutex);
  return evictable.tensor.is_shared();
}

ChargedTensor ResidentTensor::Evict() const {
  const auto& evictable = std::get<Evictable>(contents_);
  const MutexLock lock(evictable.mutex);
  if (evictable.tensor.is_shared()) return {};
  return std::exchange(evictable.tensor, {});
}

}  // namespace halfpipe
