// Tensors with their charge to the memory budget, and how versions of a tensor share both.
//
// A version is a length over a Storage. The storage is as long as the longest version that anyone
// holds, and the budget is charged for it once. A new version that extends the longest writes its
// rows in place, where no older one looks. When the longest is dropped, its rows are freed.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/runtime/tensor_handle.h"
#include "server/memory/byte_size.h"
#include "server/memory/memory_budget.h"

namespace halfpipe {

// The store copies tensors up to this size into a slab, so they share nothing. A larger one covers
// enough whole pages for malloc to return most of it to the system when it is freed.
inline constexpr int64_t kMostPackedBytes = 32 * kKiB;

class SharedRows;

// Keeps one version's elements in place, and charged to the budget. Thread-safe.
class TensorCharge {
 public:
  // For memory whose size never changes.
  explicit TensorCharge(Reservation fixed) : fixed_(std::move(fixed)) {}
  // For a version of `bytes` that `rows` has already counted.
  TensorCharge(std::shared_ptr<SharedRows> rows, int64_t bytes)
      : rows_(std::move(rows)), bytes_(bytes) {}
  TensorCharge(const TensorCharge&) = delete;
  TensorCharge& operator=(const TensorCharge&) = delete;
  ~TensorCharge();

  // Null for memory whose size never changes.
  const std::shared_ptr<SharedRows>& rows() const { return rows_; }

 private:
  const Reservation fixed_;
  const std::shared_ptr<SharedRows> rows_;
  const int64_t bytes_ = 0;
};

// Whoever reads the elements through `handle` must hold `charge` meanwhile: without it they may be
// freed or overwritten, though the handle still keeps their storage alive.
struct ChargedTensor {
  // Takes over a storage that holds just this tensor, to grow and shrink it. So nothing else may
  // keep using its memory. `charge` is for the tensor's bytes.
  static ChargedTensor Adopt(TensorHandle handle, Reservation charge);
  // For memory that has another owner. Appending to it copies.
  static ChargedTensor Borrow(TensorHandle handle, Reservation charge);

  // The leading elements, as many as `type` holds, with no copy. Unless that is all of them, they
  // must be on the host.
  ChargedTensor Prefix(TensorType type) const;
  // Whether anyone else holds any of the elements.
  bool is_shared() const;

  std::shared_ptr<const TensorCharge> charge;
  TensorHandle handle;
};

// Offsets and sizes count bytes in row-major order, whatever the two layouts are.
void CopyBetween(const HostBytes& from, int64_t from_offset, const HostBytes& to, int64_t to_offset,
                 int64_t bytes);

// The making of a longer version. Until it is finished and stored nobody sees it, and dropping it
// undoes it. Not thread-safe, but any number may work on one tensor at once.
class Append {
 public:
  // The result has `type`: leading elements of `base`, and then all of `tail`. `paid` is a
  // reservation of the tail's bytes. If the old rows must be copied too, because another version
  // has claimed the place after them or their memory cannot grow, that is reserved from `budget`.
  static absl::StatusOr<Append> Begin(const ChargedTensor& base, const TensorHandle& tail,
                                      TensorType type, Reservation paid, MemoryBudget& budget);

  int64_t bytes_left() const { return type_.bytes() - done_bytes_; }
  // Copies `most_bytes` of what is left, rounded up to whole elements, and returns how many bytes
  // that was.
  int64_t CopySome(int64_t most_bytes);
  // Once nothing is left.
  ChargedTensor Finish() &&;

 private:
  Append() = default;
  int64_t prefix_bytes() const { return type_.bytes() - tail_bytes_; }

  TensorType type_;
  ChargedTensor base_;
  // The new version's claim on the place after the old rows. It is null for a fork.
  std::shared_ptr<const TensorCharge> claim_;
  Reservation target_charge_;  // of `target_`, if that is new memory
  HostBytes source_;
  HostBytes target_;  // `source_`, or new row-major memory
  HostBytes tail_;
  int64_t tail_bytes_ = 0;
  int64_t done_bytes_ = 0;
};

}  // namespace halfpipe
