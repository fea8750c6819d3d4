// A program after fusion: stages of steps over buffers. It is the same for every device.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "halfpipe/tensor.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/graph/graph.h"
#include "kernels/compiler/graph/layout.h"
#include "kernels/compiler/plan/buffer.h"
#include "kernels/compiler/plan/memo.h"
#include "kernels/compiler/plan/step.h"

namespace halfpipe {

// Steps that a band of rows passes through one after another, independently of other bands.
// `rows` divides every step's row_count(): row r of the stage is the r-th equal share of each.
struct Stage {
  std::vector<std::reference_wrapper<const Step>> steps;  // of Plan::own_steps or of Plan::base
  int64_t rows = 1;
  // A cell is the scratch in which a band keeps its part of a band-local buffer. This has the size
  // of each cell, per row of the stage. Buffers with disjoint lifetimes share a cell, as values
  // share a register.
  std::vector<int64_t> cell_row_bytes;
  // How much its steps write outside the cells. That may be just some parts of a concat.
  int64_t written_bytes = 0;
  // The bindings and literals that the stage reads.
  std::vector<BufferId> inputs;
  // The computed buffers to allocate before the stage and to free after it. Buffers that live in a
  // cell are in neither list, and outputs are never freed.
  std::vector<BufferId> allocated;
  std::vector<BufferId> released;

  // How many rows of `step` make one row of the stage.
  int64_t RowsOf(const Step& step) const { return step.row_count() / rows; }
};

struct Plan {
  struct Output {
    std::string name;
    TensorType type;
    // The output is this whole buffer, after any prefix. The buffer may have any role, and several
    // outputs may share it.
    BufferId buffer = kNoBuffer;
    bool is_cast = false;  // as in Graph::Output
    // An output that is stored may begin with the first `prefix_elements` of a resident binding,
    // which no step copies. Whoever stores it joins the two. `buffer` may then be empty.
    BufferId prefix = kNoBuffer;
    int64_t prefix_elements = 0;
    // Unless this is -1, the prefix is the whole output, and whoever stores it replaces some of its
    // rows. `outputs[patch]` then has their ids [n], and the next output has the new rows [n, W].
    // Those two have no name, and follow the program's own outputs.
    int patch = -1;

    // The type of what `buffer` holds. After a prefix, it is flat.
    TensorType buffer_type() const {
      return prefix == kNoBuffer ? type
                                 : TensorType{type.dtype, {type.elements() - prefix_elements}};
    }
  };

  std::vector<Binding> bindings;
  std::vector<Tensor> literals;
  // Buffer i holds binding i. Literals and computed buffers follow the bindings.
  std::vector<Buffer> buffers;
  // A stage starts when the one before it has ended.
  std::vector<Stage> stages;
  std::vector<Output> outputs;
  // A plan of the same program at other sizes, or null. The two have the same steps in the same
  // order, and share those that the sizes do not change. Devices then share their kernels too.
  std::shared_ptr<const Plan> base;
  std::vector<Step> own_steps;
  // Each device's lowering of this plan, kept here so that it lives as long as the plan does.
  Memo memo;
  // The memory of the lowerings that were made while the plan was being compiled.
  int64_t lowered_bytes = 0;

  // How many of the leading elements of a binding or literal must be in place before rows `begin`
  // to `end` of a stage can run.
  int64_t ElementsRead(BufferId input, int stage, int64_t begin, int64_t end) const;

  int kernel_count() const;
  double flops() const;
  // The memory that the plan takes besides its steps and lowerings.
  int64_t outline_bytes() const;
  // About how much memory the plan takes, with `lowered_bytes` and without `base`.
  int64_t footprint_bytes() const;
};

}  // namespace halfpipe
