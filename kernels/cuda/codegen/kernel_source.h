// Tapes as CUDA source. The text is made of names from the headers in kernel/ and of instruction
// numbers. Sizes, strides and constants arrive as arguments, so nothing of a request is in it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/compiler/plan/tape.h"

namespace halfpipe::cuda {

// Every source defines one kernel of this name, with one parameter.
inline constexpr const char* kKernelName = "halfpipe_kernel";

struct KernelHeader {
  const char* name;
  const char* text;
};

// The headers that the sources include. Their text is embedded in the binary, for NVRTC.
std::span<const KernelHeader> KernelHeaders();

// What a kLoadParts reads. The windows depend on sizes, and so come with the views of each launch.
struct Concat {
  struct Part {
    int access = 0;
    int type = 0;  // an index into `types`
  };

  int position = 0;          // the instruction's argument
  std::vector<DType> types;  // distinct
  std::vector<Part> parts;   // in the order of their windows
};

// Says that memory is contiguous along another axis than the last, so that neighbouring threads
// should lie along that one. It changes the kernel's speed, never its results.
struct Crossing {
  // The cross axis, or -1 for none. In a reduction it is the last axis before those of the row.
  int axis = -1;
  // The loads and stores that run along it, by their positions in the tape. In a map, they pass
  // through tiles in shared memory.
  std::vector<int> instructions;
};

// A tape with no kYield, as a kernel over `rank` axes. Only an epilogue has a kReceive.
struct TapeKernel {
  Tape tape;
  std::vector<Concat> concats;
  Crossing crossing;
  int rank = 1;
  int row_rank = 0;  // 0 if nothing is reduced
  int width = 1;     // elements that a thread takes at once
  // Whether the kernel is only for rows of up to kernel::kLongestHeldRow elements.
  bool holds_rows = false;
  int reductions = 0;
  // Reductions that need an earlier one's result go in a later pass over the row.
  int passes = 1;
  bool last_pass_has_elements = true;  // or only computes and stores values of whole rows
  int words = 0;                       // as in kernel::Arguments
  std::string source;

  const Concat& ConcatOf(const Instruction& load_parts) const;
  // The heap memory that the kernel owns.
  int64_t heap_bytes() const;
};

// `row_rank` matters only if the tape has a kReduce. With `short_rows`, no launch may have a row of
// more than kernel::kLongestHeldRow elements.
TapeKernel MakeTapeKernel(Tape tape, int rank, int row_rank, std::vector<Concat> concats = {},
                          Crossing crossing = {}, bool short_rows = false);

// A hand-written kernel that ends in a tape.
struct KernelBody {
  const char* header = nullptr;  // in kernel/
  // A class there, with a type Arguments, the launch bounds kThreads and kResidentBlocks, and
  //   template <typename Epilogue> static void Run(const Arguments&, const Epilogue&)
  std::string type;
  int siblings = 1;  // the steps that share a launch
};

// The kernel's parameter is a kernel::SiblingArguments. The tape has no kReduce.
TapeKernel MakeFusedKernel(const KernelBody& body, Tape tape, int rank,
                           std::vector<Concat> concats);

// The name of a type in kernel/lanes.h.
absl::string_view TypeName(DType dtype);

// A tape that stores what `load` reads, as `to`, at the access `target`. It converts floats and
// bytes to any float type.
Tape CopyTape(Instruction load, DType to, int target);
// Copies access 0 to access 1.
TapeKernel MakeCopyKernel(DType from, DType to, int rank);

// The kernel of kernel/non_finite/count.h.
std::string NonFiniteSource();
// The kernel of kernel/scan/scan.h.
std::string ScanSource(Op op, DType elements, DType results, int rank);

// The two kernels of kernel/selection.h.
std::string ShortRowSelectionSource(DType scores, DType values);
std::string BlockSelectionSource(DType scores, DType values);

// The kernel of kernel/sort.h.
std::string SortSource(DType elements, DType values);

// The kernel of kernel/scatter.h.
std::string ScatterSource(DType ids, DType updates, DType table, bool adds);

}  // namespace halfpipe::cuda
