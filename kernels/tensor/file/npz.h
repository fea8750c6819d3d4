// A .npz file: a zip archive with one .npy file for each array.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"
#include "kernels/tensor/file/output_file.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe {

struct NpzArray {
  // With a null type for a member that cannot be loaded. Otherwise it ends where `source` does.
  StoredTensor stored;
  std::unique_ptr<ByteSource> source;
};

// Inflates only each member's header. The names are distinct. Folders, and the hidden files that
// archivers add, are left out.
absl::StatusOr<std::vector<NpzArray>> ReadNpzHeaders(std::shared_ptr<const ByteSource> archive);

// As numpy.savez does. `file` must be seekable, and the caller commits it.
absl::Status WriteNpzArrays(std::span<const FileTensor> tensors, OutputFile& file);

}  // namespace halfpipe
