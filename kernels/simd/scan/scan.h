// Running sums and products of a block of lanes, along its rows or down its columns. Both give a
// line the same bits.
//
// Floats are combined in f64, and rounded to f32 once. A line is cut into groups, of as many
// elements as a vector has f64 lanes, and the total at an element is
//
//   base + (chain + local)
//
// `local` is the total within the group. It comes from Sklansky's scan, which scans both halves and
// adds the last total of the first to each of the second. `chain` takes the last `local` of one
// group after another, and `base` is the caller's. At every level, what is carried on is exactly
// the last total before it. So a sum never falls at a number that is not negative, nor changes at a
// zero, which the usual log-step scan cannot promise.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/ops/op.h"

namespace halfpipe::simd {

// A multiple of every target's group. A block starts at a multiple of it along its lines, and
// `out`, `bases` and `chains` need as many spare elements at their ends.
inline constexpr int64_t kScanGroup = 8;

// `Lane` is float or int64_t.
template <typename Lane>
struct ScanBlock {
  using Total = std::conditional_t<std::is_same_v<Lane, float>, double, int64_t>;

  // Adding -0 changes nothing, not even a -0.
  static constexpr Total IdentityOf(Op op) {
    return op == Op::kMultiply || op == Op::kIntMultiply ? 1 : -Total{0};
  }

  const Lane* in = nullptr;
  int64_t pitch = 0;    // of `in`, in lanes
  Lane* out = nullptr;  // dense, and apart from `in`
  int64_t rows = 0;
  int64_t columns = 0;
  // Down columns, the scan starts anew after this many rows.
  int64_t length = 0;
  // One for each line, or null if the block holds whole lines. The scan updates `chains`, which
  // mean nothing once a line has ended. Only a sum of floats has `bases`.
  const Total* bases = nullptr;
  Total* chains = nullptr;
};

template <typename Lane>
using ScanLoop = void (*)(const ScanBlock<Lane>&);

// `op` is kAdd or kMultiply for floats, and an integer twin of those otherwise.
template <typename Lane>
ScanLoop<Lane> FindScanLoop(Op op, bool down_columns);

}  // namespace halfpipe::simd
