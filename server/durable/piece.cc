#include "server/durable/piece.h"

#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // the same functions with AVX2 and AVX-512
#endif

#include <algorithm>
#include <bit>
#include <cstring>

namespace halfpipe::durable {

static_assert(std::endian::native == std::endian::little && sizeof(Range) == 8);

bool Placement::is_valid() const {
  return offset >= 0 && bytes > 0 && bytes <= kChunkBytes - offset_in_chunk() && ranges >= 0 &&
         ranges <= bytes / int64_t{sizeof(Range)};
}

uint64_t Checksum(Bytes bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

absl::Status Apply(const Placement& placement, Bytes payload, std::span<std::byte> chunk) {
  const auto copy = [&](size_t offset, Bytes run) {
    offset += placement.offset_in_chunk();
    if (offset >= chunk.size()) return;
    std::copy_n(run.data(), std::min(run.size(), chunk.size() - offset), &chunk[offset]);
  };
  if (placement.ranges == 0) {
    copy(0, payload);
    return absl::OkStatus();
  }
  Bytes rest = payload.subspan(placement.ranges * sizeof(Range));
  for (int64_t index = 0; index < placement.ranges; ++index) {
    Range range;
    std::memcpy(&range, &payload[index * sizeof(Range)], sizeof(Range));
    if (range.bytes > rest.size()) return absl::DataLossError("a piece's ranges overrun it");
    copy(range.offset, rest.first(range.bytes));
    rest = rest.subspan(range.bytes);
  }
  return rest.empty() ? absl::OkStatus() : absl::DataLossError("a piece's ranges do not fill it");
}

}  // namespace halfpipe::durable
