#include "server/store/patch.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

absl::StatusOr<ChangedRows> ChangedRows::Of(const TensorHandle& ids, const TensorHandle& rows) {
  HP_DCHECK(ids.type().dtype == DType::kI64 && ids.type().elements() > 0);
  ChangedRows changes{ids.type().elements(), rows.type().bytes() / ids.type().elements()};
  HP_ASSIGN_OR_RETURN(changes.ids, ids.storage()->OnHost());
  HP_ASSIGN_OR_RETURN(changes.rows, rows.storage()->OnHost());
  return changes;
}

absl::StatusOr<Patch> Patch::Begin(ChargedTensor table, ChangedRows changes) {
  Patch patch;
  HP_ASSIGN_OR_RETURN(patch.source_, table.handle.storage()->OnHost());
  patch.target_ = patch.source_;
  patch.table_ = std::move(table);
  patch.changes_ = std::move(changes);
  return patch;
}

absl::Status Patch::Fork(MemoryBudget& budget, absl::string_view why) {
  HP_DCHECK(is_in_place() && next_row_ == 0 && next_byte_ == 0);
  const TensorType& type = table_.handle.type();
  HP_ASSIGN_OR_RETURN(
      Reservation charge,
      budget.Reserve(type.bytes(),
                     absl::StrCat("copying ", type.ToString(), " to change its rows (", why, ")")));
  HP_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, AllocateBytes(type.bytes()));
  target_charge_ = std::move(charge);
  target_ = {std::move(memory)};
  uncopied_bytes_ = type.bytes();
  return absl::OkStatus();
}

int64_t Patch::row_cost() const { return std::max(changes_.row_bytes, kCacheLineBytes); }

int64_t Patch::bytes_left() const {
  return uncopied_bytes_ + (changes_.count - next_row_) * row_cost() - next_byte_;
}

int64_t Patch::CopySome(int64_t most_bytes) {
  const TensorType& type = table_.handle.type();
  const int64_t before = bytes_left();
  const auto allowance = [&] {
    return RoundUp(std::max<int64_t>(most_bytes - (before - bytes_left()), 0), SizeOf(type.dtype));
  };
  if (const int64_t bytes = std::min(uncopied_bytes_, allowance()); bytes > 0) {
    const int64_t offset = type.bytes() - uncopied_bytes_;
    CopyBetween(source_, offset, target_, offset, bytes);
    uncopied_bytes_ -= bytes;
  }
  std::vector<Storage::ByteRange> written;
  while (next_row_ < changes_.count && allowance() > 0) {
    const int64_t offset = changes_.RangeOf(next_row_).offset + next_byte_;
    const int64_t bytes = std::min(changes_.row_bytes - next_byte_, allowance());
    HP_DCHECK(offset >= 0 && offset + bytes <= type.bytes());
    CopyBetween(changes_.rows, next_row_ * changes_.row_bytes + next_byte_, target_, offset, bytes);
    if (!written.empty() && written.back().offset + written.back().bytes == offset) {
      written.back().bytes += bytes;
    } else {
      written.push_back({offset, bytes});
    }
    next_byte_ += bytes;
    if (next_byte_ < changes_.row_bytes) continue;
    ++next_row_;
    next_byte_ = 0;
  }
  if (is_in_place()) table_.handle.storage()->MarkStale(written);
  return before - bytes_left();
}

ChargedTensor Patch::TakeResult() {
  if (is_in_place()) {
    // While this waited for the table's readers, one that appended to it may have moved its rows.
    // Begin() has brought them to the host, so this cannot fail.
    source_ = target_ = *table_.handle.storage()->OnHost();
    return table_;
  }
  HP_DCHECK(bytes_left() == 0);
  return ChargedTensor::Adopt(TensorHandle(Tensor(table_.handle.type(), std::move(target_.data))),
                              std::move(target_charge_));
}

}  // namespace halfpipe
