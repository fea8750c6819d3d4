#include "kernels/compiler/functions/value.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/literal.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

constexpr int64_t kNanosecondsPerItem = 25;

absl::Status TooManyItems() {
  return Invalid("a list may hold ", kMaxListItems, " items, nested ones included");
}

absl::StatusOr<size_t> CheckAxis(SymInt written, const SymType& type) {
  const int64_t axis = written.Specialize();
  const auto rank = static_cast<int64_t>(type.shape.size());
  if (axis < -rank || axis >= rank) {
    return Invalid("axis ", axis, " is out of range for ", type.ToString(), ", which has ",
                   Count(rank, "axis", "axes"));
  }
  return static_cast<size_t>(axis < 0 ? axis + rank : axis);
}

// A SizeFormula.
std::optional<int64_t> SizeOfRange(int64_t start, int64_t stop, int64_t step, int /*parameter*/) {
  return Range{start, stop, step}.size();
}

}  // namespace

std::optional<DType> TypeNamed(absl::string_view name) {
  for (const auto& [spelling, dtype] : kTypeNames) {
    if (spelling == name) return dtype;
  }
  return std::nullopt;
}

std::optional<DType> Value::dtype() const {
  if (const auto* own = std::get_if<DType>(&held_)) return *own;
  return prefix() != nullptr ? TypeNamed(prefix()->name) : std::nullopt;
}

SymInt SymRange::size() const { return SymInt::Apply(SizeOfRange, start, stop, step); }

SymInt Value::bits() const { return {BitsOfConstant(hint()), std::get<Number>(held_).symbol}; }

const Constant& Value::Specialize() const {
  if (!IsWide(hint())) bits().Specialize();
  return hint();
}

const Sequence* Value::list() const {
  const Sequence* found = sequence();
  if (found == nullptr) return nullptr;
  return found->kind() == Sequence::Kind::kList || found->kind() == Sequence::Kind::kTuple
             ? found
             : nullptr;
}

Sequence* Value::mutable_list() const {
  Sequence* found = Shared<Sequence>();
  return found != nullptr && found->kind() == Sequence::Kind::kList ? found : nullptr;
}

Sequence::Sequence(Kind kind, CompileMeter& meter)
    : kind_(kind), charge_(meter, kBytes<Sequence> + 2 * kAllocationOverhead) {}

Sequence::~Sequence() {
  if (depth_ == 1) return;
  for (const Value& item : items_) {
    if (const Sequence* inner = item.sequence()) --inner->containers_;
  }
}

absl::Status Sequence::Reserve(int64_t capacity) {
  const int64_t old_bytes = HeapBytes(items_);
  charge_.Add(capacity * kBytes<Value> + kAllocationOverhead);
  HP_RETURN_IF_ERROR(charge_.meter().Spend(kNanosecondsPerItem));
  std::vector<Value> moved;
  moved.reserve(capacity);
  // Moves item by item and checks the meter, because moving a long list takes many milliseconds.
  for (Value& item : items_) {
    HP_RETURN_IF_ERROR(charge_.meter().Spend(kNanosecondsPerItem));
    moved.push_back(std::move(item));
  }
  items_ = std::move(moved);
  charge_.Add(-old_bytes);
  return absl::OkStatus();
}

absl::Status Sequence::Extend(std::span<const Value> from, const Range& positions) {
  HP_DCHECK(!is_nested());
  const int64_t count = positions.size();
  const bool from_itself = from.data() == items_.data();
  const int64_t size = std::ssize(items_) + count;
  if (size > kMaxListItems) return TooManyItems();
  if (std::cmp_greater(size, items_.capacity())) {
    HP_RETURN_IF_ERROR(Reserve(std::clamp(2 * std::ssize(items_), size, kMaxListItems)));
  }
  if (from_itself) from = items_;
  for (int64_t i = 0; i < count; ++i) {
    HP_RETURN_IF_ERROR(charge_.meter().Spend(kNanosecondsPerItem));
    const Value& item = items_.emplace_back(from[positions.start + i * positions.step]);
    ++total_items_;
    if (const Sequence* inner = item.sequence()) {
      ++inner->containers_;
      depth_ = std::max(depth_, inner->depth_ + 1);
      total_items_ += inner->total_items_;
    }
  }
  if (depth_ > kMaxNesting) return Invalid("lists are nested more than ", kMaxNesting, " deep");
  return total_items_ > kMaxListItems ? TooManyItems() : absl::OkStatus();
}

absl::StatusOr<Value> MakeSequence(Sequence::Kind kind, std::span<const Value> items,
                                   CompileMeter& meter) {
  auto sequence = std::make_shared<Sequence>(kind, meter);
  HP_RETURN_IF_ERROR(sequence->Extend(items));
  return Value(std::move(sequence));
}

std::string Describe(const GraphBuilder& graph, const Value& value) {
  if (const TensorValue* tensor = value.tensor()) return graph.type(tensor->node).ToString();
  if (value.is_constant()) return ToString(value.hint());
  if (const Prefix* prefix = value.prefix()) return "the name prefix " + Quote(prefix->name);
  if (const Sequence* list = value.list()) {
    return absl::StrCat(list->kind() == Sequence::Kind::kList ? "a list of " : "a tuple of ",
                        Count(list->items().size(), "item", "items"));
  }
  if (value.sequence() != nullptr) return "a slice";
  if (const Text* text = value.text()) return "the string " + Quote(text->characters, 80);
  if (const std::optional<DType> dtype = value.dtype())
    return absl::StrCat("the type ", DTypeName(*dtype));
  return value.is_none() ? "None" : "'...'";
}

std::string AsWritten(const GraphBuilder& graph, const Value& value) {
  constexpr int64_t kMostItems = 24;
  if (const Text* text = value.text()) return Quote(text->characters, 40);
  if (const std::optional<DType> dtype = value.dtype()) return std::string(DTypeName(*dtype));
  const Sequence* list = value.list();
  if (list == nullptr || list->total_items() > kMostItems) return Describe(graph, value);
  const std::string items =
      absl::StrJoin(list->items(), ", ", [&](std::string* text, const Value& item) {
        *text += AsWritten(graph, item).substr(0, 200);
      });
  return value.mutable_list() != nullptr ? "[" + items + "]" : "(" + items + ")";
}

std::string ToString(const SymShape& shape) {
  return absl::StrCat("[", absl::StrJoin(HintOf(shape), ", "), "]");
}

absl::Status WrongKind(const GraphBuilder& graph, const Value& value, absl::string_view what,
                       absl::string_view expected) {
  if (const Prefix* prefix = value.prefix()) {
    absl::Status error = absl::NotFoundError(
        absl::StrCat(Quote(prefix->name), " is no tensor, only the start of longer names"));
    error.SetPayload(kPrefixPayload, absl::Cord(prefix->name));
    return error;
  }
  return Invalid(what, " must be ", expected, ", not ", Describe(graph, value));
}

absl::Status CheckTensorOrConstant(const GraphBuilder& graph, const Value& value,
                                   absl::string_view what) {
  if (value.tensor() != nullptr || value.is_constant()) return absl::OkStatus();
  absl::Status error = WrongKind(graph, value, what, "a tensor or a number");
  const Sequence* list = value.list();
  if (list == nullptr) return error;
  if (!list->items().empty() && list->items()[0].tensor() != nullptr) {
    return Invalid(error.message(),
                   "; unpack it, as in 'a, b = ...', or join it with stack(items)");
  }
  return Invalid(error.message(),
                 "; a cast makes a tensor of it, as in f32([0.5, 2]) or i64([1, 2])");
}

absl::StatusOr<NodeId> ToTensor(GraphBuilder& graph, const Value& value, absl::string_view what) {
  if (const TensorValue* tensor = value.tensor()) return tensor->node;
  if (IsLiteral(value)) return MakeLiteral(graph, value, DefaultLiteralType(value));
  HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, value, what));
  const DType dtype = DefaultType(value.hint());
  HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(value, dtype));
  return graph.FillWithBits({dtype, {}}, lane);
}

absl::StatusOr<SymInt> ToInteger(const GraphBuilder& graph, const Value& value,
                                 absl::string_view what) {
  if (value.is_integer()) return value.integer();
  return WrongKind(graph, value, what, "an integer constant");
}

absl::StatusOr<DType> ToDType(const GraphBuilder& graph, const Value& value) {
  const Text* name = value.text();
  if (const auto dtype = name != nullptr ? TypeNamed(name->characters) : value.dtype())
    return *dtype;
  return WrongKind(graph, value, "dtype", "f16, bf16, f32, u8, i8, i32, i64 or bool");
}

absl::StatusOr<bool> ToFlag(const GraphBuilder& graph, const Value& value, absl::string_view what) {
  if (!value.is_constant() || DefaultType(value.hint()) == DType::kF32) {
    return WrongKind(graph, value, what, "True or False");
  }
  return ToDouble(value.Specialize()) != 0;
}

absl::StatusOr<SymShape> ToIntegers(const GraphBuilder& graph, const Value& value,
                                    absl::string_view what) {
  if (value.is_integer()) return SymShape{value.integer()};
  const Sequence* list = value.list();
  if (list == nullptr) return WrongKind(graph, value, what, "an integer or a list of integers");
  if (list->items().size() > kMaxRank) {
    return Invalid(what, " has ", list->items().size(), " items; the highest rank is ", kMaxRank);
  }
  SymShape integers;
  for (const Value& item : list->items()) {
    if (!item.is_integer()) {
      return WrongKind(graph, item, absl::StrCat("each item of ", what), "an integer constant");
    }
    integers.push_back(item.integer());
  }
  return integers;
}

absl::StatusOr<size_t> ToAxis(const GraphBuilder& graph, const Value& value, NodeId x) {
  HP_ASSIGN_OR_RETURN(const SymInt axis, ToInteger(graph, value, "the axis"));
  return CheckAxis(axis, graph.type(x));
}

absl::StatusOr<Shape> ToAxes(const GraphBuilder& graph, const Value& value, NodeId x) {
  HP_ASSIGN_OR_RETURN(const SymShape written, ToIntegers(graph, value, "the axis argument"));
  Shape axes;
  for (const SymInt each : written) {
    HP_ASSIGN_OR_RETURN(const size_t axis, CheckAxis(each, graph.type(x)));
    if (absl::c_linear_search(axes, static_cast<int64_t>(axis))) {
      return Invalid(ToString(written), " repeats axis ", axis, " of ", graph.type(x).ToString());
    }
    axes.push_back(static_cast<int64_t>(axis));
  }
  return axes;
}

absl::StatusOr<size_t> AxisOrFlatten(GraphBuilder& graph, const Value& axis, NodeId& x) {
  if (!axis.is_none()) return ToAxis(graph, axis, x);
  x = graph.Reshape(x, {graph.type(x).elements()});
  return 0;
}

absl::StatusOr<SymRange> ToRange(const GraphBuilder& graph, std::span<const Value> bounds) {
  SymShape given;
  for (const Value& bound : bounds) {
    HP_ASSIGN_OR_RETURN(given.emplace_back(), ToInteger(graph, bound, "a range's bound or step"));
  }
  if (given.size() == 1) return SymRange{0, given[0], 1};
  const SymRange range{given[0], given[1], given.size() == 3 ? given[2].Specialize() : 1};
  if (range.step == 0) return Invalid("a range's step cannot be 0");
  return range;
}

}  // namespace halfpipe::language
