// The half of the parser that reads expressions.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/syntax/parser_base.h"

namespace halfpipe::language {

// The operator that `+=` or one like it stands for.
std::optional<Operator> AugmentedOperator(const Token& token);

// Recurses only into brackets, whose depth the lexer has bounded.
class ExpressionParser : public ParserBase {
 protected:
  using ParserBase::ParserBase;

  // Each of these appends commands that push one value.
  absl::Status Expression();
  // An expression, or a tuple without parentheses.
  absl::Status Expressions();
  // A name, literal, call or bracket, with the dots and subscripts after it.
  absl::Status Primary();

  // Reads targets such as `a` or `a, (b, c)` and then `closing`, and appends to `stores` the
  // commands that unpack a value into them.
  absl::Status Targets(absl::string_view closing, std::vector<Command>& stores);
  absl::Status TargetName(std::vector<Command>& stores);

  // Reads what a `for` goes over, and starts a loop that assigns each item by `stores`. Returns its
  // index in Code::loops.
  absl::StatusOr<size_t> OpenLoop(Position position, const std::vector<Command>& stores,
                                  bool in_comprehension);
  void CloseLoop(size_t loop, Position position);

 private:
  // From the loosest to the tightest: `or` and `and`; `not`; the infix operators; and a primary
  // with its signs and powers.
  absl::Status Disjunction();
  absl::Status Negation();
  absl::Status Infixes();
  absl::Status Factor();

  absl::Status Atom();
  absl::Status Number(bool negated);
  absl::Status Parenthesized();
  absl::Status ListDisplay();
  absl::Status Comprehension(Position position, size_t first_clause);
  // An item of a list, a tuple or a call, which may be `*items`.
  absl::Status StarredItem();
  // If a call of a function starts here, reads its name up to the last part.
  std::optional<Code::Call::Kind> StartOfCall();
  absl::Status Call(Code::Call::Kind kind);
  absl::Status Argument(Code::Call& call);
  absl::Status Subscript();
  absl::Status SubscriptItem();

  int open_signs_ = 0;
  // The variables of the open comprehensions. They have symbols of their own, so that they change
  // no other variable of the same name.
  absl::flat_hash_map<Symbol, Symbol> hidden_;
};

}  // namespace halfpipe::language
