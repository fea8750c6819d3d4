#include "kernels/simd/rank/select.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "kernels/simd/rank/sort.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/select.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Scores are marked with one bit each, in words of this many.
constexpr int64_t kWord = 64;

// How many scores, in whole words, are below `bound` from the start. In a search nearly all are.
template <typename Score>
HWY_INLINE int64_t SkipBelow(const Score* scores, int64_t count, Score bound) {
  const hn::ScalableTag<Score> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  int64_t start = 0;
  for (; start + kWord <= count; start += kWord) {
    auto below = hn::Lt(hn::LoadU(d, scores + start), hn::Set(d, bound));
    HWY_UNROLL(8)
    for (int64_t i = kLanes; i < kWord; i += kLanes) {
      below = hn::And(below, hn::Lt(hn::LoadU(d, scores + start + i), hn::Set(d, bound)));
    }
    if (!hn::AllTrue(d, below)) break;
  }
  return start;
}

// Marks those of up to a word's scores that are NaN or at least `bound`.
template <typename Score>
HWY_INLINE uint64_t MarkWord(const Score* scores, int64_t count, Score bound) {
  const hn::ScalableTag<Score> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  uint64_t below = 0;
  int64_t i = 0;
  HWY_UNROLL(8)
  for (; i + kLanes <= count; i += kLanes) {
    uint64_t bits = 0;
    hn::StoreMaskBits(d, hn::Lt(hn::LoadU(d, scores + i), hn::Set(d, bound)),
                      reinterpret_cast<uint8_t*>(&bits));
    below |= bits << i;
  }
  for (i = count - count % kLanes; i < count; ++i) below |= uint64_t{scores[i] < bound} << i;
  return below ^ (~uint64_t{0} >> (kWord - count));
}

// Returns how many it marked.
template <typename Score>
int64_t Mark(const Score* scores, int64_t count, Score bound, uint64_t* words) {
  int64_t marked = 0;
  for (; count >= kWord; count -= kWord, scores += kWord) {
    marked += std::popcount(*words++ = MarkWord(scores, kWord, bound));
  }
  return count == 0 ? marked : marked + std::popcount(*words = MarkWord(scores, count, bound));
}

// For a small k, the scores are dealt into this many groups. The k-th highest of the groups' maxima
// is then a bound that k scores reach, and usually few more.
constexpr int64_t kMostGroups = 256;
constexpr int64_t GroupsFor(int64_t k) { return k <= 8 ? 16 : RoundUp(2 * k, kWord); }

// Deals the scores in rotation, so that sorted ones give a close bound too. With a NaN in it, a
// group's maximum may be any of its scores, which only lowers the bound.
template <typename Score>
void FindMaxima(const Score* scores, int64_t count, int64_t groups, Score* maxima) {
  const hn::ScalableTag<Score> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  for (int64_t group = 0; group < groups; group += kLanes) {
    auto highest = hn::LoadU(d, scores + group);
    int64_t i = group + groups;
    for (; i + groups + kLanes <= count; i += 2 * groups) {
      highest =
          hn::Max(highest, hn::Max(hn::LoadU(d, scores + i), hn::LoadU(d, scores + i + groups)));
    }
    if (i + kLanes <= count) highest = hn::Max(highest, hn::LoadU(d, scores + i));
    hn::StoreU(highest, d, maxima + group);
  }
}

// Loops run in parts of this many elements, since GCC vectorizes only those of a known length.
constexpr int64_t kPart = 16;

template <class Format>
struct Select {
  using Score = typename Format::Score;
  using Key = typename Format::Key;
  using Pruned = typename SelectKernels<Format>::Pruned;

  // The lowest score that can precede `floor`, in `first_column` or later.
  static Score BoundOf(Key floor, int64_t first_column) {
    const uint64_t order = Format::OrderOf(floor);
    const bool loses_ties = Format::ColumnOf(floor) < first_column && order > 0;
    const Score bound = Format::ScoreOf(Format::Join(loses_ties ? order - 1 : order, 0));
    // No number compares below NaN, though all rank below it, so infinity stands in for that.
    if constexpr (Format::kIsFloat) return std::isnan(bound) ? INFINITY : bound;
    return bound;
  }

  // A score that at least k of these reach.
  static Score BoundOfBest(const Score* scores, int64_t count, int64_t k) {
    const int64_t groups = GroupsFor(k);
    HWY_ALIGN std::array<Score, kMostGroups> maxima;
    HWY_ALIGN std::array<Key, kMostGroups> keys;
    FindMaxima(scores, count, groups, maxima.data());
    for (int64_t i = 0; i < groups; i += kPart) EncodeAll<kPart>(&maxima[i], i, &keys[i]);
    SortKeys(keys.data(), groups);
    return BoundOf(keys[k - 1], 0);
  }

  static int64_t Filter(const Score* scores, int64_t count, int64_t first_column, Key floor,
                        int64_t k, Key* keys) {
    const Score bound = BoundOf(floor, first_column);
    const int64_t skipped = SkipBelow(scores, count, bound);
    if (skipped == count) return 0;
    return FilterByMarks(scores + skipped, count - skipped, first_column + skipped, bound, k, keys);
  }

  static HWY_NOINLINE int64_t FilterByMarks(const Score* scores, int64_t count,
                                            int64_t first_column, Score bound, int64_t k,
                                            Key* keys) {
    const bool can_bound = GroupsFor(k) <= std::min(kMostGroups, count / 4);
    std::array<uint64_t, kMostFiltered / kWord> words;
    // Without a floor every score would be marked, so it takes no pass to find that out.
    const int64_t marked = can_bound && bound == kLowestScore<Score>
                               ? count
                               : Mark(scores, count, bound, words.data());
    if (marked == 0) return 0;
    bool has_many_ties = false;
    if (can_bound && marked > GroupsFor(k)) {
      bound = std::max(bound, BoundOfBest(scores, count, k));
      has_many_ties = Mark(scores, count, bound, words.data()) > GroupsFor(k) + kWord;
    }
    int64_t written = 0;
    for (int64_t start = 0; start < count; start += kWord) {
      if (has_many_ties && written >= k) {  // from here on, a score that only ties loses
        has_many_ties = false;
        Mark(scores + start, count - start, BoundOf(Format::KeyOf(bound, 0), 1),
             &words[start / kWord]);
      }
      written += Encode(words[start / kWord], scores + start, first_column + start, keys + written);
    }
    return written;
  }

  // Writes the keys of the scores that `word` marks, and returns how many.
  static HWY_INLINE int64_t Encode(uint64_t word, const Score* HWY_RESTRICT scores,
                                   int64_t first_column, Key* HWY_RESTRICT keys) {
    if (word == ~uint64_t{0}) {
      EncodeAll<kWord>(scores, first_column, keys);
      return kWord;
    }
    int64_t written = 0;
    for (; word != 0; word &= word - 1) {
      const int64_t i = std::countr_zero(word);
      keys[written++] = Format::KeyOf(scores[i], first_column + i);
    }
    return written;
  }

  template <int64_t kCount>
  static HWY_INLINE void EncodeAll(const Score* HWY_RESTRICT scores, int64_t first_column,
                                   Key* HWY_RESTRICT keys) {
    for (int64_t i = 0; i < kCount; ++i) keys[i] = Format::KeyOf(scores[i], first_column + i);
  }

  // The pivot is the lowest key of a sample that keeps k. If that keeps too many, sorting decides.
  static Pruned Prune(Key* keys, int64_t count, int64_t k) {
    constexpr int64_t kSamples = RoomToSort(1);
    if (count > 2 * kSamples) {
      HWY_ALIGN std::array<Key, kSamples> samples;
      for (int64_t i = 0; i < kSamples; ++i) samples[i] = keys[i * count / kSamples];
      SortKeys(samples.data(), kSamples);
      const auto keeps_too_few = [&](Key pivot) { return CountUpTo(keys, count, pivot) < k; };
      if (const auto pivot = std::ranges::partition_point(samples, keeps_too_few);
          pivot != samples.end()) {
        count = KeepUpTo(keys, count, *pivot);
        if (count <= MostKept(k)) return {count, *pivot};
      }
    }
    SortKeys(keys, count);
    return {k, keys[k - 1]};
  }

  static int64_t CountUpTo(const Key* keys, int64_t count, Key pivot) {
    int64_t above = 0;
    int64_t i = 0;
    if constexpr (std::is_same_v<Key, NarrowKey>) {
      const hn::ScalableTag<int64_t> d;
      constexpr int64_t kLanes = hn::MaxLanes(d);
      HWY_UNROLL(4)
      for (; i + kLanes <= count; i += kLanes) {
        const auto next = hn::LoadU(d, reinterpret_cast<const int64_t*>(keys + i));
        above += hn::CountTrue(d, hn::Gt(next, hn::Set(d, pivot)));
      }
    }
    for (; i < count; ++i) above += keys[i] > pivot ? 1 : 0;
    return count - above;
  }

  // Unlike std::remove_if, it has no branch to mispredict.
  static int64_t KeepUpTo(Key* keys, int64_t count, Key pivot) {
    int64_t kept = 0;
    HWY_UNROLL(4)
    for (int64_t i = 0; i < count; ++i) {
      const Key key = keys[kept] = keys[i];
      kept += key <= pivot ? 1 : 0;
    }
    return kept;
  }

  template <int64_t kCount = kPart>
  static void Decode(const Key* HWY_RESTRICT keys, int64_t count, Score* HWY_RESTRICT scores,
                     int64_t* HWY_RESTRICT columns) {
    for (; count >= kCount; count -= kCount, keys += kCount, scores += kCount, columns += kCount) {
      for (int64_t i = 0; i < kCount; ++i) {
        scores[i] = Format::ScoreOf(keys[i]);
        columns[i] = Format::ColumnOf(keys[i]);
      }
    }
    if (count > 0) Decode<1>(keys, count, scores, columns);
  }

  static constexpr SelectKernels<Format> kKernels = {Filter, Prune, Decode<>};
};

using FloatTag = hn::ScalableTag<float>;
constexpr int64_t kFloatLanes = hn::MaxLanes(FloatTag());

// For at least a vector of scores. With a NaN among them it may be any.
HWY_INLINE float HighestOf(const float* scores, int64_t count) {
  const FloatTag d;
  const int64_t last = count - kFloatLanes;
  auto highest = hn::LoadU(d, scores + last);
  int64_t i = 0;
  for (; i + 3 * kFloatLanes <= last; i += 4 * kFloatLanes) {
    const float* const next = scores + i;
    const auto low = hn::Max(hn::LoadU(d, next), hn::LoadU(d, next + kFloatLanes));
    const auto high =
        hn::Max(hn::LoadU(d, next + 2 * kFloatLanes), hn::LoadU(d, next + 3 * kFloatLanes));
    highest = hn::Max(highest, hn::Max(low, high));
  }
  for (; i < last; i += kFloatLanes) highest = hn::Max(highest, hn::LoadU(d, scores + i));
  return hn::GetLane(hn::MaxOfLanes(d, highest));
}

// The first NaN, or else the first score that is HighestOf() them.
HWY_INLINE int64_t BestColumnOf(const float* scores, int64_t count, float highest) {
  // From the last word back, and with no branch, since the best may be in any.
  int64_t first = 0;
  int64_t marked = 0;
  const auto note = [&](int64_t start, uint64_t word) {
    marked += std::popcount(word);
    first ^= (first ^ (start + __builtin_ctzll(word | uint64_t{1} << 63))) &
             -static_cast<int64_t>(word != 0);
  };
  int64_t start = count / kWord * kWord;
  if (start < count) note(start, MarkWord(scores + start, count - start, highest));
  while ((start -= kWord) >= 0) note(start, MarkWord(scores + start, kWord, highest));
  if (marked == 1) return first;
  for (int64_t i = first; i < count; i += kFloatLanes) {
    const int64_t at = std::min(i, count - kFloatLanes);
    const auto next = hn::LoadU(FloatTag(), scores + at);
    const intptr_t lane = hn::FindFirstTrue(FloatTag(), hn::Not(hn::Eq(next, next)));
    if (lane >= 0) return at + lane;
  }
  return first;
}

void BestKeys(const float* scores, int64_t pitch, int64_t rows, int64_t count, int64_t first_column,
              NarrowKey* keys) {
  if (count < kFloatLanes) {
    for (int64_t row = 0; row < rows; ++row, scores += pitch) {
      keys[row] = FloatKeys::Last();
      for (int64_t i = 0; i < count; ++i) {
        keys[row] = std::min(keys[row], FloatKeys::KeyOf(scores[i], first_column + i));
      }
    }
    return;
  }
  // A row is one long chain of dependent operations, so several go through each part of it
  // together.
  for (int64_t row = 0; row < rows; row += kPart, scores += kPart * pitch) {
    const int64_t part = std::min(kPart, rows - row);
    std::array<float, kPart> highest;
    std::array<int64_t, kPart> columns;
    for (int64_t i = 0; i < part; ++i) highest[i] = HighestOf(scores + i * pitch, count);
    for (int64_t i = 0; i < part; ++i) {
      columns[i] = BestColumnOf(scores + i * pitch, count, highest[i]);
    }
    for (int64_t i = 0; i < part; ++i) {
      keys[row + i] = FloatKeys::KeyOf(scores[i * pitch + columns[i]], first_column + columns[i]);
    }
  }
}

auto AllSelectKernels() {
  return std::tuple(Select<FloatKeys>::kKernels, Select<WideFloatKeys>::kKernels,
                    Select<IntegerKeys>::kKernels);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(AllSelectKernels);
HWY_EXPORT(BestKeys);

void FindBestKeys(const float* scores, int64_t pitch, int64_t rows, int64_t count,
                  int64_t first_column, FloatKeys::Key* keys) {
  HWY_DYNAMIC_DISPATCH(BestKeys)(scores, pitch, rows, count, first_column, keys);
}

template <class Format>
SelectKernels<Format> FindSelectKernels() {
  return std::get<SelectKernels<Format>>(HWY_DYNAMIC_DISPATCH(AllSelectKernels)());
}

template SelectKernels<FloatKeys> FindSelectKernels();
template SelectKernels<WideFloatKeys> FindSelectKernels();
template SelectKernels<IntegerKeys> FindSelectKernels();

}  // namespace halfpipe::simd
#endif
