// A step of a plan, ready to run on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/base/check.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/common/strip.h"
#include "kernels/cpu/common/tuning.h"

namespace halfpipe::cpu {

// Where one band finds the buffers of one step. A kernel names them by the index of an access,
// since it may serve several steps that differ only in their buffers.
class BandMemory {
 public:
  virtual ~BandMemory() = default;

  virtual Region RegionOf(int access) const = 0;
};

// Receives a block of a value that a tape returns instead of storing. `result` is an index into
// TapeProgram::results.
using ResultSink = absl::FunctionRef<void(const Rect& block, int result, Strip lanes)>;

// The rows of one step that belong to one band.
struct Share {
  int64_t begin = 0;  // rows of the step
  int64_t end = 0;
  // The kernel should cut the share into enough tiles to keep this many workers busy.
  int workers = 1;
  // These are set only while a tile runs. The workspace keeps its content through all the passes.
  const BandMemory* memory = nullptr;
  std::byte* workspace = nullptr;
  // Receives what the tape yields. Set by a kernel that wraps another, as top-k does.
  const ResultSink* yields = nullptr;

  int64_t rows() const { return end - begin; }
};

class Operand;

// A share goes through the kernel's passes in order, and the tiles of one pass may run in parallel.
// How a share is cut into tiles never changes a result. Immutable; the plan must outlive it.
class Kernel {
 public:
  struct Needs {
    int passes = 1;
    // The workspace that each row of a share needs.
    int64_t workspace_row_bytes = 0;
    // Shares with fewer rows than this run slower.
    int64_t good_rows = 1;
    // Shares run best if they start and end at multiples of this many rows.
    int64_t row_multiple = 1;
    // A rough estimate for the whole step on one core.
    double seconds = 0;
  };

  // What a joint pass needs in order to multiply in a kernel's stead.
  struct Multiplication {
    const Operand* left = nullptr;
    const Operand* right = nullptr;
    // The passes that it then replaces.
    int first_pass = 0;
    int passes = 1;
    double epilogue_seconds = 0;  // for each element
  };

  virtual ~Kernel() = default;

  virtual Needs needs() const = 0;
  // For `explain`. Empty if there was nothing to choose.
  virtual std::string algorithm() const { return ""; }
  // Roughly the memory of the kernel object, for the plan cache's budget.
  virtual int64_t footprint_bytes() const = 0;
  virtual int64_t TileCount(const Share& share, int pass) const = 0;
  virtual absl::Status RunTile(const Share& share, int pass, int64_t tile) const = 0;

  // These two are for steps that have a product.
  virtual std::optional<Multiplication> multiplication() const { return std::nullopt; }
  // Runs the epilogue on sums that are laid out as Strategy::Multiply() returns them.
  virtual absl::Status TakeSums(const Share& /*share*/, const Rect& /*area*/,
                                const Strip& /*sums*/) const {
    HP_UNREACHABLE();
  }
};

// What every kernel is made from, besides the parameters of its kind of step.
struct StepContext {
  const Plan& plan;
  const LoopNest& nest;
  const Tuning& tuning;
  // A share has at most about this many rows, since a band's memory is bounded.
  int64_t most_share_rows = 1;
};

// One for each kind of step, in the folders beside this one.
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const MapStep& map);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ReduceStep& reduce);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const SegmentSumStep& sum);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ProductStep& product);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const TopKStep& top_k);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const AttentionStep& attention);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ScanStep& scan);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const SortStep& sort);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ScatterStep& scatter);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const ConvStep& conv);
std::unique_ptr<Kernel> MakeKernel(const StepContext& context, const PoolStep& pool);

}  // namespace halfpipe::cpu
