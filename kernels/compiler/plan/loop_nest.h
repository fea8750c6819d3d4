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

// An axis of a buffer that the index space lacks, such as a gathered axis or a product's K.
struct BufferAxis {
  int64_t size = 1;
  int64_t stride = 0;  // in elements
};

// Maps the index space to elements of a buffer.
struct Access {
  BufferId buffer = kNoBuffer;  // kNoBuffer for an iota, whose value is the offset itself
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
  // The heap memory that the nest owns.
  int64_t heap_bytes() const;

  // Returns the index of the new access.
  int AddAccess(Access access);
  // The positions in the tape of the instructions of one kind.
  std::vector<int> InstructionsOf(Instruction::Kind kind) const;
  bool Has(Instruction::Kind kind) const;

  // The next two methods reshape the index space and every access alike, so results do not change.
  void InsertUnitAxis(size_t axis);
  // Coalesces neighbouring axes that every access steps through with one stride, which makes the
  // inner loops longer. The axes of a row are never merged with those outside it.
  void MergeAxes();
};

}  // namespace halfpipe
