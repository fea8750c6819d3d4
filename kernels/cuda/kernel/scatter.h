// Applies a scatter's updates with integer atomics, whose result does not depend on their order.
//
// So floats are summed in fixed point. Each sum first finds its largest addend, and then takes the
// unit at which its addends cannot overflow 63 bits. With n of them, each is rounded by at most
// n * 2^-61 of the largest, which is far less than adding them in f32 would lose.
#pragma once

#include "kernels/cuda/kernel/lanes.h"
#include "kernels/cuda/kernel/scatter_abi.h"

namespace halfpipe::kernel {

template <typename Id, typename Update, typename Table, bool kAdds>
class Scatter {
 public:
  HP_DEVICE explicit Scatter(const ScatterArguments& arguments) : arguments_(arguments) {}

  HP_DEVICE void Run() const {
    for (Word item = ThreadInGrid(); item < arguments_.items; item += ThreadCount()) {
      if (arguments_.stage == kMarkRows) {
        Mark(item);
        continue;
      }
      const Word position = item / arguments_.width;
      const Word column = item - position * arguments_.width;
      if constexpr (kSumsFloats) {
        if (arguments_.stage == kFinishSums) {
          Finish(position, column);
          continue;
        }
      }
      const Word row = RowOf(position);
      if (row >= 0) Apply(position, row, column);
    }
  }

 private:
  using Lane = typename Table::Lane;
  using Bits = unsigned long long;
  static constexpr bool kSumsFloats = kAdds && sizeof(Lane) == sizeof(float);
  static constexpr unsigned kInfinity = 0x7f800000;
  // If the largest addend is zero or infinite, the sum instead records which signs that came with.
  static constexpr Bits kPositive = 1;
  static constexpr Bits kNegative = 2;

  template <typename T>
  static HP_DEVICE T& At(Word array, Word index) {
    return Global<T>(array + index * Word{sizeof(T)});
  }

  // -1 if the id is out of range.
  HP_DEVICE Word RowOf(Word position) const {
    const Word id =
        Id::Widen(At<typename Id::Stored>(arguments_.ids, position * arguments_.id_stride));
    return CheckIndex(arguments_.fault, id, arguments_.height);
  }

  HP_DEVICE Lane UpdateAt(Word position, Word column) const {
    const Word index = position * arguments_.update_stride + column * arguments_.column_stride;
    return Update::Widen(At<typename Update::Stored>(arguments_.updates, index));
  }

  HP_DEVICE typename Table::Stored& Element(Word row, Word column) const {
    return At<typename Table::Stored>(arguments_.table, row * arguments_.width + column);
  }

  HP_DEVICE void Mark(Word position) const {
    const Word row = RowOf(position);
    if (row < 0) return;
    RowMark& mark = At<RowMark>(arguments_.marks, row);
    if (!kAdds || arguments_.sums_by_update != 0) atomicMax(&mark.last, unsigned(position) + 1);
    if constexpr (kAdds) atomicAdd(&mark.count, 1U);
  }

  HP_DEVICE void Apply(Word position, Word row, Word column) const {
    if constexpr (kSumsFloats) {
      AddFloat(UpdateAt(position, column), At<RowMark>(arguments_.marks, row), row, column);
    } else if constexpr (kAdds) {
      atomicAdd(&Element(row, column), Table::Narrow(UpdateAt(position, column)));
    } else if (At<RowMark>(arguments_.marks, row).last == position + 1) {
      Element(row, column) = Table::Narrow(UpdateAt(position, column));
    }
  }

  // The exponent of a sum's unit, given a finite `largest`.
  static HP_DEVICE int UnitOf(unsigned largest, unsigned count) {
    const int headroom = 32 - __clz(static_cast<int>(count - 1));
    return static_cast<int>(largest >> 23) - 126 + headroom - 62;
  }
  static HP_DEVICE double PowerOfTwo(int exponent) {
    return __longlong_as_double(Word{exponent + 1023} << 52);
  }

  HP_DEVICE void AddFloat(float value, RowMark mark, Word row, Word column) const {
    const Word index =
        (arguments_.sums_by_update != 0 ? Word{mark.last} - 1 : row) * arguments_.width + column;
    const unsigned bits = bodies::BitsOf(value);
    const unsigned magnitude = bits & 0x7fffffffU;
    unsigned& slot = At<unsigned>(arguments_.largest, index);
    // It only grows, so an outdated value costs no more than a needless atomic.
    const unsigned largest = slot;
    Bits& sum = At<Bits>(arguments_.sums, index);
    if (arguments_.stage == kApply) {
      if (magnitude > largest) atomicMax(&slot, magnitude);
    } else if (largest != 0 && largest < kInfinity) {
      const double units = double{value} * PowerOfTwo(-UnitOf(largest, mark.count));
      atomicAdd(&sum, static_cast<Bits>(__double2ll_rn(units)));
    } else if (magnitude == largest) {
      atomicOr(&sum, bits == magnitude ? kPositive : kNegative);
    }
  }

  HP_DEVICE void Finish(Word sums_row, Word column) const {
    const Word row = arguments_.sums_by_update != 0 ? RowOf(sums_row) : sums_row;
    if (row < 0) return;
    const RowMark mark = At<RowMark>(arguments_.marks, row);
    if (arguments_.sums_by_update != 0 ? mark.last != sums_row + 1 : mark.count == 0) return;
    const Word index = sums_row * arguments_.width + column;
    const unsigned largest = At<unsigned>(arguments_.largest, index);
    const Bits sum = At<Bits>(arguments_.sums, index);
    double total = 0;
    if (largest != 0 && largest < kInfinity) {
      total = static_cast<double>(static_cast<Word>(sum)) * PowerOfTwo(UnitOf(largest, mark.count));
    } else {
      const float extreme = bodies::FromBits(largest);
      total = ((sum & kPositive) != 0 ? extreme : -extreme) +
              ((sum & kNegative) != 0 ? -extreme : extreme);
    }
    auto& element = Element(row, column);
    element = Table::Narrow(static_cast<float>(Table::Widen(element) + total));
  }

  const ScatterArguments& arguments_;
};

}  // namespace halfpipe::kernel
