#include "kernels/ops/rounded_table.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <mutex>

#include "halfpipe/half.h"
#include "kernels/base/check.h"
#include "kernels/ops/definitions.h"
#include "kernels/tensor/visit.h"

namespace halfpipe {
namespace {

// A double that rounds to the same 16-bit value as the exact result does. rounded_table_test.cc
// checks that against MPFR for every input.
double CloseEnough(Op function, double x) {
  const double y = EvaluateInDouble(function, x);
  // Near zero a gated function is x / 2 plus a positive multiple of x^2. A double loses that term,
  // and x / 2 may be a rounding tie that the exact result lies above, so the value is nudged up.
  const bool lost_term = InfoOf(function).has(OpTrait::kGated) && x != 0 && y == x / 2;
  return lost_term ? std::nextafter(y, std::numeric_limits<double>::infinity()) : y;
}

template <typename T>
const uint16_t* TableOf(Op function) {
  // The tables are zero-initialized statics, so one that is never built takes no physical memory.
  struct Table {
    std::once_flag built;
    alignas(64) std::array<uint16_t, kRoundedTableEntries> entries{};
  };
  static constinit std::array<Table, kRoundedFunctionCount> tables;

  Table& table = tables[static_cast<size_t>(function)];
  std::call_once(table.built, [&] {
    for (int bits = 0; bits <= 0xffff; ++bits) {
      const auto x = static_cast<double>(T::FromBits(static_cast<uint16_t>(bits)));
      table.entries[bits] = T(CloseEnough(function, x)).bits();
    }
  });
  return table.entries.data();
}

}  // namespace

const uint16_t* RoundedTable(Op function, DType dtype) {
  HP_DCHECK(IsRoundedFunction(function));
  return VisitHalfType(dtype, [&]<typename T>(T) { return TableOf<T>(function); });
}

}  // namespace halfpipe
