// Lists the cache lines that a tape program will touch in its next block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/tape/tape_program.h"
#include "kernels/simd/traffic.h"

namespace halfpipe::cpu {

class Lookahead {
 public:
  // `regions` is indexed by walk.
  Lookahead(const TapeProgram& program, const Region* regions)
      : program_(program), regions_(regions) {}

  // The lines of `program.prefetches` for `block`, or the first of them if they are very many. They
  // last until the next call.
  simd::CacheLines LinesOf(const Rect& block);

 private:
  // Enough for a few operands of the longest row.
  static constexpr int64_t kMostLines = 2048;
  static constexpr int64_t kLinesAtOnce = 4;

  // Equal ranges of memory, `stride` bytes apart.
  struct Runs {
    const std::byte* start = nullptr;
    int64_t bytes = 0;
    int64_t count = 0;
    int64_t stride = 0;
  };
  // The runs of an earlier block. Those of an equal block that ends by `end_row` are only shifted.
  struct Pattern {
    Rect block;
    int64_t end_row = 0;
    int64_t row_bytes = 0;
    int64_t column_bytes = 0;
    Runs runs;
    bool ends_only = false;
  };

  static Runs RunsOf(const Walk& walk, Region region, const Rect& part, int64_t offset);
  void AddBlock(const Prefetch& prefetch, const Rect& block, Pattern& pattern);
  void AddGatheredRows(const Prefetch& prefetch, Rect block);
  void AddRuns(const Runs& runs, int64_t shift, bool ends_only);
  void AddRun(const std::byte* start, int64_t bytes);

  const TapeProgram& program_;
  const Region* const regions_;
  std::array<Pattern, kMostPrefetches> patterns_;
  int64_t size_ = 0;
  std::array<const std::byte*, kMostLines + kLinesAtOnce> lines_;
};

}  // namespace halfpipe::cpu
