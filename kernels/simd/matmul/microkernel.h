// The innermost loop of a matrix product.
#pragma once

#include <array>
#include <cstdint>

#include "halfpipe/dtype.h"
#include "kernels/base/check.h"
#include "kernels/simd/matmul/prefetcher.h"
#include "kernels/tensor/memory.h"

namespace halfpipe::simd {

// c += a @ b, for a number of rows and of vectors of columns that the microkernel fixes. Each
// element is one chain of multiply-adds in the order of the depth, so no choice of microkernel, and
// no cut of the depth into several calls, changes its bits. Pitches are in elements. The rows of
// `c` are stored last, and in order.
struct MicroProduct {
  const float* a = nullptr;
  int64_t a_pitch = 0;
  const void* b = nullptr;
  int64_t b_pitch = 0;
  int64_t depth = 0;
  float* c = nullptr;
  int64_t c_pitch = 0;
  bool starts_chain = false;  // if so, the sums start from zero instead of from `c`
  // These two are for InPlace::packing.
  int64_t group_pitch = 0;
  float* panel = nullptr;
};

// A microkernel calls Prefetcher::Tick() once in this many steps along K.
inline constexpr int64_t kDepthPerTick = 8;

struct Microkernels {
  using Kernel = void (*)(const MicroProduct& product, Prefetcher& ahead);
  static constexpr int kMaxRows = 6;
  static constexpr int kVectorLimit = 4;
  static constexpr int kColumnsInPlace = 16;
  // Indexed by rows - 1. An entry is null if its accumulators would not fit the registers.
  using ByRows = std::array<Kernel, kMaxRows>;
  // Indexed by vectors - 1.
  using ByVectors = std::array<ByRows, kVectorLimit>;

  // Microkernels that read `b` as it is stored, without packing.
  struct InPlace {
    // `b` has contiguous rows, `b_pitch` apart and `max_vectors` wide.
    ByRows along_rows = {};
    // `b` has kColumnsInPlace contiguous columns, `b_pitch` apart. K advances by one cache line of
    // `b` at a time, and must be at least that long; a partial last line is read overlapping the
    // one before it. `a` is packed to match: for each such span of K, its rows end to end.
    ByRows down_columns = {};
    // `b` is `max_vectors` wide, in groups of 16 contiguous columns that are `group_pitch` apart,
    // so it may be row-major or interleaved. The kernel also stores it, widened, to `panel` for the
    // rows that follow, which hides that work behind its own. It is null for fewer than four rows.
    ByRows packing = {};
  };

  const InPlace& in_place(DType dtype) const {
    switch (dtype) {
      case DType::kF16:
        return f16;
      case DType::kBf16:
        return bf16;
      case DType::kF32:
        return f32;
      case DType::kU8:
        return u8;
      case DType::kI8:
        return i8;
      case DType::kI32:
      case DType::kI64:
      case DType::kBool:
        break;
    }
    HP_UNREACHABLE();
  }

  int64_t lanes = 0;
  int64_t max_vectors = 0;
  // `b` is a panel: dense f32, aligned to a vector.
  ByVectors on_panel = {};
  // The same, but each word of `a` and `b` is a pair from PairMatrix(), and the depth counts words.
  // Where the CPU or the target lacks the dot instruction, these emulate it.
  ByVectors on_pairs = {};
  bool pairs_are_faster = false;
  InPlace f16;
  InPlace bf16;
  InPlace f32;
  InPlace u8;
  InPlace i8;
  // Chains as above, but each lane has its own pair of factors: sums[lane] += a[k * a_step][lane] *
  // b[k * b_step][lane] for one vector of lanes.
  void (*multiply_lanes)(const float* a, int64_t a_step, const float* b, int64_t b_step,
                         int64_t depth, float* sums) = nullptr;
};

const Microkernels& BestMicrokernels();

}  // namespace halfpipe::simd
