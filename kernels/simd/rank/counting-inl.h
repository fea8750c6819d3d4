// Counting sorts, whose time for an element does not grow with the length of its row.
#if defined(HALFPIPE_SIMD_RANK_COUNTING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_RANK_COUNTING_INL_H_
#undef HALFPIPE_SIMD_RANK_COUNTING_INL_H_
#else
#define HALFPIPE_SIMD_RANK_COUNTING_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "hwy/highway.h"
#include "kernels/simd/rank/keys.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename Value>
HWY_INLINE void Fill(Value* values, int begin, int end, Value value) {
  for (int i = begin; i < end; ++i) values[i] = value;
}

inline constexpr int kMostCountedBits = 11;

// A histogram of codes, which are integers of up to kMostCountedBits. Each quarter of the array has
// its own counters, so that equal neighbours do not wait for each other's increments.
class CodeCounts {
 public:
  CodeCounts(const SmallKey* codes, int count, int range) : codes_(codes), count_(count) {
    std::fill_n(counters_.begin(), range + 1, std::array<int, kParts>{});
    ForEachCounter([](int& counter, int /*index*/) { ++counter; });
    for (int code = 0, start = 0; code <= range; ++code) {
      for (int& counter : counters_[code]) start += std::exchange(counter, start);
    }
  }

  // How many codes are lower.
  int StartOf(int code) const { return counters_[code][0]; }

  // Writes the indices in the order of their codes, counted from `first`. That uses up the counts.
  void WritePositions(int64_t first, int64_t* positions) {
    ForEachCounter([=](int& counter, int index) { positions[counter++] = first + index; });
  }

 private:
  static constexpr int kParts = 4;

  template <typename Visit>
  HWY_INLINE void ForEachCounter(Visit visit) {
    const SmallKey* codes = codes_;
    const int length = count_ / kParts;
    for (int i = 0; i < length; ++i) {
      HWY_UNROLL(4)
      for (int part = 0; part < kParts; ++part) {
        visit(counters_[codes[part * length + i]][part], part * length + i);
      }
    }
    for (int i = kParts * length; i < count_; ++i) visit(counters_[codes[i]][kParts - 1], i);
  }

  const SmallKey* const codes_;
  const int count_;
  std::array<std::array<int, kParts>, (1 << kMostCountedBits) + 1> counters_;
};

// The distinct values of an array that has so few that vectors can compare each with all elements.
template <typename Value>
class FewValues {
 public:
  // Returns false if there are too many, if a sample misses one, or if there is a NaN.
  bool Find(const Value* values, int count) {
    constexpr int kSamples = 128;
    // An odd step does not fall in with the usual periods of data.
    for (int i = 0; i < count; i += (count / kSamples) | 1) {
      if (std::find(known_.begin(), known_.begin() + size_, values[i]) < known_.begin() + size_)
        continue;
      if (size_ == kMostValues || std::isnan(values[i])) return false;
      known_[size_++] = values[i];
    }
    std::sort(known_.begin(), known_.begin() + size_);
    for (int first = 0; first < count; first += kCached) {
      const int end = std::min(first + kCached, count);
      int found = 0;
      for (int code = 0; code < size_; ++code) {
        const int copies = CountOf(known_[code], values, first, end);
        copies_[code] += copies;
        found += copies;
      }
      if (found < end - first) return false;
    }
    return true;
  }

  int size() const { return size_; }

  void WriteSorted(Value* sorted) const {
    for (int code = 0, start = 0; code < size_; start += copies_[code++]) {
      Fill(sorted, start, start + copies_[code], known_[code]);
    }
  }

  // A value's code is the number of distinct ones below it.
  void Encode(const Value* values, int count, SmallKey* codes) const {
    for (int first = 0; first < count; first += kCached) {
      const int end = std::min(first + kCached, count);
      Fill<SmallKey>(codes, first, end, 0);
      for (int code = 1; code < size_; ++code) {
        const Value known = known_[code];
        for (int i = first; i < end; ++i) codes[i] += values[i] >= known ? 1 : 0;
      }
    }
  }

 private:
  static constexpr int kMostValues = 16;
  // The elements that stay in L1 while they are compared with each value in turn.
  static constexpr int kCached = 2048;

  static HWY_INLINE int CountOf(Value known, const Value* values, int begin, int end) {
    const hn::ScalableTag<Value> d;
    constexpr int kLanes = hn::MaxLanes(d);
    size_t copies = 0;
    int i = begin;
    HWY_UNROLL(4)
    for (; i + kLanes <= end; i += kLanes) {
      copies += hn::CountTrue(d, hn::Eq(hn::LoadU(d, values + i), hn::Set(d, known)));
    }
    return static_cast<int>(copies + std::count(values + i, values + end, known));
  }

  std::array<Value, kMostValues> known_;
  std::array<int, kMostValues> copies_ = {};
  int size_ = 0;
};

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
