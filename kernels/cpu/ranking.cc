// A row keeps a few candidates sorted. For a large k it collects twice as many, and then keeps the
// better half. The worst of those kept is a floor, which SIMD code skips below without a lock.
#include "kernels/cpu/ranking.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>
#include <new>

#include "kernels/simd/lane_kernels.h"

namespace halfpipe::cpu {
namespace {

constexpr int64_t kLowestKey = std::numeric_limits<int64_t>::min();

// Sorts the best first.
struct Entry {
  int64_t key;    // ordered as the values are, with NaN on top and both zeros as 0
  int64_t place;  // twice the column, plus one for -0

  bool operator<(const Entry& other) const {
    return key != other.key ? key > other.key : place < other.place;
  }
};

Entry EntryOf(int64_t value, int64_t column) { return {value, 2 * column}; }

Entry EntryOf(float value, int64_t column) {
  const int64_t size = std::bit_cast<int32_t>(std::isnan(value) ? NAN : std::abs(value));
  return {value < 0 ? -size : size, 2 * column + (value == 0 && std::signbit(value) ? 1 : 0)};
}

float FloatOf(const Entry& entry) {
  if (entry.key == kLowestKey) return -INFINITY;
  const auto size = std::bit_cast<float>(static_cast<int32_t>(std::abs(entry.key)));
  return entry.key < 0 || entry.place % 2 == 1 ? -size : size;
}

int64_t SkipBelow(const float* lanes, int64_t count, int64_t floor) {
  // Nothing compares below a NaN, but every number is.
  const float bound = FloatOf({floor, 0});
  return simd::SkipBelow(lanes, count, std::isnan(bound) ? INFINITY : bound);
}

int64_t SkipBelow(const int64_t* lanes, int64_t count, int64_t floor) {
  return std::find_if(lanes, lanes + count, [floor](int64_t lane) { return lane >= floor; }) -
         lanes;
}

// Rows are too many to have a mutex each.
std::mutex& MutexFor(const void* row) {
  struct alignas(64) Padded {
    std::mutex mutex;
  };
  static std::array<Padded, 61> mutexes;
  return mutexes[reinterpret_cast<uintptr_t>(row) % mutexes.size()].mutex;
}

}  // namespace

// Its entries follow it.
struct Ranking::Row {
  std::atomic<int64_t> floor_key = kLowestKey;
  int64_t floor_place = std::numeric_limits<int64_t>::max();
  int64_t count = 0;

  Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }

  // Returns whether entry `k` - 1 is now the worst of the best `k`. `entry` is above the floor.
  bool Add(const Entry& entry, int64_t k) {
    constexpr int64_t kMostKeptSorted = 16;
    Entry* best = entries();
    if (k <= kMostKeptSorted) {
      count = std::min(count + 1, k);
      Entry* place = best + count - 1;
      for (; place > best && entry < place[-1]; --place) *place = place[-1];
      *place = entry;
      return count == k;
    }
    best[count++] = entry;
    if (count < 2 * k) return false;
    std::nth_element(best, best + k - 1, best + count);
    count = k;
    return true;
  }
};

Ranking::Ranking(const Step& step, const TapeProgram& program)
    : k_(step.top_k),
      capacity_(std::min(2 * k_, step.row_length())),
      tile_rows_(DivideUp(4096, k_)),
      integers_(step.tape.back().lane == Lane::kInteger),
      values_(program.walks[step.tape.back().argument]),
      indices_(program.walks[step.tape.back().argument + 1]) {}

int64_t Ranking::workspace_row_bytes() const {
  return static_cast<int64_t>(sizeof(Row) + capacity_ * sizeof(Entry));
}

Ranking::Row& Ranking::RowOf(const Share& share, int64_t row) const {
  return *reinterpret_cast<Row*>(share.workspace + (row - share.begin) * workspace_row_bytes());
}

void Ranking::Clear(const Share& share, int64_t tile) const {
  const int64_t first = share.begin + tile * tile_rows_;
  for (int64_t row = first; row < std::min(first + tile_rows_, share.end); ++row) {
    new (&RowOf(share, row)) Row;
  }
}

template <typename T>
void Ranking::OfferRow(Row& row, const T* lanes, int64_t first_column, int64_t count) const {
  int64_t i = SkipBelow(lanes, count, row.floor_key.load(std::memory_order_relaxed));
  if (i == count) return;
  const std::lock_guard lock(MutexFor(&row));
  Entry floor{row.floor_key.load(std::memory_order_relaxed), row.floor_place};
  while (i < count) {
    const Entry entry = EntryOf(lanes[i], first_column + i);
    ++i;
    if (entry < floor) {
      if (row.Add(entry, k_)) floor = row.entries()[k_ - 1];
    } else if (entry.key < floor.key) {
      i += SkipBelow(lanes + i, count - i, floor.key);
    }
  }
  row.floor_key.store(floor.key, std::memory_order_relaxed);
  row.floor_place = floor.place;
}

void Ranking::Offer(const Share& share, const Rect& block, Strip lanes) const {
  for (int64_t index = 0; index < block.rows; ++index) {
    Row& row = RowOf(share, block.row + index);
    if (integers_) {
      OfferRow(row, reinterpret_cast<const int64_t*>(lanes.Row(index)), block.column,
               block.columns);
    } else {
      OfferRow(row, reinterpret_cast<const float*>(lanes.Row(index)), block.column, block.columns);
    }
  }
}

void Ranking::Store(const Share& share, int64_t tile) const {
  const Region values = share.memory->RegionOf(values_.access->buffer);
  const Region indices = share.memory->RegionOf(indices_.access->buffer);
  const simd::LaneKernel store = simd::FindStoreKernel(values_.dtype);
  const int64_t first = share.begin + tile * tile_rows_;
  for (int64_t index = first; index < std::min(first + tile_rows_, share.end); ++index) {
    Row& row = RowOf(share, index);
    Entry* entries = row.entries();
    std::sort(entries, entries + row.count);
    for (int64_t rank = 0; rank < k_; ++rank) {
      const Entry& entry = entries[rank];
      const float real = integers_ ? 0 : FloatOf(entry);
      store(values_.Address(values, values_.OffsetAt(index, rank)),
            integers_ ? static_cast<const void*>(&entry.key) : &real, nullptr, nullptr, 1);
      *reinterpret_cast<int64_t*>(indices_.Address(indices, indices_.OffsetAt(index, rank))) =
          entry.place / 2;
    }
  }
}

}  // namespace halfpipe::cpu
