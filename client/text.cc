#include "client/text.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/utf8.h"

namespace halfpipe {

absl::Status CheckUtf8(absl::string_view what, absl::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const size_t length = Utf8CharacterLength(text.substr(at));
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
