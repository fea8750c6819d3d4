// Program text to tokens, by Python's rules for lines and indentation.
#pragma once

#include <cstdint>
#include <deque>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {

struct Token {
  enum class Kind : uint8_t {
    kName,  // after a dot, also a keyword or a part that starts with a digit
    kKeyword,
    kNumber,  // not yet checked
    kString,  // with its quotes
    kPunctuation,
    kNewline,
    kIndent,
    kDedent,
    kEnd,
  };

  Kind kind : 8 = Kind::kEnd;
  // For an opening bracket: how many tokens on its closing one is.
  uint32_t to_closing : 24 = 0;
  Position position = 0;
  absl::string_view text;

  // Whether it is this keyword or punctuation.
  bool Is(absl::string_view spelling) const { return kind != Kind::kName && text == spelling; }
};

// Brackets match and nest within the limit, each statement line ends in kNewline, indents and
// dedents balance, and the last token is kEnd. Their memory is added to `charge`.
absl::StatusOr<std::deque<Token>> Tokenize(const Source& source, MemoryCharge& charge);

}  // namespace halfpipe::language
