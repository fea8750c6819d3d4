#include "client/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "absl/strings/str_cat.h"

namespace halfpipe {
namespace {

// The length of the character that starts `text`, or 0 if it is not well formed.
size_t CharacterLength(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (std::countl_one(static_cast<uint8_t>(byte)) != 1) return 0;
    code = code << 6 | (static_cast<uint8_t>(byte) & 0x3fU);
  }
  constexpr std::array<uint32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kLeastOfLength[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

absl::Status CheckUtf8(absl::string_view what, absl::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t length = CharacterLength(text.substr(at));
    if (length == 0) {
      const auto line = 1 + std::ranges::count(text.substr(0, at), '\n');
      return absl::InvalidArgumentError(
          absl::StrCat(what, " is not UTF-8: see byte ", at, ", on line ", line));
    }
    at += length;
  }
  return absl::OkStatus();
}

}  // namespace halfpipe
