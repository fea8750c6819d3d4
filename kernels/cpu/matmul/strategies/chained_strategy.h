// The base of the strategies that take one product at a time. It cuts K into chains (see
// kChainDepth), adds their sums and handles transposition, so a subclass only multiplies one chain.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cpu/matmul/strategy.h"

namespace halfpipe::cpu {

// Whether sums start from zero, or carry on with a chain that earlier pieces of K began.
enum class ChainStart : uint8_t { kFromZero, kFromSums };

class ChainedStrategy : public Strategy {
 public:
  explicit ChainedStrategy(Orientation orientation)
      : transposed_(orientation == Orientation::kTransposed) {}

  std::string name() const final;
  bool CanRun(const Batch& shape) const final;
  bool IsFastFor(const Batch& shape) const final;
  Tiling TilingFor(const Batch& shape) const final;
  absl::StatusOr<Strip> Multiply(const Batch& batch, Output output) const final;
  absl::StatusOr<Strip> MultiplyPieces(std::span<const Product> pieces) const final;

 private:
  // These see a chain as it is computed: at most kChainDepth deep, and transposed if need be.
  virtual const char* base_name() const = 0;
  virtual bool CanRunChain(const Product& chain) const = 0;
  virtual bool IsFastForChain(const Product& chain) const = 0;
  // Rows of `sums` are `pitch` floats apart, and have room for the columns rounded up to whole
  // vectors.
  virtual absl::Status MultiplyChain(const Product& chain, float* sums, int64_t pitch,
                                     ChainStart start) const = 0;

  Product Oriented(const Product& product) const;
  Product FirstChainOf(const Batch& shape) const;
  bool CanWriteTo(const Product& product, Output output) const;
  absl::StatusOr<float*> SumChains(std::span<const Product> pieces, int64_t pitch) const;

  const bool transposed_;
};

// The singleton `T` for each orientation.
template <typename T>
const Strategy& InstanceOf(Orientation orientation) {
  static const T as_given(Orientation::kAsGiven);
  static const T transposed(Orientation::kTransposed);
  return orientation == Orientation::kTransposed ? transposed : as_given;
}

// Multiplies one chain as Panels() does. Other strategies use it for the edges that their
// microkernels cannot cover.
absl::Status MultiplyByPanels(const Product& chain, float* sums, int64_t pitch,
                              ChainStart start = ChainStart::kFromZero);

}  // namespace halfpipe::cpu
