#include "kernels/compiler/syntax/parser.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/expression_parser.h"
#include "kernels/compiler/syntax/fixed_limits.h"
#include "kernels/compiler/syntax/lexer.h"

namespace halfpipe::language {
namespace {

using Kind = Command::Kind;

// The text from a star to the end of the name after it.
absl::string_view StarredName(const Token& star, const Token& name) {
  return {star.text.data(), name.position - star.position + name.text.size()};
}

class Parser : private ExpressionParser {
 public:
  Parser(const Source& source, std::deque<Token> tokens, MemoryCharge& charge)
      : ExpressionParser(source, std::move(tokens), charge) {}

  absl::StatusOr<Code> Run() {
    if (Peek().kind == Token::Kind::kEnd) {
      return source().ErrorAt(0, "the program is empty; write something like y = x + 1");
    }
    while (Peek().kind != Token::Kind::kEnd) HP_RETURN_IF_ERROR(Line());
    HP_RETURN_IF_ERROR(EmitOutputs());
    HP_RETURN_IF_ERROR(Meter());
    return std::move(code());
  }

 private:
  // The latest statement, which gives the outputs if it turns out to be the last.
  struct Latest {
    enum class Form : uint8_t { kOther, kExpression, kAssignment, kReturn };

    Form form = Form::kOther;
    Position position = 0;
    // A command with the symbol of each name that it assigns.
    std::vector<Command> names;
  };

  absl::Status EmitOutputs() {
    if (latest_.form == Latest::Form::kOther) {
      return source().ErrorAt(latest_.position,
                              "the last statement gives the outputs, so it must be an assignment, "
                              "an expression or 'return a, b'");
    }
    if (latest_.form == Latest::Form::kExpression) {
      code().commands.pop_back();
      Emit(Kind::kOutput, latest_.position, Intern("result"));
    }
    for (const Command& name : latest_.names) {
      HP_RETURN_IF_ERROR(Meter());
      Emit(Kind::kLoad, name.position, name.argument);
      Emit(Kind::kOutput, name.position, name.argument);
    }
    return absl::OkStatus();
  }

  absl::Status BeginStatement() {
    if (latest_.form == Latest::Form::kReturn) return MisplacedReturn(latest_.position);
    latest_ = {.position = Peek().position};
    return Meter();
  }

  absl::Status MisplacedReturn(Position position) const {
    return source().ErrorAt(position, "outside a def, 'return' must be the last statement");
  }

  absl::Status Line() {
    if (Peek().kind == Token::Kind::kIndent) {
      return source().ErrorAt(Peek().position,
                              "this line is indented, but no def, for or if opens it");
    }
    if (!Peek().Is("def") && !Peek().Is("for") && !Peek().Is("if")) return SimpleStatements();
    HP_RETURN_IF_ERROR(BeginStatement());
    const Token& keyword = Next();
    const Position position = keyword.position;
    HP_RETURN_IF_ERROR(keyword.Is("def")   ? Definition(position)
                       : keyword.Is("for") ? Loop(position)
                                           : Branches(position));
    latest_ = {.position = position};
    return absl::OkStatus();
  }

  absl::Status SimpleStatements() {
    do {
      HP_RETURN_IF_ERROR(BeginStatement());
      HP_RETURN_IF_ERROR(SimpleStatement());
    } while (Accept(";") && Peek().kind != Token::Kind::kNewline);
    if (Peek().kind != Token::Kind::kNewline) return Unexpected("the end of the statement");
    Next();
    return absl::OkStatus();
  }

  absl::Status Block() {
    HP_RETURN_IF_ERROR(Expect(":"));
    ++open_blocks_;
    if (Peek().kind == Token::Kind::kNewline) {
      if (Peek(1).kind != Token::Kind::kIndent) return Unexpected("an indented block to follow");
      Next();
      Next();
      while (Peek().kind != Token::Kind::kDedent) HP_RETURN_IF_ERROR(Line());
      Next();
    } else {
      HP_RETURN_IF_ERROR(SimpleStatements());
    }
    --open_blocks_;
    return absl::OkStatus();
  }

  // The first `=`, `+=` or `:` outside brackets, which tells what the statement is.
  absl::StatusOr<Token> FindDivider() {
    for (size_t ahead = 0;; ahead += Peek(ahead).to_closing + 1) {
      HP_RETURN_IF_ERROR(Meter());
      const Token& token = Peek(ahead);
      if (token.kind == Token::Kind::kNewline || token.kind == Token::Kind::kEnd) return token;
      if (token.kind == Token::Kind::kKeyword && !IsLiteral(token)) return token;
      if (token.Is(";") || token.Is("=") || token.Is(":") || AugmentedOperator(token)) return token;
    }
  }
  static bool IsLiteral(const Token& token) {
    return token.Is("True") || token.Is("False") || token.Is("None");
  }

  absl::Status SimpleStatement() {
    if (Accept("return")) return open_functions_.empty() ? ProgramReturn() : FunctionReturn();
    if (Accept("pass")) return absl::OkStatus();
    if (Accept("assert")) return Assertion();
    if (Accept("import")) return Import();
    if (Peek().Is("break") || Peek().Is("continue")) return LeaveTurn();
    HP_ASSIGN_OR_RETURN(const Token divider, FindDivider());
    if (divider.Is("=")) return Assignment();
    if (divider.Is(":")) return Declare();
    if (const std::optional<Operator> op = AugmentedOperator(divider)) return Rebinding(*op);
    HP_RETURN_IF_ERROR(Expressions());
    Emit(Kind::kDiscard, latest_.position);
    latest_.form = Latest::Form::kExpression;
    return absl::OkStatus();
  }

  absl::Status Assertion() {
    HP_RETURN_IF_ERROR(Expression());
    const size_t holds = EmitJump(Kind::kJumpIfTrue, latest_.position);
    if (Accept(",")) {
      HP_RETURN_IF_ERROR(Expression());
    } else {
      Emit(Kind::kString, latest_.position, Intern("the assertion is false"));
    }
    Emit(Kind::kFail, latest_.position);
    Land(holds);
    return absl::OkStatus();
  }

  // `np.` always works, so the usual first line of a script has nothing to do.
  absl::Status Import() {
    if (Next().text == "numpy" && (!Accept("as") || Next().text == "np")) return absl::OkStatus();
    return source().ErrorAt(latest_.position,
                            "only numpy can be imported; every function is built in, as in exp(x)");
  }

  absl::Status LeaveTurn() {
    const Token& keyword = Next();
    if (open_loops_ == 0) {
      return source().ErrorAt(keyword.position, Quote(keyword.text), " is outside a loop");
    }
    Emit(keyword.Is("break") ? Kind::kBreak : Kind::kNextIteration, keyword.position);
    return absl::OkStatus();
  }

  absl::Status FunctionReturn() {
    HP_RETURN_IF_ERROR(Expressions());
    Emit(Kind::kReturn, latest_.position);
    return absl::OkStatus();
  }

  // It is the last statement, or else an error, so it can emit its outputs at once.
  absl::Status ProgramReturn() {
    if (open_blocks_ > 0) return MisplacedReturn(latest_.position);
    latest_.form = Latest::Form::kReturn;
    const size_t start = cursor();
    const bool opens = Peek().Is("(") || Peek().Is("[");
    Seek(start + Peek().to_closing + 1);
    const bool is_bracketed = opens && AtStatementEnd();
    Seek(start);
    if (!is_bracketed) {
      do {
        HP_RETURN_IF_ERROR(ReturnedName());
      } while (Accept(",") && !AtStatementEnd());
      return absl::OkStatus();
    }
    const absl::string_view closing = Next().Is("(") ? ")" : "]";
    HP_ASSIGN_OR_RETURN(const size_t count, Items(closing, [&] { return ReturnedName(); }));
    return count > 0 ? absl::OkStatus() : source().ErrorAt(latest_.position, kUnnamedOutput);
  }

  absl::Status ReturnedName() {
    const Position position = Peek().position;
    const size_t start = code().commands.size();
    if (Peek().Is("*")) return source().ErrorAt(position, kUnnamedOutput);
    HP_RETURN_IF_ERROR(Expression());
    const Command last = code().commands.back();
    const bool is_plain = last.kind == Kind::kLoad && code().commands.size() == start + 1;
    // Only running the code tells the name `s.w` or `layer[0]` from a transpose or a row.
    const bool may_be_dotted = last.kind == Kind::kAttribute || last.kind == Kind::kIndex;
    if ((!is_plain && !may_be_dotted) || Peek().Is("for")) {
      return source().ErrorAt(position, kUnnamedOutput);
    }
    Emit(is_plain ? Kind::kOutput : Kind::kOutputByName, position, last.argument);
    return absl::OkStatus();
  }

  absl::Status Assignment() {
    std::vector<Command> stores;
    HP_RETURN_IF_ERROR(Targets("=", stores));
    HP_RETURN_IF_ERROR(Expressions());
    return FinishAssignment(stores);
  }

  absl::Status Rebinding(Operator op) {
    std::vector<Command> stores;
    HP_RETURN_IF_ERROR(TargetName(stores));
    if (!AugmentedOperator(Peek())) return Unexpected("one name before the assignment");
    const Position position = Next().position;
    Emit(Kind::kLoad, stores[0].position, stores[0].argument);
    HP_RETURN_IF_ERROR(Expressions());
    Emit(Kind::kUpdate, position, static_cast<size_t>(op));
    return FinishAssignment(stores);
  }

  absl::Status FinishAssignment(const std::vector<Command>& stores) {
    latest_.form = Latest::Form::kAssignment;
    for (const Command& command : stores) {
      HP_RETURN_IF_ERROR(Meter());
      code().commands.push_back(command);
      if (command.kind != Kind::kStore) continue;
      latest_.names.push_back(command);
      MakeLocal(command.argument);
    }
    return absl::OkStatus();
  }

  void MakeLocal(Symbol symbol) {
    if (!open_functions_.empty()) code().functions[open_functions_.back()].locals.insert(symbol);
  }

  absl::Status Declare() {
    Code::Check check{.top_level = open_blocks_ == 0};
    if (Peek().kind != Token::Kind::kName) return Unexpected("a name to declare");
    check.root = Intern(Peek().text);
    for (size_t ahead = 0; !Peek(ahead).Is(":"); ++ahead) {
      HP_RETURN_IF_ERROR(Meter());
      const Token& part = Peek(ahead);
      if (!part.Is("]")) absl::StrAppend(&check.declaration.name, part.Is("[") ? "." : part.text);
    }
    HP_RETURN_IF_ERROR(Primary());
    HP_RETURN_IF_ERROR(Expect(":"));
    HP_RETURN_IF_ERROR(DeclaredType(check));
    Emit(Kind::kDeclare, latest_.position, code().checks.size());
    code().checks.push_back(std::move(check));
    return absl::OkStatus();
  }

  absl::Status DeclaredType(Code::Check& check) {
    const Token& name = Peek();
    const absl::StatusOr<DType> dtype = ParseDType(name.text);
    if (!dtype.ok() || DTypeName(*dtype) != name.text) {
      return Unexpected("f16, bf16, f32, u8, i8, i32, i64 or bool");
    }
    check.declaration.dtype = *dtype;
    Next();
    if (!Accept("[")) return Unexpected("sizes in brackets, as in f16[B, 384] or f32[]");
    const bool parenthesized = Accept("(");
    const auto read_size = [&] { return DeclaredSize(check); };
    HP_ASSIGN_OR_RETURN(const size_t rank, Items(parenthesized ? ")" : "]", read_size));
    if (rank > kMaxRank) {
      return source().ErrorAt(name.position, "rank ", rank, " is above the limit of ", kMaxRank);
    }
    return parenthesized ? Expect("]") : absl::OkStatus();
  }

  absl::Status DeclaredSize(Code::Check& check) {
    const Token& token = Peek();
    if (token.kind == Token::Kind::kName) {
      check.declaration.sizes.emplace_back(std::string(token.text));
      check.symbols.push_back(Intern(Next().text));
      return absl::OkStatus();
    }
    const absl::StatusOr<Constant> size = ParseNumber(token.text, /*negated=*/false);
    if (token.kind != Token::Kind::kNumber || !size.ok() || DefaultType(*size) != DType::kI64) {
      return Unexpected("a size: a whole number or a name");
    }
    check.declaration.sizes.emplace_back(std::get<int64_t>(*size));
    Next();
    return absl::OkStatus();
  }

  absl::Status Definition(Position position) {
    Code::Function function;
    HP_ASSIGN_OR_RETURN(function.name, ExpectName("the function's name"));
    HP_RETURN_IF_ERROR(Expect("("));
    HP_RETURN_IF_ERROR(Items(")", [&] { return Parameter(function); }).status());

    const size_t index = code().functions.size();
    code().functions.push_back(std::move(function));
    Emit(Kind::kDefine, position, index);
    open_functions_.push_back(index);
    const int outer_loops = std::exchange(open_loops_, 0);
    HP_RETURN_IF_ERROR(Block());
    open_loops_ = outer_loops;
    open_functions_.pop_back();
    Emit(Kind::kNone, position);
    Emit(Kind::kReturn, position);
    code().functions[index].end = code().commands.size();
    return absl::OkStatus();
  }

  absl::Status Parameter(Code::Function& function) {
    const Token& first = Peek();
    const bool is_starred = Accept("*");
    const Token& name = Peek();
    HP_ASSIGN_OR_RETURN(const Symbol symbol, ExpectName("a parameter's name"));
    if (is_starred && (function.default_count > 0 || !Peek().Is(")"))) {
      return source().ErrorAt(
          first.position, "'*' may mark only the last parameter, and none may then have a default");
    }
    if (!function.locals.insert(symbol).second) {
      return source().ErrorAt(name.position, "two parameters are named ", Quote(name.text));
    }
    if (function.parameters.size() == kMaxParameters) {
      return source().ErrorAt(name.position, "a function may have ", kMaxParameters, " parameters");
    }
    function.parameters.push_back(symbol);
    function.parameter_names.push_back(is_starred ? StarredName(first, name) : name.text);
    if (Accept("=")) {
      ++function.default_count;
      return Expression();
    }
    if (function.default_count == 0) return absl::OkStatus();
    return source().ErrorAt(name.position, "a parameter without a default follows one with it");
  }

  absl::Status Loop(Position position) {
    std::vector<Command> stores;
    HP_RETURN_IF_ERROR(Targets("in", stores));
    for (const Command& store : stores) {
      HP_RETURN_IF_ERROR(Meter());
      if (store.kind == Kind::kStore) MakeLocal(store.argument);
    }
    HP_ASSIGN_OR_RETURN(const size_t loop, OpenLoop(position, stores, /*in_comprehension=*/false));
    ++open_loops_;
    HP_RETURN_IF_ERROR(Block());
    --open_loops_;
    CloseLoop(loop, position);
    return absl::OkStatus();
  }

  // An `if`, with each `elif` and any `else`.
  absl::Status Branches(Position position) {
    std::vector<size_t> exits;
    do {
      HP_RETURN_IF_ERROR(Expression());
      const size_t skip = EmitJump(Kind::kJumpIfFalse, position);
      HP_RETURN_IF_ERROR(Block());
      exits.push_back(EmitJump(Kind::kJump, position));
      Land(skip);
      position = Peek().position;
    } while (Accept("elif"));
    if (Accept("else")) HP_RETURN_IF_ERROR(Block());
    for (const size_t exit : exits) Land(exit);
    return absl::OkStatus();
  }

  Latest latest_;
  int open_blocks_ = 0;
  int open_loops_ = 0;  // in the innermost function
  // Indices into Code::functions.
  std::vector<size_t> open_functions_;
};

}  // namespace

absl::StatusOr<Code> Parse(const Source& source, MemoryCharge& charge) {
  MemoryCharge token_charge(charge.meter());
  HP_ASSIGN_OR_RETURN(std::deque<Token> tokens, Tokenize(source, token_charge));
  return Parser(source, std::move(tokens), charge).Run();
}

}  // namespace halfpipe::language
