#include "kernels/cuda/steps/attention/flash_tiling.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/base/arithmetic.h"
#include "kernels/cuda/kernel/attention/abi.h"

namespace halfpipe::cuda {
namespace {

constexpr int kFlashWarps = 4;
constexpr int kBlockKeys = 64;
constexpr int kMmaRows = 16;

// A batch of at most this many queries is bound by reading its keys. Its tiles have kMmaRows
// rows, its warps divide each block of keys, and several blocks are in flight.
constexpr int kFewQueries = 32;
constexpr int kMostStagesForFew = 3;
// With heads of up to 64 features, a block of kBlockKeys would spend most of its time on latencies.
constexpr int kBlockKeysOfSmallHeads = 128;
// Fits the 99 KiB of sm_86, 89 and 120, with room to align it.
constexpr int kSharedBytesForFew = 98 << 10;

// With more queries the tensor cores are the limit, and the warps divide the rows.
constexpr int kMostStagesForMany = 2;
// Leaves room for two blocks on sm_80, so that one's softmax overlaps the other's products.
constexpr int kSharedBytesForMany = 80 << 10;

// Splitting costs trips to global memory, which fewer keys do not repay.
constexpr int kMostUnsplitKeys = 512;
constexpr int kLeastKeysInSplit = 256;
// Merging one more split takes about as long as attending to this many keys.
constexpr int kKeysPerMerge = 8;

// Rows of twice kMmaRows halve a warp's reads of shared memory, if its registers can hold them.
bool FitsTallWarps(int depth, int width, MaskRows mask) {
  if (mask == MaskRows::kOwn) return false;
  return depth <= 128 && width <= (mask == MaskRows::kNone ? 128 : 64);
}

}  // namespace

FlashTiling FlashTiling::For(int64_t rows, int64_t depth, int64_t width, MaskRows mask) {
  const bool few = rows <= kFewQueries;
  FlashTiling tiling = {.depth = static_cast<int>(RoundUp(depth, 16)),
                        .width = static_cast<int>(RoundUp(width, 16)),
                        .resident_blocks = 2};
  (few ? tiling.key_warps : tiling.row_warps) = kFlashWarps;
  const bool tall = !few && FitsTallWarps(tiling.depth, tiling.width, mask);
  tiling.warp_rows = tall ? 2 * kMmaRows : kMmaRows;
  const bool is_small = std::max(depth, width) <= kernel::flash::kPanelFeatures;
  tiling.warp_keys = (few && is_small ? kBlockKeysOfSmallHeads : kBlockKeys) / tiling.key_warps;
  tiling.stages = few ? kMostStagesForFew : kMostStagesForMany;
  const int budget = few ? kSharedBytesForFew : kSharedBytesForMany;
  while (tiling.stages > 1 && tiling.shared_bytes() > budget) --tiling.stages;
  return tiling;
}

int FlashTiling::shared_bytes() const {
  const auto row_bytes = [](int features) {
    return static_cast<int>(RoundUp(features, kernel::flash::kPanelFeatures) * sizeof(uint16_t));
  };
  const int tiles =
      rows() * row_bytes(depth) + stages * keys() * (row_bytes(depth) + row_bytes(width));
  return std::max(tiles, key_warps * summary_bytes());
}

int FlashTiling::summary_bytes() const {
  return rows() * (width + kernel::flash::kSummaryTail) * static_cast<int>(sizeof(float));
}

std::string FlashTiling::Type() const {
  return absl::StrCat("flash::Tiling<", row_warps, ", ", key_warps, ", ", warp_rows, ", ",
                      warp_keys, ", ", stages, ", ", resident_blocks, ">");
}

int64_t FlashTiling::Splits(int64_t tiles, int64_t key_count, const Properties& gpu) const {
  if (key_count <= kMostUnsplitKeys) return 1;
  const int resident = std::clamp(gpu.block_shared_bytes / shared_bytes(), 1, resident_blocks);
  const int64_t to_fill_gpu = int64_t{gpu.multiprocessors} * resident / tiles;
  // One block merges all the splits. Beyond this many, that takes longer than a split itself.
  const int64_t balanced = std::lround(std::sqrt(key_count / kKeysPerMerge));
  return std::max<int64_t>(
      std::min({to_fill_gpu, balanced, DivideUp(key_count, kLeastKeysInSplit)}), 1);
}

}  // namespace halfpipe::cuda
