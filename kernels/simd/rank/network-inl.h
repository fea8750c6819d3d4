// A bitonic sorting network over arrays of keys. Two sorted runs are merged by a "flip", which
// compares keys at mirrored places, and then by "half-cleaners", which compare keys that are half a
// run, a quarter of a run, ... apart. Every comparison puts the lower key first.
#if defined(HALFPIPE_SIMD_RANK_NETWORK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HALFPIPE_SIMD_RANK_NETWORK_INL_H_
#undef HALFPIPE_SIMD_RANK_NETWORK_INL_H_
#else
#define HALFPIPE_SIMD_RANK_NETWORK_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "hwy/highway.h"
#include "kernels/base/arithmetic.h"
#include "kernels/simd/rank/keys.h"

HWY_BEFORE_NAMESPACE();
namespace halfpipe::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Lane i of the result is lane kSource(i) of `a` and `b` laid end to end. Highway has no such
// permutation, which is one instruction with AVX-512 and which compilers build well from others.
template <int (*kSource)(int), class V, int... kLane>
HWY_INLINE V Permute(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute of a dependent alias.
  typedef hn::TFromV<V> Raw __attribute__((vector_size(sizeof(V))));
  return __builtin_bit_cast(
      V, __builtin_shufflevector(__builtin_bit_cast(Raw, a), __builtin_bit_cast(Raw, b),
                                 std::integral_constant<int, kSource(kLane)>::value...));
}

// Key is SmallKey or NarrowKey. With kAcrossLanes each lane is an array of its own, and otherwise
// there is one array. The private functions count vectors, not keys.
template <typename Key, bool kAcrossLanes>
class Network {
  using KeyTag = hn::ScalableTag<Key>;
  using Compared = std::conditional_t<std::is_same_v<Key, NarrowKey>, double, Key>;
  using Vector = hn::Vec<hn::ScalableTag<Compared>>;

 public:
  static constexpr int kLanes = hn::MaxLanes(KeyTag());
  // A block is as many vectors as are sorted in registers. Only AVX-512 has registers for more than
  // 8, and a short row in each lane would be padded too much.
  static constexpr int kBlock = HWY_TARGET <= HWY_AVX3 && !kAcrossLanes ? 16 : 8;

  // Overwrites what follows the `count` keys, up to the end of a block, or of 8 vectors if they
  // fit.
  static void Sort(Key* keys, int64_t count) {
    if (count <= int64_t{2} * kLanes) return SortFew<2>(keys, count);
    if (count <= int64_t{4} * kLanes) return SortFew<4>(keys, count);
    if constexpr (kBlock > 8) {
      if (count <= int64_t{8} * kLanes) return SortFew<8>(keys, count);
    }
    const int64_t padded = RoundUp(count, int64_t{kBlock} * kLanes);
    Pad(keys, count, padded);
    SortBlocks(keys, padded / kLanes);
  }

 private:
  // Whether there are comparisons within a vector.
  static constexpr bool kMixesLanes = !kAcrossLanes && kLanes > 1;

  static HWY_INLINE Vector Load(const Key* keys, int64_t vector) {
    return hn::BitCast(hn::DFromV<Vector>(), hn::LoadU(KeyTag(), keys + vector * kLanes));
  }
  static HWY_INLINE void Store(Vector v, Key* keys, int64_t vector) {
    hn::StoreU(hn::BitCast(KeyTag(), v), KeyTag(), keys + vector * kLanes);
  }

  static HWY_INLINE void Pad(Key* keys, int64_t count, int64_t padded) {
    const auto last = hn::BitCast(
        KeyTag(), hn::Set(hn::DFromV<Vector>(), std::numeric_limits<Compared>::has_infinity
                                                    ? std::numeric_limits<Compared>::infinity()
                                                    : std::numeric_limits<Compared>::max()));
    int64_t i = count / kLanes * kLanes;
    if (i < count) {
      const auto used = hn::FirstN(KeyTag(), count - i);
      hn::StoreU(hn::IfThenElse(used, hn::LoadU(KeyTag(), keys + i), last), KeyTag(), keys + i);
      i += kLanes;
    }
    for (; i < padded; i += kLanes) hn::StoreU(last, KeyTag(), keys + i);
  }

  // Permutations, within groups of kGroup lanes. Those with a kHalf make two vectors of two.
  template <int kGroup>
  static constexpr int Mirror(int lane) {
    return lane ^ (kGroup - 1);
  }
  template <int kGroup, int kHalf>
  static constexpr int JoinHalves(int lane) {
    return ((lane & kGroup / 2) != 0 ? kLanes : 0) + (lane & ~(kGroup / 2)) + kHalf * kGroup / 2;
  }
  template <int kGroup, int kHalf>
  static constexpr int Interleave(int lane) {
    return lane % 2 * kLanes + lane / kGroup * kGroup + lane % kGroup / 2 + kHalf * kGroup / 2;
  }
  template <int kGroup, int kHalf>
  static constexpr int Unfold(int lane) {
    return ((lane & kGroup / 2) != 0 ? kLanes : 0) + (kHalf == 0 ? lane : Mirror<kGroup>(lane));
  }

  template <int (*kSource)(int)>
  static HWY_INLINE Vector Permuted(Vector a, Vector b) {
    return Permute<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
  }
  template <int (*kFirst)(int), int (*kSecond)(int)>
  static HWY_INLINE void PermuteBoth(Vector& a, Vector& b) {
    const Vector first = Permuted<kFirst>(a, b);
    b = Permuted<kSecond>(a, b);
    a = first;
  }

  template <bool kBesidePermutations = false>
  static HWY_INLINE void Exchange(Vector& low, Vector& high) {
    const Vector least = hn::Min(low, high);
    // Intel cores have one port for a 512-bit integer minimum or maximum. Logic can also use the
    // port that permutes, if that is free.
    if constexpr (HWY_TARGET <= HWY_AVX3 && std::is_integral_v<Compared> && !kBesidePermutations) {
      high = hn::Xor3(high, low, least);
    } else {
      high = hn::Max(low, high);
    }
    low = least;
  }

  // The lanes of `high` stay reversed: half-cleaners sort a bitonic sequence in either direction.
  static HWY_INLINE void Flip(Vector& low, Vector& high) {
    if constexpr (kMixesLanes) high = Permuted<Mirror<kLanes>>(high, high);
    Exchange(low, high);
  }

  // Sorts each group of lanes of two vectors, if it is bitonic. Each stage moves the partners to
  // different vectors, so that no lane of a comparison is wasted.
  template <int kGroup, int kStage = kGroup>
  static HWY_INLINE void CleanLanes(Vector& a, Vector& b) {
    if constexpr (kStage > 1) {
      PermuteBoth<JoinHalves<kStage, 0>, JoinHalves<kStage, 1>>(a, b);
      Exchange</*kBesidePermutations=*/true>(a, b);
      CleanLanes<kGroup, kStage / 2>(a, b);
    } else if constexpr (kGroup > 1) {
      PermuteBoth<Interleave<kGroup, 0>, Interleave<kGroup, 1>>(a, b);
    }
  }

  // Vectors in registers. A column is the keys in one lane of them all.
  template <int kCount>
  struct Registers {
    // The vectors of the second half start at `upper`, and the others at `lower`.
    HWY_INLINE Registers(Key* lower, Key* upper, int64_t stride)
        : keys{lower, upper}, step(stride) {
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) v[i] = Load(keys[2 * i / kCount], i % (kCount / 2) * step);
    }
    HWY_INLINE explicit Registers(Key* first) : Registers(first, first + kCount / 2 * kLanes, 1) {}

    HWY_INLINE void StoreBack() const {
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) Store(v[i], keys[2 * i / kCount], i % (kCount / 2) * step);
    }

    // Compares each vector i with vector i ^ kMask.
    template <int kMask>
    HWY_INLINE void Stage() {
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) {
        if (i < (i ^ kMask)) Exchange(v[i], v[i ^ kMask]);
      }
    }

    template <int kRun = kCount>
    HWY_INLINE void CleanColumns() {
      if constexpr (kRun > 1) {
        Stage<kRun / 2>();
        CleanColumns<kRun / 2>();
      }
    }

    template <int kRun = kCount>
    HWY_INLINE void SortColumns() {
      if constexpr (kRun > 1) {
        SortColumns<kRun / 2>();
        Stage<kRun - 1>();
        CleanColumns<kRun / 2>();
      }
    }

    // Merges each group of sorted columns into one run, which goes down one column after another.
    // In that order the most frequent stages need no permutation.
    template <int kGroup>
    HWY_INLINE void MergeColumns() {
      if constexpr (kGroup > 2) MergeColumns<kGroup / 2>();
      HWY_UNROLL(8)
      for (int i = 0; i < kCount / 2; ++i) {
        Vector& a = v[i];
        Vector& b = v[kCount - 1 - i];
        b = Permuted<Mirror<kGroup>>(b, b);
        Exchange(a, b);
        PermuteBoth<Unfold<kGroup, 0>, Unfold<kGroup, 1>>(a, b);
        CleanLanes<kGroup / 2>(a, b);
      }
      CleanColumns();
    }

    // From the order of MergeColumns() to that of memory.
    template <int kDistance = kCount / 2>
    HWY_INLINE void Transpose() {
      HWY_UNROLL(16)
      for (int i = 0; i < kCount; ++i) {
        if ((i & kDistance) != 0) continue;
        PermuteBoth<Interleave<kLanes, 0>, Interleave<kLanes, 1>>(v[i], v[i + kDistance]);
      }
      if constexpr (kDistance > 1) Transpose<kDistance / 2>();
    }

    Key* keys[2];  // NOLINT(modernize-avoid-c-arrays)
    int64_t step;
    Vector v[kCount];  // NOLINT(modernize-avoid-c-arrays): a template drops the alignment.
  };

  template <int kCount>
  static HWY_INLINE void SortBlock(Key* keys) {
    Registers<kCount> block(keys);
    block.SortColumns();
    if constexpr (kMixesLanes) {
      block.template MergeColumns<kLanes>();
      block.Transpose();
    }
    block.StoreBack();
  }

  template <int kCount>
  static HWY_INLINE void SortFew(Key* keys, int64_t count) {
    Pad(keys, count, int64_t{kCount} * kLanes);
    SortBlock<kCount>(keys);
  }

  static HWY_INLINE void CleanBlock(Key* keys) {
    Registers<kBlock> block(keys);
    block.CleanColumns();
    if constexpr (kMixesLanes) {
      HWY_UNROLL(8)
      for (int i = 0; i < kBlock; i += 2) CleanLanes<kLanes>(block.v[i], block.v[i + 1]);
    }
    block.StoreBack();
  }

  // The stages that split 2 * `half` vectors into kParts, in one sweep through memory. Only `span`
  // vectors of each part in the upper half exist. The first stage is a flip or a half-cleaner.
  template <int kParts, bool kFlips>
  static HWY_INLINE void Split(Key* keys, int64_t half, int64_t span) {
    const int64_t stride = 2 * half / kParts;
    for (int64_t i = 0; i < span; ++i) {
      Registers<kParts> parts(keys + (kFlips ? stride - 1 - i : i) * kLanes,
                              keys + (half + i) * kLanes, stride);
      if constexpr (kFlips) {
        HWY_UNROLL(8)
        for (int j = 0; j < kParts / 2; ++j) Flip(parts.v[j], parts.v[kParts - 1 - j]);
      } else {
        parts.template Stage<kParts / 2>();
      }
      parts.template CleanColumns<kParts / 2>();
      parts.StoreBack();
    }
  }

  // Sorts whole blocks, which are bitonic or, with kFlips, two runs that meet at a power of two. It
  // acts as if infinite keys made up a power of two, and skips the comparisons with those.
  // Recursion keeps most of the stages in L1.
  template <bool kFlips>
  static void Merge(Key* keys, int64_t count) {
    const auto half = static_cast<int64_t>(std::bit_floor<uint64_t>(count - 1));
    int64_t part = half;
    if (count < 2 * half || count == int64_t{2} * kBlock) {
      Split<2, kFlips>(keys, half, count - half);
    } else if (count == int64_t{4} * kBlock || count == int64_t{16} * kBlock) {
      Split<4, kFlips>(keys, half, part = count / 4);
    } else {
      Split<8, kFlips>(keys, half, part = count / 8);
    }
    for (int64_t first = 0; first < count; first += part) {
      const int64_t size = std::min(part, count - first);
      size == kBlock ? CleanBlock(keys + first * kLanes)
                     : Merge<false>(keys + first * kLanes, size);
    }
  }

  static HWY_INLINE bool IsSorted(const Key* keys, int64_t count) {
    const int64_t last = (count - 1) * kLanes - 1;
    for (int64_t i = 0; i < last + kLanes; i += kLanes) {
      const Key* at = keys + std::min(i, last);
      const Vector v = Load(at, 0);
      if (!hn::AllTrue(hn::DFromV<Vector>(), hn::Eq(hn::Min(v, Load(at + 1, 0)), v))) return false;
    }
    return true;
  }

  // Parts that are already in order are left alone, so a few long runs cost only their merges.
  static void SortBlocks(Key* keys, int64_t count) {
    if (!kAcrossLanes && IsSorted(keys, count)) return;
    if (count == kBlock) return SortBlock<kBlock>(keys);
    const auto half = static_cast<int64_t>(std::bit_floor<uint64_t>(count - 1));
    Key* upper = keys + half * kLanes;
    SortBlocks(keys, half);
    SortBlocks(upper, count - half);
    if (kAcrossLanes || upper[0] < upper[-1]) Merge<true>(keys, count);
  }
};

}  // namespace halfpipe::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
