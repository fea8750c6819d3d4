#include "halfpipe/dtype.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/tensor/visit.h"

namespace halfpipe {
namespace {

struct Spelling {
  absl::string_view name;
  DType dtype;
};

constexpr auto kAliases = std::to_array<Spelling>({
    {"fp16", DType::kF16},
    {"float16", DType::kF16},
    {"half", DType::kF16},
    {"bfloat16", DType::kBf16},
    {"fp32", DType::kF32},
    {"float32", DType::kF32},
    {"float", DType::kF32},
    {"int32", DType::kI32},
    {"int64", DType::kI64},
    {"uint8", DType::kU8},
    {"int8", DType::kI8},
});

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

// As in "f16, bf16 and f32".
std::string ListOfDTypes() {
  std::string list(DTypeName(kAllDTypes.front()));
  for (size_t i = 1; i < kAllDTypes.size(); ++i) {
    absl::StrAppend(&list, i + 1 < kAllDTypes.size() ? ", " : " and ", DTypeName(kAllDTypes[i]));
  }
  return list;
}

}  // namespace

absl::string_view DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return "f16";
    case DType::kBf16:
      return "bf16";
    case DType::kF32:
      return "f32";
    case DType::kI32:
      return "i32";
    case DType::kI64:
      return "i64";
    case DType::kBool:
      return "bool";
    case DType::kU8:
      return "u8";
    case DType::kI8:
      return "i8";
  }
  return "invalid";
}

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  for (const DType dtype : kAllDTypes) {
    if (absl::EqualsIgnoreCase(DTypeName(dtype), name)) return dtype;
  }
  for (const Spelling& spelling : kAliases) {
    if (absl::EqualsIgnoreCase(spelling.name, name)) return spelling.dtype;
  }
  return absl::InvalidArgumentError(absl::StrCat("unknown dtype '",
                                                 absl::CHexEscape(name.substr(0, 64)),
                                                 "'; the dtypes are ", ListOfDTypes()));
}

absl::Status CheckShape(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", shape.size(), " is above the limit of ", kMaxRank));
  }
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", ShapeText(shape), " has a negative size"));
    }
    if (size == 0) continue;
    if (size > kMaxElements / product) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", ShapeText(shape), " is above the limit of 2^40 elements"));
    }
    product *= size;
  }
  return absl::OkStatus();
}

std::string TensorType::ToString() const {
  return absl::StrCat(DTypeName(dtype), ShapeText(shape));
}

}  // namespace halfpipe
