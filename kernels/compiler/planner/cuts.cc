// Steps that depend on each other across rows leave their stage with fewer and larger rows, and so
// with larger bands. A stage grows until one row is heavy, needing more than `light_row_bytes`. It
// is then cut before the recent step at which the fewest bytes are live, because buffers that cross
// a cut must be held whole.
//
// A stage also ends between the parts of a long concat. Each band runs a share of every step, so in
// one stage a thousand parts would be cut into as many slivers each as there are bands.
#include "kernels/compiler/planner/cuts.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// The cut is skipped if it would hold more than this many times a row's bytes. A heavy row counts
// for more than its size, because several are in flight at once and they miss the cache.
constexpr double kHeavyRowPenalty = 16;
// How far back to look for a cut. The bound keeps planning time linear.
constexpr size_t kRecentSteps = 12;

// The largest n for which the step's rows and the buffer can both be cut into n equal parts, so
// that part i of the step touches only part i of the buffer through `access`.
int64_t LocalRows(const Step& step, const Access& access, const Buffer& buffer) {
  int64_t rows = 1;
  int64_t share = buffer.elements;
  for (size_t axis = 0; axis + step.row_rank < step.shape.size(); ++axis) {
    if (step.shape[axis] == 1) continue;
    if (access.window && axis == step.SeamAxis(*access.window)) break;
    if (access.layout.strides[axis] * step.shape[axis] != share) break;
    rows *= step.shape[axis];
    share = access.layout.strides[axis];
  }
  return rows;
}

// Element i is the size of the computed buffers that are live across a cut before step i.
absl::StatusOr<std::vector<double>> CrossingBytes(StepSpan steps,
                                                  const std::vector<Buffer>& buffers,
                                                  CompileMeter& meter) {
  std::vector<double> changes(steps.size() + 1, 0);
  std::vector<size_t> counted_until(buffers.size(), 0);
  for (size_t after = 1; after <= steps.size(); ++after) {
    HP_RETURN_IF_ERROR(meter.Spend(NanosecondsToScan(steps[after - 1])));
    for (const Access& access : steps[after - 1].get().accesses) {
      if (access.buffer == kNoBuffer || buffers[access.buffer].role != Buffer::Role::kComputed)
        continue;
      const size_t from = std::exchange(counted_until[access.buffer], after);
      if (from == 0) continue;
      const auto bytes = static_cast<double>(buffers[access.buffer].bytes());
      changes[from] += bytes;
      changes[after] -= bytes;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

// The steps of a stage that each write one part of a buffer, out of order. Such a buffer is held
// whole wherever the stage ends.
class PartsWritten {
 public:
  // Returns whether the stage should end after the step, given the bytes that would then cross the
  // cut besides those that entered the stage.
  bool Add(const Step& step, const std::vector<Buffer>& buffers, double crossing) {
    // Either enough for two bands, from so many parts that their slivers would be short, or so
    // much work that the wait at the stage's end is nothing.
    constexpr int kManyParts = 16;
    constexpr int64_t kBytesForMany = 1 << 20;
    constexpr int64_t kElementsForFew = 1 << 22;
    const auto part = std::ranges::find_if(step.accesses, [&](const Access& access) {
      if (!access.is_written) return false;
      const Buffer& buffer = buffers[access.buffer];
      return ElementsWritten(step, access, buffer) < buffer.elements &&
             LocalRows(step, access, buffer) == 1;
    });
    if (part == step.accesses.end()) return false;
    const Buffer& buffer = buffers[part->buffer];
    const int64_t bytes = ElementsWritten(step, *part, buffer) * SizeOf(buffer.dtype);
    bytes_ += bytes;
    elements_ += step.elements();
    const bool is_full =
        (++count_ >= kManyParts && bytes_ + bytes > kBytesForMany) || elements_ >= kElementsForFew;
    // A temporary that the parts share may cross too, if it is small beside their work.
    return is_full &&
           crossing <= static_cast<double>(buffer.bytes()) + static_cast<double>(elements_) / 4;
  }

 private:
  int count_ = 0;
  int64_t bytes_ = 0;
  int64_t elements_ = 0;
};

}  // namespace

int64_t ElementsWritten(const Step& step, const Access& access, const Buffer& buffer) {
  int64_t elements = 1;
  for (size_t axis = 0; axis < step.shape.size(); ++axis) {
    if (access.layout.strides[axis] != 0) elements *= step.shape[axis];
  }
  return std::min(elements, buffer.elements);  // a top-k writes only the start of each row
}

void SharedRows::Add(const Step& step) {
  rows_ = std::gcd(rows_, step.row_count());
  for (const Access& access : step.accesses) {
    if (access.buffer == kNoBuffer) continue;
    const Buffer& buffer = (*buffers_)[access.buffer];
    const int64_t local = LocalRows(step, access, buffer);
    if (access.is_written) {
      int64_t& written = written_rows_[access.buffer];
      written = std::gcd(written, local);
      widest_ = std::max(widest_, buffer.bytes());
      widest_row_ = std::max(widest_row_, buffer.bytes() / step.row_count());
    } else if (const auto found = written_rows_.find(access.buffer); found != written_rows_.end()) {
      rows_ = std::gcd(rows_, std::gcd(found->second, local));
    }
  }
}

bool SharedRows::is_light(int64_t light_row_bytes) const {
  return row_bytes() <= std::max(light_row_bytes, widest_row_);
}

absl::StatusOr<std::vector<size_t>> StageEnds(StepSpan steps, const std::vector<Buffer>& buffers,
                                              int64_t light_row_bytes, CompileMeter& meter) {
  HP_ASSIGN_OR_RETURN(const std::vector<double> crossing, CrossingBytes(steps, buffers, meter));
  const auto rows_of = [&](size_t begin, size_t end) {
    SharedRows shared(buffers);
    for (const Step& step : steps.subspan(begin, end - begin)) {
      meter.Spend(NanosecondsToScan(step)).IgnoreError();  // the main loop reports it
      shared.Add(step);
    }
    return shared;
  };
  std::vector<size_t> ends;
  size_t begin = 0;
  SharedRows shared(buffers);
  PartsWritten parts;
  const auto cut_before = [&](size_t step, size_t last) {
    ends.push_back(begin = step);
    shared = rows_of(begin, last + 1);
    parts = {};
  };
  for (size_t last = 0; last < steps.size(); ++last) {
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(steps[last])));
    if (last > begin && parts.Add(steps[last - 1], buffers, crossing[last] - crossing[begin])) {
      cut_before(last, last);
      continue;
    }
    shared.Add(steps[last]);
    if (last == begin || shared.is_light(light_row_bytes)) continue;
    size_t best = last;
    for (size_t cut = last - 1; cut > begin && last - cut < kRecentSteps; --cut) {
      if (crossing[cut] < crossing[best] && rows_of(cut, last + 1).is_light(light_row_bytes))
        best = cut;
    }
    if (kHeavyRowPenalty * static_cast<double>(shared.row_bytes()) < crossing[best]) continue;
    cut_before(best, last);
  }
  if (!steps.empty()) ends.push_back(steps.size());
  return ends;
}

}  // namespace halfpipe
