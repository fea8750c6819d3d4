#include "kernels/compiler/functions/python_values.h"

#include <array>
#include <memory>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {

absl::StatusOr<bool> IsTrue(const GraphBuilder& graph, const Value& value) {
  if (value.is_constant()) {
    // The guard is only that it stays zero or not, so `if n:` serves every other size.
    const bool is_float = DefaultType(value.hint()) == DType::kF32;
    return is_float ? ToDouble(value.Specialize()) != 0 : value.bits() != 0;
  }
  if (const Sequence* list = value.list()) return !list->items().empty();
  if (const Text* text = value.text()) return !text->characters.empty();
  if (value.dtype()) return true;
  if (value.tensor() == nullptr && value.prefix() == nullptr) return !value.is_none();
  absl::Status error = WrongKind(graph, value, "a condition", "known while compiling");
  if (value.tensor() == nullptr) return error;
  return Invalid(error.message(),
                 "; choose elements with where(condition, a, b), and combine bools with "
                 "(a) & (b), (a) | (b) and ~(a)");
}

absl::StatusOr<bool> AreEqual(const GraphBuilder& graph, const Value& a, const Value& b) {
  constexpr int64_t kNanosecondsPerItem = 100;
  HP_RETURN_IF_ERROR(graph.meter().Spend(kNanosecondsPerItem));
  if (a.is_constant() && b.is_constant()) {
    HP_ASSIGN_OR_RETURN(const Value equal, FoldAs(DType::kBool, Op::kEqual, std::array{a, b}));
    return IsTrue(graph, equal);
  }
  if (a.dtype() && b.dtype()) return a.dtype() == b.dtype();
  // As in NumPy, a type equals a string with its name.
  if (a.dtype() && b.text() != nullptr) return a.dtype() == TypeNamed(b.text()->characters);
  if (b.dtype() && a.text() != nullptr) return b.dtype() == TypeNamed(a.text()->characters);
  for (const Value* each : {&a, &b}) {
    if (each->tensor() == nullptr && each->prefix() == nullptr) continue;
    return WrongKind(graph, *each, "what is compared here", "known while compiling");
  }
  if (a.text() != nullptr && b.text() != nullptr)
    return a.text()->characters == b.text()->characters;
  if (a.sequence() == nullptr || b.sequence() == nullptr) {
    return (a.is_none() && b.is_none()) || (a.is_ellipsis() && b.is_ellipsis());
  }
  const std::span<const Value> left = a.sequence()->items();
  const std::span<const Value> right = b.sequence()->items();
  bool equal = a.sequence()->kind() == b.sequence()->kind() && left.size() == right.size();
  for (size_t i = 0; equal && i < left.size(); ++i) {
    HP_ASSIGN_OR_RETURN(equal, AreEqual(graph, left[i], right[i]));
  }
  return equal;
}

absl::StatusOr<bool> AreSame(const GraphBuilder& graph, const Value& a, const Value& b) {
  const auto is_bool = [](const Value& value) {
    return value.is_constant() && DefaultType(value.hint()) == DType::kBool;
  };
  if (a.is_none() || b.is_none()) return a.is_none() && b.is_none();
  if (a.dtype() || b.dtype()) return a.dtype() == b.dtype();
  if (is_bool(a) || is_bool(b)) return is_bool(a) && is_bool(b) && a.bits() == b.bits();
  return Invalid("'is' compares with None, True, False or a type; compare ", Describe(graph, a),
                 " and ", Describe(graph, b), " with a == b");
}

absl::StatusOr<bool> Contains(const GraphBuilder& graph, const Value& list, const Value& item) {
  if (list.tensor() != nullptr || item.tensor() != nullptr) {
    return Invalid("'in' works while compiling, on lists of constants; write isin(a, b)");
  }
  if (list.list() == nullptr) return WrongKind(graph, list, "what follows 'in'", "a list");
  for (const Value& each : list.list()->items()) {
    HP_ASSIGN_OR_RETURN(const bool equal, AreEqual(graph, each, item));
    if (equal) return true;
  }
  return false;
}

absl::StatusOr<SymInt> LengthOf(const GraphBuilder& graph, const Value& value) {
  if (const Sequence* list = value.list()) return SymInt(std::ssize(list->items()));
  if (const TensorValue* tensor = value.tensor(); tensor && !graph.shape(tensor->node).empty()) {
    return graph.shape(tensor->node)[0];
  }
  return WrongKind(graph, value, "what has items", "a list, or a tensor with an axis");
}

absl::StatusOr<Value> ItemsOf(GraphBuilder& graph, const Value& value, Sequence::Kind kind) {
  if (const Sequence* list = value.list()) return MakeSequence(kind, list->items(), graph.meter());
  HP_ASSIGN_OR_RETURN(const SymInt length, LengthOf(graph, value));
  if (length > kMaxOperations) {
    return Invalid("taking ", Describe(graph, value), " apart would pass the limit of ",
                   kMaxOperations, " operations");
  }
  auto items = std::make_shared<Sequence>(kind, graph.meter());
  for (int64_t i = 0, count = length.Specialize(); i < count; ++i) {
    HP_ASSIGN_OR_RETURN(const Value part, Index(graph, value, Value::OfSize(i)));
    HP_RETURN_IF_ERROR(items->Extend({&part, 1}));
  }
  return Value(std::move(items));
}

}  // namespace halfpipe::language
