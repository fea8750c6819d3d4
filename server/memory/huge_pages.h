// Puts a checkpoint's medium-sized tensors on huge pages.
#pragma once

#include <span>

#include "halfpipe/tensor_file.h"

namespace halfpipe {

// A tensor under 2 MiB lies on small pages, and a small model has few others. Streaming it then
// loses up to a tenth to TLB misses. So this moves such tensors into one block, where each still
// has an owner of its own, and returns its pages when it is freed. If memory is short, it does
// nothing.
void GatherOnHugePages(std::span<FileTensor> tensors);

}  // namespace halfpipe
