#include "kernels/simd/scan/scan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <tuple>

#include "kernels/ops/bodies.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/scan/scan.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using TotalTag = hn::CappedTag<double, kScanGroup>;
using ElementTag = hn::Rebind<float, TotalTag>;
using Totals = hn::Vec<TotalTag>;

constexpr int64_t kGroup = hn::MaxLanes(TotalTag());
constexpr int kLevels = std::countr_zero(static_cast<uint64_t>(kGroup));

// No loop here has a tail. A row's last vector runs on into whatever follows, and later stores
// overwrite its spare lanes. Only a load that would leave the block needs care.
class GroupReader {
 public:
  explicit GroupReader(const ScanBlock<float>& block)
      : end_(block.in + std::max<int64_t>((block.rows - 1) * block.pitch, 0) + block.columns) {}

  static HWY_INLINE Totals LoadWhole(const float* from) {
    return hn::PromoteTo(TotalTag(), hn::LoadU(ElementTag(), from));
  }
  HWY_INLINE Totals Load(const float* from) const {
    if (HWY_LIKELY(end_ - from >= kGroup)) return LoadWhole(from);
    std::array<float, kGroup> padded = {};
    for (int64_t i = 0; i < kGroup - 1; ++i) padded[i] = from[std::min(i, end_ - from - 1)];
    return LoadWhole(padded.data());
  }

 private:
  const float* end_;
};

template <Op kOp>
struct FloatScan {
  static constexpr double kIdentity = ScanBlock<float>::IdentityOf(kOp);

  static HWY_INLINE Totals Combine(Totals a, Totals b) {
    return kOp == Op::kAdd ? hn::Add(a, b) : hn::Mul(a, b);
  }

  static HWY_INLINE void Store(Totals totals, float* to) {
    hn::StoreU(hn::DemoteTo(ElementTag(), totals), ElementTag(), to);
  }
  static HWY_INLINE void Store(Totals base, Totals totals, float* to) {
    Store(kOp == Op::kAdd ? Combine(base, totals) : totals, to);
  }

  // Scans each run of `period` lanes of a vector, from level kLevel of Sklansky's scan on.
  template <int kLevel = 0, bool kIsDone = kLevel == kLevels>
  class Tree {
   public:
    HWY_INLINE explicit Tree(uint8_t period) : above_(period) {
      constexpr int kHalf = 1 << kLevel;
      HWY_ALIGN std::array<int64_t, kGroup> sources;
      for (int lane = 0, place = 0; lane < kGroup; ++lane) {
        sources[lane] = (place & kHalf) != 0 ? lane - place % kHalf - 1 : lane;
        place = place + 1 == period ? 0 : place + 1;
      }
      const hn::RebindToSigned<TotalTag> di;
      const auto loaded = hn::Load(di, sources.data());
      sources_ = hn::IndicesFromVec(TotalTag(), loaded);
      in_second_half_ = hn::RebindMask(TotalTag(), hn::Lt(loaded, hn::Iota(di, 0)));
    }

    HWY_INLINE Totals operator()(Totals x) const {
      return above_(
          hn::IfThenElse(in_second_half_, Combine(hn::TableLookupLanes(x, sources_), x), x));
    }

   private:
    decltype(hn::SetTableIndices(TotalTag(), static_cast<const int64_t*>(nullptr))) sources_;
    hn::Mask<TotalTag> in_second_half_;
    Tree<kLevel + 1> above_;
  };

  template <int kLevel>
  class Tree<kLevel, true> {
   public:
    HWY_INLINE explicit Tree(uint8_t /*period*/) {}
    HWY_INLINE Totals operator()(Totals x) const { return x; }
  };

  // Each vector takes as many whole rows as fit.
  static void AlongShortRows(const ScanBlock<float> block) {
    const GroupReader reader(block);
    const Tree<> scan(block.columns);
    const int64_t step = kGroup / block.columns * block.columns;
    for (int64_t i = 0; i < block.rows * block.columns; i += step) {
      Store(scan(reader.Load(block.in + i)), block.out + i);
    }
  }

  static void AlongRows(const ScanBlock<float>& shared) {
    const ScanBlock<float> block = shared;  // which the stores cannot alias
    if (block.chains == nullptr && block.columns <= kGroup && block.pitch == block.columns) {
      return AlongShortRows(block);
    }
    const TotalTag d;
    const GroupReader reader(block);
    const Tree<> scan(kGroup);
    const auto last_lane =
        hn::IndicesFromVec(d, hn::Set(hn::RebindToSigned<TotalTag>(), kGroup - 1));
    for (int64_t row = 0; row < block.rows; ++row) {
      const float* from = block.in + row * block.pitch;
      float* to = block.out + row * block.columns;
      const Totals base = hn::Set(d, block.bases != nullptr ? block.bases[row] : kIdentity);
      Totals chain = hn::Set(d, block.chains != nullptr ? block.chains[row] : kIdentity);
      int64_t i = 0;
      for (; i + kGroup <= block.columns; i += kGroup) {
        const Totals local = scan(GroupReader::LoadWhole(from + i));
        Store(base, Combine(chain, local), to + i);
        chain = Combine(chain, hn::TableLookupLanes(local, last_lane));
      }
      if (i < block.columns) Store(base, Combine(chain, scan(reader.Load(from + i))), to + i);
      if (block.chains != nullptr) block.chains[row] = hn::GetLane(chain);
    }
  }

  // Scans `length` rows of one vector of columns, with the additions that a Tree makes.
  static HWY_INLINE Totals DownVector(const GroupReader& reader, const float* from, int64_t pitch,
                                      float* to, int64_t columns, int64_t length, Totals base,
                                      Totals chain) {
    for (;;) {
      std::array<Totals, kLevels + 1> first_halves;
      HWY_UNROLL(8)
      for (int place = 0; place < kGroup; ++place, from += pitch, to += columns) {
        if (length-- == 0) return chain;
        Totals local = reader.Load(from);
        HWY_UNROLL(3)
        for (int level = 0; level < kLevels; ++level) {
          if ((place >> level & 1) != 0) local = Combine(first_halves[level], local);
          if ((place + 1) % (2 << level) == 1 << level) first_halves[level] = local;
        }
        const Totals totals = Combine(chain, local);
        Store(base, totals, to);
        if (place == kGroup - 1) chain = totals;
      }
    }
  }

  static void DownColumns(const ScanBlock<float>& shared) {
    const ScanBlock<float> block = shared;  // which the stores cannot alias
    const TotalTag d;
    const GroupReader reader(block);
    const Totals identity = hn::Set(d, kIdentity);
    // The last vector goes first, since its spare lanes land on the start of the next row.
    const int64_t last = (block.columns - 1) / kGroup * kGroup;
    for (int64_t next = 0; next <= last; next += kGroup) {
      const int64_t column = next == 0 ? last : next - kGroup;
      const Totals base = block.bases != nullptr ? hn::LoadU(d, block.bases + column) : identity;
      const Totals start = block.chains != nullptr ? hn::LoadU(d, block.chains + column) : identity;
      for (int64_t row = 0; row < block.rows; row += block.length) {
        const Totals chain = DownVector(reader, block.in + row * block.pitch + column, block.pitch,
                                        block.out + row * block.columns + column, block.columns,
                                        block.length, base, start);
        if (block.chains != nullptr) hn::StoreU(chain, d, block.chains + column);
      }
    }
  }
};

// Integers are exact in any order, and one addition a cycle keeps up with memory.
template <Op kOp>
struct IntegerScan {
  static constexpr int64_t kIdentity = ScanBlock<int64_t>::IdentityOf(kOp);
  static constexpr auto kCombine = kOp == Op::kIntAdd ? bodies::IntAdd : bodies::IntMultiply;

  static void AlongRows(const ScanBlock<int64_t>& shared) {
    const ScanBlock<int64_t> block = shared;  // which the stores cannot alias
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t* from = block.in + row * block.pitch;
      int64_t* to = block.out + row * block.columns;
      int64_t total = block.chains != nullptr ? block.chains[row] : kIdentity;
      HWY_UNROLL(2)
      for (int64_t i = 0; i < block.columns; ++i) to[i] = total = kCombine(total, from[i]);
      if (block.chains != nullptr) block.chains[row] = total;
    }
  }

  static void DownColumns(const ScanBlock<int64_t>& shared) {
    const ScanBlock<int64_t> block = shared;  // which the stores cannot alias
    for (int64_t first = 0; first < block.rows; first += block.length) {
      const int64_t* above = block.chains;
      for (int64_t row = first; row < first + block.length; ++row) {
        const int64_t* from = block.in + row * block.pitch;
        int64_t* to = block.out + row * block.columns;
        if (above == nullptr) {
          std::copy_n(from, block.columns, to);
        } else {
#pragma omp simd
          for (int64_t i = 0; i < block.columns; ++i) to[i] = kCombine(above[i], from[i]);
        }
        above = to;
      }
      if (block.chains != nullptr) std::copy_n(above, block.columns, block.chains);
    }
  }
};

template <typename Scan>
auto LoopOf(bool down_columns) {
  return down_columns ? Scan::DownColumns : Scan::AlongRows;
}

std::tuple<ScanLoop<float>, ScanLoop<int64_t>> ScanLoops(Op op, bool down_columns) {
  if (op == Op::kAdd || op == Op::kIntAdd) {
    return {LoopOf<FloatScan<Op::kAdd>>(down_columns),
            LoopOf<IntegerScan<Op::kIntAdd>>(down_columns)};
  }
  return {LoopOf<FloatScan<Op::kMultiply>>(down_columns),
          LoopOf<IntegerScan<Op::kIntMultiply>>(down_columns)};
}

}  // namespace
}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfpipe::simd {

HWY_EXPORT(ScanLoops);

template <typename Lane>
ScanLoop<Lane> FindScanLoop(Op op, bool down_columns) {
  return std::get<ScanLoop<Lane>>(HWY_DYNAMIC_DISPATCH(ScanLoops)(op, down_columns));
}

template ScanLoop<float> FindScanLoop(Op op, bool down_columns);
template ScanLoop<int64_t> FindScanLoop(Op op, bool down_columns);

}  // namespace halfpipe::simd
#endif
