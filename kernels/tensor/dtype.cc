#include "halfpipe/dtype.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace halfpipe {
namespace {

struct Spelling {
  absl::string_view name;
  DType dtype;
};

// The first spelling of each type is its own name.
constexpr auto kSpellings = std::to_array<Spelling>({
    {"f16", DType::kF16},
    {"fp16", DType::kF16},
    {"float16", DType::kF16},
    {"half", DType::kF16},
    {"bf16", DType::kBf16},
    {"bfloat16", DType::kBf16},
    {"f32", DType::kF32},
    {"fp32", DType::kF32},
    {"float32", DType::kF32},
    {"float", DType::kF32},
    {"i32", DType::kI32},
    {"int32", DType::kI32},
    {"i64", DType::kI64},
    {"int64", DType::kI64},
    {"bool", DType::kBool},
});

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace

absl::string_view DTypeName(DType dtype) {
  for (const Spelling& spelling : kSpellings) {
    if (spelling.dtype == dtype) return spelling.name;
  }
  return "invalid";
}

absl::StatusOr<DType> ParseDType(absl::string_view name) {
  for (const Spelling& spelling : kSpellings) {
    if (absl::EqualsIgnoreCase(spelling.name, name)) return spelling.dtype;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("unknown dtype '", absl::CHexEscape(name.substr(0, 64)),
                   "'; the dtypes are f16, bf16, f32, i32, i64 and bool"));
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
