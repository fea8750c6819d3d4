#include "kernels/simd/matmul/pair_matrix.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <bit>
#include <optional>

#include "kernels/base/arithmetic.h"
#include "kernels/base/check.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::simd {
namespace {

// The bits of the smallest and the largest nonzero magnitude that a paired element may have.
constexpr uint16_t kLeastBits = (127 - 56) << 7;
constexpr uint16_t kInfinityBits = 0x7f80;

// Element by element, for the targets whose microkernels only emulate the instruction.
bool PairElements(const Matrix& from, int64_t rows, int64_t columns, Pairing pairing, float* to,
                  int64_t pitch, int64_t lanes) {
  bool in_range = true;
  const auto bits_at = [&](int64_t row, int64_t column) -> uint32_t {
    if (row >= rows || column >= columns) return 0;
    const uint16_t bits = *reinterpret_cast<const uint16_t*>(from.From(row, column).data);
    const int size = bits & 0x7fff;
    in_range = in_range && (size == 0 || (size >= kLeastBits && size <= kInfinityBits));
    return bits;
  };
  const int64_t down = pairing == Pairing::kRows ? 2 : 1;
  const int64_t across = pairing == Pairing::kColumns ? 2 : 1;
  for (int64_t row = 0; row < rows; row += down, to += pitch) {
    for (int64_t word = 0; word < RoundUp(DivideUp(columns, across), lanes); ++word) {
      const int64_t column = word * across;
      to[word] = std::bit_cast<float>(bits_at(row, column) << 16 |
                                      bits_at(row + down - 1, column + across - 1));
    }
  }
  return in_range;
}

#ifdef __x86_64__
#define HP_AVX512 gnu::target("avx512f,avx512bw,avx512vl,bmi2")

constexpr int64_t kLanes = 16;

// The contiguous rows or columns of a matrix.
struct Lines {
  const uint16_t* data;
  int64_t count;
  int64_t length;
  int64_t stride;
};

// Reads lines as a matrix of bf16 pairs, and tracks the range of the magnitudes. With `kAlong` the
// halves of a word are neighbours in one line, and otherwise they come from two adjacent lines.
template <bool kAlong>
class Words {
 public:
  [[HP_AVX512]] explicit Words(const Lines& lines)
      : least_(_mm512_set1_epi16(-1)), most_(_mm512_setzero_si512()), lines_(lines) {}

  int64_t rows() const { return kAlong ? lines_.count : DivideUp(lines_.count, 2); }
  int64_t columns() const { return kAlong ? DivideUp(lines_.length, 2) : lines_.length; }

  // The elements of a line that make up the vector at `column`.
  [[HP_AVX512]] __mmask32 MaskAt(int64_t column) const {
    const int64_t left = lines_.length - (kAlong ? 2 * column : column);
    return _bzhi_u32(~0U, std::min(left, 2 * kLanes));
  }

  [[HP_AVX512, gnu::always_inline]] __m512i Read(int64_t row, int64_t column, __mmask32 mask) {
    __m512i words;
    if constexpr (kAlong) {
      const uint16_t* from = lines_.data + row * lines_.stride + 2 * column;
      words = _mm512_maskz_rol_epi32(0xffff, _mm512_maskz_loadu_epi16(mask, from), 16);
    } else {
      const uint16_t* from = lines_.data + 2 * row * lines_.stride + column;
      const __mmask16 second = 2 * row + 1 < lines_.count ? mask : 0;
      const __m256i upper = _mm256_maskz_loadu_epi16(mask, from);
      const __m256i lower = _mm256_maskz_loadu_epi16(second, from + lines_.stride);
      words = _mm512_or_si512(_mm512_slli_epi32(_mm512_cvtepu16_epi32(upper), 16),
                              _mm512_cvtepu16_epi32(lower));
    }
    // Doubling shifts out the sign. Subtracting 1 then wraps zero to the largest value, so that the
    // minimum ignores it.
    const __m512i sizes = _mm512_add_epi16(words, words);
    least_ = _mm512_min_epu16(least_, _mm512_sub_epi16(sizes, _mm512_set1_epi16(1)));
    most_ = _mm512_max_epu16(most_, sizes);
    return words;
  }

  [[HP_AVX512]] bool AllInRange() const {
    constexpr int16_t kLeast = 2 * kLeastBits;
    constexpr auto kInfinity = static_cast<int16_t>(2 * kInfinityBits);
    return (_mm512_cmplt_epu16_mask(least_, _mm512_set1_epi16(kLeast - 1)) |
            _mm512_cmpgt_epu16_mask(most_, _mm512_set1_epi16(kInfinity))) == 0;
  }

 private:
  __m512i least_;
  __m512i most_;
  const Lines lines_;
};

template <bool kAlong>
[[HP_AVX512]] bool Copy(const Lines& lines, float* to, int64_t pitch, Prefetcher& ahead) {
  Words<kAlong> words(lines);
  int64_t owed = 0;
  for (int64_t row = 0; row < words.rows(); ++row, to += pitch) {
    for (int64_t column = 0; column < words.columns(); column += kLanes) {
      _mm512_storeu_si512(to + column, words.Read(row, column, words.MaskAt(column)));
    }
    for (owed += words.columns(); owed >= kElementsPerTick; owed -= kElementsPerTick) ahead.Tick();
  }
  return words.AllInRange();
}

// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector loses its alignment.

// Transposes 16 by 16 words with four perfect shuffles.
[[HP_AVX512, gnu::always_inline]] inline void Transpose(__m512i (&square)[kLanes]) {
  const __m512i lower = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i upper = _mm512_add_epi32(lower, _mm512_set1_epi32(kLanes / 2));
#pragma GCC unroll 4
  for (int64_t done = 1; done < kLanes; done *= 2) {
    __m512i mixed[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = _mm512_permutex2var_epi32(square[i], lower, square[i + kLanes / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_epi32(square[i], upper, square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

template <bool kAlong>
[[HP_AVX512]] bool CopyTransposed(const Lines& lines, float* to, int64_t pitch, Prefetcher& ahead) {
  Words<kAlong> words(lines);
  int64_t owed = 0;
  for (int64_t row = 0; row < words.rows(); row += kLanes) {
    const int64_t rows = words.rows() - row;
    for (int64_t column = 0; column < words.columns(); column += kLanes) {
      const __mmask32 mask = words.MaskAt(column);
      __m512i square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = i < rows ? words.Read(row + i, column, mask) : _mm512_setzero_si512();
      }
      Transpose(square);
      const int64_t columns = words.columns() - column;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < columns) _mm512_storeu_si512(to + (column + i) * pitch + row, square[i]);
      }
      for (owed += kLanes * kLanes; owed >= kElementsPerTick; owed -= kElementsPerTick) {
        ahead.Tick();
      }
    }
  }
  return words.AllInRange();
}

// NOLINTEND(modernize-avoid-c-arrays)

bool PairWithAvx512(const Matrix& from, int64_t rows, int64_t columns, Pairing pairing, float* to,
                    int64_t pitch, Prefetcher& ahead) {
  const auto* data = reinterpret_cast<const uint16_t*>(from.data);
  if (from.column_stride == 1) {
    const auto copy = pairing == Pairing::kColumns ? Copy<true> : Copy<false>;
    return copy({data, rows, columns, from.row_stride}, to, pitch, ahead);
  }
  const auto copy = pairing == Pairing::kRows ? CopyTransposed<true> : CopyTransposed<false>;
  return copy({data, columns, rows, from.column_stride}, to, pitch, ahead);
}
#endif

}  // namespace

bool PairMatrix(const Matrix& from, int64_t rows, int64_t columns, Pairing pairing, float* to,
                int64_t pitch, Prefetcher& ahead) {
  HP_DCHECK(CanPair(from));
  if (from.interleaved != nullptr) {
    // Each part is padded to whole vectors, so each must start on one.
    const std::optional<GroupedColumns> grouped = GroupedColumns::Of(from, rows);
    bool paired = pairing == Pairing::kRows && grouped && grouped->first_whole() == 0;
    if (!paired) return false;
    grouped->ForEachPlain(columns, [&](const Matrix& plain, int64_t column, int64_t count) {
      paired = paired && PairMatrix(plain, rows, count, pairing, to + column, pitch, ahead);
    });
    return paired;
  }
  const int64_t lanes = BestMicrokernels().lanes;
#ifdef __x86_64__
  if (lanes == kLanes) return PairWithAvx512(from, rows, columns, pairing, to, pitch, ahead);
#endif
  return PairElements(from, rows, columns, pairing, to, pitch, lanes);
}

}  // namespace halfpipe::simd
