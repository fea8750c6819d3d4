// Tensors as CSV, TSV or JSON, with every value in the shortest text that reads back to its bits.
// A float always has a point or an exponent, so that it reads back as a float.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "halfpipe/half.h"
#include "halfpipe/tensor.h"

namespace halfpipe::cli {

enum class TextFormat : uint8_t { kCsv, kTsv, kJson };

// "csv", "tsv" or "json", in any letter case.
std::optional<TextFormat> ParseTextFormat(absl::string_view name);

// Takes the text in pieces.
using TextSink = absl::FunctionRef<absl::Status(absl::string_view)>;

// In CSV and TSV a vector is a column, and the rank is at most 2. NaN and the infinities are nan,
// inf and -inf there, and in JSON the strings "NaN", "Infinity" and "-Infinity".
absl::Status WriteText(const Tensor& tensor, TextFormat format, TextSink sink);
absl::Status WriteJsonObject(const std::map<std::string, Tensor>& tensors, TextSink sink);

// ShortestDecimal() searches, so this keeps its results. Not thread-safe.
template <int kExponentBits>
double CachedShortestDecimal(BasicHalf<kExponentBits> value) {
  static std::vector<double> cache(1 << 16);
  double& decimal = cache[value.bits()];
  if (decimal == 0) decimal = ShortestDecimal(value);
  return decimal;
}

}  // namespace halfpipe::cli
