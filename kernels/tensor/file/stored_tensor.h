// A tensor as it lies in a file, in terms that all formats share, and how it is loaded.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "halfpipe/dtype.h"
#include "halfpipe/tensor_file.h"
#include "kernels/tensor/file/byte_source.h"

namespace halfpipe {

enum class Encoding : uint8_t {
  kF16,
  kBf16,
  kF32,
  kI32,
  kI64,
  kBool,
  kF64,
  kI8,
  kU8,
  kI16,
  kU16,
  kU32,
  kU64
};

struct StoredType {
  Encoding encoding;
  int64_t bytes;
  // What it is loaded as, unless the caller chooses a floating-point type.
  DType dtype;
  // NumPy's type code, without its byte order character.
  absl::string_view npy_name;
  absl::string_view safetensors_name;
};

// Null for a type that cannot be loaded.
const StoredType* FindNpyType(absl::string_view name);
const StoredType* FindSafetensorsType(absl::string_view name);
const StoredType& StoredTypeOf(DType dtype);

struct StoredTensor {
  std::string name;
  // The type as the file spells it, or empty for an archive member that is not an array.
  std::string type_name;
  // Null if the type cannot be loaded.
  const StoredType* type = nullptr;
  Shape shape;
  // Where its bytes lie in the file.
  int64_t begin = 0;
  int64_t end = 0;
  bool big_endian = false;
  bool column_major = false;

  TensorType LoadedType(std::optional<DType> float_dtype) const {
    return {IsFloat(type->dtype) ? float_dtype.value_or(type->dtype) : type->dtype, shape};
  }
};

// The shape and the byte range must have been checked.
absl::StatusOr<FileTensor> LoadTensor(const ByteSource& source, const StoredTensor& stored,
                                      std::optional<DType> float_dtype);

// ReadTensorFile() for a file that is open already, which matters for a pipe.
absl::StatusOr<TensorFile> ReadOpenTensorFile(const std::string& path,
                                              const std::shared_ptr<const ByteSource>& source,
                                              const ReadOptions& options);

// The name under which a file's tensor is stored: `prefix`, then a dot and its own name if it has
// one.
std::string ResidentName(const std::string& prefix, const FileTensor& tensor);

std::string OverflowWarning(const Tensor& tensor, int64_t overflows);

inline std::span<const std::byte> BytesOf(const Tensor& tensor) {
  return {tensor.data(), static_cast<size_t>(tensor.bytes())};
}

// Text from a file, made fit for a message: in quotes, escaped, and clipped if long.
std::string QuoteFileText(absl::string_view text);

// The same status, with "context: " before its message.
absl::Status InContext(absl::string_view context, const absl::Status& status);

// A fault in one tensor of a checkpoint.
absl::Status TensorError(absl::string_view name, absl::string_view cause);

// A file holds fewer bytes than its header says.
absl::Status TruncatedError(uint64_t wanted_bytes, int64_t file_bytes);

}  // namespace halfpipe
