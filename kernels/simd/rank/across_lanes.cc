#include "kernels/simd/rank/across_lanes.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <tuple>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/rank/across_lanes.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/rank/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The lanes in which `a` ranks above `b`, ties aside.
template <class V>
HWY_INLINE auto Beats(V a, V b) {
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    return hn::AndNot(hn::Le(a, b), hn::Eq(b, b));
  } else {
    return hn::Gt(a, b);
  }
}

template <typename Score>
struct AcrossLanes {
  using Column = typename AcrossLanesKernels<Score>::Column;
  using ScoreTag = hn::ScalableTag<Score>;
  using ColumnTag = hn::ScalableTag<Column>;

  static constexpr int64_t kLanes = hn::MaxLanes(ScoreTag());
  static constexpr int64_t kSubvector = Transposer<Score>::kSubvector;

  // A vector's worth of rows, transposed: element [i][lane] is from column or rank i.
  template <typename T>
  using Group = std::array<std::array<T, kLanes>, kLongestShortRow>;

  // Takes the first of `count` rows.
  static HWY_INLINE void Transpose(const Score* rows, int64_t count, int64_t length,
                                   Group<Score>& group) {
    // A row that is shorter than a subvector is read with the start of the next ones.
    if constexpr (kLanes >= kSubvector) {
      if (count >= kLanes + (length < kSubvector ? kSubvector : 0)) {
        const int64_t last = std::max<int64_t>(length - kSubvector, 0);
        for (int64_t i = 0; i < last; i += kSubvector) {
          Transposer<Score>::FromRows(rows + i, length, group[i].data());
        }
        return Transposer<Score>::FromRows(rows + last, length, group[last].data());
      }
    }
    for (int64_t column = 0; column < length; ++column) {
      group[column] = {};
      for (int64_t lane = 0; lane < std::min(count, kLanes); ++lane) {
        group[column][lane] = rows[lane * length + column];
      }
    }
  }

  // Moves the best score to rank 0.
  static HWY_INLINE void FindBest(int64_t length, Group<Score>& scores, Group<Column>& columns) {
    const ScoreTag d;
    const ColumnTag di;
    auto best = hn::Load(d, scores[0].data());
    auto best_column = hn::Zero(di);
    auto column = best_column;
    for (int64_t i = 1; i < length; ++i) {
      column += hn::Set(di, 1);
      const auto next = hn::Load(d, scores[i].data());
      const auto wins = Beats(next, best);
      best = hn::IfThenElse(wins, next, best);
      best_column = hn::IfThenElse(hn::RebindMask(di, wins), column, best_column);
    }
    hn::Store(best, d, scores[0].data());
    hn::Store(best_column, di, columns[0].data());
  }

  // An insertion sort without branches: each column passes by all the ranks, and pushes down the
  // entries that it beats.
  static HWY_INLINE void SortBest(int64_t length, int64_t k, Group<Score>& scores,
                                  Group<Column>& columns) {
    const ScoreTag d;
    const ColumnTag di;
    for (int64_t i = 0; i < length; ++i) {
      const auto next = hn::Load(d, scores[i].data());
      auto carried = next;
      auto carried_column = hn::Set(di, i);
      const int64_t ranks = std::min(i, k);
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const auto held = hn::Load(d, scores[rank].data());
        const auto held_column = hn::Load(di, columns[rank].data());
        const auto wins = Beats(next, held);
        const auto column_wins = hn::RebindMask(di, wins);
        hn::Store(hn::IfThenElse(wins, carried, held), d, scores[rank].data());
        hn::Store(hn::IfThenElse(column_wins, carried_column, held_column), di,
                  columns[rank].data());
        carried = hn::IfThenElse(wins, held, carried);
        carried_column = hn::IfThenElse(column_wins, held_column, carried_column);
      }
      hn::Store(carried, d, scores[ranks].data());
      hn::Store(carried_column, di, columns[ranks].data());
    }
  }

  static void RankShortRows(const Score* scores, int64_t rows, int64_t length, int64_t k,
                            Score* HWY_RESTRICT best, int64_t* HWY_RESTRICT columns) {
    HWY_ALIGN Group<Score> ranked;
    HWY_ALIGN Group<Column> ranked_columns;
    for (int64_t row = 0; row < rows; row += kLanes) {
      Transpose(scores + row * length, rows - row, length, ranked);
      if (k == 1 && rows - row >= kLanes) {
        FindBest(length, ranked, ranked_columns);
        for (int64_t lane = 0; lane < kLanes; ++lane) best[row + lane] = ranked[0][lane];
        for (int64_t lane = 0; lane < kLanes; ++lane) columns[row + lane] = ranked_columns[0][lane];
        continue;
      }
      SortBest(length, k, ranked, ranked_columns);
      for (int64_t lane = 0; lane < std::min(rows - row, kLanes); ++lane) {
        for (int64_t rank = 0; rank < k; ++rank) {
          best[(row + lane) * k + rank] = ranked[rank][lane];
          columns[(row + lane) * k + rank] = ranked_columns[rank][lane];
        }
      }
    }
  }

  template <int64_t kWidth = kLanes>
  static void KeepBest(const Score* scores, int64_t rows, Column column, Score* best,
                       Column* columns) {
    const hn::CappedTag<Score, kWidth> d;
    const hn::CappedTag<Column, kWidth> di;
    int64_t i = 0;
    for (; i + kWidth <= rows; i += kWidth) {
      const auto next = hn::LoadU(d, scores + i);
      const auto held = hn::LoadU(d, best + i);
      const auto wins = Beats(next, held);
      hn::StoreU(hn::IfThenElse(wins, next, held), d, best + i);
      hn::StoreU(
          hn::IfThenElse(hn::RebindMask(di, wins), hn::Set(di, column), hn::LoadU(di, columns + i)),
          di, columns + i);
    }
    if (i < rows) KeepBest<1>(scores + i, rows - i, column, best + i, columns + i);
  }

  static constexpr AcrossLanesKernels<Score> kKernels = {RankShortRows, KeepBest<>};
};

auto AllAcrossLanesKernels() {
  return std::tuple(AcrossLanes<float>::kKernels, AcrossLanes<int64_t>::kKernels);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(AllAcrossLanesKernels);

template <typename Score>
AcrossLanesKernels<Score> FindAcrossLanesKernels() {
  return std::get<AcrossLanesKernels<Score>>(HWY_DYNAMIC_DISPATCH(AllAcrossLanesKernels)());
}

template AcrossLanesKernels<float> FindAcrossLanesKernels();
template AcrossLanesKernels<int64_t> FindAcrossLanesKernels();

}  // namespace halfpipe::simd
#endif
