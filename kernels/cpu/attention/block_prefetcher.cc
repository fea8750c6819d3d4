#include "kernels/cpu/attention/block_prefetcher.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "kernels/cpu/matmul/blocking.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kMostHeads = 8;

}  // namespace

BlockPrefetcher::BlockPrefetcher(const StepContext& context, const AttentionOperands& operands,
                                 int64_t sharing_rows)
    : operands_(operands), sharing_rows_(sharing_rows) {
  // With more queries a block's arithmetic hides the prefetching of the next.
  constexpr int64_t kFewQueries = 8;
  const AttentionStep::Span& keys = operands.step.keys.front();
  const AttentionStep::Span& values = operands.step.values.front();
  const Buffer& buffer = context.plan.buffers[context.nest.accesses[keys.access].buffer];
  const bool is_scattered = keys.feature_stride == 1 && values.feature_stride == 1 &&
                            keys.position_stride > operands.step.depth;
  if (sharing_rows > kFewQueries || buffer.role != Buffer::Role::kBinding || !is_scattered) return;
  const int64_t head_bytes =
      kBlockKeys * (operands.step.depth + operands.width) * SizeOf(buffer.dtype);
  most_rows_ = sharing_rows * std::min(Caches().l2 * kBytes<float> / 2 / head_bytes, kMostHeads);
}

void BlockPrefetcher::Prefetch(const BandMemory& memory, int64_t first_row, int64_t end_row,
                               int64_t block) const {
  struct Stream {
    const std::byte* next;
    int64_t bytes;
    int64_t stride;
  };
  // Rows that start within a head reach into one more.
  std::array<Stream, 2 * (kMostHeads + 1)> streams;
  size_t count = 0;
  int64_t positions = kBlockKeys;
  for (const auto& [spans, features] : {std::pair(&operands_.keys, operands_.step.depth),
                                        std::pair(&operands_.values, operands_.width)}) {
    for (int64_t row = first_row; row < end_row; row += sharing_rows_ - row % sharing_rows_) {
      const auto [matrix, length] = spans->RunFrom(memory, row, block * kBlockKeys);
      const int64_t size = SizeOf(matrix.dtype);
      streams[count++] = {matrix.data, features * size, matrix.row_stride * size};
      positions = std::min(positions, length);
    }
  }
  for (; positions > 0; --positions) {
    for (Stream& stream : std::span(streams).first(count)) {
      for (int64_t offset = 0; offset < stream.bytes; offset += kCacheLineBytes) {
        __builtin_prefetch(stream.next + offset, /*rw=*/0, /*locality=*/2);
      }
      stream.next += stream.stride;
    }
  }
}

}  // namespace halfpipe::cpu
