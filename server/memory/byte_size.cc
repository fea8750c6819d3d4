#include "server/memory/byte_size.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace halfpipe {
namespace {

constexpr double kMostBytes = 0x1p60;

std::optional<double> BytesIn(absl::string_view lowercase_unit) {
  absl::ConsumeSuffix(&lowercase_unit, "b");
  if (lowercase_unit.empty()) return 1;
  const double base = absl::ConsumeSuffix(&lowercase_unit, "i") ? 1024 : 1000;
  const size_t rank = absl::string_view("kmgt").find(lowercase_unit);
  if (lowercase_unit.size() != 1 || rank == absl::string_view::npos) return std::nullopt;
  return std::pow(base, rank + 1);
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t rank = 0;
  int64_t unit = 1;
  for (; rank + 1 < kUnits.size() && bytes >= unit * kKiB; ++rank) unit *= kKiB;
  if (bytes % unit == 0) return absl::StrFormat("%d %s", bytes / unit, kUnits[rank]);
  return absl::StrFormat("%.2f %s", static_cast<double>(bytes) / static_cast<double>(unit),
                         kUnits[rank]);
}

bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error) {
  const size_t digits = std::min(text.find_first_not_of("0123456789. "), text.size());
  const std::optional<double> unit = BytesIn(absl::AsciiStrToLower(text.substr(digits)));
  double count = 0;
  if (!unit || !absl::SimpleAtod(text.substr(0, digits), &count) || count * *unit < 1 ||
      count * *unit > kMostBytes) {
    *error = "expected a size such as 512MiB or 8GiB";
    return false;
  }
  size->bytes = static_cast<int64_t>(count * *unit);
  return true;
}

std::string AbslUnparseFlag(ByteSize size) {
  return absl::StrReplaceAll(FormatBytes(size.bytes), {{" ", ""}});
}

}  // namespace halfpipe
