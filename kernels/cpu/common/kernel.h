// A step of a plan, ready to run on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/cpu/tape/walk.h"

namespace halfpipe::cpu {

// Where one band finds its buffers.
class BandMemory {
 public:
  virtual Region RegionOf(BufferId buffer) const = 0;

 protected:
  ~BandMemory() = default;
};

// A band's share of a step.
struct Share {
  int64_t begin = 0;  // rows of the step
  int64_t end = 0;
  int workers = 1;  // that should find a tile
  // These two are set only while a tile runs. The workspace lasts through the kernel's passes.
  const BandMemory* memory = nullptr;
  std::byte* workspace = nullptr;

  int64_t rows() const { return end - begin; }
};

// Immutable, and refers to its plan. How a share is cut into tiles never changes a result.
class Kernel {
 public:
  struct Needs {
    int passes = 1;
    int64_t workspace_row_bytes = 0;
    // Shares with fewer rows than this run slower.
    int64_t good_rows = 1;
    // For the whole step on one core, roughly.
    double seconds = 0;
  };

  virtual ~Kernel() = default;

  virtual Needs needs() const = 0;
  // About the memory of the kernel itself.
  virtual int64_t footprint_bytes() const = 0;
  virtual int64_t TileCount(const Share& share, int pass) const = 0;
  virtual absl::Status RunTile(const Share& share, int pass, int64_t tile) const = 0;
};

// For maps, rows that fit a block, and rankings.
std::unique_ptr<Kernel> MakeTapeKernel(const Plan& plan, const Step& step);
// For reductions over rows that are longer than kLongestRow, or that run better columnwise.
inline constexpr int64_t kLongestRow = 8192;
std::unique_ptr<Kernel> MakeLongRowKernel(const Plan& plan, const Step& step);
std::unique_ptr<Kernel> MakeProductKernel(const Plan& plan, const Step& step);

}  // namespace halfpipe::cpu
