// Updates that need no wider type than the table's go straight to their rows, in order.
#include <cstring>
#include <memory>
#include <string>

#include "kernels/cpu/scatter/algorithms.h"

namespace halfpipe::cpu {
namespace {

// `Bits` is an unsigned integer as large as an element.
template <typename Bits, bool kAdds>
class DirectScatter final : public Kernel {
 public:
  explicit DirectScatter(const ScatterOperands& operands)
      : operands_(operands), rounds_(operands.Rounds(operands.width())) {}

  Needs needs() const override {
    return {.passes = static_cast<int>(rounds_.size()),
            .seconds = operands_.SecondsToVisit(row_bytes())};
  }
  std::string algorithm() const override { return "direct"; }
  int64_t footprint_bytes() const override { return kBytes<DirectScatter>; }

  int64_t TileCount(const Share& share, int /*pass*/) const override {
    return operands_.OwnerCount(share, row_bytes());
  }

  absl::Status RunTile(const Share& share, int pass, int64_t tile) const override {
    auto* const table = reinterpret_cast<Bits*>(operands_.Table(share));
    const auto apply = [table](int64_t first, const std::byte* update, auto columns) {
      if constexpr (kAdds) {
        const auto* added = reinterpret_cast<const Bits*>(update);
        for (int64_t i = 0; i < columns; ++i) table[first + i] += added[i];
      } else {
        std::memcpy(table + first, update, columns * sizeof(Bits));
      }
    };
    return operands_.ForEachUpdate(share, rounds_[pass],
                                   operands_.RowsOf(tile, TileCount(share, pass)),
                                   operands_.dtype(), apply);
  }

 private:
  int64_t row_bytes() const { return operands_.width() * kBytes<Bits>; }

  const ScatterOperands& operands_;
  const Grid rounds_;
};

}  // namespace

std::unique_ptr<Kernel> MakeDirectScatter(const ScatterOperands& operands, bool adds) {
  const int64_t size = SizeOf(operands.dtype());
  HP_DCHECK(!adds || operands.dtype() == DType::kI32 || operands.dtype() == DType::kI64);
  if (adds && size == 4) return std::make_unique<DirectScatter<uint32_t, true>>(operands);
  if (adds) return std::make_unique<DirectScatter<uint64_t, true>>(operands);
  if (size == 1) return std::make_unique<DirectScatter<uint8_t, false>>(operands);
  if (size == 2) return std::make_unique<DirectScatter<uint16_t, false>>(operands);
  if (size == 4) return std::make_unique<DirectScatter<uint32_t, false>>(operands);
  return std::make_unique<DirectScatter<uint64_t, false>>(operands);
}

}  // namespace halfpipe::cpu
