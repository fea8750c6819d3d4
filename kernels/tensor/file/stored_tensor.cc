#include "kernels/tensor/file/stored_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/visit.h"

namespace halfpipe {
namespace {

constexpr auto kStoredTypes = std::to_array<StoredType>({
    {Encoding::kF16, 2, DType::kF16, "f2", "F16"},
    {Encoding::kBf16, 2, DType::kBf16, "V2", "BF16"},
    {Encoding::kF32, 4, DType::kF32, "f4", "F32"},
    {Encoding::kI32, 4, DType::kI32, "i4", "I32"},
    {Encoding::kI64, 8, DType::kI64, "i8", "I64"},
    {Encoding::kBool, 1, DType::kBool, "b1", "BOOL"},
    {Encoding::kF64, 8, DType::kF32, "f8", "F64"},
    {Encoding::kI8, 1, DType::kI8, "i1", "I8"},
    {Encoding::kU8, 1, DType::kU8, "u1", "U8"},
    {Encoding::kI16, 2, DType::kI32, "i2", "I16"},
    {Encoding::kU16, 2, DType::kI32, "u2", "U16"},
    {Encoding::kU32, 4, DType::kI64, "u4", "U32"},
    {Encoding::kU64, 8, DType::kI64, "u8", "U64"},
});

template <typename Field>
const StoredType* FindStoredType(Field StoredType::* field, Field value) {
  for (const StoredType& type : kStoredTypes) {
    if (type.*field == value) return &type;
  }
  return nullptr;
}

Encoding EncodingOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return Encoding::kF16;
    case DType::kBf16:
      return Encoding::kBf16;
    case DType::kF32:
      return Encoding::kF32;
    case DType::kI32:
      return Encoding::kI32;
    case DType::kI64:
      return Encoding::kI64;
    case DType::kBool:
      return Encoding::kBool;
    case DType::kU8:
      return Encoding::kU8;
    case DType::kI8:
      return Encoding::kI8;
  }
  HP_UNREACHABLE();
}

// A chunk is small enough to stay in cache between being read and being converted.
constexpr int32_t kChunkElements = 1 << 15;

// Returns how many finite values became infinite.
using Converter = int32_t (*)(const std::byte* in, std::byte* out, int32_t count);

template <typename From, typename To>
int32_t Convert(const std::byte* __restrict in, std::byte* __restrict out, int32_t count) {
  using std::isfinite;
  int32_t overflows = 0;
  for (int32_t i = 0; i < count; ++i) {
    const From from = reinterpret_cast<const From*>(in)[i];
    const auto to = static_cast<To>(from);
    reinterpret_cast<To*>(out)[i] = to;
    if constexpr (!std::is_integral_v<To>) overflows += int{isfinite(from)} - int{isfinite(to)};
  }
  return overflows;
}

template <typename From>
Converter FloatConverter(DType to) {
  return VisitFloatType(to, []<typename To>(To) -> Converter { return Convert<From, To>; });
}

// Null if the stored bytes are already right.
Converter FindConverter(Encoding from, DType to) {
  // A bool is converted even to itself, because a file may hold any byte for true.
  if (from == EncodingOf(to) && from != Encoding::kBool) return nullptr;
  switch (from) {
    case Encoding::kBool:
      return Convert<uint8_t, bool>;
    case Encoding::kF16:
      return FloatConverter<Half>(to);
    case Encoding::kBf16:
      return FloatConverter<BFloat16>(to);
    case Encoding::kF32:
      return FloatConverter<float>(to);
    case Encoding::kF64:
      return FloatConverter<double>(to);
    case Encoding::kI16:
      return Convert<int16_t, int32_t>;
    case Encoding::kU16:
      return Convert<uint16_t, int32_t>;
    case Encoding::kU32:
      return Convert<uint32_t, int64_t>;
    case Encoding::kI8:
    case Encoding::kU8:
    case Encoding::kI32:
    case Encoding::kI64:
    case Encoding::kU64:  // loaded as i64 bit for bit, and then checked by CheckFitsI64()
      break;
  }
  return nullptr;
}

// Reads runs of elements in the file's order, as the type that they are loaded as.
class ElementReader {
 public:
  ElementReader(const ByteSource& source, const StoredTensor& stored, DType dtype)
      : source_(source),
        stored_(stored),
        loaded_bytes_(SizeOf(dtype)),
        convert_(FindConverter(stored.type->encoding, dtype)) {
    if (convert_ == nullptr) return;
    chunk_.resize(std::min<int64_t>(kChunkElements, ElementCount(stored.shape)) *
                  stored.type->bytes);
  }

  absl::Status Read(int64_t first, int64_t count, std::byte* out) {
    if (convert_ == nullptr) return ReadStored(first, count, out);
    for (int64_t done = 0; done < count; done += kChunkElements) {
      const auto step = static_cast<int32_t>(std::min<int64_t>(kChunkElements, count - done));
      HP_RETURN_IF_ERROR(ReadStored(first + done, step, chunk_.data()));
      overflows_ += convert_(chunk_.data(), out + done * loaded_bytes_, step);
    }
    return absl::OkStatus();
  }

  int64_t overflows() const { return overflows_; }

 private:
  absl::Status ReadStored(int64_t first, int64_t count, std::byte* out) const {
    const int64_t width = stored_.type->bytes;
    HP_RETURN_IF_ERROR(source_.Read(stored_.begin + first * width, {out, out + count * width}));
    if (stored_.big_endian) {
      for (int64_t i = 0; i < count; ++i) std::reverse(out + i * width, out + (i + 1) * width);
    }
    return absl::OkStatus();
  }

  const ByteSource& source_;
  const StoredTensor& stored_;
  int64_t loaded_bytes_;
  Converter convert_;
  std::vector<std::byte> chunk_;
  int64_t overflows_ = 0;
};

// Maps a column-major index over every axis but the last to the row-major one.
int64_t RowMajorRow(const Shape& shape, int64_t index) {
  int64_t row = 0;
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) {
    row = (row + index % shape[axis]) * shape[axis + 1];
    index /= shape[axis];
  }
  return row + index;
}

// Transposes a tile at a time, so that it writes whole cache lines and needs no second copy.
template <typename T>
absl::Status ReadColumnMajor(ElementReader& reader, bool sequential, Tensor& tensor) {
  constexpr int64_t kTileElements = 1 << 18;
  // Not a power of two, because that stride would map all of a tile's columns to one cache set.
  constexpr int64_t kMaxTileRows = 4000;
  const int64_t columns = tensor.shape().back();
  const int64_t rows = tensor.elements() / columns;
  // A sequential source must be read in order, so its tiles are whole columns or part of one
  // column: either is contiguous in the file.
  const int64_t tile_rows = std::min(rows, sequential ? kTileElements : kMaxTileRows);
  const int64_t tile_columns = std::min(columns, kTileElements / tile_rows);
  HP_ASSIGN_OR_RETURN(Tensor buffer, Tensor::Allocate({tensor.dtype(), {tile_columns, tile_rows}}));
  T* tile = buffer.mutable_view<T>().data();
  T* out = tensor.mutable_view<T>().data();

  for (int64_t left = 0; left < columns; left += tile_columns) {
    const int64_t width = std::min(tile_columns, columns - left);
    for (int64_t top = 0; top < rows; top += tile_rows) {
      const int64_t height = std::min(tile_rows, rows - top);
      // Whole columns follow one another in the file.
      const int64_t run = height == rows ? width : 1;
      for (int64_t x = 0; x < width; x += run) {
        HP_RETURN_IF_ERROR(reader.Read((left + x) * rows + top, run * height,
                                       reinterpret_cast<std::byte*>(tile + x * height)));
      }
      for (int64_t y = 0; y < height; ++y) {
        T* row = out + RowMajorRow(tensor.shape(), top + y) * columns + left;
        for (int64_t x = 0; x < width; ++x) row[x] = tile[x * height + y];
      }
    }
  }
  return absl::OkStatus();
}

// `tensor` holds the bits of u64 values, so those of 2^63 or more look negative.
absl::Status CheckFitsI64(const Tensor& tensor) {
  const std::span<const int64_t> values = tensor.view<int64_t>();
  const auto found = std::ranges::find_if(values, [](int64_t value) { return value < 0; });
  if (found == values.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the u64 value ", static_cast<uint64_t>(*found),
                                                 ", element ", found - values.begin(),
                                                 ", does not fit in i64"));
}

}  // namespace

const StoredType* FindNpyType(absl::string_view name) {
  return FindStoredType(&StoredType::npy_name, name);
}

const StoredType* FindSafetensorsType(absl::string_view name) {
  return FindStoredType(&StoredType::safetensors_name, name);
}

const StoredType& StoredTypeOf(DType dtype) {
  return *FindStoredType(&StoredType::encoding, EncodingOf(dtype));
}

absl::StatusOr<FileTensor> LoadTensor(const ByteSource& source, const StoredTensor& stored,
                                      std::optional<DType> float_dtype) {
  HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(stored.LoadedType(float_dtype)));
  ElementReader reader(source, stored, tensor.dtype());
  if (stored.column_major && stored.shape.size() > 1 && tensor.elements() > 0) {
    HP_RETURN_IF_ERROR(VisitDType(tensor.dtype(), [&]<typename T>(T) {
      return ReadColumnMajor<T>(reader, source.sequential(), tensor);
    }));
  } else {
    HP_RETURN_IF_ERROR(reader.Read(0, tensor.elements(), tensor.mutable_data()));
  }
  if (stored.type->encoding == Encoding::kU64) HP_RETURN_IF_ERROR(CheckFitsI64(tensor));
  return FileTensor{stored.name, std::move(tensor), reader.overflows()};
}

std::string ResidentName(const std::string& prefix, const FileTensor& tensor) {
  return tensor.name.empty() ? prefix : absl::StrCat(prefix, ".", tensor.name);
}

std::string OverflowWarning(const Tensor& tensor, int64_t overflows) {
  return absl::StrCat("overflow to infinity in ", DTypeName(tensor.dtype()), " for ", overflows,
                      " of ", tensor.elements(), " values");
}

std::string QuoteFileText(absl::string_view text) {
  constexpr size_t kMaxBytes = 160;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxBytes)),
                      text.size() > kMaxBytes ? "...'" : "'");
}

absl::Status InContext(absl::string_view context, const absl::Status& status) {
  if (status.ok() || context.empty()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status TensorError(absl::string_view name, absl::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat("tensor ", QuoteFileText(name), ": ", cause));
}

absl::Status TruncatedError(uint64_t wanted_bytes, int64_t file_bytes) {
  return absl::InvalidArgumentError(absl::StrCat("the file is truncated: it has ", file_bytes,
                                                 " bytes, and needs ", wanted_bytes));
}

}  // namespace halfpipe
