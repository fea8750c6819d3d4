#include "kernels/simd/matmul/matrix.h"

namespace halfpipe::simd {

Prefetcher Matrix::PrefetcherForGroups(int64_t rows, int64_t columns, int64_t ticks) const {
  const std::optional<GroupedColumns> grouped = GroupedColumns::Of(*this, rows);
  if (!grouped) {
    const bool is_transposed = GroupedColumns::Of(Transposed(), columns).has_value();
    return is_transposed ? Transposed().PrefetcherForGroups(columns, rows, ticks) : Prefetcher();
  }
  const Matrix first = grouped->PlainAt(0);
  if (grouped->end() == 0) return first.PrefetcherFor(rows, columns, ticks);
  return {first.data, DivideUp(columns, Interleaving::kRows),
          rows * Interleaving::kRows * SizeOf(dtype), interleaved->layout.group_bytes(), ticks};
}

std::optional<GroupedColumns> GroupedColumns::Of(const Matrix& matrix, int64_t rows) {
  if (matrix.interleaved == nullptr) return std::nullopt;
  const int64_t row_length = matrix.interleaved->layout.row_length;
  if (matrix.row_stride != 1 || matrix.column_stride != row_length) return std::nullopt;
  const int64_t index = matrix.interleaved->IndexAt(matrix.data);
  GroupedColumns grouped;
  grouped.memory_ = matrix.interleaved;
  grouped.dtype_ = matrix.dtype;
  grouped.first_row_ = index / row_length;
  grouped.first_column_ = index % row_length;
  if (grouped.first_column_ + rows > row_length) return std::nullopt;
  return grouped;
}

Matrix GroupedColumns::PlainAt(int64_t column) const {
  const Interleaving& layout = memory_->layout;
  const std::byte* data =
      memory_->data + layout.PositionOf(first_row_ + column, first_column_) * layout.element_bytes;
  return column < end() ? Matrix{data, dtype_, kGroup, 1}
                        : Matrix{data, dtype_, 1, layout.row_length};
}

}  // namespace halfpipe::simd
