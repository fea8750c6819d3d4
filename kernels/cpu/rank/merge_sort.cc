// A tile of a merge finds the piece of each run that its results come from, lays the pieces end to
// end, and sorts them. That keeps ties in order, and the sort skips what is sorted already.
#include "kernels/cpu/rank/merge_sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <type_traits>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/scratch.h"

namespace halfpipe::cpu {
namespace {

constexpr int kMostRunBits = 8;
constexpr int kMostRuns = 1 << kMostRunBits;

int MergesOf(int64_t length) {
  const auto bits = std::bit_width<uint64_t>(DivideUp(length, simd::kLongestSortedRow) - 1);
  return static_cast<int>(DivideUp(static_cast<int64_t>(bits), kMostRunBits));
}

absl::StatusOr<std::byte*> SortScratch(int64_t length) {
  thread_local Scratch scratch;
  return scratch.Get<std::byte>(simd::SortScratchBytes(length));
}

// An index into each of some sorted runs, which lie in one array.
using RunIndices = std::array<int64_t, kMostRuns>;

// Finds where the first `count` results of a merge end in each run. Every round tries a pivot, and
// narrows each run's window to the side of it where that cut lies, until only ties are left.
template <typename Value>
class CutSearch {
 public:
  CutSearch(const Value* values, int runs, int64_t count, const RunIndices& begins,
            const RunIndices& ends)
      : values_(values), runs_(runs), count_(count), begins_(begins), ends_(ends) {}

  RunIndices Run() {
    // Interpolation is quick where the runs are alike, and bisection bounds the rounds where not.
    for (int64_t earlier = std::numeric_limits<int64_t>::max(); count_ > 0;) {
      const Windows windows = Measure();
      if (windows.low == windows.high) break;
      Ordinal pivot = windows.total <= earlier - earlier / 4 ? Interpolate(windows) : windows.high;
      if (pivot == windows.high) pivot = std::midpoint(windows.low, windows.high);
      earlier = windows.total;
      Narrow(simd::FromOrdinal<Value>(pivot), WidthOf(windows.widest));
    }
    for (int run = 0; run < runs_; ++run) {
      const int64_t ties = std::min(count_, WidthOf(run));
      begins_[run] += ties;
      count_ -= ties;
    }
    return begins_;
  }

 private:
  using Ordinal = decltype(simd::OrdinalOf(Value()));

  struct Windows {
    Ordinal low = std::numeric_limits<Ordinal>::max();
    Ordinal high = std::numeric_limits<Ordinal>::min();
    int64_t total = 0;
    int widest = 0;  // a run
  };

  int64_t WidthOf(int run) const { return ends_[run] - begins_[run]; }

  Windows Measure() const {
    Windows windows;
    for (int run = 0; run < runs_; ++run) {
      if (WidthOf(run) == 0) continue;
      windows.low = std::min(windows.low, simd::OrdinalOf(values_[begins_[run]]));
      windows.high = std::max(windows.high, simd::OrdinalOf(values_[ends_[run] - 1]));
      windows.total += WidthOf(run);
      if (WidthOf(run) > WidthOf(windows.widest)) windows.widest = run;
    }
    return windows;
  }

  // Takes the widest window as a sample of all. It aims two standard deviations from the cut,
  // towards the middle, so that the larger side is usually the one to go.
  Ordinal Interpolate(const Windows& windows) const {
    const auto width = static_cast<double>(WidthOf(windows.widest));
    const double share = static_cast<double>(count_) / static_cast<double>(windows.total);
    const double margin = 2 * std::sqrt(width * share * (1 - share)) + 1;
    const double aim = std::clamp((width - 1) / 2, share * width - margin, share * width + margin);
    return simd::OrdinalOf(values_[begins_[windows.widest] + static_cast<int64_t>(aim)]);
  }

  // The binary searches go side by side and have no branches, so that their cache misses overlap.
  void Narrow(Value pivot, int64_t widest) {
    if constexpr (std::is_same_v<Value, float>) pivot = std::isnan(pivot) ? INFINITY : pivot;
    RunIndices above;
    std::copy_n(begins_.begin(), runs_, above.begin());
    for (auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(widest)); step > 0; step /= 2) {
      for (int run = 0; run < runs_; ++run) {
        const int64_t next = std::min(above[run] + step, ends_[run]);
        const int64_t passes = values_[std::max<int64_t>(next - 1, 0)] <= pivot ? 1 : 0;
        above[run] += (next - above[run]) & -passes;
      }
    }
    int64_t passed = 0;
    for (int run = 0; run < runs_; ++run) passed += above[run] - begins_[run];
    std::copy_n(above.begin(), runs_, (passed > count_ ? ends_ : begins_).begin());
    if (passed <= count_) count_ -= passed;
  }

  const Value* const values_;
  const int runs_;
  int64_t count_;  // of the results that are not before the windows
  RunIndices begins_;
  RunIndices ends_;
};

}  // namespace

template <typename Value>
absl::Status SortInCache(const Value* values, int64_t rows, int64_t length, int64_t first_position,
                         simd::Sorted<Value> sorted) {
  HP_DCHECK(length <= simd::kLongestSortedRow);
  HP_ASSIGN_OR_RETURN(std::byte * scratch, SortScratch(length));
  simd::SortStably(values, rows, length, first_position, sorted, scratch);
  return absl::OkStatus();
}

double SortSecondsPerElement(int64_t length, bool has_wide_keys) {
  constexpr double kSecondsPerLevel = 0.15e-9;
  constexpr double kSecondsPerPass = 0.7e-9;
  const auto levels = static_cast<double>(std::bit_width<uint64_t>(length));
  return (has_wide_keys ? 2 : 1) *
         (kSecondsPerLevel * levels + kSecondsPerPass * (1 + 2 * MergesOf(length)));
}

template <typename Value>
MergeSort<Value>::MergeSort(int64_t length, bool keeps_positions)
    : length_(length),
      keeps_positions_(keeps_positions),
      segment_length_(EvenPart(length, simd::kLongestSortedRow, kCacheLineBytes)),
      merges_(MergesOf(length)) {
  const auto segments = static_cast<double>(DivideUp(length, segment_length_));
  while (std::pow(fan_in_, merges_) < segments) ++fan_in_;
  HP_DCHECK(fan_in_ <= kMostRuns);
}

template <typename Value>
int64_t MergeSort<Value>::copy_bytes() const {
  return RoundUp(length_, kCacheLineBytes) *
         (kBytes<Value> + (keeps_positions_ ? kBytes<int64_t> : 0));
}

// The last pass writes elsewhere, and the others alternate between two copies of the row.
template <typename Value>
int64_t MergeSort<Value>::workspace_bytes() const {
  return std::min(merges_, 2) * copy_bytes();
}

template <typename Value>
simd::Sorted<Value> MergeSort<Value>::RunsAfter(int pass, std::byte* workspace,
                                                int64_t column) const {
  HP_DCHECK(pass < merges_);
  auto* values = reinterpret_cast<Value*>(workspace + pass % 2 * copy_bytes());
  auto* positions = reinterpret_cast<int64_t*>(values + RoundUp(length_, kCacheLineBytes));
  return {values + column, keeps_positions_ ? positions + column : nullptr};
}

template <typename Value>
absl::Status MergeSort<Value>::Merge(int pass, std::byte* workspace, int64_t column, int64_t count,
                                     simd::Sorted<Value> merged) const {
  int64_t run_length = segment_length_;
  for (int done = 1; done < pass; ++done) run_length *= fan_in_;
  const int64_t skipped = column % (run_length * fan_in_);
  RunIndices begins = {};
  RunIndices ends = {};
  int runs = 0;
  for (int64_t start = column - skipped; start < length_ && runs < fan_in_; ++runs) {
    begins[runs] = start;
    ends[runs] = start = std::min(start + run_length, length_);
  }
  const simd::Sorted<Value> source = RunsAfter(pass - 1, workspace, 0);
  begins = CutSearch(source.values, runs, skipped, begins, ends).Run();
  ends = CutSearch(source.values, runs, count, begins, ends).Run();

  const auto join_pieces = [&](const auto* from, auto* to) {
    for (int run = 0; run < runs; ++run) {
      to = std::copy(from + begins[run], from + ends[run], to);
    }
  };
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(int64_t* joined, scratch.Get<int64_t>(count));
  auto* values = reinterpret_cast<Value*>(joined);
  join_pieces(source.values, values);
  HP_RETURN_IF_ERROR(SortInCache(values, 1, count, 0, merged));
  if (merged.positions == nullptr) return absl::OkStatus();
  join_pieces(source.positions, joined);
  for (int64_t i = 0; i < count; ++i) merged.positions[i] = joined[merged.positions[i]];
  return absl::OkStatus();
}

template absl::Status SortInCache(const float*, int64_t, int64_t, int64_t, simd::Sorted<float>);
template absl::Status SortInCache(const int32_t*, int64_t, int64_t, int64_t, simd::Sorted<int32_t>);
template absl::Status SortInCache(const int64_t*, int64_t, int64_t, int64_t, simd::Sorted<int64_t>);
template class MergeSort<float>;
template class MergeSort<int32_t>;
template class MergeSort<int64_t>;

}  // namespace halfpipe::cpu
