// Computes one chain of the sums of a convolution's tile.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cpu/common/strip.h"
#include "kernels/cpu/conv/convolution.h"
#include "kernels/simd/conv/prefetch_queue.h"

namespace halfpipe::cpu {

// Returns a row for each of the tile's filters, with the pixels of one image after those of
// another. It is valid until this thread's next call. With ConvLanes::kPixels, the tile must have
// one image.
absl::StatusOr<Strip> SumChain(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                               ConvLanes lanes, simd::PrefetchQueue& ahead);

// Queues what SumChain() will wait for at its start: the input, and the first filters.
void PrefetchChain(const Convolution& conv, const ConvTile& tile, const Taps& chain,
                   ConvLanes lanes, simd::PrefetchQueue& ahead);

}  // namespace halfpipe::cpu
