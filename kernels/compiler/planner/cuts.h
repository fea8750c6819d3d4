// Where one stage ends and the next begins.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/plan/plan.h"

namespace halfpipe {

using StepSpan = std::span<const std::reference_wrapper<const Step>>;

// Works out, step by step, how many independent rows a sequence of steps would have as one stage.
// Each row must read only the part of an intermediate buffer that the same row wrote.
class SharedRows {
 public:
  explicit SharedRows(const std::vector<Buffer>& buffers) : buffers_(&buffers) {}

  void Add(const Step& step);

  int64_t rows() const { return rows_; }
  // The largest share of one buffer that a row of the stage writes.
  int64_t row_bytes() const { return widest_ / rows_; }
  // Whether row_bytes() is small, or no more than a single step needs for its own rows anyway.
  bool is_light(int64_t light_row_bytes) const;
  // For each buffer written: into how many equal parts all its stores divide it.
  const absl::flat_hash_map<BufferId, int64_t>& written_rows() const { return written_rows_; }

 private:
  const std::vector<Buffer>* buffers_;
  absl::flat_hash_map<BufferId, int64_t> written_rows_;
  int64_t rows_ = 0;
  // The size of the largest buffer that a step writes, and the most bytes that a step writes to a
  // buffer for one of its own rows.
  int64_t widest_ = 0;
  int64_t widest_row_ = 0;
};

// How many elements of its buffer a step writes through `access`.
int64_t ElementsWritten(const Step& step, const Access& access, const Buffer& buffer);

// The time to charge a CompileMeter for one pass over a step's accesses.
inline int64_t NanosecondsToScan(const Step& step) { return 100 + 100 * std::ssize(step.accesses); }

// Cuts steps, given in execution order, into stages. Returns the index after each stage's last
// step.
absl::StatusOr<std::vector<size_t>> StageEnds(StepSpan steps, const std::vector<Buffer>& buffers,
                                              int64_t light_row_bytes, CompileMeter& meter);

}  // namespace halfpipe
