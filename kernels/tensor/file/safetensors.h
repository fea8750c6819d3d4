// The header of a .safetensors file, and the index of a sharded checkpoint.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe {

// The tensors, in the order of their bytes. Their names are distinct, they cover the rest of the
// source exactly once, and those with a loadable type have a valid shape that fits their bytes.
absl::StatusOr<std::vector<StoredTensor>> ReadSafetensorsHeader(const ByteSource& source);

// The names of the tensors in each shard, by its path from the index's folder.
using ShardContents = std::map<std::string, std::vector<std::string>>;
absl::StatusOr<ShardContents> ReadSafetensorsIndex(const ByteSource& source);

// Everything that comes before the elements, which follow in the order given.
absl::StatusOr<std::string> MakeSafetensorsHeader(std::span<const FileTensor* const> tensors);

}  // namespace halfpipe
