// The half of the parser that reads expressions.
#pragma once

#include <deque>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/code.h"
#include "kernels/compiler/syntax/lexer.h"
#include "kernels/compiler/syntax/parser.h"

namespace halfpipe::language {

// The operator that `+=` or one like it stands for.
std::optional<Operator> AugmentedOperator(const Token& token);

// Recurses only into brackets, whose depth the lexer has bounded.
class ExpressionParser {
 protected:
  ExpressionParser(const Source& source, std::deque<Token> tokens, MethodAdvice advice_for_method,
                   MemoryCharge& charge);

  // Each of these appends commands that push one value.
  absl::Status Expression();
  // An expression, or a tuple without parentheses.
  absl::Status Expressions();
  // A name, literal, call or bracket, with the dots and subscripts after it.
  absl::Status Primary();

  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();
  bool Accept(absl::string_view spelling);
  absl::Status Expect(absl::string_view spelling);
  // Reads a name. `what` describes the expected name in an error.
  absl::StatusOr<Symbol> ExpectName(absl::string_view what);
  bool AtStatementEnd() const;
  // The error for the next token, with advice if it is Python that the language leaves out.
  absl::Status Unexpected(absl::string_view expected) const;

  // Reads `item, item, ...` and the closing bracket, and returns how many there were.
  template <typename ReadItem>
  absl::StatusOr<size_t> Items(absl::string_view closing, ReadItem read_item) {
    size_t count = 0;
    for (; !Accept(closing); ++count) {
      HP_RETURN_IF_ERROR(Meter());
      HP_RETURN_IF_ERROR(read_item());
      if (!Accept(",") && !Peek().Is(closing)) return Unexpected("',' or " + Quote(closing));
    }
    return count;
  }

  // Charges the meter for the tokens read since the last call, and for one step of other work.
  // Every loop whose length depends on the text calls it, so that a compile can be cancelled
  // promptly.
  absl::Status Meter();

  Symbol Intern(absl::string_view name);
  void Emit(Command::Kind kind, Position position, size_t argument = 0);

  const Source& source() const { return source_; }
  Code& code() { return code_; }

 private:
  // A primary with its signs and powers.
  absl::Status Factor();
  absl::Status Atom();
  absl::Status Number(bool negated);
  absl::Status Parenthesized();
  absl::Status Call();
  absl::Status Argument(Code::Call& call);
  absl::Status Attribute();
  absl::Status Subscript();
  absl::Status SubscriptItem();
  void EmitConstant(Constant constant, Position position);

  const Source& source_;
  const MethodAdvice advice_for_method_;
  std::deque<Token> tokens_;
  MemoryCharge& charge_;
  size_t next_ = 0;
  size_t metered_ = 0;
  int open_signs_ = 0;
  absl::flat_hash_map<absl::string_view, Symbol> symbols_;
  Code code_;
};

}  // namespace halfpipe::language
