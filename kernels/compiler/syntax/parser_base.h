// What both halves of the parser stand on: a cursor over the tokens, and the Code being written.
#pragma once

#include <deque>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/code.h"
#include "kernels/compiler/syntax/lexer.h"

namespace halfpipe::language {

class ParserBase {
 protected:
  ParserBase(const Source& source, std::deque<Token> tokens, MemoryCharge& charge);

  const Token& Peek(size_t ahead = 0) const;
  const Token& Next();
  bool Accept(absl::string_view spelling);
  absl::Status Expect(absl::string_view spelling);
  // Reads a name. `what` describes the expected name in an error.
  absl::StatusOr<Symbol> ExpectName(absl::string_view what);
  bool AtStatementEnd() const;
  // The error for the next token, with advice if it is Python that the language leaves out.
  absl::Status Unexpected(absl::string_view expected) const;

  // `a if c else b` and comprehensions run in another order than they are written, so the parser
  // reads them in that order. It still reads each token once.
  size_t cursor() const { return next_; }
  void Seek(size_t cursor) { next_ = cursor; }
  // The cursor of the first `keyword` in the item that starts here, or else 0. An item ends at a
  // comma, a colon or a closing bracket, and the brackets inside it are skipped.
  absl::StatusOr<size_t> FindInItem(absl::string_view keyword);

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
  // A symbol that no other use of the name has.
  Symbol AddSymbol(absl::string_view name);
  void Emit(Command::Kind kind, Position position, size_t argument = 0);
  void EmitConstant(Constant constant, Position position);
  // Emits a jump whose target is not known yet. Land() then sends it to the next command.
  size_t EmitJump(Command::Kind kind, Position position);
  void Land(size_t jump);

  const Source& source() const { return source_; }
  Code& code() { return code_; }

 private:
  const Source& source_;
  std::deque<Token> tokens_;
  MemoryCharge& charge_;
  size_t next_ = 0;
  int64_t unmetered_tokens_ = 0;
  absl::flat_hash_map<absl::string_view, Symbol> symbols_;
  Code code_;
};

}  // namespace halfpipe::language
