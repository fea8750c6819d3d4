#include "kernels/compiler/functions/builtins.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/attention.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/folding.h"
#include "kernels/compiler/functions/ordering.h"
#include "kernels/compiler/functions/reductions.h"
#include "kernels/compiler/functions/scatter.h"
#include "kernels/compiler/functions/shapes.h"
#include "kernels/compiler/functions/sliding.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::language {
namespace {

constexpr auto kAdvice = std::to_array<std::pair<absl::string_view, absl::string_view>>({
    {"matmul", "for floats, write a @ b"},
    {"dot", "for float vectors and matrices, write a @ b"},
    {"concatenate", "write concat([a, b])"},
    {"cat", "write concat([a, b])"},
    {"stack", "write concat([a[None], b[None]])"},
    {"scaled_dot_product_attention", "write attention(q, k, v, mask, causal, scale)"},
    {"permute", "write transpose(x, axes)"},
    {"clamp", "write clip(x, low, high)"},
    {"mod", "write a % b"},
    {"remainder", "write a % b"},
    {"floor_divide", "write a // b"},
    {"power", "write a ** b"},
    {"square", "write x * x"},
    {"len", "for a tensor, write x.shape[0]"},
    {"range", "outside a for, write arange(n)"},
    {"array", "a cast makes a tensor, as in f32([0.5, 2]) or i64([1, 2])"},
    {"float", "cast with f16(x), bf16(x) or f32(x)"},
    {"int", "cast with i64(x); to compute a size, write a // b, which rounds down"},
});

absl::StatusOr<Value> Clip(GraphBuilder& graph, Arguments arguments) {
  std::vector<Value> given = {arguments[0]};
  for (const Value& bound : arguments.subspan(1)) {
    if (!bound.is_none()) given.push_back(bound);
  }
  for (const Value& each : given) {
    HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, each, "an operand"));
  }
  // Promotes all three operands together. Promoting them two at a time could give another type.
  DType dtype = CommonType(graph, given);
  if (dtype == DType::kBool) dtype = DType::kI64;
  const bool any_tensor = std::ranges::any_of(given, &Value::tensor);
  Value result = arguments[0];
  if (result.tensor() != nullptr) {
    result = Value::Of(graph.Promote(result.tensor()->node, dtype));
  } else if (any_tensor) {
    const DType lane_type = IsHalf(dtype) ? DType::kF32 : dtype;
    HP_ASSIGN_OR_RETURN(const SymInt lane, CastToLane(result, lane_type));
    result = Value::Of(graph.FillWithBits({dtype, {}}, lane));
  }
  for (const auto& [op, bound] :
       {std::pair(Op::kMaximum, arguments[1]), std::pair(Op::kMinimum, arguments[2])}) {
    if (bound.is_none()) continue;
    HP_ASSIGN_OR_RETURN(result, Elementwise(graph, op, std::array{result, bound}));
  }
  return result;
}

Builtin ElementwiseBuiltin(absl::string_view name, Op op) {
  std::vector<absl::string_view> parameters = {"a", "b", "c"};
  parameters.resize(InfoOf(op).arity());
  if (parameters.size() == 1) parameters = {"x"};
  return {name, std::move(parameters), {}, [op](GraphBuilder& graph, Arguments arguments) {
            return Elementwise(graph, op, arguments);
          }};
}

std::vector<Builtin> CompositeBuiltins() {
  const Value none;
  const Value no(Constant(false));
  const Value first(Constant(int64_t{0}));
  const Value one(Constant(int64_t{1}));
  const Value last(Constant(int64_t{-1}));
  std::vector<Builtin> builtins = {
      {"clip", {"x", "low", "high"}, {}, Clip},
      {"sum", {"x", "axis", "keepdims"}, {none, no}, Sum},
      {"mean", {"x", "axis", "keepdims"}, {none, no}, Mean},
      {"max", {"x", "axis", "keepdims"}, {none, no}, Max},
      {"min", {"x", "axis", "keepdims"}, {none, no}, Min},
      {"argmax", {"x", "axis", "keepdims"}, {none, no}, Argmax},
      {"argmin", {"x", "axis", "keepdims"}, {none, no}, Argmin},
      {"softmax", {"x", "axis"}, {last}, Softmax},
      {"log_softmax", {"x", "axis"}, {last}, LogSoftmax},
      {"layer_norm", {"x", "weight", "bias", "eps"}, {Value(Constant(1e-5))}, LayerNorm},
      {"rms_norm", {"x", "weight", "eps"}, {Value(Constant(1e-6))}, RmsNorm},
      {"topk", {"x", "k"}, {}, TopK},
      {"reshape", {"x", "shape"}, {}, Reshape},
      {"transpose", {"x", "axes"}, {none}, Transpose},
      {"concat", {"tensors", "axis"}, {first}, Concat},
      {"take_along_axis", {"x", "indices", "axis"}, {last}, TakeAlongAxis},
      {"arange", {"start", "stop", "step"}, {none, none, none}, Arange},
      {"zeros", {"shape"}, {}, Zeros},
      {"ones", {"shape"}, {}, Ones},
      {"uniform", {"shape", "seed"}, {}, Uniform},
      {"cumsum", {"a", "axis"}, {none}, Cumsum},
      {"cumprod", {"a", "axis"}, {none}, Cumprod},
      {"sort", {"a", "axis"}, {last}, Sort},
      {"argsort", {"a", "axis"}, {last}, Argsort},
      {"scatter", {"x", "ids", "rows"}, {}, Scatter},
      {"scatter_add", {"x", "ids", "rows"}, {}, ScatterAdd},
      {"conv", {"x", "w", "stride", "padding", "dilation", "groups"}, {one, first, one, one}, Conv},
      {"max_pool", {"x", "size", "stride", "padding"}, {none, first}, MaxPool},
      {"avg_pool", {"x", "size", "stride", "padding"}, {none, first}, AvgPool},
  };
  for (Builtin& builtin : builtins) builtin.composite = true;
  return builtins;
}

std::vector<Builtin> MakeBuiltins() {
  std::vector<Builtin> builtins = CompositeBuiltins();
  for (const OpInfo& info : kOps) {
    if (info.involves('i') || info.has(OpTrait::kNoBuiltin)) continue;
    builtins.push_back(ElementwiseBuiltin(info.name, info.op));
  }
  // Aliases come later, so that a suggestion for a misspelt name prefers the language's own.
  for (const OpInfo& info : kOps) {
    if (!info.alias.empty()) builtins.push_back(ElementwiseBuiltin(info.alias, info.op));
  }
  const auto where = [](GraphBuilder& graph, Arguments arguments) {
    return Where(graph, arguments[0], arguments[1], arguments[2]);
  };
  builtins.push_back({"where", {"condition", "a", "b"}, {}, where});
  builtins.push_back({"attention",
                      {"q", "k", "v", "mask", "causal", "scale"},
                      {Value(), Value(Constant(false)), Value()},
                      Attention});
  for (const DType dtype : kAllDTypes) {
    const auto cast = [dtype](GraphBuilder& graph, Arguments arguments) -> absl::StatusOr<Value> {
      HP_ASSIGN_OR_RETURN(const NodeId node, Cast(graph, arguments[0], dtype));
      return Value(TensorValue{.node = node, .is_cast = true});
    };
    builtins.push_back({DTypeName(dtype), {"x"}, {}, cast});
  }
  return builtins;
}

}  // namespace

std::span<const Builtin> AllBuiltins() {
  static const auto* const builtins = new std::vector(MakeBuiltins());
  return *builtins;
}

const Builtin* FindBuiltin(absl::string_view name) {
  static const auto* const by_name = [] {
    auto* map = new absl::flat_hash_map<absl::string_view, const Builtin*>;
    for (const Builtin& builtin : AllBuiltins()) map->emplace(builtin.name, &builtin);
    return map;
  }();
  const auto found = by_name->find(name);
  return found == by_name->end() ? nullptr : found->second;
}

absl::string_view AdviceForFunction(absl::string_view name) {
  for (const auto& [spelling, advice] : kAdvice) {
    if (spelling == name) return advice;
  }
  return "";
}

std::string AdviceForMethod(absl::string_view name) {
  // PyTorch's pow keeps integers exact, and the built-in one does not.
  if (name == "pow") name = "power";
  if (const Builtin* builtin = FindBuiltin(name)) {
    return absl::StrCat("; call the function ", name, "(", absl::StrJoin(builtin->parameters, ", "),
                        ")");
  }
  const absl::string_view advice = AdviceForFunction(name);
  return advice.empty() ? "" : absl::StrCat("; ", advice);
}

absl::StatusOr<std::vector<Value>> BindArguments(std::span<const absl::string_view> parameters,
                                                 std::span<const Value> defaults,
                                                 std::span<const Value> arguments,
                                                 std::span<const absl::string_view> keywords) {
  const auto signature = [&] { return Quote(absl::StrJoin(parameters, ", "), 200); };
  const size_t required = parameters.size() - defaults.size();
  const size_t positional = arguments.size() - keywords.size();
  if (positional > parameters.size()) {
    return Invalid("it takes ", defaults.empty() ? "" : "at most ",
                   Count(parameters.size(), "argument", "arguments"), ", not ", positional);
  }
  absl::InlinedVector<const Value*, 4> given(parameters.size());
  for (size_t i = 0; i < positional; ++i) given[i] = &arguments[i];
  for (size_t i = 0; i < keywords.size(); ++i) {
    const auto index =
        static_cast<size_t>(std::ranges::find(parameters, keywords[i]) - parameters.begin());
    if (index == parameters.size()) {
      return Invalid("no parameter is named ", Quote(keywords[i]), "; it has ", signature());
    }
    if (given[index] != nullptr) return Invalid(Quote(keywords[i]), " is given twice");
    given[index] = &arguments[positional + i];
  }
  std::vector<Value> bound(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (given[i] == nullptr && i < required) {
      return Invalid("the argument ", Quote(parameters[i]), " is missing; it has ", signature());
    }
    bound[i] = given[i] != nullptr ? *given[i] : defaults[i - required];
  }
  return bound;
}

}  // namespace halfpipe::language
