// The memory that a plan's steps read and write, and how long each part of it lives.
#pragma once

#include <cstdint>
#include <vector>

#include "halfpipe/dtype.h"

namespace halfpipe {

// An index into Plan::buffers.
using BufferId = int32_t;
inline constexpr BufferId kNoBuffer = -1;

// A flat array of elements. Accesses give it a shape.
struct Buffer {
  enum class Role : uint8_t {
    kBinding,  // Plan::bindings[index]
    kLiteral,  // Plan::literals[index]
    kComputed,
  };
  // Names Plan::stages[stage].steps[step].accesses[access].
  struct Read {
    int stage = 0;
    int step = 0;
    int access = 0;
  };

  Role role = Role::kComputed;
  int index = 0;
  DType dtype = DType::kF32;
  int64_t elements = 0;
  bool is_output = false;

  // For a binding or a literal: every access that reads it, in execution order.
  std::vector<Read> reads;

  // The remaining members describe computed buffers. First the live range, as stage indices, which
  // stay -1 for a buffer with no elements.
  int first_stage = -1;
  int last_write_stage = -1;
  int last_stage = -1;
  // One stage writes all of it, and row r of that stage writes the r-th of `Stage::rows` equal
  // parts. So its first elements are final, and can be sent, while later rows still compute.
  bool written_in_order = false;
  // It is written in order, and each part is read only by the row that wrote it. So only the parts
  // of the bands in flight need memory.
  bool band_local = false;
  // Where a band-local buffer that is no output lives: an index into Stage::cell_row_bytes.
  int cell = -1;

  int64_t bytes() const { return elements * SizeOf(dtype); }
};

}  // namespace halfpipe
