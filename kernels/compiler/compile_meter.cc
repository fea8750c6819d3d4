#include "kernels/compiler/compile_meter.h"

namespace halfpipe {

absl::Status CompileMeter::AskGuard() {
  // Well under a millisecond, as the costs are rough and some machines are slow.
  constexpr int64_t kNanosecondsBetweenGuards = 250'000;
  constexpr int64_t kLeastHeadroomBytes = 4096;
  nanoseconds_left_ = kNanosecondsBetweenGuards;
  if (held_bytes_ > allowed_bytes_) {
    allowed_bytes_ = held_bytes_ + held_bytes_ / 16 + kLeastHeadroomBytes;
  }
  if (guard_ && status_.ok()) status_ = guard_(allowed_bytes_);
  return status_;
}

}  // namespace halfpipe
