#include "kernels/compiler/syntax/lexer.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

// All of Python's keywords are reserved, so that a program which runs here is also valid Python.
constexpr auto kKeywords = std::to_array<absl::string_view>(
    {"False", "None",   "True",    "and",      "as",       "assert", "async",  "await",  "break",
     "class", "def",    "del",     "continue", "elif",     "else",   "except", "for",    "from",
     "if",    "global", "finally", "import",   "nonlocal", "in",     "is",     "lambda", "not",
     "or",    "pass",   "raise",   "return",   "try",      "while",  "with",   "yield"});

// Longest first.
constexpr auto kLongPunctuation = std::to_array<absl::string_view>(
    {"...", "**=", "//=", "**", "//", "==", "!=", "<=", ">=", "+=", "-=", "*=",
     "/=",  "%=",  "@=",  "&=", "|=", "^=", "<<", ">>", "->", "&&", "||"});
constexpr absl::string_view kShortPunctuation = "+-*/%@&|~^!<>=()[],:;.";

bool IsWordCharacter(char c) { return absl::ascii_isalnum(c) || c == '_'; }
bool IsBlank(char c) { return c == ' ' || c == '\t' || c == '\f'; }
bool IsLineBreak(char c) { return c == '\n' || c == '\r'; }

class Lexer {
 public:
  Lexer(const Source& source, MemoryCharge& charge)
      : source_(source), text_(source.text()), charge_(charge) {}

  absl::StatusOr<std::deque<Token>> Run() {
    while (!AtEnd()) HP_RETURN_IF_ERROR(Line());
    for (size_t i = 1; i < indents_.size(); ++i) Emit(Token::Kind::kDedent, 0);
    Emit(Token::Kind::kEnd, 0);
    return std::move(tokens_);
  }

 private:
  bool AtEnd() const { return at_ >= text_.size(); }
  // Past the end of the text this returns line breaks, so callers need no bounds check.
  char Peek(size_t ahead = 0) const {
    return at_ + ahead < text_.size() ? text_[at_ + ahead] : '\n';
  }
  Position Here() const { return static_cast<Position>(at_); }
  bool AtLineEnd() const { return Peek() == '#' || IsLineBreak(Peek()); }

  absl::Status Meter() {
    constexpr int64_t kNanosecondsPerToken = 40;
    const auto bytes_read = static_cast<int64_t>(at_ - std::exchange(metered_, at_));
    return charge_.meter().Spend(kNanosecondsPerToken + 2 * bytes_read);
  }

  void Emit(Token::Kind kind, size_t length) {
    charge_.Add(kBytes<Token> + kBytes<Token> / 8);
    tokens_.push_back({kind, 0, Here(), text_.substr(at_, length)});
    at_ += length;
  }
  void SkipBlanks() {
    while (IsBlank(Peek())) ++at_;
  }
  void SkipRestOfLine() {
    while (!IsLineBreak(Peek())) ++at_;
    if (!AtEnd()) at_ += text_.substr(at_, 2) == "\r\n" ? 2 : 1;
  }

  // One line of statements, which brackets and backslashes may continue.
  absl::Status Line() {
    HP_RETURN_IF_ERROR(Meter());
    const size_t start = at_;
    SkipBlanks();
    if (!AtLineEnd()) {
      HP_RETURN_IF_ERROR(Indent(text_.substr(start, at_ - start)));
      for (; !AtLineEnd() || !open_brackets_.empty(); SkipBlanks()) {
        HP_RETURN_IF_ERROR(NextToken());
      }
      Emit(Token::Kind::kNewline, 0);
    }
    SkipRestOfLine();
    return absl::OkStatus();
  }

  // Indents are compared as text, so no width is assumed for a tab.
  absl::Status Indent(absl::string_view indent) {
    if (indents_.empty()) indents_.push_back(indent);
    if (indent.size() > indents_.back().size() && absl::StartsWith(indent, indents_.back())) {
      if (indents_.size() > kMaxNesting) {
        return source_.ErrorAt(Here(), "blocks are nested more than ", kMaxNesting, " deep");
      }
      indents_.push_back(indent);
      Emit(Token::Kind::kIndent, 0);
    }
    while (indents_.size() > 1 && indent.size() < indents_.back().size()) {
      indents_.pop_back();
      Emit(Token::Kind::kDedent, 0);
    }
    if (indent == indents_.back()) return absl::OkStatus();
    return source_.ErrorAt(Here(), "this indentation matches no earlier line's tabs and spaces");
  }

  absl::Status NextToken() {
    HP_RETURN_IF_ERROR(Meter());
    const char c = Peek();
    if (AtEnd()) {
      const Token& open = tokens_[open_brackets_.back()];
      return source_.ErrorAt(open.position, Quote(open.text), " is never closed");
    }
    if (AtLineEnd() || (c == '\\' && IsLineBreak(Peek(1)))) {
      SkipRestOfLine();
      return absl::OkStatus();
    }
    if (absl::ascii_isdigit(c) ? FollowsDot() : IsWordCharacter(c)) return Word();
    if (absl::ascii_isdigit(c) || (c == '.' && absl::ascii_isdigit(Peek(1)) && !FollowsValue())) {
      Emit(Token::Kind::kNumber, NumberLength());
      return absl::OkStatus();
    }
    return c == '"' || c == '\'' ? String() : Punctuation();
  }

  bool FollowsDot() const { return !tokens_.empty() && tokens_.back().Is("."); }
  // Tells the dot of `layer.0` from that of `.5`.
  bool FollowsValue() const {
    if (tokens_.empty()) return false;
    const Token& last = tokens_.back();
    return last.kind == Token::Kind::kName || last.Is("]") || last.Is(")");
  }

  absl::Status Word() {
    size_t length = 0;
    while (IsWordCharacter(Peek(length))) ++length;
    if (length > kMaxNameBytes) {
      return source_.ErrorAt(Here(), "a name may have ", kMaxNameBytes, " bytes; this has ",
                             length);
    }
    const bool reserved =
        std::ranges::find(kKeywords, text_.substr(at_, length)) != kKeywords.end();
    Emit(reserved && !FollowsDot() ? Token::Kind::kKeyword : Token::Kind::kName, length);
    return absl::OkStatus();
  }

  // Includes trailing letters, so that `2x` and `1.0f` are each reported as one malformed number.
  size_t NumberLength() const {
    const bool hexadecimal = absl::ascii_tolower(Peek(1)) == 'x';
    for (size_t length = 1;; ++length) {
      const char c = Peek(length);
      const bool exponent_sign =
          (c == '+' || c == '-') && !hexadecimal && absl::ascii_tolower(Peek(length - 1)) == 'e';
      if (!IsWordCharacter(c) && c != '.' && !exponent_sign) return length;
    }
  }

  absl::Status String() {
    const char quote = Peek();
    if (Peek(1) == quote && Peek(2) == quote) {
      return source_.ErrorAt(Here(), "the language has no triple quotes; a comment starts with #");
    }
    size_t length = 1;
    for (; Peek(length) != quote; ++length) {
      if (IsLineBreak(Peek(length))) return source_.ErrorAt(Here(), "this string is never closed");
      if (!absl::ascii_isprint(Peek(length)) || Peek(length) == '\\' || length > kMaxNameBytes) {
        return source_.ErrorAt(Here(), "a string may have ", kMaxNameBytes,
                               " printable ASCII characters, and no backslash");
      }
    }
    Emit(Token::Kind::kString, length + 1);
    return absl::OkStatus();
  }

  absl::Status Punctuation() {
    const char c = Peek();
    if (!absl::StrContains(kShortPunctuation, c)) return UnexpectedCharacter();
    const auto* longer = std::ranges::find_if(kLongPunctuation, [&](absl::string_view spelling) {
      return spelling[0] == c && absl::StartsWith(text_.substr(at_), spelling);
    });
    Emit(Token::Kind::kPunctuation, longer == kLongPunctuation.end() ? 1 : longer->size());
    if (c == '(' || c == '[') return Open(tokens_.back());
    if (c == ')' || c == ']') return Close(tokens_.back());
    return absl::OkStatus();
  }

  absl::Status Open(const Token& bracket) {
    open_brackets_.push_back(tokens_.size() - 1);
    if (open_brackets_.size() <= kMaxNesting) return absl::OkStatus();
    return source_.ErrorAt(bracket.position, "brackets are nested more than ", kMaxNesting,
                           " deep");
  }

  absl::Status Close(const Token& bracket) {
    if (open_brackets_.empty()) {
      return source_.ErrorAt(bracket.position, Quote(bracket.text), " closes nothing");
    }
    Token& open = tokens_[open_brackets_.back()];
    if (open.Is("(") != bracket.Is(")")) {
      return source_.ErrorAt(bracket.position, Quote(bracket.text), " cannot close ",
                             Quote(open.text));
    }
    open.to_closing = static_cast<uint32_t>(tokens_.size() - 1 - open_brackets_.back());
    open_brackets_.pop_back();
    return absl::OkStatus();
  }

  absl::Status UnexpectedCharacter() const {
    const char c = Peek();
    if (c == '\\') return source_.ErrorAt(Here(), "a backslash must be the last thing on its line");
    if (!absl::ascii_isascii(c)) {
      return source_.ErrorAt(Here(), "this character is not ASCII; only comments may hold others");
    }
    if (absl::ascii_iscntrl(c)) {
      return source_.ErrorAt(Here(), "unexpected control character 0x",
                             absl::Hex(c, absl::kZeroPad2));
    }
    return source_.ErrorAt(Here(), "unexpected ", Quote(text_.substr(at_, 1)));
  }

  const Source& source_;
  absl::string_view text_;
  MemoryCharge& charge_;
  size_t at_ = 0;
  size_t metered_ = 0;
  std::deque<Token> tokens_;
  std::vector<size_t> open_brackets_;  // indices of tokens
  // The indents of the open blocks. The first is the one that all lines share.
  std::vector<absl::string_view> indents_;
};

}  // namespace

absl::StatusOr<std::deque<Token>> Tokenize(const Source& source, MemoryCharge& charge) {
  if (source.text().size() > kMaxProgramBytes) {
    return source.ErrorAt(0, "the program has ", source.text().size(), " bytes; the limit is ",
                          kMaxProgramBytes, " (1 MiB)");
  }
  return Lexer(source, charge).Run();
}

}  // namespace halfpipe::language
