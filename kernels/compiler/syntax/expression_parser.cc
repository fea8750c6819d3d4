#include "kernels/compiler/syntax/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

using Kind = Command::Kind;

struct Infix {
  absl::string_view spelling;
  Operator op;
  int precedence;
};

constexpr int kComparison = 1;
// `**` binds tighter than a sign on its left, so Factor() reads it.
constexpr auto kInfixes = std::to_array<Infix>({
    {"==", Operator::kEqual, kComparison},
    {"!=", Operator::kNotEqual, kComparison},
    {"<", Operator::kLess, kComparison},
    {"<=", Operator::kLessEqual, kComparison},
    {">", Operator::kGreater, kComparison},
    {">=", Operator::kGreaterEqual, kComparison},
    {"|", Operator::kOr, 2},
    {"&", Operator::kAnd, 3},
    {"+", Operator::kAdd, 4},
    {"-", Operator::kSubtract, 4},
    {"*", Operator::kMultiply, 5},
    {"/", Operator::kDivide, 5},
    {"//", Operator::kFloorDivide, 5},
    {"%", Operator::kModulo, 5},
    {"@", Operator::kMatmul, 5},
    {"**", Operator::kPower, 6},
});

const Infix* FindInfix(absl::string_view spelling) {
  const auto* found = std::ranges::find(kInfixes, spelling, &Infix::spelling);
  return found == kInfixes.end() ? nullptr : found;
}

std::optional<Operator> SignOf(const Token& token) {
  if (token.Is("-")) return Operator::kMinus;
  if (token.Is("+")) return Operator::kPlus;
  if (token.Is("~")) return Operator::kInvert;
  return std::nullopt;
}

// What to write in place of Python that the language leaves out.
constexpr auto kAdviceForSyntax = std::to_array<std::pair<absl::string_view, absl::string_view>>({
    {"if", "choose with where(condition, a, b)"},
    {"elif", "choose with where(condition, a, b)"},
    {"else", "choose with where(condition, a, b)"},
    {"and", "for bools, write (a) & (b)"},
    {"&&", "for bools, write (a) & (b)"},
    {"or", "for bools, write (a) | (b)"},
    {"||", "for bools, write (a) | (b)"},
    {"not", "for bools, write ~(a)"},
    {"!", "for bools, write ~(a)"},
    {"^", "write a ** b for a power, or a != b for an exclusive or of bools"},
    {"<<", "for a constant n up to 62, write i64(a) * 2**n"},
    {">>", "for a constant n up to 62, write i64(a) // 2**n"},
    {"is", "compare numbers with =="},
    {"while", "loop with for i in range(n)"},
    {"lambda", "define a function with def"},
    {"import", "every function is built in, as in exp(x)"},
    {"from", "every function is built in, as in exp(x)"},
    {"->", "a function has no annotations"},
});

std::string Describe(const Token& token) {
  return token.text.empty() ? "the end of the line" : Quote(token.text);
}

}  // namespace

std::optional<Operator> AugmentedOperator(const Token& token) {
  absl::string_view spelling = token.text;
  if (!absl::ConsumeSuffix(&spelling, "=")) return std::nullopt;
  const Infix* infix = FindInfix(spelling);
  if (infix == nullptr || infix->precedence == kComparison) return std::nullopt;
  return infix->op;
}

ExpressionParser::ExpressionParser(const Source& source, std::deque<Token> tokens,
                                   MethodAdvice advice_for_method, MemoryCharge& charge)
    : source_(source),
      advice_for_method_(advice_for_method),
      tokens_(std::move(tokens)),
      charge_(charge) {}

absl::Status ExpressionParser::Meter() {
  // An upper bound, reached by the densest code, such as a long literal or a run of empty
  // functions.
  constexpr int64_t kBytesPerToken = 112;
  constexpr int64_t kNanosecondsPerStep = 60;
  const auto tokens = static_cast<int64_t>(next_ - std::exchange(metered_, next_));
  charge_.Add(tokens * kBytesPerToken);
  return charge_.meter().Spend((tokens + 1) * kNanosecondsPerStep);
}

const Token& ExpressionParser::Peek(size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::Next() {
  const Token& token = Peek();
  ++next_;
  return token;
}

bool ExpressionParser::Accept(absl::string_view spelling) {
  if (!Peek().Is(spelling)) return false;
  ++next_;
  return true;
}

absl::Status ExpressionParser::Expect(absl::string_view spelling) {
  return Accept(spelling) ? absl::OkStatus() : Unexpected(Quote(spelling));
}

absl::StatusOr<Symbol> ExpressionParser::ExpectName(absl::string_view what) {
  if (Peek().kind != Token::Kind::kName) return Unexpected(what);
  return Intern(Next().text);
}

bool ExpressionParser::AtStatementEnd() const {
  return Peek().kind == Token::Kind::kNewline || Peek().Is(";");
}

absl::Status ExpressionParser::Unexpected(absl::string_view expected) const {
  const Token& token = Peek();
  for (const auto& [spelling, advice] : kAdviceForSyntax) {
    if (token.Is(spelling)) {
      return source_.ErrorAt(token.position, "the language has no ", Quote(spelling), "; ", advice);
    }
  }
  return source_.ErrorAt(token.position, "expected ", expected, ", not ",
                         token.kind == Token::Kind::kKeyword ? "the keyword " : "",
                         Describe(token));
}

Symbol ExpressionParser::Intern(absl::string_view name) {
  const auto [entry, added] = symbols_.try_emplace(name, static_cast<Symbol>(code_.names.size()));
  if (added) {
    // Also covers a variable of that name, and the copy of the name that a declaration makes.
    constexpr int64_t kBytesPerName = 256;
    charge_.Add(kBytesPerName + std::ssize(name));
    code_.names.push_back(name);
  }
  return entry->second;
}

void ExpressionParser::Emit(Kind kind, Position position, size_t argument) {
  code_.commands.push_back(
      {.kind = kind, .position = position, .argument = static_cast<int32_t>(argument)});
}

void ExpressionParser::EmitConstant(Constant constant, Position position) {
  Emit(Kind::kConstant, position, code_.constants.size());
  code_.constants.push_back(constant);
}

absl::Status ExpressionParser::Expressions() {
  const Position start = Peek().position;
  HP_RETURN_IF_ERROR(Expression());
  if (!Peek().Is(",")) return absl::OkStatus();
  size_t count = 1;
  for (; Accept(",") && !AtStatementEnd() && !Peek().Is(")"); ++count) {
    HP_RETURN_IF_ERROR(Expression());
  }
  Emit(Kind::kTuple, start, count);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Expression() {
  // Operators whose right operand is still being read, loosest first.
  std::vector<std::pair<const Infix*, Position>> waiting;
  bool compared = false;
  while (true) {
    HP_RETURN_IF_ERROR(Factor());
    const Infix* infix = FindInfix(Peek().text);
    const int precedence = infix == nullptr ? 0 : infix->precedence;
    for (; !waiting.empty() && waiting.back().first->precedence >= precedence; waiting.pop_back()) {
      Emit(Kind::kBinary, waiting.back().second, static_cast<size_t>(waiting.back().first->op));
    }
    if (infix == nullptr) return absl::OkStatus();
    if (precedence == kComparison && std::exchange(compared, true)) {
      return source_.ErrorAt(Peek().position,
                             "comparisons cannot be chained; write (a < b) & (b < c), with the "
                             "parentheses");
    }
    waiting.emplace_back(infix, Next().position);
  }
}

// Signs and powers both associate to the right, so their commands are emitted after the last
// operand.
absl::Status ExpressionParser::Factor() {
  const int outer_signs = open_signs_;
  std::vector<Command> waiting;
  const auto wait = [&](Kind kind, Operator op) {
    waiting.push_back(
        {.kind = kind, .position = Next().position, .argument = static_cast<int32_t>(op)});
  };
  while (true) {
    HP_RETURN_IF_ERROR(Meter());
    const std::optional<Operator> sign = SignOf(Peek());
    if (sign && ++open_signs_ > kMaxNesting) {
      return source_.ErrorAt(Peek().position, "signs are nested more than ", kMaxNesting, " deep");
    }
    if (sign == Operator::kMinus && Peek(1).kind == Token::Kind::kNumber && !Peek(2).Is("**")) {
      HP_RETURN_IF_ERROR(Number(/*negated=*/true));
      break;
    }
    if (sign) {
      wait(Kind::kUnary, *sign);
      continue;
    }
    HP_RETURN_IF_ERROR(Primary());
    if (!Peek().Is("**")) break;
    wait(Kind::kBinary, Operator::kPower);
  }
  code_.commands.insert(code_.commands.end(), waiting.rbegin(), waiting.rend());
  open_signs_ = outer_signs;
  return absl::OkStatus();
}

absl::Status ExpressionParser::Primary() {
  HP_RETURN_IF_ERROR(Atom());
  while (Peek().Is(".") || Peek().Is("[")) {
    HP_RETURN_IF_ERROR(Meter());
    code_.commands.back().continued = true;
    HP_RETURN_IF_ERROR(Peek().Is(".") ? Attribute() : Subscript());
  }
  if (Peek().Is("(")) return source_.ErrorAt(Peek().position, "only a function can be called");
  return absl::OkStatus();
}

absl::Status ExpressionParser::Atom() {
  const Token& token = Peek();
  if (token.kind == Token::Kind::kNumber) return Number(/*negated=*/false);
  if (token.kind == Token::Kind::kName && Peek(1).Is("(")) return Call();
  if (token.Is("(")) return Parenthesized();

  if (token.kind == Token::Kind::kName) {
    Emit(Kind::kLoad, token.position, Intern(Next().text));
  } else if (Accept("True") || Accept("False")) {
    EmitConstant(token.Is("True"), token.position);
  } else if (Accept("None")) {
    Emit(Kind::kNone, token.position);
  } else if (Accept("...")) {
    Emit(Kind::kEllipsis, token.position);
  } else if (Accept("[")) {
    HP_ASSIGN_OR_RETURN(const size_t count, Items("]", [&] { return Expression(); }));
    Emit(Kind::kList, token.position, count);
  } else {
    return Unexpected("a value");
  }
  return absl::OkStatus();
}

absl::Status ExpressionParser::Number(bool negated) {
  const Position position = Peek().position;
  if (negated) Next();
  const absl::StatusOr<Constant> number = ParseNumber(Next().text, negated);
  if (!number.ok()) return source_.Locate(number.status(), position);
  EmitConstant(*number, position);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Parenthesized() {
  const Position position = Next().position;
  if (Peek().Is(")")) {
    Emit(Kind::kTuple, position, 0);
  } else {
    HP_RETURN_IF_ERROR(Expressions());
  }
  return Expect(")");
}

absl::Status ExpressionParser::Call() {
  const Token& name = Next();
  Next();
  Code::Call call{.function = Intern(name.text)};
  HP_ASSIGN_OR_RETURN(call.argument_count, Items(")", [&] { return Argument(call); }));
  Emit(Kind::kCall, name.position, code_.calls.size());
  code_.calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::Status ExpressionParser::Argument(Code::Call& call) {
  if (Peek().kind == Token::Kind::kName && Peek(1).Is("=")) {
    call.keywords.push_back(Next().text);
    Next();
  } else if (!call.keywords.empty()) {
    return source_.ErrorAt(Peek().position, "an argument without a name follows one with a name");
  }
  return Expression();
}

absl::Status ExpressionParser::Attribute() {
  Next();
  const Token& part = Peek();
  HP_ASSIGN_OR_RETURN(const Symbol symbol, ExpectName("a name after the dot"));
  if (Peek().Is("(")) {
    return source_.ErrorAt(part.position, "the language has no methods or modules",
                           advice_for_method_(part.text));
  }
  Emit(Kind::kAttribute, part.position, symbol);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Subscript() {
  const Position position = Next().position;
  HP_RETURN_IF_ERROR(SubscriptItem());
  if (Accept(",")) {
    HP_ASSIGN_OR_RETURN(const size_t others, Items("]", [&] { return SubscriptItem(); }));
    Emit(Kind::kTuple, position, others + 1);
  } else {
    HP_RETURN_IF_ERROR(Expect("]"));
  }
  Emit(Kind::kIndex, position);
  return absl::OkStatus();
}

absl::Status ExpressionParser::SubscriptItem() {
  const Position position = Peek().position;
  if (Peek().Is(":")) {
    Emit(Kind::kNone, position);
  } else {
    HP_RETURN_IF_ERROR(Expression());
    if (!Peek().Is(":")) return absl::OkStatus();
  }
  for (int bound = 1; bound < 3; ++bound) {
    if (Accept(":") && !Peek().Is(":") && !Peek().Is(",") && !Peek().Is("]")) {
      HP_RETURN_IF_ERROR(Expression());
    } else {
      Emit(Kind::kNone, position);
    }
  }
  Emit(Kind::kSlice, position, 3);
  return absl::OkStatus();
}

}  // namespace halfpipe::language
