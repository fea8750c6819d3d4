// Running sums and products. A row is cut by position into groups, runs of groups, and segments,
// and the total at an element is
//
//   earlier segments + (earlier runs + (earlier groups + the group's elements up to this one))
//
// Each term is summed in order. So the bits do not depend on how many threads share the row. And
// what a level carries on is exactly the last total before it, so a sum never falls at a number
// that is not negative, nor changes at a zero.
#pragma once

#include "kernels/cuda/kernel/lanes.h"
#include "kernels/cuda/kernel/scan/abi.h"

namespace halfpipe::kernel {

// A running total for each operation that can scan, under the operation's name. `a + b` joins two.
namespace totals {

struct Add {
  // Adding -0 changes nothing, not even a -0.
  static HP_DEVICE Add Identity() { return {-0.0}; }
  static HP_DEVICE Add Of(float element) { return {element}; }
  HP_DEVICE Add operator+(Add later) const { return {sum + later.sum}; }
  HP_DEVICE float lane() const { return static_cast<float>(sum); }

  double sum;
};

// It stands for significand * kUnit^scale. A part of a row may have a product beyond f64's range
// though no prefix has, and that must not turn a prefix's 0 into NaN.
struct Multiply {
  static constexpr double kUnit = 0x1p500;

  static HP_DEVICE Multiply Identity() { return {1, 0}; }
  static HP_DEVICE Multiply Of(float element) { return {element, 0}; }
  HP_DEVICE Multiply operator+(Multiply later) const {
    const double product = significand * later.significand;
    const int excess = fabs(product) > kUnit ? 1 : fabs(product) < 1 / kUnit ? -1 : 0;
    return {product * Power(-excess), scale + later.scale + excess};
  }
  // From a scale of 2 on, either way, any significand is out of f32's range.
  HP_DEVICE float lane() const {
    return static_cast<float>(significand * Power(scale) * Power(scale / 2));
  }

  double significand;
  Word scale;

 private:
  static HP_DEVICE double Power(Word sign) { return sign > 0 ? kUnit : sign < 0 ? 1 / kUnit : 1; }
};

template <Word (*kBody)(Word, Word), Word kIdentity>
struct Exact {
  static HP_DEVICE Exact Identity() { return {kIdentity}; }
  static HP_DEVICE Exact Of(Word element) { return {element}; }
  HP_DEVICE Exact operator+(Exact later) const { return {kBody(value, later.value)}; }
  HP_DEVICE Word lane() const { return value; }

  Word value;
};
using IntAdd = Exact<bodies::IntAdd, 0>;
using IntMultiply = Exact<bodies::IntMultiply, 1>;

}  // namespace totals

// Adds the values of `count` threads, which are `spacing` apart from thread `first` on, to `chain`
// in order. Returns what it was before the one numbered `own`. The whole block must call this.
template <typename Total>
HP_DEVICE Total Chain(Total& chain, Total value, int first, int spacing, int count, int own) {
  Total before = chain;
  if (count == 1) {
    chain = chain + value;
    return before;
  }
  HP_SHARED Total of_thread[kBlockThreads];
  of_thread[ThreadInBlock()] = value;
  SyncBlock();
  HP_NO_UNROLL
  for (int i = 0; i < count; i += 2) {
    const Total middle = chain + of_thread[first + i * spacing];
    if (i == (own & ~1)) before = own == i ? chain : middle;
    chain = middle + of_thread[first + (i + 1) * spacing];
  }
  SyncBlock();
  return before;
}

// A team of threads goes along its row in steps, in which each member has one group.
template <typename Total, typename Element, typename Result, int kRank>
HP_DEVICE void Scan(const ScanArguments& arguments) {
  static_assert(sizeof(Total) <= kScanTotalBytes && kRank <= kMostScanAxes);
  const int team = 1 << arguments.team_shift;
  const int rows_shift = kBlockShift - arguments.team_shift;
  const bool across = arguments.across_rows != 0;
  const int member = across ? ThreadInBlock() >> rows_shift : ThreadInBlock() & (team - 1);
  const int spacing = across ? 1 << rows_shift : 1;  // in threads, between members
  const int leader = ThreadInBlock() - member * spacing;
  const int part = static_cast<unsigned>(BlockInGrid()) / arguments.row_blocks;
  const int row = ((static_cast<int>(BlockInGrid()) - part * arguments.row_blocks) << rows_shift) +
                  (across ? leader : leader >> arguments.team_shift);
  const bool has_row = row < arguments.rows;
  const auto total_at = [&](Word array, int index) -> Total& {
    return Global<Total>(array + (Word{index} * arguments.rows + row) * Word{sizeof(Total)});
  };

  Total segments = Total::Identity();
  if (has_row && arguments.only_totals == 0) {
    if (arguments.carry_in != 0) segments = total_at(arguments.carry_in, 0);
    for (int i = 0; i < part; ++i) segments = segments + total_at(arguments.segment_totals, i);
  }
  Total runs = Total::Identity();
  Total groups = Total::Identity();

  Spot<kRank, kGroup> at;
  at.template Place<0, kRank - 1>(arguments.sizes, row);
  const int length = static_cast<int>(arguments.sizes[kRank - 1]);
  const int end = min((part + 1) * arguments.span, length);
  HP_NO_UNROLL
  for (int step = part * arguments.span; step < end;) {
    at.index[kRank - 1] = step + member * kGroup;
    at.count = has_row ? min(end - step - member * kGroup, kGroup) : 0;
    Packet<Element, kGroup> elements = {};
    if (at.count > 0) elements = Load<Element>(arguments.elements, at);
    Total local[kGroup] = {Total::Of(elements[0])};
    HP_UNROLL
    for (int i = 1; i < kGroup; ++i) local[i] = local[i - 1] + Total::Of(elements[i]);

    step += team * kGroup;
    const int in_run = member % kScanRunGroups;
    const Total earlier_groups =
        Chain(groups, local[kGroup - 1], ThreadInBlock() - in_run * spacing, spacing,
              min(team, kScanRunGroups), in_run);
    Total earlier_runs = runs;
    if (step % (kScanRunGroups * kGroup) == 0) {
      earlier_runs = Chain(runs, groups, leader, kScanRunGroups * spacing,
                           max(team / kScanRunGroups, 1), member / kScanRunGroups);
      groups = Total::Identity();
    }
    if (at.count > 0 && arguments.only_totals == 0) {
      Lanes<typename Result::Lane, kGroup> results;
      HP_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        results.lane[i] = (segments + (earlier_runs + (earlier_groups + local[i]))).lane();
      }
      Store<Result>(arguments.results, at, results);
    }
    if (step % kScanSegment == 0) {
      segments = segments + runs;
      runs = Total::Identity();
    }
  }

  if (member != 0 || !has_row) return;
  if (arguments.only_totals != 0) {
    total_at(arguments.segment_totals, part) = segments;
  } else if (end == length && arguments.carry_out != 0) {
    total_at(arguments.carry_out, 0) = segments;
  }
}

}  // namespace halfpipe::kernel
