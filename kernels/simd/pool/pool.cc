#include "kernels/simd/pool/pool.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "kernels/base/arithmetic.h"
#include "kernels/simd/matmul/widen_matrix.h"
#include "kernels/tensor/memory.h"
#include "kernels/tensor/visit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/pool/pool.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"
#include "kernels/simd/lanes/vector_bodies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

static_assert(kVectorLanes <= kPoolSlack);

// Rows of vectors, each of which combines `taps` vectors of the input. Distances count elements.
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

// The distances in an array of [outer][pooled axis][lanes].
struct Pitches {
  int64_t outer;
  int64_t pooled;
};

template <Op kOp>
class Pooler {
 public:
  Pooler(const PoolBlock& block, std::span<const std::byte> upcoming)
      : block_(block), pitch_(block.scratch_pitch()), upcoming_(upcoming) {}

  // The scratch gets a row for each row of the result. The gaps between those hold the identity,
  // and so serve as the padding of both their neighbours.
  void AlongRows(const PoolInput& input, float* scratch, float* out) {
    const auto& [planes, height, width, across_planes] = block_;
    float* const first = scratch + pitch_;
    CombineRows(input, planes, input.plane_stride, width.inputs, first,
                {height.outputs * pitch_, pitch_});
    const int64_t rows = planes * height.outputs;
    const FloatVector identity = hn::Set(FloatTag(), kIdentity);
    for (int64_t x = RoundUp(width.padding, kVectorLanes); x > 0; x -= kVectorLanes) {
      hn::Store(identity, FloatTag(), first - x);
    }
    for (int64_t x = RoundUp(width.inputs, kVectorLanes); x < pitch_; x += kVectorLanes) {
      for (int64_t row = 0; row < rows; ++row)
        hn::Store(identity, FloatTag(), first + row * pitch_ + x);
    }

    // A vector has the window at each of its positions, and a permutation keeps those that the
    // stride selects. The next vector overwrites the spare lanes.
    const int64_t kept = DivideUp(kVectorLanes, width.stride);
    HWY_ALIGN std::array<int32_t, kVectorLanes> sources = {};
    for (int64_t i = 0; i < kept; ++i) sources[i] = static_cast<int32_t>(i * width.stride);
    const auto indices = hn::SetTableIndices(FloatTag(), sources.data());
    const auto selected = [indices](Real x)
                              HWY_ATTR -> Real { return hn::TableLookupLanes(x.lanes, indices); };
    Run({.rows = rows,
         .vectors = DivideUp(width.outputs, kept),
         .taps = width.size,
         .tap_stride = 1,
         .in = {pitch_, kept * width.stride},
         .out = {width.outputs, kept}},
        first - width.padding, out, selected, selected);
  }

  // The scratch is [row][column][plane] after each half, and a transpose ends the work.
  void AcrossPlanes(const PoolInput& input, float* scratch, float* out) {
    const auto& [planes, height, width, across_planes] = block_;
    const int64_t row_floats = width.inputs * pitch_;
    CombineRows(input, width.inputs, input.column_stride, planes, scratch, {pitch_, row_floats});
    float* const pooled = scratch + height.outputs * row_floats;
    CombineAlong(width, height.outputs, planes, scratch, {row_floats, pitch_}, pooled,
                 {width.outputs * pitch_, pitch_});
    const int64_t area = height.outputs * width.outputs;
    Prefetcher none;
    WidenMatrix(MatrixOfFloats(pooled, pitch_).Transposed(), planes, area, out, area, none);
  }

 private:
  static constexpr float kIdentity = kOp == Op::kAdd ? 0 : -std::numeric_limits<float>::infinity();

  static HWY_INLINE Real Combine(Real a, Real b) { return kOp == Op::kAdd ? a + b : Maximum(a, b); }

  void CombineRows(const PoolInput& input, int64_t outer, int64_t outer_stride, int64_t lanes,
                   float* out, Pitches out_pitches) {
    VisitFloatType(input.dtype, [&]<typename T>(T) {
      CombineAlong(block_.height, outer, lanes, reinterpret_cast<const T*>(input.data),
                   {outer_stride, input.row_stride}, out, out_pitches);
    });
  }

  // Pools along an axis other than that of the lanes. Spare lanes get the identity.
  template <typename T>
  HWY_NOINLINE void CombineAlong(const PoolAxis axis, int64_t outer, int64_t lanes, const T* in,
                                 Pitches from, float* out, Pitches to) {
    const int64_t vectors = DivideUp(lanes, kVectorLanes);
    const Test exists = hn::FirstN(FloatTag(), lanes - (vectors - 1) * kVectorLanes);
    // A sum starts from +0, and so is never -0.
    const auto whole = [](Real x) HWY_ATTR { return kOp == Op::kAdd ? x + kIdentity : x; };
    const auto last = [exists, whole](Real x)
                          HWY_ATTR { return Select(exists, whole(x), kIdentity); };
    for (int64_t i = 0; i < axis.outputs; ++i) {
      const int64_t start = i * axis.stride - axis.padding;
      const int64_t first = std::max<int64_t>(start, 0);
      Run({.rows = outer,
           .vectors = vectors,
           .taps = std::min(start + axis.size, axis.inputs) - first,
           .tap_stride = from.pooled,
           .in = {from.outer, kVectorLanes},
           .out = {to.outer, kVectorLanes}},
          in + first * from.pooled, out + i * to.pooled, whole, last);
    }
  }

  // `finish` maps each vector before it is stored, and `finish_last` the last of a row.
  template <typename T, typename Finish, typename FinishLast>
  HWY_INLINE void Run(const Sweep& sweep, const T* in, float* out, Finish finish,
                      FinishLast finish_last) {
    if (sweep.taps == 1) return RunWith<1>(sweep, in, out, finish, finish_last);
    if (sweep.taps == 2) return RunWith<2>(sweep, in, out, finish, finish_last);
    if (sweep.taps == 3) return RunWith<3>(sweep, in, out, finish, finish_last);
    RunWith<0>(sweep, in, out, finish, finish_last);
  }

  // The loop over taps is unrolled unless `kTaps` is 0.
  template <int64_t kTaps, typename T>
  static HWY_INLINE Real CombineTaps(const T* from, int64_t taps, int64_t stride) {
    const auto tap = [&](int64_t i)
                         HWY_ATTR -> Real { return Widen(FloatTag(), from + i * stride); };
    Real total = tap(0);
    int64_t i = 1;
    // A maximum is the same in any order, and this one has a shorter chain of dependencies.
    for (; kOp == Op::kMaximum && kTaps == 0 && i + 3 <= taps; i += 3) {
      total = Combine(total, Combine(Combine(tap(i), tap(i + 1)), tap(i + 2)));
    }
    HWY_UNROLL(2)
    for (; i < (kTaps > 0 ? kTaps : taps); ++i) total = Combine(total, tap(i));
    return total;
  }

  template <int64_t kTaps, typename T, typename Finish, typename FinishLast>
  HWY_INLINE void RunWith(const Sweep sweep, const T* in, float* out, Finish finish,
                          FinishLast finish_last) {
    const std::byte* ahead = upcoming_.data();
    const std::byte* const end = ahead + (upcoming_.size() & -kCacheLineBytes);
    const auto combine = [&](const T* from) HWY_ATTR {
      if (ahead != end) {
        __builtin_prefetch(ahead, /*rw=*/0, /*locality=*/2);
        ahead += kCacheLineBytes;
      }
      return CombineTaps<kTaps>(from, sweep.taps, sweep.tap_stride);
    };
    for (int64_t row = 0; row < sweep.rows; ++row) {
      const T* from = in + row * sweep.in.pitch;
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
  std::span<const std::byte> upcoming_;
};

void PoolAny(Op op, const PoolBlock& block, const PoolInput& input, float* scratch, float* out,
             std::span<const std::byte> upcoming) {
  const auto run = [&](auto pooler) HWY_ATTR {
    block.across_planes ? pooler.AcrossPlanes(input, scratch, out)
                        : pooler.AlongRows(input, scratch, out);
  };
  op == Op::kAdd ? run(Pooler<Op::kAdd>(block, upcoming))
                 : run(Pooler<Op::kMaximum>(block, upcoming));
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(PoolAny);

void Pool(Op op, const PoolBlock& block, const PoolInput& input, float* scratch, float* out,
          std::span<const std::byte> upcoming) {
  HWY_DYNAMIC_DISPATCH(PoolAny)(op, block, input, scratch, out, upcoming);
}

}  // namespace halfpipe::simd
#endif
