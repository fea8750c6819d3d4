// A program after fusion: stages of steps over buffers. It is the same for every device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/graph/layout.h"
#include "kernels/compiler/plan/memo.h"
#include "kernels/compiler/plan/tape.h"

namespace halfpipe {

using BufferId = int32_t;
inline constexpr BufferId kNoBuffer = -1;

struct Buffer {
  enum class Role : uint8_t {
    kBinding,  // Plan::bindings[index]
    kLiteral,  // Plan::literals[index]
    kComputed,
  };

  Role role = Role::kComputed;
  int index = 0;
  DType dtype = DType::kF32;
  int64_t elements = 0;
  bool is_output = false;

  // The rest describes computed buffers. An empty one belongs to no stage.
  int first_stage = -1;
  int last_write_stage = -1;
  int last_stage = -1;
  // One stage writes it, and row r of that stage writes the r-th of `Stage::rows` equal parts.
  bool written_in_order = false;
  // Also, only the same row reads that part, so a band needs only its own parts in memory.
  bool band_local = false;
  // Where a band-local buffer that is no output lives: an index into Stage::cell_row_bytes.
  int cell = -1;

  int64_t bytes() const { return elements * SizeOf(dtype); }
};

// Maps a step's index space to elements of a buffer.
struct Access {
  BufferId buffer = kNoBuffer;  // none for an iota
  Layout layout;
  // One more axis outside the index space: the gathered one, or K for an operand of a product.
  int64_t extra_stride = 0;
  int64_t extra_size = 1;
};

// One kernel: a tape run over an index space that is not empty and has at least one axis.
struct Step {
  enum class Kind : uint8_t {
    kMap,     // elementwise
    kRows,    // with kReduce instructions, or a kTopK
    kProduct  // over [batch..., M, N]; its tape may end in a kTopK, and has no kReduce
  };
  // Indices into `accesses`. `left` has stride 0 along N, and `right` along M. The dtypes of their
  // buffers may differ. K is at least 1.
  struct Product {
    int left = 0;
    int right = 0;
  };

  Kind kind = Kind::kMap;
  Shape shape;
  // The last `row_rank` axes form a row, which no band splits: 0 in a map, 1 in a product.
  int row_rank = 0;
  Tape tape;
  std::vector<Access> accesses;
  // Element i is set if the tape writes through accesses[i].
  std::vector<bool> written;
  std::vector<Scalar> constants;
  Product product;
  int64_t top_k = 0;
  // For people: the shape as the program wrote it, and what was fused, in order.
  Shape source_shape;
  std::vector<absl::string_view> fused;

  bool Writes(int access) const { return written[access]; }
  int64_t row_length() const;
  int64_t row_count() const { return ElementCount(shape) / row_length(); }
  int64_t depth() const { return accesses[product.left].extra_size; }
  double flops() const;
  // The memory that it owns.
  int64_t heap_bytes() const;
};

// Steps that a band of rows passes through one after another, independently of other bands.
// `rows` divides every step's row_count(): row r of the stage is the r-th equal share of each.
struct Stage {
  std::vector<Step> steps;
  int64_t rows = 1;
  // Scratch that a band needs for each of its rows. Buffers with disjoint lifetimes share a cell.
  std::vector<int64_t> cell_row_bytes;
};

struct Plan {
  struct Output {
    std::string name;
    TensorType type;
    // All of a buffer of any role. Outputs may share one.
    BufferId buffer = kNoBuffer;
    bool is_cast = false;  // as in Graph::Output
  };

  std::vector<Binding> bindings;
  std::vector<Tensor> literals;
  // The first ones are the bindings', in order.
  std::vector<Buffer> buffers;
  // A stage starts when the one before it has ended.
  std::vector<Stage> stages;
  std::vector<Output> outputs;
  // What devices have derived from this plan; it lives as long as the plan is cached.
  Memo memo;
  // The memory of what they derived while the plan was being compiled.
  int64_t lowered_bytes = 0;

  int kernel_count() const;
  double flops() const;
  // About how much memory the plan takes, with `lowered_bytes`.
  int64_t footprint_bytes() const;
};

}  // namespace halfpipe
