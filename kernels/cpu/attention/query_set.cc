#include "kernels/cpu/attention/query_set.h"

#include <algorithm>
#include <cstring>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kGroupQueries = simd::Microkernels::kMaxRows;
constexpr int64_t kScorePitch = OddLinesOf(kBlockKeys);
// Half of the smallest L1.
constexpr int64_t kKeyPanelFloats = 4096;

int64_t FloatsPerQuery(int64_t depth, int64_t width) {
  return OddLinesOf(depth) + kScorePitch + 2 * simd::Summaries::PitchFor(width);
}

// How many of `count` bools there are up to the last that is true.
int64_t CountToLastTrue(const std::byte* bools, int64_t stride, int64_t count) {
  if (stride == 1) {
    for (uint64_t word = 0; count >= kBytes<uint64_t>; count -= kBytes<uint64_t>) {
      std::memcpy(&word, bools + count - sizeof(word), sizeof(word));
      if (word != 0) break;
    }
  }
  while (count > 0 && bools[(count - 1) * stride] == std::byte{0}) --count;
  return count;
}

}  // namespace

int64_t QuerySet::MostRows(int64_t depth, int64_t width) {
  constexpr int64_t kCachedFloats = 96 << 10;
  const int64_t groups = kCachedFloats / (kGroupQueries * FloatsPerQuery(depth, width));
  return std::max<int64_t>(groups, 2) * kGroupQueries;
}

absl::Status QuerySet::Load(int64_t first_row, int64_t rows) {
  thread_local Scratch queries;
  thread_local Scratch groups;
  thread_local Scratch floats;
  first_row_ = first_row;
  rows_ = rows;
  const Grid grouping{{0, rows, 0, 1}, EvenPart(rows, kGroupQueries)};
  const int64_t group_count = grouping.size();
  HP_ASSIGN_OR_RETURN(Query* const first_query, queries.Get<Query>(rows));
  HP_ASSIGN_OR_RETURN(Group* const first_group, groups.Get<Group>(group_count));
  HP_ASSIGN_OR_RETURN(panel_,
                      floats.Get<float>(kKeyPanelFloats + kBlockKeys +
                                        rows * FloatsPerQuery(step_.depth, operands_.width)));
  queries_ = {first_query, first_query + rows};
  groups_ = {first_group, first_group + group_count};
  mask_row_ = panel_ + kKeyPanelFloats;
  scores_ = mask_row_ + kBlockKeys;
  features_ = scores_ + rows * kScorePitch;
  totals_ = {features_ + rows * OddLinesOf(step_.depth), operands_.width};

  for (int64_t row = 0; Group & group : groups_) {
    group = {row, std::min(grouping.cell_rows, rows - row)};
    row += group.rows;
  }
  end_key_ = 0;
  for (int64_t row = first_row; Query & query : queries_) {
    query = {.end_key = step_.key_count};
    if (step_.last_key) query.end_key = operands_.walks[*step_.last_key].OffsetAt(row, 0) + 1;
    if (step_.mask) {
      const Walk& walk = operands_.walks[step_.mask->access];
      query.mask = walk.Address(memory_.RegionOf(walk.index), walk.OffsetAt(row, 0));
    }
    end_key_ = std::max(end_key_, query.end_key);
    ++row;
  }
  if (step_.mask) std::fill_n(mask_row_, kBlockKeys, 0.0F);
  WidenQueries();
  return absl::OkStatus();
}

void QuerySet::WidenQueries() {
  const Walk& walk = operands_.walks[step_.query];
  const Region region = memory_.RegionOf(walk.index);
  const int64_t pitch = OddLinesOf(step_.depth);
  simd::Prefetcher none;
  for (int64_t row = 0, run = 0; row < rows_; row += run) {
    run = std::min(rows_ - row, walk.rows.RunFrom(first_row_ + row));
    simd::WidenMatrix(walk.MatrixAt(region, walk.OffsetAt(first_row_ + row, 0), walk.rows.stride(),
                                    step_.query_stride),
                      run, step_.depth, features_ + row * pitch, pitch, none);
  }
}

void QuerySet::Summarize(int64_t block, simd::Summaries to, std::optional<RowAndBlock> next) {
  const int64_t first_key = block * kBlockKeys;
  const int64_t keys = CountKeys(first_key);
  if (keys == 0) return softmax_.clear(to, rows_);
  MultiplyKeys(first_key, keys);
  Weigh(first_key, to);
  MultiplyValues(first_key, keys, to, next);
}

int64_t QuerySet::CountKeys(int64_t first_key) {
  const bool has_bools = step_.mask && mask_type() == DType::kBool;
  int64_t keys = 0;
  for (Group& group : groups_) {
    group.least_keys = kBlockKeys;
    group.most_keys = 0;
    for (Query& query : queries_.subspan(group.row, group.rows)) {
      query.keys = std::clamp<int64_t>(query.end_key - first_key, 0, kBlockKeys);
      if (has_bools) {
        const int64_t stride = step_.mask->position_stride;
        query.keys = CountToLastTrue(query.mask + first_key * stride, stride, query.keys);
      }
      group.least_keys = std::min(group.least_keys, query.keys);
      group.most_keys = std::max(group.most_keys, query.keys);
    }
    keys = std::max(keys, group.most_keys);
  }
  return keys;
}

void QuerySet::MultiplyKeys(int64_t first_key, int64_t keys) {
  const int64_t lanes = microkernels_.lanes;
  const int64_t panel_keys = lanes * microkernels_.max_vectors;
  const int64_t panel_features = kKeyPanelFloats / panel_keys;
  const int64_t pitch = OddLinesOf(step_.depth);
  const int64_t elements = keys * step_.depth;
  simd::Prefetcher ahead =
      PrefetcherFor(operands_.values, {first_row_, first_key / kBlockKeys}, operands_.width,
                    elements / simd::kElementsPerTick + TicksToMultiply(elements));
  for (int64_t key = 0; key < keys; key += panel_keys) {
    const int64_t count = std::min(panel_keys, keys - key);
    const auto& multiply = microkernels_.on_panel[DivideUp(count, lanes) - 1];
    for (int64_t feature = 0; feature < step_.depth; feature += panel_features) {
      const int64_t features = std::min(panel_features, step_.depth - feature);
      Pack(operands_.keys, {first_key + key, count, feature, features}, /*transposed=*/true, ahead);
      for (const Group& group : groups_) {
        if (group.most_keys <= key) continue;
        multiply[group.rows - 1]({.a = features_ + group.row * pitch + feature,
                                  .a_pitch = pitch,
                                  .b = panel_,
                                  .depth = features,
                                  .c = scores_ + group.row * kScorePitch + key,
                                  .c_pitch = kScorePitch,
                                  .starts_chain = feature == 0},
                                 ahead);
      }
    }
  }
}

void QuerySet::Weigh(int64_t first_key, simd::Summaries to) {
  simd::OnlineSoftmax::Weigh weigh = softmax_.weigh;
  if (step_.mask) {
    weigh = mask_type() == DType::kBool ? softmax_.weigh_visible : softmax_.weigh_biased;
  }
  const std::byte* widened = nullptr;  // the mask that is in mask_row_
  for (int64_t row = 0; row < rows_; ++row) {
    const Query& query = queries_[row];
    if (query.keys == 0) {
      softmax_.clear(to.From(row), 1);
      continue;
    }
    if (query.mask != widened) WidenMask(widened = query.mask, first_key);
    weigh(scores_ + row * kScorePitch, query.keys, step_.scale(), mask_row_, to.From(row));
  }
}

void QuerySet::MultiplyValues(int64_t first_key, int64_t keys, simd::Summaries to,
                              std::optional<RowAndBlock> next) {
  const int64_t lanes = microkernels_.lanes;
  const int64_t width = operands_.width;
  const int64_t widest = lanes * microkernels_.max_vectors;
  const int64_t panel_keys = kKeyPanelFloats / std::min(widest, RoundUp(width, lanes));
  simd::Prefetcher ahead;
  if (next)
    ahead = PrefetcherFor(operands_.keys, *next, step_.depth, TicksToMultiply(keys * width));
  for (int64_t key = 0, count = 0; key < keys; key += count) {
    const Spans::Run run = operands_.values.RunFrom(memory_, first_row_, first_key + key);
    // A panel that would be read only once is not worth packing.
    const simd::Microkernels::ByRows& in_place =
        microkernels_.in_place(run.matrix.dtype).along_rows;
    const bool is_in_place = groups_.size() == 1 && in_place[0] != nullptr &&
                             run.matrix.interleaved == nullptr && run.matrix.column_stride == 1 &&
                             width % widest == 0;
    count = std::min({panel_keys, keys - key, is_in_place ? run.length : panel_keys});
    for (int64_t feature = 0; feature < width; feature += widest) {
      const Rect part{key, count, feature, std::min(widest, width - feature)};
      if (is_in_place) {
        AddValues(in_place, run.matrix.From(0, feature), part, to, ahead);
        continue;
      }
      const int64_t vectors = DivideUp(part.columns, lanes);
      Pack(operands_.values, {first_key + key, count, feature, part.columns}, /*transposed=*/false,
           ahead);
      AddValues(microkernels_.on_panel[vectors - 1], simd::MatrixOfFloats(panel_, vectors * lanes),
                part, to, ahead);
    }
  }
}

void QuerySet::AddValues(const simd::Microkernels::ByRows& multiply, const simd::Matrix& values,
                         const Rect& part, simd::Summaries to, simd::Prefetcher& ahead) {
  const int64_t end = part.row + part.rows;
  const auto add = [&](int64_t row, int64_t rows, int64_t from, int64_t until) {
    if (from >= until) return;
    multiply[rows - 1]({.a = scores_ + row * kScorePitch + from,
                        .a_pitch = kScorePitch,
                        .b = values.From(from - part.row, 0).data,
                        .b_pitch = values.row_stride,
                        .depth = until - from,
                        .c = to.From(row).values() + part.column,
                        .c_pitch = to.pitch(),
                        .starts_chain = from == 0},
                       ahead);
  };
  // Past the keys that a group has in common, each query goes on alone. With weights of 0 instead,
  // an infinite value that only its neighbour sees would make it NaN.
  for (const Group& group : groups_) {
    const int64_t common = std::clamp(group.least_keys, part.row, end);
    add(group.row, group.rows, part.row, common);
    if (common >= std::min(group.most_keys, end)) continue;
    for (int64_t row = group.row; row < group.row + group.rows; ++row) {
      add(row, 1, common, std::min(queries_[row].keys, end));
    }
  }
}

void QuerySet::Pack(const Spans& spans, const Rect& part, bool transposed,
                    simd::Prefetcher& ahead) {
  const int64_t columns = transposed ? part.rows : part.columns;
  const int64_t pitch = RoundUp(columns, microkernels_.lanes);
  // Nothing uses the sums of the padding, but stale subnormals there would be slow.
  if (pitch != columns) std::fill_n(panel_, (transposed ? part.columns : part.rows) * pitch, 0.0F);
  for (int64_t done = 0, length = 0; done < part.rows; done += length) {
    const Spans::Run run = spans.RunFrom(memory_, first_row_, part.row + done);
    const simd::Matrix from = run.matrix.From(0, part.column);
    length = std::min(run.length, part.rows - done);
    if (transposed) {
      simd::WidenMatrix(from.Transposed(), part.columns, length, panel_ + done, pitch, ahead);
    } else {
      simd::WidenMatrix(from, length, part.columns, panel_ + done * pitch, pitch, ahead);
    }
  }
}

simd::Prefetcher QuerySet::PrefetcherFor(const Spans& spans, RowAndBlock place, int64_t features,
                                         int64_t ticks) const {
  const int64_t first_key = place.block * kBlockKeys;
  const int64_t end_key = place.row == first_row_ ? end_key_ : step_.key_count;
  if (first_key >= end_key || prefetching_ == Prefetching::kOff) return {};
  const Spans::Run run = spans.RunFrom(memory_, place.row, first_key);
  const int64_t keys = std::min({run.length, end_key - first_key, kBlockKeys});
  if (run.matrix.column_stride != 1 || run.matrix.row_stride != features) {
    return run.matrix.PrefetcherFor(keys, features, ticks);
  }
  // The block is contiguous, so it can be read as any number of streams.
  const int64_t streams = simd::PreferredStreams();
  const int64_t bytes =
      RoundUp(DivideUp(keys * features * SizeOf(run.matrix.dtype), streams), kCacheLineBytes);
  return {run.matrix.data, streams, bytes, bytes, ticks};
}

int64_t QuerySet::TicksToMultiply(int64_t elements) const {
  return std::ssize(groups_) * elements /
         (microkernels_.lanes * microkernels_.max_vectors * simd::kDepthPerTick);
}

void QuerySet::WidenMask(const std::byte* mask, int64_t first_key) {
  const int64_t keys = std::min(end_key_ - first_key, kBlockKeys);
  const int64_t stride = step_.mask->position_stride;
  const simd::Matrix from =
      simd::Matrix{mask, mask_type(), 0, stride, memory_.RegionOf(step_.mask->access).interleaved}
          .From(0, first_key);
  if (stride == 1 && from.interleaved == nullptr) {
    simd::FindLoadKernel(from.dtype)(mask_row_, from.data, nullptr, nullptr, keys);
  } else if (from.dtype == DType::kBool) {
    for (int64_t key = 0; key < keys; ++key) {
      mask_row_[key] = from.data[key * stride] == std::byte{0} ? 0.0F : 1.0F;
    }
  } else {
    simd::Prefetcher none;
    simd::WidenMatrix(from, 1, keys, mask_row_, kBlockKeys, none);
  }
}

}  // namespace halfpipe::cpu
