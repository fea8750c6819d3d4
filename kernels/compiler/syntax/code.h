// A parsed program, as commands for a stack machine. Unlike a syntax tree, a flat list can be run
// and destroyed without recursion, so no program can overflow the C++ stack.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/syntax/constant.h"
#include "kernels/compiler/syntax/declaration.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {

// An index into Code::names. Equal names have equal symbols, except for the variables of
// comprehensions.
using Symbol = int32_t;

enum class Operator : uint8_t {
  kPlus,
  kMinus,
  kInvert,
  kNot,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kMatmul,
  kAnd,
  kOr,
  kXor,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kIs,
  kIsNot,
  kIn,
  kNotIn,
};

struct Command {
  enum class Kind : uint8_t {
    // These pop their operands and push one value.
    kConstant,  // Code::constants[argument]
    kString,    // whose text is that of the symbol `argument`
    kNone,
    kEllipsis,
    kLoad,       // the symbol `argument`
    kAttribute,  // the symbol `argument`
    kIndex,
    kList,     // of `argument` items
    kTuple,    // of `argument` items
    kSlice,    // of start, stop and step
    kStarred,  // marks a list, so that the list, tuple or call around it takes its items
    kUnary,    // the Operator `argument`
    kBinary,   // the Operator `argument`
    kUpdate,   // the same, written as `+=` or one like it
    kCall,     // Code::calls[argument]

    // These pop one value.
    kStore,   // in the symbol `argument`
    kOutput,  // under the symbol `argument`
    // Under the dotted name of the input or resident tensor that it is.
    kOutputByName,
    kUnpack,  // and pushes its `argument` items, the first on top
    kAppend,  // to the list under it
    kDiscard,
    kDeclare,  // Code::checks[argument]
    kReturn,
    kFail,  // with the value as the message of an `assert`

    // These go on at command `argument`. Those with a condition pop it, except that kAnd and kOr
    // keep one that makes them jump.
    kJump,
    kJumpIfFalse,
    kJumpIfTrue,
    kAnd,  // jumps if false
    kOr,   // jumps if true

    kDefine,         // Code::functions[argument]: pops the defaults and skips the body
    kLoop,           // Code::loops[argument]: pops what it goes over, and pushes the first item
    kNextIteration,  // ends a turn of the innermost loop, and pushes any next item
    kBreak,
  };

  Kind kind = Kind::kNone;
  // Whether a dot or a subscript follows, which may make this the start of a longer tensor name.
  bool continued = false;
  Position position = 0;
  int32_t argument = 0;
};

// The error for an item of `return` that is not a name.
inline constexpr absl::string_view kUnnamedOutput =
    "each output needs a name; assign it first, as in 'y = x + 1; return y'";

struct Code {
  struct Call {
    enum class Kind : uint8_t {
      kPlain,
      kLibrary,  // after `np.`, so that no `def` hides it
      kMethod,   // of the value under the arguments
    };

    Kind kind = Kind::kPlain;
    Symbol function = 0;
    size_t argument_count = 0;
    // The names of the keyword arguments, which come last.
    std::vector<absl::string_view> keywords;
  };
  struct Function {
    Symbol name = 0;
    std::vector<Symbol> parameters;
    std::vector<absl::string_view> parameter_names;  // with any star
    size_t default_count = 0;
    // Every name that the body assigns. As in Python, each hides an outer name throughout the body.
    absl::flat_hash_set<Symbol> locals;
    size_t end = 0;  // the command after the body
  };
  struct Loop {
    // For errors: the variable, or -1 if each item is unpacked.
    Symbol variable = -1;
    // It goes over range() of this many arguments, or with 0 over a value.
    size_t bound_count = 0;
    size_t end = 0;  // the command after the body
  };
  struct Check {
    Declaration declaration;
    // One symbol for each declared size that is a name, in order.
    std::vector<Symbol> symbols;
    Symbol root = 0;  // the first part of the declared name
    bool top_level = false;
  };

  std::vector<Command> commands;
  // The text of each symbol, pointing into the source.
  std::vector<absl::string_view> names;
  std::vector<Constant> constants;
  std::vector<Call> calls;
  std::vector<Function> functions;
  std::vector<Loop> loops;
  std::vector<Check> checks;
};

}  // namespace halfpipe::language
