#include "kernels/cuda/steps/matmul/product_scheme.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/kernel/product_abi.h"

namespace halfpipe::cuda {
namespace {

using kernel::kGroup;
using kernel::kOperandBytes;

// The kernels count rows, columns, their bytes, and tiles in 32 bits.
constexpr int64_t kMostLines = int64_t{1} << 29;
// A tensor map's strides are less than this many bytes.
constexpr int64_t kMapStrideLimit = int64_t{1} << 40;

// A kernel::Tiling.
struct TileSizes {
  const char* name;
  int rows;
  int columns;
  int threads;
  int resident_blocks;
  int stages;
  int stage_bytes;
  int warpgroup_shared_bytes;

  template <typename T>
  static constexpr TileSizes Of(const char* name) {
    return {name,
            T::kRows,
            T::kColumns,
            T::kThreads,
            T::kResidentBlocks,
            T::kStages,
            T::kStageBytes,
            kernel::kWarpgroupSharedBytes<T>};
  }
};

TileSizes TileSizesOf(FastPath path) {
#define HP_TILING(name) TileSizes::Of<kernel::name>(#name)
  if (path == FastPath::kWideWarpgroupProduct) return HP_TILING(WideWarpgroupTiling);
  if (path == FastPath::kWarpgroupProduct) return HP_TILING(SquareWarpgroupTiling);
  return path == FastPath::kLargeTiledProduct ? HP_TILING(LargeTiling) : HP_TILING(SmallTiling);
#undef HP_TILING
}

bool UsesWarpgroups(FastPath path) {
  return path == FastPath::kWideWarpgroupProduct || path == FastPath::kWarpgroupProduct;
}

// One of two sizes of tile: the one that suits the product, if that is available.
std::optional<FastPath> EitherOf(FastPaths available, FastPath large, FastPath small,
                                 bool large_suits) {
  for (const FastPath path : {large_suits ? large : small, large_suits ? small : large}) {
    if (available.Has(path)) return path;
  }
  return std::nullopt;
}

int64_t BatchCount(const Shape& shape) {
  return ElementCount(shape) / shape.back() / shape[shape.size() - 2];
}

kernel::TileCounts CountTiles(const Shape& shape, int64_t depth, int64_t rows, int64_t columns) {
  const int64_t down = DivideUp(shape[shape.size() - 2], rows);
  const int64_t across = DivideUp(shape.back(), columns);
  return {static_cast<unsigned>(down), static_cast<unsigned>(across),
          static_cast<unsigned>(BatchCount(shape) * down * across), static_cast<int>(depth)};
}

// One operand as it lies in memory: rows of `row_length` adjacent elements. Strides count elements.
struct RowMajorOperand {
  // `axis` is that of M or N.
  RowMajorOperand(const Shape& shape, const Shape& strides, size_t axis, int64_t depth,
                  int64_t depth_stride, bool along_depth)
      : rows(along_depth ? shape[axis] : depth),
        row_length(along_depth ? depth : shape[axis]),
        row_stride(along_depth ? strides[axis] : depth_stride),
        element_stride(along_depth ? depth_stride : strides[axis]) {
    if (rows == 1) row_stride = RoundUp(row_length, kGroup);
    for (size_t i = 0; i + 2 < shape.size(); ++i) batch_strides[i] = shape[i] > 1 ? strides[i] : 0;
  }

  // Whether every row is contiguous, and starts at a multiple of kGroup elements if the first does.
  bool IsAligned() const {
    const auto is_whole = [](int64_t stride) { return stride % kGroup == 0; };
    return element_stride == 1 && is_whole(row_stride) &&
           std::ranges::all_of(batch_strides, is_whole);
  }

  // Whether a tensor map can describe it, if it has at most one batch axis.
  bool FitsTensorMap() const {
    return row_stride >= row_length && batch_strides[0] >= 0 &&
           std::max(rows * row_stride, batch_strides[0]) * kOperandBytes < kMapStrideLimit;
  }

  kernel::ProductOperand At(const View& view) const {
    kernel::ProductOperand operand = {view.origin, row_stride * view.element_bytes};
    for (int i = 0; i < kernel::kMaxBatchRank; ++i) {
      operand.batch_strides[i] = batch_strides[i] * view.element_bytes;
    }
    return operand;
  }

  int64_t rows;
  int64_t row_length;
  int64_t row_stride;
  int64_t element_stride;
  std::array<int64_t, kernel::kMaxBatchRank> batch_strides = {};
};

struct RowMajorOperands {
  RowMajorOperands(const ProductScheme& scheme, const Shape& shape, const ProductStep& product,
                   const Shape& left_strides, const Shape& right_strides)
      : left(shape, left_strides, shape.size() - 2, product.depth,
             product.left.front().depth_stride, scheme.left_along_depth),
        right(shape, right_strides, shape.size() - 1, product.depth,
              product.right.front().depth_stride, scheme.right_along_depth) {}

  RowMajorOperand left;
  RowMajorOperand right;
};

const View& LeftOf(const ProductOperands& operands) {
  return operands.views[operands.product.left.front().access];
}

const View& RightOf(const ProductOperands& operands) {
  return operands.views[operands.product.right.front().access];
}

// The box of a copy is a panel of a stage: 64 elements of each of `box_rows` rows.
absl::Status EncodeMap(const Gpu& gpu, const RowMajorOperand& operand, Word address,
                       int64_t batches, int box_rows, kernel::TensorMap& map) {
  static_assert(sizeof map == sizeof(CUtensorMap));
  const bool is_batched = operand.batch_strides[0] != 0;
  const auto word = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes = {word(operand.row_length), word(operand.rows),
                            word(is_batched ? batches : 1)};
  const int64_t batch_stride =
      is_batched ? operand.batch_strides[0] : operand.rows * operand.row_stride;
  const std::array strides = {word(operand.row_stride * kOperandBytes),
                              word(batch_stride * kOperandBytes)};
  const std::array<cuuint32_t, 3> box = {kernel::kTileDepth, static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  return gpu.context().Check(
      gpu.context().driver().cuTensorMapEncodeTiled(
          reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(),
          std::bit_cast<void*>(address), sizes.data(), strides.data(), box.data(), steps.data(),
          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing an operand");
}

// Splits K among a block's warps until the GPU has many warps for each multiprocessor, so that the
// last blocks leave little of it idle. A warp keeps at least one full round of loads.
int64_t FewRowSplits(const Properties& gpu, int64_t warps, int64_t rounds) {
  constexpr int64_t kWarpsPerMultiprocessor = 64;
  const auto wanted =
      static_cast<uint64_t>(DivideUp(kWarpsPerMultiprocessor * gpu.multiprocessors, warps));
  return static_cast<int64_t>(std::bit_ceil(
      std::min<uint64_t>({wanted, static_cast<uint64_t>(rounds), kernel::kFewRowWarps})));
}

template <typename Arguments>
ProductLaunch LaunchOf(const Grid& grid, const Arguments& arguments) {
  const std::span<const std::byte> bytes = BytesOf(arguments);
  return {grid, {bytes.begin(), bytes.end()}};
}

}  // namespace

std::optional<ProductScheme> ProductScheme::For(const StepContext& context,
                                                const ProductStep& product) {
  if (product.left.size() != 1 || product.right.size() != 1) return std::nullopt;
  const Shape& shape = context.nest.shape;
  const ProductStep::Part& left = product.left.front();
  const ProductStep::Part& right = product.right.front();
  ProductScheme scheme = {.dtype = context.TypeOf(left.access),
                          .right_dtype = context.TypeOf(right.access),
                          .left_along_depth = left.depth_stride == 1,
                          .right_along_depth = right.depth_stride == 1};
  const bool has_bytes = IsByte(scheme.right_dtype);
  if (!IsHalf(scheme.dtype) || (scheme.right_dtype != scheme.dtype && !has_bytes) ||
      shape.size() > kernel::kMaxBatchRank + 2) {
    return std::nullopt;
  }
  const RowMajorOperands operands(scheme, shape, product,
                                  context.nest.accesses[left.access].layout.strides,
                                  context.nest.accesses[right.access].layout.strides);
  if (!operands.left.IsAligned() || !operands.right.IsAligned()) return std::nullopt;

  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t sums = context.nest.elements();
  // A GPU has about this many multiprocessors. Larger tiles pay once there is one for each.
  constexpr int64_t kManyTiles = 128;
  using enum FastPath;
  std::optional<FastPath> path;
  if (context.fast_paths.Has(kFewRowProduct) && rows <= kernel::kFewRows &&
      scheme.left_along_depth && product.depth % kGroup == 0 &&
      operands.right.row_length % kGroup == 0) {
    path = kFewRowProduct;
  } else if (has_bytes) {
    return std::nullopt;  // The other kernels copy their operands to shared memory unchanged.
  } else if (std::min(rows, columns) >= 64 && shape.size() <= 3 && operands.left.FitsTensorMap() &&
             operands.right.FitsTensorMap()) {
    path = EitherOf(context.fast_paths, kWideWarpgroupProduct, kWarpgroupProduct,
                    product.depth >= 1024 && columns >= 256 && sums >= kManyTiles * 128 * 256);
  }
  if (!path) {
    path =
        EitherOf(context.fast_paths, kLargeTiledProduct, kTiledProduct,
                 std::min({rows, columns, product.depth}) >= 128 && sums >= kManyTiles * 128 * 128);
  }
  if (!path) return std::nullopt;
  scheme.path = *path;
  return scheme;
}

KernelBody ProductScheme::Body() const {
  const auto text = [](bool value) { return value ? "true" : "false"; };
  if (path == FastPath::kFewRowProduct) {
    return {"few_row_product.h",
            absl::StrCat("FewRowProduct<", TypeName(dtype), ", ", TypeName(right_dtype), ", ",
                         text(right_along_depth), ">")};
  }
  const std::string parameters =
      absl::StrCat("<", TypeName(dtype), ", ", text(left_along_depth), ", ",
                   text(right_along_depth), ", ", TileSizesOf(path).name, ">");
  if (!UsesWarpgroups(path)) return {"tiled_product.h", "TiledProduct" + parameters};
  return {"warpgroup_product.h", "WarpgroupProduct" + parameters};
}

int64_t ProductScheme::argument_bytes() const {
  if (path == FastPath::kFewRowProduct) return sizeof(kernel::FewRowProductArguments);
  return !UsesWarpgroups(path) ? sizeof(kernel::TiledProductArguments)
                               : sizeof(kernel::WarpgroupProductArguments);
}

bool CanLaunch(const ProductScheme& scheme, const Tuning& tuning, const Shape& shape,
               const ProductOperands& operands) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t smallest_tiles =
      BatchCount(shape) * DivideUp(rows, 16) * DivideUp(shape.back(), 16);
  if (scheme.path == FastPath::kFewRowProduct && !scheme.right_along_depth &&
      shape.back() % kGroup != 0) {
    return false;
  }
  const auto is_aligned = [](const View& view) {
    return view.origin % (kGroup * view.element_bytes) == 0;
  };
  return is_aligned(LeftOf(operands)) && is_aligned(RightOf(operands)) &&
         operands.product.depth <= std::min(tuning.slice_depth, kMostLines) &&
         std::max({rows, shape.back(), smallest_tiles}) <= kMostLines;
}

absl::StatusOr<ProductLaunch> PrepareLaunch(const ProductScheme& scheme, const Gpu& gpu,
                                            const Shape& shape, const ProductOperands& operands) {
  const View& left = LeftOf(operands);
  const View& right = RightOf(operands);
  const int64_t depth = operands.product.depth;
  const RowMajorOperands layout(scheme, shape, operands.product, left.strides, right.strides);

  if (scheme.path == FastPath::kFewRowProduct) {
    const bool along = scheme.right_along_depth;
    const int64_t columns = along ? kernel::kFewRowColumns<true> : kernel::kFewRowColumns<false>;
    const int64_t round =
        along ? kernel::kFewRowRoundDepth<true> : kernel::kFewRowRoundDepth<false>;
    const int64_t splits =
        FewRowSplits(gpu.properties(), BatchCount(shape) * DivideUp(shape.back(), columns),
                     DivideUp(depth, round));
    const auto tiles =
        CountTiles(shape, depth, kernel::kFewRows, kernel::kFewRowWarps / splits * columns);
    return LaunchOf({tiles.total},
                    kernel::FewRowProductArguments{layout.left.At(left), layout.right.At(right),
                                                   tiles, splits});
  }

  const TileSizes tile = TileSizesOf(scheme.path);
  const auto tiles = CountTiles(shape, depth, tile.rows, tile.columns);
  if (!UsesWarpgroups(scheme.path)) {
    // A short K uses only the first stages, so more blocks fit a multiprocessor.
    const auto stages =
        static_cast<int>(std::min<int64_t>(tile.stages, DivideUp(depth, kernel::kTileDepth)));
    return LaunchOf(
        {tiles.total, tile.threads, stages * tile.stage_bytes},
        kernel::TiledProductArguments{layout.left.At(left), layout.right.At(right), tiles});
  }

  kernel::WarpgroupProductArguments arguments = {};
  arguments.tiles = tiles;
  arguments.left_batch_step = layout.left.batch_strides[0] != 0 ? 1 : 0;
  arguments.right_batch_step = layout.right.batch_strides[0] != 0 ? 1 : 0;
  HP_RETURN_IF_ERROR(EncodeMap(gpu, layout.left, left.origin, BatchCount(shape),
                               scheme.left_along_depth ? tile.rows : kernel::kTileDepth,
                               arguments.left));
  HP_RETURN_IF_ERROR(EncodeMap(gpu, layout.right, right.origin, BatchCount(shape),
                               scheme.right_along_depth ? tile.columns : kernel::kTileDepth,
                               arguments.right));
  const int64_t resident = int64_t{gpu.properties().multiprocessors} * tile.resident_blocks;
  return LaunchOf(
      {std::min<int64_t>(tiles.total, resident), tile.threads, tile.warpgroup_shared_bytes},
      arguments);
}

}  // namespace halfpipe::cuda
