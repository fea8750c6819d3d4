#include "kernels/runtime/storage.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

void HostBytes::Read(int64_t offset, int64_t bytes, std::byte* to) const {
  if (offset >= interleaving.bytes()) {
    std::copy_n(data.get() + offset, bytes, to);
    return;
  }
  const int64_t size = interleaving.element_bytes;
  InterleavedMemory{data.get(), interleaving}.Read(offset / size, 1, bytes / size, to);
}

void HostBytes::Write(int64_t offset, int64_t bytes, const std::byte* from) const {
  if (offset >= interleaving.bytes()) {
    std::copy_n(from, bytes, data.get() + offset);
    return;
  }
  const int64_t size = interleaving.element_bytes;
  InterleavedMemory{data.get(), interleaving}.Write(offset / size, bytes / size, from);
}

Storage::Storage(std::shared_ptr<std::byte> host, int64_t capacity_bytes)
    : capacity_bytes_(capacity_bytes), on_host_(true), host_(Attachable(std::move(host))) {}

Storage::Storage(const Device* device, std::shared_ptr<DeviceCopy> copy, int64_t capacity_bytes)
    : capacity_bytes_(capacity_bytes),
      on_host_(false),
      copies_{{device, {std::move(copy), capacity_bytes}}} {}

absl::StatusOr<HostBytes> Storage::OnHost() {
  MutexLock lock(mutex_);
  if (on_host_) return HostBytes{host_, interleaving_};
  // Another device's copy is made from the host's, so this is the only one.
  HP_DCHECK(copies_.size() == 1);
  const std::shared_ptr<DeviceCopy> copy = copies_.begin()->second.copy;
  const int64_t bytes = copies_.begin()->second.current_bytes;
  lock.Unlock();
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> downloaded, AllocateBytes(bytes));
  HP_RETURN_IF_ERROR(copy->Download(downloaded.get(), bytes));
  lock.Lock();
  // Another thread may have downloaded them meanwhile.
  if (!std::exchange(on_host_, true)) host_ = Attachable(std::move(downloaded));
  return HostBytes{host_, interleaving_};
}

bool Storage::on_host() const {
  const MutexLock lock(mutex_);
  return on_host_;
}

int64_t Storage::GroupsToChange(const LayoutWish& wish, int64_t bytes) const {
  const bool conflicts = interleaving_.groups > 0 && wish.row_length != interleaving_.row_length;
  if (wish.row_length == 0 || conflicts) return -interleaving_.groups;
  const int64_t groups = bytes / Interleaving{wish.element_bytes, wish.row_length}.group_bytes();
  return std::max<int64_t>(groups - interleaving_.groups, 0);
}

bool Storage::Vote(const LayoutWish& wish, int64_t bytes) {
  const MutexLock lock(mutex_);
  const int64_t change = GroupsToChange(wish, bytes);
  const float sign = wish.row_length == 0 || change < 0 ? -1 : 1;
  votes_ = std::clamp(votes_ + sign * wish.strength, -kQuorum, kQuorum);
  return change != 0 && sign * votes_ >= kQuorum;
}

int64_t Storage::Rearrange(const LayoutWish& wish, int64_t bytes, int64_t most_bytes) {
  const MutexLock lock(mutex_);
  const int64_t change = GroupsToChange(wish, std::min<int64_t>(bytes, capacity_bytes_));
  if (change == 0 || !IsSoleOwner(host_)) return 0;
  if (interleaving_.groups == 0) interleaving_ = {wish.element_bytes, wish.row_length};
  const int64_t group_bytes = interleaving_.group_bytes();
  const absl::StatusOr<std::shared_ptr<std::byte>> scratch = AllocateBytes(group_bytes);
  if (!scratch.ok()) return 0;
  const int64_t count = std::min(std::abs(change), DivideUp(most_bytes, group_bytes));
  for (int64_t done = 0; done < count; ++done) {
    if (change > 0) {
      interleaving_.AddGroup(host_.get(), scratch->get());
    } else {
      interleaving_.RemoveGroup(host_.get(), scratch->get());
    }
  }
  return count * group_bytes;
}

bool Storage::Grow(int64_t capacity_bytes) {
  const MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes >= capacity_bytes_);
  if (!ResizeInPlace(host_, std::max(capacity_bytes, interleaving_.bytes()))) return false;
  capacity_bytes_ = capacity_bytes;
  return true;
}

std::shared_ptr<std::byte> Storage::MoveTo(std::shared_ptr<std::byte> host,
                                           int64_t capacity_bytes) {
  const MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes >= capacity_bytes_);
  capacity_bytes_ = capacity_bytes;
  interleaving_ = {};
  return std::exchange(host_, Attachable(std::move(host)));
}

std::optional<int64_t> Storage::Truncate(int64_t capacity_bytes) {
  MutexLock lock(mutex_);
  HP_DCHECK(on_host_ && capacity_bytes <= capacity_bytes_);
  capacity_bytes_ = capacity_bytes;
  if (capacity_bytes < interleaving_.bytes()) {
    interleaving_.groups = DivideUp(capacity_bytes, interleaving_.group_bytes());
  }
  const int64_t kept_bytes = std::max(capacity_bytes, interleaving_.bytes());
  for (auto& [device, replica] : copies_) {
    replica.current_bytes = std::min(replica.current_bytes, capacity_bytes);
  }
  const std::shared_ptr<std::byte> host = host_;
  lock.Unlock();  // returning many pages is slow
  return ResizeInPlace(host, kept_bytes) ? std::optional(kept_bytes) : std::nullopt;
}

void Storage::MarkStale(std::span<const ByteRange> ranges) {
  // An upload takes about as long to start as to move this much. With more ranges than such
  // stretches, it is quicker to upload everything.
  constexpr int64_t kBytesPerUpload = 32 << 10;
  const MutexLock lock(mutex_);
  HP_DCHECK(on_host_);
  for (auto& [device, replica] : copies_) {
    if (std::ssize(replica.stale) + std::ssize(ranges) > replica.current_bytes / kBytesPerUpload) {
      replica = {std::move(replica.copy)};
    } else {
      replica.stale.insert(replica.stale.end(), ranges.begin(), ranges.end());
    }
  }
}

Storage::Replica Storage::ReplicaOn(const Device* device) const {
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  return found == copies_.end() ? Replica{} : found->second;
}

void Storage::SetReplica(const Device* device, Replica replica) {
  const MutexLock lock(mutex_);
  HP_DCHECK(replica.current_bytes <= capacity_bytes_);
  std::swap(copies_[device], replica);  // so that an older copy is freed outside the lock
}

bool Storage::DropCopy(const Device* device) {
  std::shared_ptr<DeviceCopy> dropped;  // freed outside the lock
  const MutexLock lock(mutex_);
  const auto found = copies_.find(device);
  if (found == copies_.end()) return true;
  if (!on_host_ && copies_.size() == 1) return false;
  dropped = std::move(found->second.copy);
  copies_.erase(found);
  return true;
}

}  // namespace halfpipe
