// Where one stage ends and the next begins.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

// The rows that consecutive steps could run as one stage.
class SharedRows {
 public:
  explicit SharedRows(const std::vector<Buffer>& buffers) : buffers_(&buffers) {}

  void Add(const Step& step);

  int64_t rows() const { return rows_; }
  // The most that any step writes for one of them.
  int64_t row_bytes() const { return widest_ / rows_; }
  // Whether a row is small, or no larger than one of the steps needs anyway.
  bool is_light() const;
  // For each buffer written: into how many equal parts all its stores divide it.
  const absl::flat_hash_map<BufferId, int64_t>& written_rows() const { return written_rows_; }

 private:
  const std::vector<Buffer>* buffers_;
  absl::flat_hash_map<BufferId, int64_t> written_rows_;
  int64_t rows_ = 0;
  // The most that one step writes, in all and for one of its own rows.
  int64_t widest_ = 0;
  int64_t widest_row_ = 0;
};

// What one pass over a step's accesses costs a CompileMeter.
inline int64_t NanosecondsToScan(const Step& step) { return 100 + 100 * std::ssize(step.accesses); }

// For steps in running order: the index after each stage's last step.
absl::StatusOr<std::vector<size_t>> StageEnds(std::span<const Step> steps,
                                              const std::vector<Buffer>& buffers,
                                              CompileMeter& meter);

}  // namespace halfpipe
