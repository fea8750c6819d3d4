// What a name or an expression stands for while compiling.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/graph/graph_builder.h"
#include "kernels/compiler/syntax/constant.h"

namespace halfpipe::language {

struct None {};
struct Ellipsis {};

// A string. It points into the text of the program or of the prelude.
struct Text {
  absl::string_view characters;
};

// Each name that stands for a type: the language's own, NumPy's, and Python's.
inline constexpr auto kTypeNames = std::to_array<std::pair<absl::string_view, DType>>({
    {"f16", DType::kF16},
    {"bf16", DType::kBf16},
    {"f32", DType::kF32},
    {"u8", DType::kU8},
    {"i8", DType::kI8},
    {"i32", DType::kI32},
    {"i64", DType::kI64},
    {"bool", DType::kBool},
    {"float16", DType::kF16},
    {"bfloat16", DType::kBf16},
    {"float32", DType::kF32},
    {"uint8", DType::kU8},
    {"int8", DType::kI8},
    {"int32", DType::kI32},
    {"int64", DType::kI64},
    {"bool_", DType::kBool},
    {"float", DType::kF32},
    {"int", DType::kI64},
});
std::optional<DType> TypeNamed(absl::string_view name);

struct TensorValue {
  NodeId node = 0;
  // Whether this is an input or a resident tensor just as it was named, so that a dot may continue
  // the name.
  bool named = false;
  // Whether it came straight from a cast such as f32(x).
  bool is_cast = false;
};

// The start of a dotted name, such as `bert.encoder`, that is not itself the name of a tensor.
struct Prefix {
  std::string name;
  // Whether any tensor's name starts with it. An unknown name is still read to its end, so that the
  // error can quote all of it.
  bool known = false;
};

// A number that is known while compiling. If it is computed from symbolic sizes, `symbol` stands
// for what Value::bits() returns.
struct Number {
  Constant hint;
  const SizeSymbol* symbol = nullptr;
};

// Python's range, with symbolic bounds. The step is not zero.
struct SymRange {
  SymInt start = 0;
  SymInt stop = 0;
  int64_t step = 1;

  // As Range::size().
  SymInt size() const;
  Range Specialize() const { return {start.Specialize(), stop.Specialize(), step}; }
};

class Sequence;

// Cheap to copy. Copies of a list are one list, as in Python; all else is immutable.
class Value {
 public:
  Value() = default;
  explicit Value(Ellipsis ellipsis) : held_(ellipsis) {}
  explicit Value(Text text) : held_(text) {}
  explicit Value(DType dtype) : held_(dtype) {}
  explicit Value(Constant constant) : held_(Number{constant}) {}
  explicit Value(Number number) : held_(number) {}
  explicit Value(TensorValue tensor) : held_(tensor) {}
  explicit Value(Prefix prefix) : held_(std::make_shared<const Prefix>(std::move(prefix))) {}
  explicit Value(std::shared_ptr<Sequence> sequence) : held_(std::move(sequence)) {}

  static Value Of(NodeId node) { return Value(TensorValue{node}); }
  static Value OfSize(SymInt size) { return Value(Number{size.hint(), size.symbol()}); }

  bool is_none() const { return std::holds_alternative<None>(held_); }
  bool is_ellipsis() const { return std::holds_alternative<Ellipsis>(held_); }

  bool is_constant() const { return std::holds_alternative<Number>(held_); }
  bool is_integer() const { return is_constant() && std::holds_alternative<int64_t>(hint()); }

  // For a constant. Its hint has the same type at all sizes, but not the same value, so the rules
  // of SymInt::hint() and SymInt::Specialize() apply.
  const Constant& hint() const { return std::get<Number>(held_).hint; }
  const Constant& Specialize() const;
  // For a constant that is not wide: a bool as 0 or 1, an integer itself, or the bits of a double.
  SymInt bits() const;
  // For an integer constant.
  SymInt integer() const { return bits(); }

  // The type that the value is. The start of a longer name, such as `f16` in `f16.weight`, counts.
  std::optional<DType> dtype() const;
  // Each is null if the value is something else.
  const Text* text() const { return std::get_if<Text>(&held_); }
  const TensorValue* tensor() const { return std::get_if<TensorValue>(&held_); }
  const Prefix* prefix() const { return Shared<const Prefix>(); }
  const Sequence* sequence() const { return Shared<Sequence>(); }
  // A list or a tuple, but not a slice.
  const Sequence* list() const;
  // A list only, since tuples are immutable.
  Sequence* mutable_list() const;

 private:
  template <typename T>
  T* Shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<T>>(&held_);
    return pointer == nullptr ? nullptr : pointer->get();
  }

  std::variant<None, Ellipsis, Text, DType, Number, TensorValue, std::shared_ptr<const Prefix>,
               std::shared_ptr<Sequence>>
      held_;
};

// What a built-in function is given: one value for each parameter, in order.
using Arguments = std::span<const Value>;

class Sequence {
 public:
  // A slice's items are its start, stop and step. kStarred is `*items`, on its way into a list,
  // a tuple or a call.
  enum class Kind : uint8_t { kList, kTuple, kSlice, kStarred };

  Sequence(Kind kind, CompileMeter& meter);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  Kind kind() const { return kind_; }
  std::span<const Value> items() const { return items_; }
  // The number of items, including those of nested sequences. It bounds the work of a recursive
  // walk.
  int64_t total_items() const { return total_items_; }
  // Whether it is an item of another sequence. If so it must not grow: the outer sequence's totals
  // would go stale, and a cycle could form.
  bool is_nested() const { return containers_ > 0; }

  // Appends the items of `from` that `positions` picks. `from` may be this sequence's own items.
  absl::Status Extend(std::span<const Value> from, const Range& positions);
  absl::Status Extend(std::span<const Value> from) { return Extend(from, {0, std::ssize(from)}); }

 private:
  absl::Status Reserve(int64_t capacity);

  Kind kind_;
  MemoryCharge charge_;
  std::vector<Value> items_;
  int depth_ = 1;
  int64_t total_items_ = 0;
  mutable int64_t containers_ = 0;
};

absl::StatusOr<Value> MakeSequence(Sequence::Kind kind, std::span<const Value> items,
                                   CompileMeter& meter);

// As in "f16[2, 3]", "1.5" and "a list of 3 items".
std::string Describe(const GraphBuilder& graph, const Value& value);
// The same, but a short list shows its items, as in "(1, f16[2])".
std::string AsWritten(const GraphBuilder& graph, const Value& value);
std::string ToString(const SymShape& shape);

// The error "`what` must be `expected`, not ...". For a name prefix it is NOT_FOUND instead, with
// the prefix as a payload, so that OuterNames::WithExample() can suggest a tensor under it.
inline constexpr absl::string_view kPrefixPayload = "halfpipe/prefix";
absl::Status WrongKind(const GraphBuilder& graph, const Value& value, absl::string_view what,
                       absl::string_view expected);

// In each of these, `what` names the value in an error.
absl::Status CheckTensorOrConstant(const GraphBuilder& graph, const Value& value,
                                   absl::string_view what);
// A constant becomes a tensor of rank 0, and nested lists of constants a literal.
absl::StatusOr<NodeId> ToTensor(GraphBuilder& graph, const Value& value, absl::string_view what);
absl::StatusOr<SymInt> ToInteger(const GraphBuilder& graph, const Value& value,
                                 absl::string_view what);
// A type, or a string with its name.
absl::StatusOr<DType> ToDType(const GraphBuilder& graph, const Value& value);
// True, False or an integer, as in Python.
absl::StatusOr<bool> ToFlag(const GraphBuilder& graph, const Value& value, absl::string_view what);
// One integer, or a list of at most kMaxRank.
absl::StatusOr<SymShape> ToIntegers(const GraphBuilder& graph, const Value& value,
                                    absl::string_view what);
// Axes of `x`, counted from the end if negative. A list has no repeats.
absl::StatusOr<size_t> ToAxis(const GraphBuilder& graph, const Value& value, NodeId x);
absl::StatusOr<Shape> ToAxes(const GraphBuilder& graph, const Value& value, NodeId x);
// As in NumPy, `axis=None` means the only axis of the flattened tensor.
absl::StatusOr<size_t> AxisOrFlatten(GraphBuilder& graph, const Value& axis, NodeId& x);
// The one to three arguments of range() or arange().
absl::StatusOr<SymRange> ToRange(const GraphBuilder& graph, std::span<const Value> bounds);

}  // namespace halfpipe::language
