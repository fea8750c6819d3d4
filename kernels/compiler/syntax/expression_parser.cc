#include "kernels/compiler/syntax/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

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
    {"is", Operator::kIs, kComparison},
    {"in", Operator::kIn, kComparison},
    {"not", Operator::kNotIn, kComparison},
    {"|", Operator::kOr, 2},
    {"^", Operator::kXor, 3},
    {"&", Operator::kAnd, 4},
    {"+", Operator::kAdd, 5},
    {"-", Operator::kSubtract, 5},
    {"*", Operator::kMultiply, 6},
    {"/", Operator::kDivide, 6},
    {"//", Operator::kFloorDivide, 6},
    {"%", Operator::kModulo, 6},
    {"@", Operator::kMatmul, 6},
    {"**", Operator::kPower, 7},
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

}  // namespace

std::optional<Operator> AugmentedOperator(const Token& token) {
  absl::string_view spelling = token.text;
  if (!absl::ConsumeSuffix(&spelling, "=")) return std::nullopt;
  const Infix* infix = FindInfix(spelling);
  if (infix == nullptr || infix->precedence == kComparison) return std::nullopt;
  return infix->op;
}

absl::Status ExpressionParser::Expressions() {
  const Position start = Peek().position;
  const bool is_starred = Peek().Is("*");
  HP_RETURN_IF_ERROR(StarredItem());
  if (!Peek().Is(",")) return is_starred ? Unexpected("','") : absl::OkStatus();
  size_t count = 1;
  for (; Accept(",") && !AtStatementEnd() && !Peek().Is(")") && !Peek().Is(":"); ++count) {
    HP_RETURN_IF_ERROR(StarredItem());
  }
  Emit(Kind::kTuple, start, count);
  return absl::OkStatus();
}

absl::Status ExpressionParser::StarredItem() {
  const Position position = Peek().position;
  const bool is_starred = Accept("*");
  HP_RETURN_IF_ERROR(Expression());
  if (is_starred) Emit(Kind::kStarred, position);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Expression() {
  std::vector<size_t> exits;
  while (true) {
    const size_t start = cursor();
    HP_ASSIGN_OR_RETURN(const size_t condition, FindInItem("if"));
    if (condition <= start) break;
    Seek(condition);
    const Position position = Next().position;
    HP_RETURN_IF_ERROR(Disjunction());
    HP_RETURN_IF_ERROR(Expect("else"));
    const size_t otherwise = cursor();
    const size_t skip = EmitJump(Kind::kJumpIfFalse, position);
    Seek(start);
    HP_RETURN_IF_ERROR(Disjunction());
    if (cursor() != condition) return Unexpected("'if'");
    exits.push_back(EmitJump(Kind::kJump, position));
    Land(skip);
    Seek(otherwise);
  }
  HP_RETURN_IF_ERROR(Disjunction());
  for (const size_t exit : exits) Land(exit);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Disjunction() {
  std::vector<size_t> ands;
  std::vector<size_t> ors;
  while (true) {
    HP_RETURN_IF_ERROR(Negation());
    if (Peek().Is("and")) {
      ands.push_back(EmitJump(Kind::kAnd, Next().position));
      continue;
    }
    for (const size_t jump : std::exchange(ands, {})) Land(jump);
    if (!Peek().Is("or")) break;
    ors.push_back(EmitJump(Kind::kOr, Next().position));
  }
  for (const size_t jump : ors) Land(jump);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Negation() {
  std::vector<Position> nots;
  while (Peek().Is("not")) {
    HP_RETURN_IF_ERROR(Meter());
    nots.push_back(Next().position);
  }
  HP_RETURN_IF_ERROR(Infixes());
  for (; !nots.empty(); nots.pop_back()) {
    Emit(Kind::kUnary, nots.back(), static_cast<size_t>(Operator::kNot));
  }
  return absl::OkStatus();
}

absl::Status ExpressionParser::Infixes() {
  // Operators whose right operand is still being read, loosest first.
  std::vector<std::pair<Infix, Position>> waiting;
  bool compared = false;
  while (true) {
    HP_RETURN_IF_ERROR(Factor());
    const Infix* infix = FindInfix(Peek().text);
    const int precedence = infix == nullptr ? 0 : infix->precedence;
    for (; !waiting.empty() && waiting.back().first.precedence >= precedence; waiting.pop_back()) {
      Emit(Kind::kBinary, waiting.back().second, static_cast<size_t>(waiting.back().first.op));
    }
    if (infix == nullptr) return absl::OkStatus();
    if (precedence == kComparison && std::exchange(compared, true)) {
      return source().ErrorAt(Peek().position,
                              "comparisons cannot be chained; write (a < b) & (b < c), with the "
                              "parentheses");
    }
    Operator& op = waiting.emplace_back(*infix, Next().position).first.op;
    if (op == Operator::kNotIn) HP_RETURN_IF_ERROR(Expect("in"));
    if (op == Operator::kIs && Accept("not")) op = Operator::kIsNot;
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
      return source().ErrorAt(Peek().position, "signs are nested more than ", kMaxNesting, " deep");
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
  code().commands.insert(code().commands.end(), waiting.rbegin(), waiting.rend());
  open_signs_ = outer_signs;
  return absl::OkStatus();
}

absl::Status ExpressionParser::Primary() {
  HP_RETURN_IF_ERROR(Atom());
  while (Peek().Is(".") || Peek().Is("[")) {
    HP_RETURN_IF_ERROR(Meter());
    code().commands.back().continued = true;
    if (!Accept(".")) {
      HP_RETURN_IF_ERROR(Subscript());
    } else if (Peek().kind == Token::Kind::kName && Peek(1).Is("(")) {
      HP_RETURN_IF_ERROR(Call(Code::Call::Kind::kMethod));
    } else {
      const Position position = Peek().position;
      HP_ASSIGN_OR_RETURN(const Symbol part, ExpectName("a name after the dot"));
      Emit(Kind::kAttribute, position, part);
    }
  }
  if (Peek().Is("(")) return source().ErrorAt(Peek().position, "only a function can be called");
  return absl::OkStatus();
}

absl::Status ExpressionParser::Atom() {
  const Token& token = Peek();
  if (token.kind == Token::Kind::kNumber) return Number(/*negated=*/false);
  if (const std::optional<Code::Call::Kind> kind = StartOfCall()) return Call(*kind);
  if (token.Is("(")) return Parenthesized();
  if (token.Is("[")) return ListDisplay();

  if (token.kind == Token::Kind::kName) {
    const Symbol symbol = Intern(Next().text);
    const auto own = hidden_.find(symbol);
    Emit(Kind::kLoad, token.position, own == hidden_.end() ? symbol : own->second);
  } else if (token.kind == Token::Kind::kString) {
    Emit(Kind::kString, token.position, Intern(Next().text.substr(1, token.text.size() - 2)));
  } else if (Accept("True") || Accept("False")) {
    EmitConstant(token.Is("True"), token.position);
  } else if (Accept("None")) {
    Emit(Kind::kNone, token.position);
  } else if (Accept("...")) {
    Emit(Kind::kEllipsis, token.position);
  } else {
    return Unexpected("a value");
  }
  return absl::OkStatus();
}

absl::Status ExpressionParser::Number(bool negated) {
  const Position position = Peek().position;
  if (negated) Next();
  const absl::StatusOr<Constant> number = ParseNumber(Next().text, negated);
  if (!number.ok()) return source().Locate(number.status(), position);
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

absl::Status ExpressionParser::ListDisplay() {
  const Position position = Next().position;
  HP_ASSIGN_OR_RETURN(const size_t first_clause, FindInItem("for"));
  if (first_clause != 0) return Comprehension(position, first_clause);
  HP_ASSIGN_OR_RETURN(const size_t count, Items("]", [&] { return StarredItem(); }));
  Emit(Kind::kList, position, count);
  return absl::OkStatus();
}

absl::Status ExpressionParser::Comprehension(Position position, size_t first_clause) {
  struct Clause {
    size_t loop = 0;
    std::vector<size_t> filters;  // jumps to the end of the turn
  };
  const size_t item = cursor();
  std::vector<Clause> clauses;
  // Each variable's ordinary symbol, with what that stood for before.
  std::vector<std::pair<Symbol, Symbol>> outer;
  Emit(Kind::kList, position, 0);
  for (Seek(first_clause); Peek().Is("for") || Peek().Is("if");) {
    const Token& keyword = Next();
    if (keyword.Is("if")) {
      HP_RETURN_IF_ERROR(Disjunction());
      clauses.back().filters.push_back(EmitJump(Kind::kJumpIfFalse, keyword.position));
      continue;
    }
    std::vector<Command> stores;
    HP_RETURN_IF_ERROR(Targets("in", stores));
    std::vector<std::pair<Symbol, Symbol>> renamed;
    for (Command& store : stores) {
      HP_RETURN_IF_ERROR(Meter());
      if (store.kind != Kind::kStore) continue;
      store.argument =
          renamed.emplace_back(store.argument, AddSymbol(code().names[store.argument])).second;
    }
    HP_ASSIGN_OR_RETURN(clauses.emplace_back().loop,
                        OpenLoop(keyword.position, stores, /*in_comprehension=*/true));
    for (const auto& [symbol, own] : renamed) {
      outer.emplace_back(symbol,
                         std::exchange(hidden_.try_emplace(symbol, symbol).first->second, own));
    }
  }
  HP_RETURN_IF_ERROR(Expect("]"));
  const size_t end = cursor();
  Seek(item);
  HP_RETURN_IF_ERROR(Expression());
  if (cursor() != first_clause) return Unexpected("'for'");
  Seek(end);
  Emit(Kind::kAppend, position);
  for (; !clauses.empty(); clauses.pop_back()) {
    for (const size_t filter : clauses.back().filters) Land(filter);
    CloseLoop(clauses.back().loop, position);
  }
  for (; !outer.empty(); outer.pop_back()) hidden_[outer.back().first] = outer.back().second;
  return absl::OkStatus();
}

absl::StatusOr<size_t> ExpressionParser::OpenLoop(Position position,
                                                  const std::vector<Command>& stores,
                                                  bool in_comprehension) {
  Code::Loop loop{.variable = stores.size() == 1 ? stores[0].argument : -1};
  // A loop over a range makes no list, and its values may follow a size.
  const Token& after = Peek(Peek(1).to_closing + 2);
  if (Peek().text == "range" && Peek(1).Is("(") && !Peek(2).Is("*") &&
      (after.Is(":") || after.Is("]") || after.kind == Token::Kind::kKeyword)) {
    const Position range = Next().position;
    Next();
    HP_ASSIGN_OR_RETURN(loop.bound_count, Items(")", [&] { return Expression(); }));
    if (loop.bound_count < 1 || loop.bound_count > 3) {
      return source().ErrorAt(range, "range() takes 1 to 3 arguments, not ", loop.bound_count);
    }
  } else {
    HP_RETURN_IF_ERROR(in_comprehension ? Disjunction() : Expressions());
  }
  Emit(Kind::kLoop, position, code().loops.size());
  code().loops.push_back(loop);
  code().commands.insert(code().commands.end(), stores.begin(), stores.end());
  return code().loops.size() - 1;
}

void ExpressionParser::CloseLoop(size_t loop, Position position) {
  Emit(Kind::kNextIteration, position);
  code().loops[loop].end = code().commands.size();
}

absl::Status ExpressionParser::Targets(absl::string_view closing, std::vector<Command>& stores) {
  const size_t first = stores.size();
  stores.push_back({.kind = Kind::kUnpack, .position = Peek().position});
  bool unpacks = closing == "]";
  const auto read_target = [&] {
    absl::Status status = Accept("(")   ? Targets(")", stores)
                          : Accept("[") ? Targets("]", stores)
                                        : TargetName(stores);
    unpacks |= Peek().Is(",");
    return status;
  };
  if (Peek().Is(closing)) return Unexpected("a name");
  HP_ASSIGN_OR_RETURN(const size_t count, Items(closing, read_target));
  stores[first].argument = static_cast<int32_t>(count);
  if (!unpacks) stores.erase(stores.begin() + static_cast<ptrdiff_t>(first));
  return absl::OkStatus();
}

absl::Status ExpressionParser::TargetName(std::vector<Command>& stores) {
  const Position position = Peek().position;
  HP_ASSIGN_OR_RETURN(const Symbol symbol, ExpectName("a name to assign to"));
  if (Peek().Is("[") || Peek().Is(".")) {
    return source().ErrorAt(
        Peek().position,
        "only a plain name can be assigned, since tensors never change; make a new one with "
        "scatter(x, ids, rows), scatter_add(x, ids, rows) or where(mask, a, x)");
  }
  stores.push_back({.kind = Kind::kStore, .position = position, .argument = symbol});
  return absl::OkStatus();
}

std::optional<Code::Call::Kind> ExpressionParser::StartOfCall() {
  if (Peek().kind != Token::Kind::kName) return std::nullopt;
  if (Peek(1).Is("(")) return Code::Call::Kind::kPlain;
  size_t ahead = Peek().text == "np" || Peek().text == "numpy" ? 2 : 0;
  if (ahead > 0 && !Peek(1).Is(".")) return std::nullopt;
  // Others in `linalg`, such as `trace`, differ from the functions of the same name.
  if (Peek(ahead).text == "linalg" && Peek(ahead + 1).Is(".") && Peek(ahead + 2).text == "norm") {
    ahead += 2;
  }
  if (Peek(ahead).kind != Token::Kind::kName || !Peek(ahead + 1).Is("(")) return std::nullopt;
  for (; ahead > 0; --ahead) Next();
  return Code::Call::Kind::kLibrary;
}

absl::Status ExpressionParser::Call(Code::Call::Kind kind) {
  const Token& name = Next();
  Next();
  Code::Call call{.kind = kind, .function = Intern(name.text)};
  HP_ASSIGN_OR_RETURN(call.argument_count, Items(")", [&] { return Argument(call); }));
  Emit(Kind::kCall, name.position, code().calls.size());
  code().calls.push_back(std::move(call));
  return absl::OkStatus();
}

absl::Status ExpressionParser::Argument(Code::Call& call) {
  if (Peek().kind == Token::Kind::kName && Peek(1).Is("=")) {
    call.keywords.push_back(Next().text);
    Next();
    return Expression();
  }
  if (!call.keywords.empty()) {
    return source().ErrorAt(Peek().position, "an argument without a name follows one with a name");
  }
  HP_ASSIGN_OR_RETURN(const size_t clause, FindInItem("for"));
  if (clause == 0) return StarredItem();
  return source().ErrorAt(Peek().position,
                          "the language has no generators; put brackets around it, as in "
                          "stack([x * i for i in range(3)])");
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
