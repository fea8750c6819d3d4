// Tensors in .npy files, and in checkpoints: .safetensors and .npz files.
//
// Reading copies the elements, so a tensor does not change when its file does. It takes little
// more memory than the tensors themselves. f64 becomes f32, and 16-bit integers, signed or not,
// become i32. u32 and u64 become i64, and a value that does not fit is an error. A tensor of any
// other foreign type is an error in a .npy file, and is skipped with a warning in a checkpoint.
// A checkpoint that yields no tensor is an error. A Fortran-order array keeps its shape and values.
// Every error and warning about a file names it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/dtype.h"
#include "halfpipe/tensor.h"

namespace halfpipe {

struct FileTensor {
  // Empty for the one tensor of a .npy file.
  std::string name;
  Tensor tensor;
  // Finite values that became infinite in a narrower type.
  int64_t overflows = 0;
};

struct TensorFile {
  // False for a .npy file, which holds exactly one tensor.
  bool is_checkpoint = false;
  // Sorted by name, and never empty.
  std::vector<FileTensor> tensors;
  // One line for each tensor that was skipped or that overflowed, and for data left unread.
  std::vector<std::string> warnings;
};

struct ReadOptions {
  // f16, bf16 or f32: every floating-point tensor is converted to it, in one rounding.
  std::optional<DType> float_dtype;
  // Called for each tensor once every header is known to be sound, and before any elements are
  // read or inflated. An error ends the read with that error's code.
  std::function<absl::Status(const std::string& name, const TensorType& type)> reserve;
  // If not empty, just these tensors of a checkpoint are read, and each must be there.
  std::set<std::string> only;
  // Whether the path may be a pipe. Reading one waits for its writer and buffers all its bytes in
  // memory.
  bool accept_pipe = false;
};

// `path` is a .npy, .npz or .safetensors file, which are told apart by their first bytes, or a
// *.safetensors.index.json. For a folder it is model.safetensors or that file's index, or else the
// only index, or else the only .safetensors or .npz file; hidden files do not count. A path that
// does not exist is NOT_FOUND, and a damaged file is INVALID_ARGUMENT.
absl::StatusOr<TensorFile> ReadTensorFile(const std::string& path, const ReadOptions& options = {});

// The same for a whole file in memory.
absl::StatusOr<TensorFile> ParseNpy(std::span<const std::byte> bytes,
                                    const ReadOptions& options = {});
absl::StatusOr<TensorFile> ParseNpz(std::span<const std::byte> bytes,
                                    const ReadOptions& options = {});
absl::StatusOr<TensorFile> ParseSafetensors(std::span<const std::byte> bytes,
                                            const ReadOptions& options = {});

// These replace `path` whole, or fail and leave it as it was. They keep symbolic links and an old
// file's permissions, and refuse a file that is read-only. A .npy or .npz file holds bf16 as `V2`,
// as ml_dtypes saves it. Names in a checkpoint must be distinct and valid UTF-8.
absl::Status WriteNpy(const std::string& path, const Tensor& tensor);
absl::Status WriteNpz(const std::string& path, std::span<const FileTensor> tensors);
absl::Status WriteSafetensors(const std::string& path, std::span<const FileTensor> tensors);

}  // namespace halfpipe
