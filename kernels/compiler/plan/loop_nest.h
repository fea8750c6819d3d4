// What every kind of step has: an index space, the tape that runs at each point of it, and the
// memory that it touches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "halfpipe/dtype.h"
#include "kernels/compiler/graph/layout.h"
#include "kernels/compiler/plan/buffer.h"
#include "kernels/compiler/plan/tape.h"

namespace halfpipe {

// An axis of a buffer that is not one of the index space's.
struct BufferAxis {
  int64_t size = 1;
  int64_t stride = 0;  // in elements
};

// Maps the index space to elements of a buffer.
struct Access {
  BufferId buffer = kNoBuffer;  // none for an iota
  Layout layout;
  bool is_written = false;
  // For a kGather: the axis of the table along which its index selects.
  BufferAxis gathered;
};

struct LoopNest {
  // It has at least one axis, and is not empty.
  Shape shape;
  // The last `row_rank` axes form a row, which no band splits. With 0, each element is a row.
  int row_rank = 0;
  Tape tape;
  std::vector<Access> accesses;
  std::vector<Scalar> constants;

  int64_t elements() const { return ElementCount(shape); }
  int64_t row_length() const;
  int64_t row_count() const { return elements() / row_length(); }
  // The memory that it owns.
  int64_t heap_bytes() const;

  // Returns its index.
  int AddAccess(Access access);
  // The positions in the tape of the instructions of one kind.
  std::vector<int> InstructionsOf(Instruction::Kind kind) const;
  bool Has(Instruction::Kind kind) const;

  // These change the shape and every access alike, and so no result.
  void InsertUnitAxis(size_t axis);
  // Joins neighbouring axes that every access steps through with one stride, which makes the inner
  // loops longer. A row's axes never join the others.
  void MergeAxes();
};

}  // namespace halfpipe
