#include "kernels/compiler/syntax/parser_base.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

namespace halfpipe::language {
namespace {

// What to write in place of Python that the language leaves out.
constexpr auto kAdviceForSyntax = std::to_array<std::pair<absl::string_view, absl::string_view>>({
    {"&&", "for bools, write (a) & (b)"},
    {"||", "for bools, write (a) | (b)"},
    {"!", "for bools, write ~(a)"},
    {"<<", "for a constant n up to 62, write i64(a) * 2**n"},
    {">>", "for a constant n up to 62, write i64(a) // 2**n"},
    {"while", "loop with for i in range(n)"},
    {"lambda", "define a function with def"},
    {"from", "every function is built in, as in exp(x)"},
    {"raise", "check constants with assert"},
    {"->", "a function has no annotations"},
});

}  // namespace

ParserBase::ParserBase(const Source& source, std::deque<Token> tokens, MemoryCharge& charge)
    : source_(source), tokens_(std::move(tokens)), charge_(charge) {}

absl::Status ParserBase::Meter() {
  // An upper bound, reached by the densest code, such as a long literal or a run of empty
  // functions.
  constexpr int64_t kBytesPerToken = 112;
  constexpr int64_t kNanosecondsPerStep = 60;
  const int64_t tokens = std::exchange(unmetered_tokens_, 0);
  charge_.Add(tokens * kBytesPerToken);
  return charge_.meter().Spend((tokens + 1) * kNanosecondsPerStep);
}

const Token& ParserBase::Peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ParserBase::Next() {
  const Token& token = Peek();
  ++next_;
  ++unmetered_tokens_;
  return token;
}

bool ParserBase::Accept(absl::string_view spelling) {
  if (!Peek().Is(spelling)) return false;
  Next();
  return true;
}

absl::Status ParserBase::Expect(absl::string_view spelling) {
  return Accept(spelling) ? absl::OkStatus() : Unexpected(Quote(spelling));
}

absl::StatusOr<Symbol> ParserBase::ExpectName(absl::string_view what) {
  if (Peek().kind != Token::Kind::kName) return Unexpected(what);
  return Intern(Next().text);
}

bool ParserBase::AtStatementEnd() const {
  return Peek().kind == Token::Kind::kNewline || Peek().Is(";");
}

absl::Status ParserBase::Unexpected(absl::string_view expected) const {
  const Token& token = Peek();
  for (const auto& [spelling, advice] : kAdviceForSyntax) {
    if (token.Is(spelling)) {
      return source_.ErrorAt(token.position, "the language has no ", Quote(spelling), "; ", advice);
    }
  }
  return source_.ErrorAt(token.position, "expected ", expected, ", not ",
                         token.kind == Token::Kind::kKeyword ? "the keyword " : "",
                         token.text.empty() ? "the end of the line" : Quote(token.text));
}

absl::StatusOr<size_t> ParserBase::FindInItem(absl::string_view keyword) {
  constexpr size_t kTokensPerStep = 8;
  for (size_t ahead = 0, seen = 1;; ahead += Peek(ahead).to_closing + 1, ++seen) {
    if (seen % kTokensPerStep == 0) HP_RETURN_IF_ERROR(Meter());
    const Token& token = Peek(ahead);
    if (token.Is(keyword)) return next_ + ahead;
    const bool ends_item =
        token.text.empty() || token.Is("for") ||
        (token.kind == Token::Kind::kPunctuation && token.text.find_first_of(",:;)]") == 0);
    if (ends_item) return 0;
  }
}

Symbol ParserBase::Intern(absl::string_view name) {
  const auto [entry, added] = symbols_.try_emplace(name);
  if (added) entry->second = AddSymbol(name);
  return entry->second;
}

Symbol ParserBase::AddSymbol(absl::string_view name) {
  // Also covers a variable of that name, and the copy of the name that a declaration makes.
  constexpr int64_t kBytesPerName = 256;
  charge_.Add(kBytesPerName + std::ssize(name));
  code_.names.push_back(name);
  return static_cast<Symbol>(code_.names.size()) - 1;
}

void ParserBase::Emit(Command::Kind kind, Position position, size_t argument) {
  code_.commands.push_back(
      {.kind = kind, .position = position, .argument = static_cast<int32_t>(argument)});
}

void ParserBase::EmitConstant(Constant constant, Position position) {
  Emit(Command::Kind::kConstant, position, code_.constants.size());
  code_.constants.push_back(constant);
}

size_t ParserBase::EmitJump(Command::Kind kind, Position position) {
  Emit(kind, position);
  return code_.commands.size() - 1;
}

void ParserBase::Land(size_t jump) {
  code_.commands[jump].argument = static_cast<int32_t>(code_.commands.size());
}

}  // namespace halfpipe::language
