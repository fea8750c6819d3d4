// The memory traffic that a SIMD loop takes on beside its arithmetic.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace halfpipe::simd {

using CacheLines = std::span<const std::byte* const>;

// Both members are hints, which change no result.
struct Traffic {
  // Lines that later loops will read. Prefetching them at an even pace keeps the memory busy while
  // this loop computes on data in L1.
  CacheLines prefetch;
  // The result should bypass the caches. It must then be whole cache lines, and the caller must end
  // with FinishNonTemporalCopies().
  bool non_temporal = false;
};

// Removes the fraction `part / whole` from the front of `lines`, and returns it.
inline CacheLines TakeShare(CacheLines& lines, int64_t part, int64_t whole) {
  if (lines.empty() || part == 0) return {};
  const CacheLines share =
      lines.first(static_cast<uint32_t>(lines.size() * part) / static_cast<uint32_t>(whole));
  lines = lines.subspan(share.size());
  return share;
}

// Prefetches some lines into L2 within `ticks` calls of Tick().
class PacedPrefetch {
 public:
  [[gnu::always_inline]] PacedPrefetch(CacheLines lines, int64_t ticks)
      : next_(lines.data()), end_(lines.data() + lines.size()) {
    if (lines.empty()) return;
    ticks = std::max<int64_t>(ticks, 1);
    // A 32-bit division is several times faster on older cores.
    per_tick_ = static_cast<uint32_t>(lines.size() + ticks - 1) / static_cast<uint32_t>(ticks);
  }

  [[gnu::always_inline]] void Tick() {
    if (next_ == end_) [[likely]]
      return;
    for (const auto* stop = next_ + std::min(per_tick_, end_ - next_); next_ != stop; ++next_) {
      __builtin_prefetch(*next_, /*rw=*/0, /*locality=*/2);
    }
  }

 private:
  const std::byte* const* next_;
  const std::byte* const* end_;
  std::ptrdiff_t per_tick_ = 1;
};

// A pointer to a loop whose last parameter is a Traffic, which callers may leave out.
template <typename... Parameters>
class LoopPointer {
 public:
  using Function = void (*)(Parameters..., const Traffic&);

  constexpr LoopPointer() = default;
  // NOLINTBEGIN(google-explicit-constructor): it stands in for a plain pointer.
  constexpr LoopPointer(Function function) : function_(function) {}
  constexpr LoopPointer(std::nullptr_t) {}
  // NOLINTEND(google-explicit-constructor)

  void operator()(Parameters... parameters, const Traffic& traffic = {}) const {
    function_(parameters..., traffic);
  }

  friend bool operator==(LoopPointer, LoopPointer) = default;

 private:
  Function function_ = nullptr;
};

}  // namespace halfpipe::simd
