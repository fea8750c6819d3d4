// Tensors and amounts as text for people.
#pragma once

#include <cstdint>
#include <string>

#include "halfpipe/tensor.h"

namespace halfpipe::cli {

// What NumPy's print() shows: above 1,000 elements, only the edges. bf16 is laid out like f16.
std::string FormatTensor(const Tensor& tensor);

// As "512 B" or "1.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace halfpipe::cli
