// What every kind of step has: an index space, the tape that runs at each point of it, and the
// memory that it touches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "halfpipe/dtype.h"
#include "kernels/compiler/graph/layout.h"
#include "kernels/compiler/plan/buffer.h"
#include "kernels/compiler/plan/tape.h"

namespace halfpipe {

// An axis of a buffer that the index space lacks, such as a gathered axis or a product's K.
struct BufferAxis {
  int64_t size = 1;
  int64_t stride = 0;  // in elements

  friend bool operator==(const BufferAxis&, const BufferAxis&) = default;
};

// The slice of the index space in which one part of a concat is read.
struct Window {
  // An iota access that gives the coordinate along the concatenated axis. Its stride is 1 along one
  // axis of the index space, the seam axis, and 0 along the others. All parts share it.
  int position = 0;
  // The part's range of that coordinate. The index space may reach only some of it, or none.
  int64_t begin = 0;
  int64_t end = 0;

  friend bool operator==(const Window&, const Window&) = default;
};

// Maps the index space to elements of a buffer.
struct Access {
  BufferId buffer = kNoBuffer;  // kNoBuffer for an iota, whose value is the offset itself
  Layout layout;
  bool is_written = false;
  // For a kGather: the axis of the table along which its index selects. For a kContains: the set.
  BufferAxis gathered;
  // Outside its window an access must not be read: there the layout points beyond the part.
  std::optional<Window> window;
};

// Visits each number of a step that may depend on a tensor's size. See PlanTemplate.
using SizeVisitor = absl::FunctionRef<void(int64_t&)>;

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

  // Returns the index of the new access.
  int AddAccess(Access access);
  // The positions in the tape of the instructions of one kind.
  std::vector<int> InstructionsOf(Instruction::Kind kind) const;
  bool Has(Instruction::Kind kind) const;
  // The accesses whose windows have this `position`, in the order of their ranges.
  std::vector<int> PartsAt(int position) const;
  size_t SeamAxis(const Window& window) const;

  // Sets Instruction::per_row, in a tape that reduces.
  void MarkPerRow();

  // It reshapes the index space and every access alike, so results do not change.
  void InsertUnitAxis(size_t axis);
};

int64_t HeapBytes(const LoopNest& nest);

}  // namespace halfpipe
