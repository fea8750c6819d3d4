// A new version of a tensor that differs from the old one in a few rows.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/store/charged_tensor.h"

namespace halfpipe {

// Which rows change, and to what. Of equal ids the last wins.
struct ChangedRows {
  // `ids` is i64 [n], with none negative or out of range, and `rows` is [n, W].
  static absl::StatusOr<ChangedRows> Of(const TensorHandle& ids, const TensorHandle& rows);

  // Where row `index` of `rows` goes in the table.
  Storage::ByteRange RangeOf(int64_t index) const {
    return {reinterpret_cast<const int64_t*>(ids.data.get())[index] * row_bytes, row_bytes};
  }

  int64_t count = 0;
  int64_t row_bytes = 0;
  HostBytes ids;
  HostBytes rows;
};

// The rows go into the table's own memory, unless Fork() gives the new version other memory. In
// place nothing can fail and nothing can be undone. So such a version is stored first, and its rows
// are written afterwards, while a lock keeps readers away. Not thread-safe.
class Patch {
 public:
  static absl::StatusOr<Patch> Begin(ChargedTensor table, ChangedRows changes);

  const Storage* storage() const { return table_.handle.storage().get(); }
  const ChangedRows& changes() const { return changes_; }
  bool is_in_place() const { return target_.data == source_.data; }
  // Before any row is written. `why` completes the error if the copy does not fit the budget.
  absl::Status Fork(MemoryBudget& budget, absl::string_view why);

  // A short row counts as the cache line that it takes.
  int64_t bytes_left() const;
  // Does about `most_bytes` of what is left, and returns how much that was.
  int64_t CopySome(int64_t most_bytes);
  // The new version. A fork gives it once, when nothing is left.
  ChargedTensor TakeResult();

 private:
  Patch() = default;
  int64_t row_cost() const;

  ChargedTensor table_;
  ChangedRows changes_;
  Reservation target_charge_;  // of a fork
  HostBytes source_;
  HostBytes target_;
  int64_t uncopied_bytes_ = 0;  // at the end of a fork
  int64_t next_row_ = 0;        // of `changes_`
  int64_t next_byte_ = 0;       // of that row
};

}  // namespace halfpipe
