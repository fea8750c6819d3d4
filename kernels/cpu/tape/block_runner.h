// Runs the operations of a tape program on one block at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/lookahead.h"
#include "kernels/cpu/tape/tape_program.h"
#include "kernels/simd/traffic.h"

namespace halfpipe::cpu {

// Goes through the blocks of an area, row by row. None crosses a multiple of `plane_rows`.
class Blocks {
 public:
  Blocks(const Rect& area, int64_t rows, int64_t columns, int64_t plane_rows)
      : area_(area), rows_(rows), columns_(columns), plane_rows_(plane_rows) {
    StartRow(area.row);
  }

  bool done() const { return block_.rows == 0; }
  const Rect& block() const { return block_; }
  void Next() {
    block_.column += columns_;
    block_.columns = std::min(columns_, area_.column + area_.columns - block_.column);
    if (block_.columns <= 0) StartRow(block_.row + block_.rows);
  }

 private:
  void StartRow(int64_t row) {
    block_ = {row, std::min({rows_, area_.row + area_.rows - row, plane_rows_ - row % plane_rows_}),
              area_.column, std::min(columns_, area_.columns)};
  }

  Rect area_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t plane_rows_ = 1;
  Rect block_;
};

// Its scratch belongs to the thread, which can therefore use only one at a time.
class BlockRunner {
 public:
  // `supplied` holds the values of Recipe::supplied, from the first row and column of `area` on.
  explicit BlockRunner(const TapeProgram& program, const Rect& area = {},
                       std::span<const Strip> supplied = {})
      : program_(program), area_(area), supplied_(supplied) {}
  BlockRunner(const BlockRunner&) = delete;
  BlockRunner& operator=(const BlockRunner&) = delete;
  ~BlockRunner();

  absl::Status Start(const BandMemory& memory);

  // The most elements of a block, once started. Only registers and copies limit them.
  int64_t most_lanes() const {
    return program_.operations.empty() && staging_ == nullptr ? kMaxElements : program_.block_lanes;
  }

  // A block keeps within most_lanes() and TapeProgram::block_rows, and crosses no plane of its
  // frame. `next` is the block to prefetch meanwhile, or is empty.
  absl::Status Run(const Rect& block, const Rect& next);

  // These describe the block that ran last.
  Strip result(int index) const { return places_[program_.results[index]]; }
  // A caller that accumulates takes a result by the address of each row, unless it is dense. The
  // addresses last until the next call. It also gets the prefetches that are left.
  bool IsDense(int index) const {
    const Place& place = places_[program_.results[index]];
    return !has_lent_rows_ && place.pitch == last_.columns * place.element_bytes;
  }
  bool has_lent_rows() const { return has_lent_rows_; }
  std::span<const std::byte* const> RowsOf(int index);
  simd::CacheLines unfetched() const { return unfetched_; }

 private:
  // A Location resolved to an address and a pitch for the current block.
  struct Place : Strip {
    Spread spread;
    int64_t element_bytes;
    // For a location that moves: its address at `plane_begin_` and the area's first column, and its
    // strides from there.
    std::byte* origin;
    int64_t row_bytes;
    int64_t column_bytes;
  };

  bool IsStaged(const Location& location) const;
  int64_t StagedBytes(const Location& location) const;
  void Stage(const Rect& block);
  void Fit(const Rect& block);
  Place PlaceOf(const Location& location) const;
  void EnterPlane(int64_t row);
  bool BypassesCaches(const Operation& operation);

  void Call(const Operation& operation, int64_t row, int64_t begin, int64_t end,
            const simd::Traffic& traffic) const;
  void RunKernel(const Operation& operation, int64_t rows, int64_t count,
                 simd::CacheLines prefetch);
  void Reduce(const Operation& operation, const Rect& block, simd::CacheLines prefetch);
  absl::Status Gather(const Operation& operation, const Rect& extent, simd::CacheLines prefetch);
  void StoreNonTemporal(const Operation& operation, const Rect& block, simd::CacheLines prefetch);
  void CollectParts(const Operation& operation, const Rect& extent);
  void Transpose(const Operation& operation, const Rect& extent) const;
  absl::Status RunOther(const Operation& operation, const Rect& block, simd::CacheLines prefetch);

  const TapeProgram& program_;
  const Rect area_;
  const std::span<const Strip> supplied_;
  std::byte* registers_ = nullptr;
  std::byte* staging_ = nullptr;  // null unless a region is interleaved
  Place* places_ = nullptr;       // by location
  Region* regions_ = nullptr;     // by walk; set only for TapeProgram::buffer_walks
  // By operation: the element count if one call of its loop covers the whole block, or else 0.
  int64_t* flat_counts_ = nullptr;
  Lookahead* lookahead_ = nullptr;  // null if the program prefetches nothing
  simd::CacheLines unfetched_;
  const std::byte** row_addresses_ = nullptr;
  bool has_lent_rows_ = false;  // see Operation::lends_rows
  Rect last_;                   // the block that ran last
  int64_t plane_begin_ = 0;
  int64_t plane_end_ = 0;
  bool needs_fence_ = false;
};

}  // namespace halfpipe::cpu
