#include "server/store/index_holes.h"

#include <algorithm>

#include "server/memory/byte_size.h"

namespace halfpipe {

void IndexHoles::Update(int64_t nodes) {
  constexpr int64_t kNodeBytes = 80;  // of the largest kind, with malloc's header
  constexpr int64_t kPageBytes = 4 * kKiB;
  // Holes up to this size are not charged, because other small allocations soon fill them.
  constexpr int64_t kToleratedBytes = 4 * kMiB;
  const int64_t freed_bytes = live_bytes_ - nodes * kNodeBytes;
  live_bytes_ -= freed_bytes;
  // At worst, each surviving node pins one page.
  hole_bytes_ = std::clamp<int64_t>(hole_bytes_ + freed_bytes, 0, nodes * kPageBytes);
  budget_.Resize(charge_, std::max<int64_t>(hole_bytes_ - kToleratedBytes, 0));
}

}  // namespace halfpipe
