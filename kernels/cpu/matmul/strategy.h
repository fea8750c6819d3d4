// The ways to multiply matrices on the CPU. Lowering picks one for each product, from its shape,
// types and strides, and that one then computes every tile. All give the same bits.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cpu/common/strip.h"
#include "kernels/cpu/matmul/product.h"

namespace halfpipe::cpu {

// How a strategy wants its products cut into tiles.
struct Tiling {
  // A tile's f32 sums should stay in L2, beside the packed rows of `a`.
  int64_t most_rows = 264;
  int64_t most_elements = 0;
  // Fewer rows would not repay packing `b`, even if the tile then takes long.
  int64_t least_rows = 16;
  // Tiles should be multiples of these, to fill the microkernel.
  int64_t row_step = 1;
  int64_t column_step = 1;
  // The largest batch that one Multiply() takes.
  int64_t most_products = 1;
};

// What a strategy's work costs beside its multiply-adds, in multiply-adds. It sizes the tiles, and
// is the scheduler's estimate.
struct Costs {
  double per_operand_element = 10;  // to fetch and widen it
  double per_sum = 16;              // to store it
  double per_product = 2000;        // to set up the loops
};

// Stateless. Only Multiply() reads the operands; the others get a `shape`, whose data is null.
class Strategy {
 public:
  virtual ~Strategy() = default;

  virtual std::string name() const = 0;
  // Whether it gives right results for `shape`, and for any tile of it.
  virtual bool CanRun(const Batch& shape) const = 0;
  // For a shape that it can run: whether it beats the strategies after it in AllStrategies().
  virtual bool IsFastFor(const Batch& shape) const = 0;
  virtual Tiling TilingFor(const Batch& shape) const = 0;
  virtual Costs costs() const { return {}; }

  // Returns the sums as f32, with the products' rows following each other, and rows shorter than
  // kNarrowRow end to end. They are in the calling thread's scratch, until its next call. If
  // `output` is not null, the strategy may instead write them there and return that.
  virtual absl::StatusOr<Strip> Multiply(const Batch& batch, Strip output) const = 0;
};

// In order of preference. The last can run anything.
std::span<const Strategy* const> AllStrategies();

// The first that is fast for `shape`, or the one named `forced` if that can run it.
const Strategy& ChooseStrategy(const Batch& shape, const std::string& forced);

// Each is defined in the file of its name. The last four can also compute the transposed product,
// and transpose the result back, which fills the vectors when there are few columns.
enum class Orientation : uint8_t { kAsGiven, kTransposed };
const Strategy& Dots();
const Strategy& SmallBatchAcrossLanes();
const Strategy& SmallBatch();
const Strategy& StreamingRows(Orientation orientation);
const Strategy& StreamingColumns(Orientation orientation);
const Strategy& PanelsOfPairs(Orientation orientation);
const Strategy& Panels(Orientation orientation);

}  // namespace halfpipe::cpu
