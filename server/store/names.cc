#include "server/store/names.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/utf8.h"
#include "kernels/tensor/content_name.h"

namespace halfpipe {
namespace {

absl::Status Invalid(absl::string_view name, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat("the name ", Quoted(name), " ", problem));
}

absl::Status CheckLength(absl::string_view name) {
  if (name.empty()) return absl::InvalidArgumentError("a tensor's name is empty");
  if (name.size() <= kMaxNameBytes) return absl::OkStatus();
  return Invalid(name,
                 absl::StrCat("has ", name.size(), " bytes, and the limit is ", kMaxNameBytes));
}

bool HasControlCharacter(absl::string_view text) {
  unsigned char previous = 0;
  for (const unsigned char byte : text) {
    const bool is_c1 = previous == 0xC2 && byte >= 0x80 && byte <= 0x9F;  // U+0080 to U+009F
    if (is_c1 || absl::ascii_iscntrl(byte)) return true;
    previous = byte;
  }
  return false;
}

bool IsDigest(absl::string_view text) {
  constexpr size_t kDigits = 64;
  return text.size() == kDigits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

}  // namespace

absl::Status CheckInputName(absl::string_view name) {
  HP_RETURN_IF_ERROR(CheckLength(name));
  const auto is_part = [](absl::string_view part) {
    return !part.empty() &&
           absl::c_all_of(part, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
  };
  if (!absl::ascii_isdigit(name.front()) && absl::c_all_of(absl::StrSplit(name, '.'), is_part)) {
    return absl::OkStatus();
  }
  return Invalid(name,
                 "cannot be an input's: use ASCII letters, digits and _, with single dots between "
                 "parts and no digit first");
}

absl::Status CheckResidentName(absl::string_view name) {
  HP_RETURN_IF_ERROR(CheckLength(name));
  if (HasControlCharacter(name)) return Invalid(name, "has a control character");
  absl::string_view digest = name;
  if (absl::ConsumePrefix(&digest, kContentNamePrefix) && !IsDigest(digest)) {
    return Invalid(name, "is under `sha256.`, which 64 lowercase hexadecimal digits must follow");
  }
  return absl::OkStatus();
}

std::string Quoted(absl::string_view text) {
  constexpr size_t kMostBytes = 200;
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(ClipUtf8(text, kMostBytes)),
                      text.size() > kMostBytes ? "...'" : "'");
}

}  // namespace halfpipe
