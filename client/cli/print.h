// Tensors and amounts as text for people.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "halfpipe/tensor.h"

namespace halfpipe::cli {

// How much of a tensor of more than 1,000 elements is shown.
enum class Extent : uint8_t { kEdges, kAll };

// As NumPy's print() does. bf16 is laid out like f16.
void PrintTensor(const Tensor& tensor, Extent extent, std::ostream& out);

// As "512 B" or "1.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace halfpipe::cli
