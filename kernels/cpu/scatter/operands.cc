#include "kernels/cpu/scatter/operands.h"

#include "kernels/simd/strided_copy.h"

namespace halfpipe::cpu {
namespace {

// A table up to this size stays in one core's L2.
constexpr int64_t kCachedTableBytes = 1 << 20;

}  // namespace

StridedOperand::StridedOperand(const StepContext& context, int access, int64_t row_stride,
                               int64_t column_stride)
    : access_(access),
      dtype_(context.plan.buffers[context.nest.accesses[access].buffer].dtype),
      offset_(context.nest.accesses[access].layout.offset),
      row_stride_(row_stride),
      column_stride_(column_stride) {}

bool StridedOperand::IsInPlace(const Share& share, DType wanted) const {
  return wanted == dtype_ && column_stride_ == 1 &&
         share.memory->RegionOf(access_).interleaved == nullptr;
}

Strip StridedOperand::Read(const Share& share, const Rect& block, DType wanted, Room& room) const {
  const Region region = share.memory->RegionOf(access_);
  const int64_t size = SizeOf(dtype_);
  const int64_t first =
      offset_ - region.first + block.row * row_stride_ + block.column * column_stride_;
  std::byte* data = region.data + first * size;
  const bool has_runs = column_stride_ == 1 && region.interleaved == nullptr;
  if (has_runs && wanted == dtype_) return {data, row_stride_ * size};

  const int64_t rows = row_stride_ == 0 ? 1 : block.rows;
  const int64_t count = rows * block.columns;
  HP_DCHECK(count <= kScatterBlock);
  auto* const stored = reinterpret_cast<std::byte*>(room.stored.data());
  if (region.interleaved != nullptr) {
    for (int64_t row = 0; row < rows; ++row) {
      region.interleaved->Read(first + row * row_stride_, column_stride_, block.columns,
                               stored + row * block.columns * size);
    }
    data = stored;
  } else if (!has_runs || (rows > 1 && row_stride_ != block.columns)) {
    simd::CopyPatch({data, row_stride_, column_stride_}, {stored, block.columns, 1}, rows,
                    block.columns, size);
    data = stored;
  }
  if (wanted != dtype_) {
    simd::FindLoadKernel(dtype_)(room.lanes.data(), data, nullptr, nullptr, count);
    data = reinterpret_cast<std::byte*>(room.lanes.data());
    if (wanted != LaneType(LaneOf(wanted))) {
      simd::FindStoreKernel(wanted)(stored, data, nullptr, nullptr, count);
      data = stored;
    }
  }
  return {data, row_stride_ == 0 ? 0 : block.columns * SizeOf(wanted)};
}

ScatterOperands::ScatterOperands(const StepContext& context, const ScatterStep& scatter)
    : step_(scatter),
      dtype_(context.plan.buffers[context.nest.accesses[scatter.table].buffer].dtype),
      table_offset_(context.nest.accesses[scatter.table].layout.offset),
      ids_(context, scatter.ids, scatter.id_stride, 1),
      updates_(context, scatter.updates, scatter.update_stride,
               scatter.width == 1 ? 1 : scatter.column_stride),
      load_(simd::FindLoadKernel(dtype_)),
      store_(simd::FindStoreKernel(dtype_)) {}

std::byte* ScatterOperands::Table(const Share& share) const {
  const Region region = share.memory->RegionOf(step_.table);
  return region.data + (table_offset_ - region.first) * SizeOf(dtype_);
}

template <typename Sum>
void ScatterOperands::AddToTable(std::byte* table, int64_t first, const Sum* sums,
                                 int64_t count) const {
  using Value = std::conditional_t<std::is_same_v<Sum, double>, float, uint64_t>;
  const auto add = [](Value* values, const Sum* added, int64_t length) {
    for (int64_t i = 0; i < length; ++i) values[i] = static_cast<Value>(values[i] + added[i]);
  };
  const int64_t size = SizeOf(dtype_);
  if (size == kBytes<Value>) return add(reinterpret_cast<Value*>(table) + first, sums, count);
  std::array<Value, kScatterBlock> lanes;
  for (int64_t done = 0; done < count; done += kScatterBlock) {
    const int64_t length = std::min(kScatterBlock, count - done);
    std::byte* const elements = table + (first + done) * size;
    load_(lanes.data(), elements, nullptr, nullptr, length);
    add(lanes.data(), sums + done, length);
    store_(elements, lanes.data(), nullptr, nullptr, length);
  }
}

template void ScatterOperands::AddToTable(std::byte*, int64_t, const double*, int64_t) const;
template void ScatterOperands::AddToTable(std::byte*, int64_t, const uint64_t*, int64_t) const;

Grid ScatterOperands::Rounds(int64_t columns) const {
  constexpr int64_t kRoundElements = 1 << 21;
  constexpr int64_t kElementsPerId = 8;  // that take as long to move as finding a row does
  return {{0, count(), 0, columns},
          EvenPart(count(), kRoundElements / (columns + kElementsPerId)),
          std::min(columns, kRoundElements)};
}

// Every owner reads every id, which pays only if updates take longer: in wide rows, or as misses.
int64_t ScatterOperands::OwnerCount(const Share& share, int64_t row_bytes) const {
  constexpr int64_t kMostOwners = 16;
  const bool pays = row_bytes >= kCacheLineBytes || height() * row_bytes > kCachedTableBytes;
  return pays ? std::min<int64_t>({share.workers, height(), kMostOwners}) : 1;
}

double ScatterOperands::SecondsToVisit(int64_t row_bytes) const {
  constexpr double kSecondsPerByte = 1e-10;
  const double per_id = height() * row_bytes > kCachedTableBytes ? 5e-9 : 1e-9;
  return static_cast<double>(count()) * (per_id + kSecondsPerByte * static_cast<double>(row_bytes));
}

}  // namespace halfpipe::cpu
