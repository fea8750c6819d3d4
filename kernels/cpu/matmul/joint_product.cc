// The members' rows are stacked into the left operand, and the weight is the right one, on
// whichever side each member has it. A tile multiplies, and then runs each member's epilogue on its
// sums.
#include "kernels/cpu/matmul/joint_product.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/operand.h"
#include "kernels/cpu/matmul/product_tiles.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/cpu/matmul/symmetry.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

bool HasWeightOnLeft(const JointMember& member) {
  return member.read->side == WeightRead::Side::kLeft;
}

int64_t RowsOf(const JointMember& member) {
  return HasWeightOnLeft(member) ? member.read->rows : member.share.rows();
}

const Operand& RowsOperandOf(const JointMember& member) {
  return HasWeightOnLeft(member) ? *member.product.right : *member.product.left;
}

// Rows for packed panels are widened as they are stacked, and then need no packing, unless f32
// would crowd L2 or rule out the bf16 dot instruction. Others keep their type if all members have
// the same.
DType StackType(const std::vector<JointMember>& members, int64_t rows, int64_t depth) {
  const DType dtype = RowsOperandOf(members.front()).first_dtype();
  const bool pairs = dtype == DType::kBf16 && simd::BestMicrokernels().pairs_are_faster;
  const bool fits = std::min(rows, Tiling().most_rows) * depth <= Caches().l2 / 2;
  if (rows > 2 * simd::Microkernels::kMaxRows && fits && !pairs) return DType::kF32;
  const auto agrees = [dtype](const JointMember& member) {
    const Operand& operand = RowsOperandOf(member);
    return operand.has_plain_lines() && operand.first_dtype() == dtype;
  };
  return std::ranges::all_of(members, agrees) ? dtype : DType::kF32;
}

// Writes `count` of a member's rows, from `first` on, end to end.
void CopyRows(const JointMember& member, int64_t first, int64_t count, DType dtype, std::byte* to) {
  const Operand& operand = RowsOperandOf(member);
  const int64_t depth = member.read->weight.depth;
  const int64_t row_bytes = depth * SizeOf(dtype);
  for (int64_t done = 0, rows = 0; done < count; done += rows, to += rows * row_bytes) {
    rows = count - done;
    Rect area{member.share.begin, 1, first + done, rows};
    if (!HasWeightOnLeft(member)) {
      const int64_t row = member.share.begin + first + done;
      rows = std::min(rows, operand.matrix_rows() - row % operand.matrix_rows());
      area = {row, rows, 0, 1};
    }
    if (dtype == DType::kF32) {
      operand.Join(*member.memory, area, /*count=*/1, reinterpret_cast<float*>(to));
      continue;
    }
    const simd::Matrix from = operand.At(*member.memory, area).matrix;
    for (int64_t row = 0; row < rows; ++row) {
      const std::byte* start = from.From(row, 0).data;
      if (from.interleaved != nullptr) {
        from.interleaved->Read(from.interleaved->IndexAt(start), 1, depth, to + row * row_bytes);
      } else {
        std::memcpy(to + row * row_bytes, start, row_bytes);
      }
    }
  }
}

// `area` counts the member's own rows, and the weight's lines.
absl::Status HandOver(const JointMember& member, const Rect& area, const Strip& sums) {
  const int64_t begin = member.share.begin;
  if (!HasWeightOnLeft(member)) {
    return member.kernel->TakeSums(member.share,
                                   {begin + area.row, area.rows, area.column, area.columns}, sums);
  }
  return TakeTransposedSums(*member.kernel, member.share,
                            {begin + area.column, area.columns, area.row, area.rows}, sums);
}

class JointProduct final : public JointPass {
 public:
  JointProduct(std::vector<JointMember> members, const Lines& weight, int workers)
      : members_(std::move(members)),
        whole_(ProductOf(members_, weight)),
        strategy_(ChooseStrategy({whole_}, whole_.rows, /*forced=*/"")),
        tiles_(Cut(workers)),
        statuses_(members_.size()) {}

  int64_t tile_count() const override { return tiles_.size(); }

  void RunTile(int64_t tile, int /*worker*/) override {
    const Rect area = tiles_.ByColumns(tile);
    const absl::StatusOr<Strip> sums = Multiply(area);
    ForEachMember(area, [&](size_t index, const Rect& own, int64_t row_in_tile) {
      const absl::Status status =
          sums.ok() ? HandOver(members_[index], own, {sums->Row(row_in_tile), sums->pitch})
                    : sums.status();
      if (status.ok()) return;
      const MutexLock lock(mutex_);
      statuses_[index].Update(status);
    });
  }

  absl::Status status(int member) const override {
    const MutexLock lock(mutex_);
    return statuses_[member];
  }

 private:
  // The left operand has no data yet.
  static Product ProductOf(const std::vector<JointMember>& members, const Lines& weight) {
    const JointMember& first = members.front();
    const Operand& operand = HasWeightOnLeft(first) ? *first.product.left : *first.product.right;
    int64_t rows = 0;
    for (const JointMember& member : members) rows += RowsOf(member);
    return {{nullptr, StackType(members, rows, weight.depth), weight.depth, 1},
            operand.At(*first.memory, {.row = first.share.begin}).matrix.Transposed(),
            rows,
            weight.count,
            weight.depth};
  }

  ProductTiles Cut(int workers) const {
    constexpr int64_t kMostStackedFloats = 16 * kMostSharedDepth;
    double epilogue_seconds = 0;
    for (const JointMember& member : members_) {
      epilogue_seconds = std::max(epilogue_seconds, member.product.epilogue_seconds);
    }
    Tiling tiling = strategy_.TilingFor({whole_});
    tiling.most_rows = std::min(tiling.most_rows, kMostStackedFloats / whole_.depth);
    // Each tile stacks and packs its rows. So if every worker can have enough of them to pay for
    // reading the weight, the rows are divided, and the columns as little as possible.
    if (whole_.rows >= workers * kAmpleRows) {
      tiling.most_rows = std::min(tiling.most_rows, DivideUp(whole_.rows, workers));
      workers = 1;
    }
    return {{whole_.rows, whole_.columns, whole_.depth, epilogue_seconds, strategy_.costs()},
            whole_.depth,
            tiling,
            {0, whole_.rows, workers}};
  }

  // Calls `visit` with each member that has rows in `area`: its index, its part of the area with
  // the rows counted as its own, and where those start in the area.
  template <typename Visit>
  void ForEachMember(const Rect& area, Visit visit) const {
    int64_t start = 0;
    for (size_t index = 0; index < members_.size(); start += RowsOf(members_[index++])) {
      const int64_t begin = std::max(start, area.row);
      const int64_t end = std::min(start + RowsOf(members_[index]), area.row + area.rows);
      if (begin >= end) continue;
      visit(index, Rect{begin - start, end - begin, area.column, area.columns}, begin - area.row);
    }
  }

  absl::StatusOr<Strip> Multiply(const Rect& area) const {
    // A worker's next tile usually has the same rows, which it then has stacked already.
    thread_local Scratch scratch;
    thread_local std::pair<uint64_t, int64_t> stacked;  // the product's id, and the first row
    const bool is_stacked = std::exchange(stacked, {}) == std::pair(id_, area.row);
    const int64_t row_bytes = whole_.depth * SizeOf(whole_.a.dtype);
    HP_ASSIGN_OR_RETURN(std::byte * rows, scratch.Get<std::byte>(area.rows * row_bytes));
    if (!is_stacked) {
      ForEachMember(area, [&](size_t index, const Rect& own, int64_t row_in_tile) {
        CopyRows(members_[index], own.row, own.rows, whole_.a.dtype,
                 rows + row_in_tile * row_bytes);
      });
    }
    stacked = {id_, area.row};
    Batch tile{{{rows, whole_.a.dtype, whole_.depth, 1},
                whole_.b.From(0, area.column),
                area.rows,
                area.columns,
                whole_.depth}};
    // The last rows of an interleaved weight may be row-major.
    const bool is_mixed = whole_.b.interleaved != nullptr;
    return (is_mixed ? StrategyForLayouts(tile, /*forced=*/"") : strategy_).Multiply(tile, {});
  }

  static inline std::atomic<uint64_t> last_id = 0;

  const uint64_t id_ = ++last_id;
  const std::vector<JointMember> members_;
  const Product whole_;
  const Strategy& strategy_;
  const ProductTiles tiles_;

  mutable Mutex mutex_;
  std::vector<absl::Status> statuses_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<JointPass> MakeJointProduct(std::vector<JointMember> members, const Lines& weight,
                                            int workers) {
  return std::make_unique<JointProduct>(std::move(members), weight, workers);
}

}  // namespace halfpipe::cpu
