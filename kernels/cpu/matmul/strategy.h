// The ways to multiply matrices on the CPU. Lowering picks one for each product, from its shape,
// types and strides, and that one then computes every tile. All give the same bits.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/cpu/common/strip.h"
#include "kernels/cpu/matmul/product.h"

namespace halfpipe::cpu {

// How a strategy wants its products cut into tiles.
struct Tiling {
  // A tile's f32 sums should stay in L2, beside the packed rows of `a`.
  int64_t most_rows = 264;
  int64_t most_elements = 0;
  // Bands should have this many rows, which pay for packing `b`.
  int64_t good_rows = 264;
  // With fewer rows, packing `b` would dominate. This minimum holds even if tiles then run long.
  int64_t least_rows = 16;
  // Tiles are made narrower than this only to occupy the workers, not to balance their load.
  int64_t good_columns = 256;
  // Tiles should be multiples of these, to fill the microkernel.
  int64_t row_step = 1;
  int64_t column_step = 1;
  // The largest batch that one Multiply() takes.
  int64_t most_products = 1;
  // A tile should have at least this many, if they are needed to fill a vector.
  int64_t least_products = 1;
};

// A strategy's overheads, in units of one multiply-add. They size the tiles, and go into the
// scheduler's estimate.
struct Costs {
  double per_operand_element = 10;  // to fetch and widen it
  double per_sum = 16;              // to store it
  double per_product = 2000;        // to set up the loops
};

// Takes the sums of `rows` whole rows, from row `first` of a product on.
using SumsSink = absl::FunctionRef<absl::Status(int64_t first, int64_t rows, Strip sums)>;

// Where the result of a product belongs, if its sums need no more than rounding to `dtype`.
struct Output {
  Strip rows;
  DType dtype = DType::kF32;
  bool non_temporal = false;  // whether the stores may bypass the caches
  // Without `rows`, this may take the sums a few rows at a time, so that they stay in cache.
  const SumsSink* sink = nullptr;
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

  // Returns the sums as f32 rows, one product after another. Rows shorter than kNarrowRow have no
  // padding between them. The sums are in thread-local scratch, valid until this thread's next
  // call. The strategy may instead deliver the result to `output`, and then returns `output.rows`.
  virtual absl::StatusOr<Strip> Multiply(const Batch& batch, Output output) const = 0;
  // The same for one product whose K is cut into `pieces` anywhere, as a concat's is. They may have
  // any types and strides. The sums have the bits that the uncut product would give.
  virtual absl::StatusOr<Strip> MultiplyPieces(std::span<const Product> pieces) const;
};

// In order of preference. The last can run anything.
std::span<const Strategy* const> AllStrategies();

// The first that is fast for `shape`, or the one named `forced` if that can run it.
// A band holds at most `most_rows` rows, so a taller matrix is judged as the thin ones it is cut
// into.
const Strategy& ChooseStrategy(const Batch& shape, int64_t most_rows, const std::string& forced);

// Chooses again for one product of a tile, since lowering did not know the operands' layouts. It
// drops the interleaving from an operand whose part of the tile is all row-major.
const Strategy& StrategyForLayouts(Batch& tile, const std::string& forced);

// These are in strategies/. The last five can also compute the transposed product and transpose the
// result back, which fills the vectors when there are few columns.
enum class Orientation : uint8_t { kAsGiven, kTransposed };
const Strategy& Dots();
const Strategy& SmallBatchAcrossLanes();
const Strategy& Triangle();
const Strategy& Stationary();
const Strategy& StreamingGroups(Orientation orientation);
const Strategy& StreamingRows(Orientation orientation);
const Strategy& StreamingColumns(Orientation orientation);
const Strategy& PanelsOfPairs(Orientation orientation);
const Strategy& Panels(Orientation orientation);

}  // namespace halfpipe::cpu
