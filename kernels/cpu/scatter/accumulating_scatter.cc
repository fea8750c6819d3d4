// Histograms, and other sums into narrow rows. Each element of the table has an accumulator, which
// takes its updates in order and is added to the table at the end.
//
// Where the sums are exact their order is free, so several tiles each add a part of the updates to
// a set of accumulators of their own. That holds for integers, and for up to 2^29 equal floats,
// whose sum fits the 53 bits of an f64.
#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <string>
#include <type_traits>

#include "kernels/cpu/scatter/algorithms.h"

namespace halfpipe::cpu {
namespace {

template <typename Value, typename Sum>
class AccumulatingScatter final : public Kernel {
 public:
  explicit AccumulatingScatter(const ScatterOperands& operands)
      : operands_(operands),
        elements_(operands.height() * operands.width()),
        set_pitch_(RoundUp(elements_, 2 * kCacheLineBytes / kBytes<Sum>)),
        sets_(!kIsFloat || (operands.updates_are_equal() && operands.count() <= 1 << 29)
                  ? AccumulatorSetsFor(operands)
                  : 1),
        is_sparse_(operands.count() < operands.height() / 16),
        parts_(PartsOf(operands, sets_)),
        rounds_{is_sparse_ ? parts_.size() : 1, DivideUp(parts_.size(), sets_),
                is_sparse_ ? parts_.size() : 1} {}

  Needs needs() const override {
    constexpr double kSecondsPerAccumulator = 1.5e-9;
    const double visit = operands_.SecondsToVisit(row_bytes());
    const double sweep = kSecondsPerAccumulator * static_cast<double>(sets_ * elements_);
    return {.passes = static_cast<int>(rounds_[kClear] + rounds_[kAdd] + rounds_[kFinish]),
            .workspace_row_bytes = sets_ * set_pitch_ * kBytes<Sum>,
            .seconds = is_sparse_ ? 3 * visit : visit + sweep};
  }
  std::string algorithm() const override { return "accumulators"; }
  int64_t footprint_bytes() const override { return kBytes<AccumulatingScatter>; }

  int64_t TileCount(const Share& share, int pass) const override {
    const auto [phase, round] = PhaseRoundOf(rounds_, pass);
    if (phase != kAdd && !is_sparse_) return Stretches().size();
    if (sets_ > 1) return std::min(sets_, parts_.size() - round * sets_);
    return operands_.OwnerCount(share, row_bytes());
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    const auto [phase, round] = PhaseRoundOf(rounds_, pass);
    auto* const sums = reinterpret_cast<Sum*>(share.workspace);
    if (phase != kAdd && !is_sparse_) {
      const Rect stretch = Stretches()[tile];
      if (phase == kClear) {
        for (int64_t set = 0; set < sets_; ++set) {
          std::fill_n(sums + set * set_pitch_ + stretch.column, stretch.columns, kZero);
        }
      } else {
        Finish(operands_.Table(share), sums, stretch.column, stretch.columns);
      }
      return absl::OkStatus();
    }
    if (sets_ > 1) {
      return Add(share, parts_[round * sets_ + tile], operands_.RowsOf(0, 1),
                 sums + tile * set_pitch_);
    }
    const OwnedRows owned = operands_.RowsOf(tile, TileCount(share, pass));
    if (phase == kAdd) return Add(share, parts_[round], owned, sums);
    // With few ids, only their rows are cleared and finished. A repeated id then adds zeros.
    const int64_t width = operands_.width();
    std::byte* const table = phase == kFinish ? operands_.Table(share) : nullptr;
    return operands_.ForEachId(share, parts_[round], owned, [&](int64_t row, int64_t /*position*/) {
      if (table != nullptr) operands_.AddToTable(table, row * width, sums + row * width, width);
      for (int64_t i = 0; i < width; ++i) sums[row * width + i] = kZero;
    });
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<Value, float>;
  // For floats this is -0, since adding +0 would change the sign of a -0.
  static constexpr Sum kZero = -Sum{0};
  enum Phase : uint8_t { kClear, kAdd, kFinish };

  // Every round has a part for each set.
  static Grid PartsOf(const ScatterOperands& operands, int64_t sets) {
    Grid parts = operands.Rounds(operands.width());
    parts.cell_rows = DivideUp(operands.count(), RoundUp(parts.size(), sets));
    return parts;
  }

  int64_t row_bytes() const { return operands_.width() * kBytes<Sum>; }
  Grid Stretches() const { return {{0, 1, 0, elements_}, 1, (64 << 10) / sets_}; }

  absl::Status Add(const Share& share, const Rect& part, OwnedRows owned, Sum* sums) const {
    const auto add = [sums](int64_t first, const std::byte* update, auto columns) {
      const auto* values = reinterpret_cast<const Value*>(update);
      for (int64_t i = 0; i < columns; ++i) sums[first + i] += values[i];
    };
    return operands_.ForEachUpdate(share, part, owned, kIsFloat ? DType::kF32 : DType::kI64, add);
  }

  void Finish(std::byte* table, Sum* sums, int64_t first, int64_t count) const {
    for (int64_t set = 1; set < sets_; ++set) {
      const Sum* const other = sums + set * set_pitch_;
      for (int64_t i = first; i < first + count; ++i) sums[i] += other[i];
    }
    operands_.AddToTable(table, first, sums + first, count);
  }

  const ScatterOperands& operands_;
  const int64_t elements_;
  const int64_t set_pitch_;
  const int64_t sets_;
  const bool is_sparse_;
  const Grid parts_;  // of the updates
  const std::array<int64_t, 3> rounds_;
};

}  // namespace

int64_t AccumulatorSetsFor(const ScatterOperands& operands) {
  constexpr int64_t kMostSets = 8;
  constexpr int64_t kLeastIdsPerSet = 16 << 10;
  constexpr int64_t kLeastIdsPerAccumulator = 4;
  const int64_t ids_per_set =
      std::max(kLeastIdsPerSet, kLeastIdsPerAccumulator * operands.height());
  // A power of two divides evenly among the usual numbers of cores.
  return static_cast<int64_t>(std::bit_floor(
      static_cast<uint64_t>(std::clamp<int64_t>(operands.count() / ids_per_set, 1, kMostSets))));
}

std::unique_ptr<Kernel> MakeAccumulatingScatter(const ScatterOperands& operands) {
  if (IsFloat(operands.dtype())) {
    return std::make_unique<AccumulatingScatter<float, double>>(operands);
  }
  return std::make_unique<AccumulatingScatter<uint64_t, uint64_t>>(operands);
}

}  // namespace halfpipe::cpu
