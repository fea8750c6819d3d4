#include "server/store/charged_tensor.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

// The owner of a storage, which fits it and its charge to the versions that exist. Thread-safe.
class SharedRows {
 public:
  // It starts with one version, the whole storage.
  SharedRows(std::shared_ptr<Storage> storage, Reservation charge)
      : charge_(std::move(charge)),
        storage_(std::move(storage)),
        lengths_{storage_->capacity_bytes()} {}

  void AddShorter(int64_t bytes) {
    const MutexLock lock(mutex_);
    HP_DCHECK(bytes <= *lengths_.rbegin());
    lengths_.insert(bytes);
  }

  // Adds a version of `bytes` unless one is longer than `prefix_bytes`. Nobody can extend the new
  // one until its maker shares it, so only that maker may then call Grow() and MoveTo().
  bool TryAddLonger(int64_t prefix_bytes, int64_t bytes) {
    const MutexLock lock(mutex_);
    if (*lengths_.rbegin() > prefix_bytes) return false;
    lengths_.insert(bytes);
    return true;
  }

  // Takes what the new bytes cost from `paid`.
  bool Grow(int64_t bytes, Reservation& paid) {
    const MutexLock lock(mutex_);
    if (!storage_->Grow(bytes)) return false;
    charge_.Join(paid.Split(std::max<int64_t>(bytes - charge_.bytes(), 0)));
    return true;
  }

  // All the versions move, so they go on sharing their rows and their copies on devices.
  void MoveTo(std::shared_ptr<std::byte> host, int64_t bytes, Reservation charge) {
    std::shared_ptr<std::byte> old;  // freed outside the lock
    const MutexLock lock(mutex_);
    old = storage_->MoveTo(std::move(host), bytes);
    // Running jobs may still read the old memory, which stays charged until they end.
    AttachTo(old, std::make_shared<Reservation>(std::exchange(charge_, std::move(charge))));
  }

  void Remove(int64_t bytes) {
    const MutexLock lock(mutex_);
    lengths_.erase(lengths_.find(bytes));
    if (lengths_.empty()) return;
    const int64_t longest = *lengths_.rbegin();
    if (longest >= storage_->capacity_bytes()) return;
    if (const std::optional<int64_t> kept = storage_->Truncate(longest)) {
      charge_.Split(std::max<int64_t>(charge_.bytes() - *kept, 0));
    }
  }

  bool has_several_versions() const {
    const MutexLock lock(mutex_);
    return lengths_.size() > 1;
  }

 private:
  mutable Mutex mutex_;
  Reservation charge_ ABSL_GUARDED_BY(mutex_);  // released after the storage is freed
  const std::shared_ptr<Storage> storage_;
  std::multiset<int64_t> lengths_ ABSL_GUARDED_BY(mutex_);  // in bytes, one for each version
};

TensorCharge::~TensorCharge() {
  if (rows_ != nullptr) rows_->Remove(bytes_);
}

ChargedTensor ChargedTensor::Adopt(TensorHandle handle, Reservation charge) {
  const int64_t bytes = handle.type().bytes();
  HP_DCHECK(bytes == handle.storage()->capacity_bytes());
  if (bytes <= kMostPackedBytes) return Borrow(std::move(handle), std::move(charge));
  auto rows = std::make_shared<SharedRows>(handle.storage(), std::move(charge));
  return {std::make_shared<TensorCharge>(std::move(rows), bytes), std::move(handle)};
}

ChargedTensor ChargedTensor::Borrow(TensorHandle handle, Reservation charge) {
  return {std::make_shared<TensorCharge>(std::move(charge)), std::move(handle)};
}

ChargedTensor ChargedTensor::Prefix(TensorType type) const {
  const int64_t bytes = type.bytes();
  ChargedTensor prefix{charge, handle.Prefix(std::move(type))};
  if (charge->rows() != nullptr && bytes < handle.type().bytes()) {
    HP_DCHECK(handle.storage()->on_host());
    charge->rows()->AddShorter(bytes);
    prefix.charge = std::make_shared<TensorCharge>(charge->rows(), bytes);
  }
  return prefix;
}

bool ChargedTensor::is_shared() const {
  // In this order, because another holder of this version may make a new one and then let go.
  return charge.use_count() > 1 ||
         (charge != nullptr && charge->rows() != nullptr && charge->rows()->has_several_versions());
}

void CopyBetween(const HostBytes& from, int64_t from_offset, const HostBytes& to, int64_t to_offset,
                 int64_t bytes) {
  if (to.is_row_major()) return from.Read(from_offset, bytes, to.data.get() + to_offset);
  if (from.is_row_major()) return to.Write(to_offset, bytes, from.data.get() + from_offset);
  std::vector<std::byte> in_order(bytes);
  from.Read(from_offset, bytes, in_order.data());
  to.Write(to_offset, bytes, in_order.data());
}

absl::StatusOr<Append> Append::Begin(const ChargedTensor& base, const TensorHandle& tail,
                                     TensorType type, Reservation paid, MemoryBudget& budget) {
  Append append;
  append.type_ = std::move(type);
  HP_ASSIGN_OR_RETURN(append.tail_, tail.storage()->OnHost());
  append.tail_bytes_ = tail.type().bytes();
  append.base_ = base;
  const int64_t bytes = append.type_.bytes();
  const int64_t prefix_bytes = append.prefix_bytes();
  HP_DCHECK(append.tail_bytes_ > 0 && prefix_bytes <= base.handle.type().bytes());

  const std::shared_ptr<SharedRows>& rows = base.charge->rows();
  if (rows != nullptr && rows->TryAddLonger(prefix_bytes, bytes)) {
    append.claim_ = std::make_shared<TensorCharge>(rows, bytes);
  }
  // After the claim, since an earlier append may move the rows.
  HP_ASSIGN_OR_RETURN(append.source_, base.handle.storage()->OnHost());
  if (append.claim_ != nullptr && rows->Grow(bytes, paid)) {
    append.target_ = append.source_;
    append.done_bytes_ = prefix_bytes;
    return append;
  }

  const std::string what = absl::StrCat("copying ", base.handle.type().ToString(), " to extend it");
  HP_ASSIGN_OR_RETURN(append.target_charge_, budget.Reserve(prefix_bytes, what));
  append.target_charge_.Join(std::move(paid));
  HP_ASSIGN_OR_RETURN(append.target_.data, bytes <= kMostPackedBytes
                                               ? AllocateBytes(bytes)
                                               : AllocateGrowableBytes(bytes));
  return append;
}

int64_t Append::CopySome(int64_t most_bytes) {
  const int64_t begin = done_bytes_;
  const int64_t end =
      begin + RoundUp(std::clamp<int64_t>(most_bytes, 0, bytes_left()), SizeOf(type_.dtype));
  const int64_t middle = std::clamp(prefix_bytes(), begin, end);
  if (begin < middle) CopyBetween(source_, begin, target_, begin, middle - begin);
  if (middle < end) CopyBetween(tail_, middle - prefix_bytes(), target_, middle, end - middle);
  done_bytes_ = end;
  return end - begin;
}

ChargedTensor Append::Finish() && {
  HP_DCHECK(bytes_left() == 0);
  if (claim_ == nullptr) {
    return ChargedTensor::Adopt(TensorHandle(Tensor(type_, std::move(target_.data))),
                                std::move(target_charge_));
  }
  if (target_.data != source_.data) {
    claim_->rows()->MoveTo(std::move(target_.data), type_.bytes(), std::move(target_charge_));
  }
  return {std::move(claim_), TensorHandle(type_, base_.handle.storage())};
}

}  // namespace halfpipe
