#include "kernels/compiler/library/builtins.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/operators.h"
#include "kernels/compiler/library/attention.h"
#include "kernels/compiler/library/einsum.h"
#include "kernels/compiler/library/ordering.h"
#include "kernels/compiler/library/prelude.h"
#include "kernels/compiler/library/python.h"
#include "kernels/compiler/library/reductions.h"
#include "kernels/compiler/library/scatter.h"
#include "kernels/compiler/library/shapes.h"
#include "kernels/compiler/library/sliding.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::language {
namespace {

using Body = absl::StatusOr<Value> (*)(GraphBuilder&, Arguments);

// NumPy's names for the operators.
constexpr auto kOperatorNames = std::to_array<std::pair<absl::string_view, Operator>>({
    {"add", Operator::kAdd},
    {"subtract", Operator::kSubtract},
    {"multiply", Operator::kMultiply},
    {"divide", Operator::kDivide},
    {"floor_divide", Operator::kFloorDivide},
    {"remainder", Operator::kModulo},
    {"mod", Operator::kModulo},
    {"power", Operator::kPower},
    {"matmul", Operator::kMatmul},
    {"equal", Operator::kEqual},
    {"not_equal", Operator::kNotEqual},
    {"less", Operator::kLess},
    {"less_equal", Operator::kLessEqual},
    {"greater", Operator::kGreater},
    {"greater_equal", Operator::kGreaterEqual},
});

// Other names of functions that are written in C++.
constexpr auto kAliases = std::to_array<std::pair<absl::string_view, absl::string_view>>({
    {"concatenate", "concat"},
    {"amax", "max"},
    {"amin", "min"},
    {"absolute", "abs"},
    {"asarray", "array"},
});

// The methods of NumPy's arrays that are also its functions.
constexpr auto kMethods = std::to_array<absl::string_view>(
    {"all",  "any",     "argmax",   "argmin",   "argsort", "astype",       "clip",
     "copy", "cumprod", "cumsum",   "diagonal", "dot",     "max",          "mean",
     "min",  "prod",    "ravel",    "repeat",   "round",   "searchsorted", "squeeze",
     "std",  "sum",     "swapaxes", "take",     "trace",   "var"});

// The other methods are functions of the prelude whose names start with this.
constexpr absl::string_view kMethodPrefix = "_method_";

absl::StatusOr<Value> CastTo(GraphBuilder& graph, const Value& value, DType dtype) {
  HP_ASSIGN_OR_RETURN(const NodeId node, Cast(graph, value, dtype));
  return Value(TensorValue{.node = node, .is_cast = true});
}

absl::StatusOr<Value> Astype(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const DType dtype, ToDType(graph, arguments[1]));
  return CastTo(graph, arguments[0], dtype);
}

absl::StatusOr<Value> Array(GraphBuilder& graph, Arguments arguments) {
  if (!arguments[1].is_none()) return Astype(graph, arguments);
  HP_ASSIGN_OR_RETURN(const NodeId node, ToTensor(graph, arguments[0], "the operand"));
  return Value::Of(node);
}

// Lets the first argument be nested lists of tensors, as in mean([a, b], axis=0).
template <Body kBody>
absl::StatusOr<Value> Stacked(GraphBuilder& graph, Arguments arguments) {
  if (arguments[0].list() == nullptr) return kBody(graph, arguments);
  std::vector<Value> stacked(arguments.begin(), arguments.end());
  HP_ASSIGN_OR_RETURN(stacked[0], StackNested(graph, stacked[0]));
  return kBody(graph, stacked);
}

// Gives a sum NumPy's last argument, `dtype`, to which its operand is cast first. An integer result
// then wraps to that type too.
template <Body kBody>
absl::StatusOr<Value> InType(GraphBuilder& graph, Arguments arguments) {
  if (arguments.back().is_none()) return kBody(graph, arguments);
  HP_ASSIGN_OR_RETURN(const DType dtype, ToDType(graph, arguments.back()));
  std::vector<Value> cast(arguments.begin(), arguments.end());
  HP_ASSIGN_OR_RETURN(cast[0], CastTo(graph, cast[0], dtype));
  HP_ASSIGN_OR_RETURN(const Value result, kBody(graph, cast));
  return IsFloat(dtype) ? result : Value::Of(graph.Cast(result.tensor()->node, dtype));
}

// Python's sum([a, b]) is a + b, and NumPy's is one number. Neither is assumed.
absl::StatusOr<Value> UnambiguousSum(GraphBuilder& graph, Arguments arguments) {
  const auto has_axes = [&](const Value& item) {
    return item.tensor() != nullptr && !graph.shape(item.tensor()->node).empty();
  };
  const Sequence* list = arguments[0].list();
  if (list != nullptr && arguments[1].is_none() && std::ranges::any_of(list->items(), has_axes)) {
    return Invalid("Python and NumPy differ on a list of tensors; write sum(items, axis=0) to add ",
                   "them, or sum(stack(items)) to add all their elements");
  }
  return Stacked<InType<Sum>>(graph, arguments);
}

Builtin ElementwiseBuiltin(absl::string_view name, Op op) {
  std::vector<absl::string_view> parameters = {"a|x1", "b|x2", "c"};
  parameters.resize(InfoOf(op).arity());
  if (parameters.size() == 1) parameters = {"x"};
  return {name, std::move(parameters), {}, [op](GraphBuilder& graph, Arguments arguments) {
            return Elementwise(graph, op, arguments);
          }};
}

Builtin OperatorBuiltin(absl::string_view name, Operator op) {
  return {name,
          {"x1", "x2"},
          {},
          [op](GraphBuilder& graph, Arguments arguments) -> absl::StatusOr<Value> {
            HP_ASSIGN_OR_RETURN(const std::vector<Value> operands,
                                ListsToTensors(graph, arguments));
            return ApplyBinary(graph, op, operands[0], operands[1]);
          }};
}

std::vector<Builtin> CompositeBuiltins() {
  const Value none;
  const Value no(Constant(false));
  const Value yes(Constant(true));
  const Value zero = Value::OfSize(0);
  const Value one = Value::OfSize(1);
  const Value last = Value::OfSize(-1);
  std::vector<Builtin> builtins = {
      {"clip", {"x|a", "low|a_min|min", "high|a_max|max"}, {none, none}, Clip},
      {"sum", {"x|a", "axis", "keepdims", "dtype"}, {none, no, none}, UnambiguousSum},
      {"mean", {"x|a", "axis", "keepdims", "dtype"}, {none, no, none}, Stacked<InType<Mean>>},
      {"max", {"x|a", "axis", "keepdims"}, {none, no}, Stacked<Max>},
      {"min", {"x|a", "axis", "keepdims"}, {none, no}, Stacked<Min>},
      {"argmax", {"x|a", "axis", "keepdims"}, {none, no}, Stacked<Argmax>},
      {"argmin", {"x|a", "axis", "keepdims"}, {none, no}, Stacked<Argmin>},
      {"softmax", {"x", "axis"}, {last}, Softmax},
      {"log_softmax", {"x", "axis"}, {last}, LogSoftmax},
      {"layer_norm", {"x", "weight", "bias", "eps"}, {Value(Constant(1e-5))}, LayerNorm},
      {"rms_norm", {"x", "weight", "eps"}, {Value(Constant(1e-6))}, RmsNorm},
      {"topk", {"x", "k", "axis", "largest"}, {last, yes}, TopK},
      {"cumsum", {"a", "axis", "dtype"}, {none, none}, Stacked<InType<Cumsum>>},
      {"cumprod", {"a", "axis", "dtype"}, {none, none}, Stacked<InType<Cumprod>>},
      // Every sort is stable, which satisfies any `kind`.
      {"sort", {"a", "axis", "kind", "stable"}, {last, none, none}, Stacked<Sort>},
      {"argsort", {"a", "axis", "kind", "stable"}, {last, none, none}, Stacked<Argsort>},
      {"_contains", {"key_set", "keys"}, {}, IsInKeySet},
      {"reshape", {"x|a", "shape|newshape"}, {}, Reshape},
      {"transpose", {"x|a", "axes"}, {none}, Transpose},
      {"broadcast_to", {"array", "shape"}, {}, BroadcastTo},
      {"concat", {"tensors|arrays", "axis"}, {zero}, Concat},
      {"stack", {"arrays", "axis"}, {zero}, Stack},
      {"take_along_axis", {"x|arr", "indices", "axis"}, {last}, TakeAlongAxis},
      {"array", {"object|a", "dtype"}, {none}, Stacked<Array>},
      {"_arange", {"start", "stop", "step"}, {}, Arange},
      {"uniform", {"shape", "seed"}, {}, Uniform},
      {"scatter", {"x", "ids", "rows"}, {}, Scatter},
      {"scatter_add", {"x", "ids", "rows"}, {}, ScatterAdd},
      {"einsum", {"subscripts", "*operands", "optimize"}, {none}, Einsum},
      {"conv", {"x", "w", "stride", "padding", "dilation", "groups"}, {one, zero, one, one}, Conv},
      {"max_pool", {"x", "size", "stride", "padding"}, {none, zero}, MaxPool},
      {"avg_pool", {"x", "size", "stride", "padding"}, {none, zero}, AvgPool},
  };
  for (Builtin& builtin : builtins) builtin.composite = true;
  return builtins;
}

std::vector<Builtin> MakeNativeBuiltins() {
  std::vector<Builtin> builtins = CompositeBuiltins();
  for (const OpInfo& info : kOps) {
    if (info.involves('i') || info.has(OpTrait::kNoBuiltin)) continue;
    // The prelude's `round` adds decimals.
    builtins.push_back(ElementwiseBuiltin(info.op == Op::kRound ? "rint" : info.name, info.op));
  }
  const auto where = [](GraphBuilder& graph, Arguments arguments) {
    return Where(graph, arguments[0], arguments[1], arguments[2]);
  };
  builtins.push_back({"where", {"condition", "a|x", "b|y"}, {}, where});
  builtins.push_back({"attention",
                      {"q", "k", "v", "mask", "causal", "scale"},
                      {Value(), Value(Constant(false)), Value()},
                      Attention});
  builtins.push_back({"astype", {"x", "dtype", "copy"}, {Value()}, Astype});
  std::ranges::move(PythonBuiltins(), std::back_inserter(builtins));
  // Other spellings come later, so that a suggestion for a misspelt name prefers the language's
  // own.
  for (const auto& [name, dtype] : kTypeNames) {
    if (name == "int" || name == "float") continue;
    const auto cast = [dtype](GraphBuilder& graph, Arguments arguments) {
      return CastTo(graph, arguments[0], dtype);
    };
    builtins.push_back({name, {"x"}, {}, cast});
  }
  for (const OpInfo& info : kOps) {
    if (!info.alias.empty()) builtins.push_back(ElementwiseBuiltin(info.alias, info.op));
  }
  for (const auto& [name, op] : kOperatorNames) builtins.push_back(OperatorBuiltin(name, op));
  for (const auto& [alias, name] : kAliases) {
    Builtin same = *std::ranges::find(builtins, name, &Builtin::name);
    same.name = alias;
    builtins.push_back(std::move(same));
  }
  return builtins;
}

const std::vector<Builtin>& NativeBuiltins() {
  static const auto* const builtins = new std::vector(MakeNativeBuiltins());
  return *builtins;
}

class BuiltinsByName {
 public:
  explicit BuiltinsByName(const std::vector<Builtin>& builtins) {
    for (const Builtin& builtin : builtins) by_name_.emplace(builtin.name, &builtin);
  }
  const Builtin* Find(absl::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

 private:
  absl::flat_hash_map<absl::string_view, const Builtin*> by_name_;
};

bool IsPrivate(absl::string_view name) { return absl::StartsWith(name, "_"); }

}  // namespace

absl::string_view PublicName(const Builtin& builtin) {
  return absl::StripPrefix(builtin.name, kMethodPrefix);
}

std::vector<const Builtin*> AllBuiltins() {
  std::vector<const Builtin*> all;
  for (const std::vector<Builtin>* part : {&NativeBuiltins(), &ThePrelude().functions}) {
    for (const Builtin& builtin : *part) {
      if (!IsPrivate(builtin.name)) all.push_back(&builtin);
    }
  }
  return all;
}

const Builtin* FindBuiltin(absl::string_view name, bool may_be_private) {
  if (!may_be_private && IsPrivate(name)) return nullptr;
  static const auto* const native = new BuiltinsByName(NativeBuiltins());
  if (const Builtin* builtin = native->Find(name)) return builtin;
  static const auto* const prelude = new BuiltinsByName(ThePrelude().functions);
  return prelude->Find(name);
}

const Builtin* FindMethod(absl::string_view name) {
  if (std::ranges::find(kMethods, name) != kMethods.end()) return FindBuiltin(name);
  return FindBuiltin(absl::StrCat(kMethodPrefix, name), /*may_be_private=*/true);
}

std::optional<Value> FindNamedValue(absl::string_view name) {
  const bool is_numpys = absl::ConsumePrefix(&name, "np.") || absl::ConsumePrefix(&name, "numpy.");
  if (name == "inf") return Value(Constant(std::numeric_limits<double>::infinity()));
  if (name == "nan") return Value(Constant(std::numeric_limits<double>::quiet_NaN()));
  if (name == "pi") return Value(Constant(std::numbers::pi));
  if (is_numpys && name == "e") return Value(Constant(std::numbers::e));
  if (name == "newaxis") return Value();
  if (const std::optional<DType> dtype = TypeNamed(name)) return Value(*dtype);
  return std::nullopt;
}

}  // namespace halfpipe::language
