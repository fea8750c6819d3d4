#include "kernels/simd/pool.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "kernels/base/arithmetic.h"
#include "kernels/tensor/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/pool.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

static_assert(kVectorLanes <= kPoolSlack);

// Rows of vectors, each of which combines `taps` vectors of the input. Distances count floats.
struct Sweep {
  struct Side {
    int64_t pitch;  // between rows
    int64_t step;   // between the vectors of a row
  };

  int64_t rows;
  int64_t vectors;
  int64_t taps;
  int64_t tap_stride;
  Side in;
  Side out;
};

template <Op kOp>
class Pooler {
 public:
  static constexpr float kIdentity = kOp == Op::kAdd ? 0 : -std::numeric_limits<float>::infinity();

  Pooler(const PoolBlock& block, float* scratch, std::span<const std::byte> upcoming)
      : block_(block),
        pitch_(block.scratch_pitch()),
        columns_(scratch + pitch_),
        upcoming_(upcoming) {}

  // Fills `columns_` with a row for each row of the result. The gaps between those hold the
  // identity, and so serve as the padding of both their neighbours.
  void CombineRows(const float* in) {
    const auto& [planes, height, width] = block_;
    const int64_t vectors = DivideUp(width.inputs, kVectorLanes);
    const Test is_inside = hn::FirstN(FloatTag(), width.inputs - (vectors - 1) * kVectorLanes);
    const auto as_is = [](Real x) HWY_ATTR { return x; };
    const auto padded = [&](Real x) HWY_ATTR { return Select(is_inside, x, kIdentity); };
    for (int64_t y = 0; y < height.outputs; ++y) {
      const int64_t top = y * height.stride - height.padding;
      const int64_t first = std::max<int64_t>(top, 0);
      Run({.rows = planes,
           .vectors = vectors,
           .taps = std::min(top + height.size, height.inputs) - first,
           .tap_stride = width.inputs,
           .in = {height.inputs * width.inputs, kVectorLanes},
           .out = {height.outputs * pitch_, kVectorLanes}},
          in + first * width.inputs, columns_ + y * pitch_, as_is, padded);
    }
    const Real identity = kIdentity;
    const int64_t rows = planes * height.outputs;
    for (int64_t x = pitch_ - RoundUp(width.padding, kVectorLanes); x < pitch_; x += kVectorLanes) {
      hn::Store(identity.lanes, FloatTag(), columns_ - pitch_ + x);
    }
    for (int64_t x = vectors * kVectorLanes; x < pitch_; x += kVectorLanes) {
      for (int64_t row = 0; row < rows; ++row) {
        hn::Store(identity.lanes, FloatTag(), columns_ + row * pitch_ + x);
      }
    }
  }

  // A vector has the window at each of its positions, and a permutation keeps those that the stride
  // selects. The next vector overwrites the spare lanes.
  void CombineColumns(float* out) {
    const auto& [planes, height, width] = block_;
    const int64_t kept = DivideUp(kVectorLanes, width.stride);
    const Sweep sweep{.rows = planes * height.outputs,
                      .vectors = DivideUp(width.outputs, kept),
                      .taps = width.size,
                      .tap_stride = 1,
                      .in = {pitch_, kept * width.stride},
                      .out = {width.outputs, kept}};
    HWY_ALIGN std::array<int32_t, kVectorLanes> sources = {};
    for (int64_t i = 0; i < kept; ++i) sources[i] = static_cast<int32_t>(i * width.stride);
    const auto indices = hn::SetTableIndices(FloatTag(), sources.data());
    const auto selected = [&](Real x) HWY_ATTR -> Real {
      if (kOp == Op::kAdd) x = x + kIdentity;  // a sum starts from +0, so it is never -0
      return hn::TableLookupLanes(x.lanes, indices);
    };
    Run(sweep, columns_ - width.padding, out, selected, selected);
  }

 private:
  // `finish` maps each vector before it is stored, and `finish_last` the last of a row.
  template <typename Finish, typename FinishLast>
  HWY_INLINE void Run(const Sweep& sweep, const float* in, float* out, Finish finish,
                      FinishLast finish_last) {
    if (sweep.taps == 2) return RunWith<2>(sweep, in, out, finish, finish_last);
    if (sweep.taps == 3) return RunWith<3>(sweep, in, out, finish, finish_last);
    RunWith<0>(sweep, in, out, finish, finish_last);
  }

  // The loop over taps is unrolled unless `kTaps` is 0.
  template <int64_t kTaps, typename Finish, typename FinishLast>
  HWY_INLINE void RunWith(const Sweep sweep, const float* in, float* out, Finish finish,
                          FinishLast finish_last) {
    const std::byte* ahead = upcoming_.data();
    const std::byte* const end = ahead + upcoming_.size();
    const auto combine = [&](const float* from) HWY_ATTR {
      if (end - ahead >= kCacheLineBytes) {
        __builtin_prefetch(ahead, /*rw=*/0, /*locality=*/2);
        ahead += kCacheLineBytes;
      }
      Real total = hn::LoadU(FloatTag(), from);
      HWY_UNROLL(2)
      for (int64_t tap = 1; tap < (kTaps > 0 ? kTaps : sweep.taps); ++tap) {
        const Real next = hn::LoadU(FloatTag(), from + tap * sweep.tap_stride);
        total = kOp == Op::kAdd ? total + next : Maximum(total, next);
      }
      return total;
    };
    for (int64_t row = 0; row < sweep.rows; ++row) {
      const float* from = in + row * sweep.in.pitch;
      float* to = out + row * sweep.out.pitch;
      for (int64_t i = 1; i < sweep.vectors; ++i, from += sweep.in.step, to += sweep.out.step) {
        hn::StoreU(finish(combine(from)).lanes, FloatTag(), to);
      }
      hn::StoreU(finish_last(combine(from)).lanes, FloatTag(), to);
    }
    upcoming_ = {ahead, end};
  }

  const PoolBlock block_;
  const int64_t pitch_;
  float* const columns_;
  std::span<const std::byte> upcoming_;
};

template <Op kOp>
void PoolBy(const PoolBlock& block, const float* in, float* scratch, float* out,
            std::span<const std::byte> upcoming) {
  Pooler<kOp> pooler(block, scratch, upcoming);
  pooler.CombineRows(in);
  pooler.CombineColumns(out);
}

void PoolAny(Op op, const PoolBlock& block, const float* in, float* scratch, float* out,
             std::span<const std::byte> upcoming) {
  (op == Op::kAdd ? PoolBy<Op::kAdd> : PoolBy<Op::kMaximum>)(block, in, scratch, out, upcoming);
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(PoolAny);

void Pool(Op op, const PoolBlock& block, const float* in, float* scratch, float* out,
          std::span<const std::byte> upcoming) {
  HWY_DYNAMIC_DISPATCH(PoolAny)(op, block, in, scratch, out, upcoming);
}

}  // namespace halfpipe::simd
#endif
