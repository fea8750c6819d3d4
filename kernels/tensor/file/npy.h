// The header of a .npy file.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "kernels/tensor/file/byte_source.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

// A result with a loadable type has a valid shape, and lies within the source.
absl::StatusOr<StoredTensor> ReadNpyHeader(const ByteSource& source);

// Everything that comes before the elements.
std::string MakeNpyHeader(const TensorType& type);

}  // namespace halfpipe
