#include "kernels/cuda/testing/ptx/tokens.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "kernels/cuda/testing/ptx/program.h"

namespace halfpipe::cuda::ptx {
namespace {

size_t WordLength(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const char c = text[length];
    if (absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$') {
      ++length;
    } else if (c == ':' && text.substr(length).starts_with("::")) {
      length += 2;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace

Tokens::Tokens(std::string_view text) {
  for (int line = 1; !text.empty();) {
    size_t length = std::max<size_t>(WordLength(text), 1);
    const std::string_view token = text.substr(0, length);
    if (token == "\n") {
      ++line;
    } else if (text.starts_with("//") || token == ".loc" || token == ".file") {
      length = std::min(text.find('\n'), text.size());
    } else if (!absl::ascii_isspace(token[0])) {
      tokens_.push_back({token, line});
    }
    text.remove_prefix(length);
  }
}

std::string_view Tokens::Peek(size_t ahead) const {
  return position_ + ahead < tokens_.size() ? tokens_[position_ + ahead].text : "";
}

std::string_view Tokens::Next() {
  if (done()) Fail("text that ends too soon");
  return tokens_[position_++].text;
}

bool Tokens::Take(std::string_view token) {
  if (Peek() != token) return false;
  ++position_;
  return true;
}

void Tokens::Expect(std::string_view token) {
  if (Next() != token) Fail("a missing ", token);
}

bool Tokens::AtNumber() const {
  return !done() && (Peek() == "-" || absl::ascii_isdigit(Peek()[0]));
}

uint64_t Tokens::Number() {
  if (Take("-")) return -Number();
  std::string_view token = Next();
  if (token.ends_with('U')) token.remove_suffix(1);
  if (token.size() > 2 && token[0] == '0' && absl::ascii_isalpha(token[1])) {
    return ParseDigits(token.substr(2), token[1] == 'b' ? 2 : 16);
  }
  return ParseDigits(token, token[0] == '0' ? 8 : 10);
}

void Tokens::SkipBrackets(std::string_view open, std::string_view close) {
  Expect(open);
  for (int depth = 1; depth > 0;) {
    const std::string_view token = Next();
    depth += static_cast<int>(token == open) - static_cast<int>(token == close);
  }
}

uint64_t ParseDigits(std::string_view digits, int base) {
  uint64_t value = 0;
  const auto [stop, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || stop != digits.data() + digits.size())
    Fail("an unknown number ", digits);
  return value;
}

}  // namespace halfpipe::cuda::ptx
