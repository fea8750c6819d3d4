#include "kernels/compiler/library/advice.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/compiler/library/builtins.h"

namespace halfpipe::language {
namespace {

struct Advice {
  absl::string_view names;  // separated by spaces
  absl::string_view text;
};

constexpr absl::string_view kWidestFloat = "the widest float type is f32";

constexpr auto kFunctionAdvice = std::to_array<Advice>({
    {"nonzero argwhere flatnonzero masked_select extract compress",
     "its size would depend on data; where(mask, a, b) keeps the shape, and topk(mask, k)[1] has "
     "the first k positions that are True, if there are as many"},
    {"unique",
     "its size would depend on data; sort(x) puts equal values side by side, and "
     "scatter_add(zeros(n, dtype=i64), x, 1) counts integers below n"},
    {"bincount",
     "its size would depend on data; write scatter_add(zeros(n, dtype=i64), x, 1) for n bins"},
    {"unsqueeze", "write expand_dims(x, axis)"},
    {"view", "write reshape(x, shape)"},
    {"permute permute_dims", "write transpose(x, axes)"},
    {"expand", "write broadcast_to(x, shape)"},
    {"cat", "write concat([a, b])"},
    {"chunk", "for n equal parts, write split(x, n, axis)"},
    {"unbind", "write list(moveaxis(x, axis, 0))"},
    {"clamp", "write clip(x, low, high)"},
    {"gather", "write take_along_axis(x, indices, axis)"},
    {"index_select", "write take(x, ids, axis)"},
    {"embedding", "write table[ids]"},
    {"index_add index_add_", "write scatter_add(x, ids, rows)"},
    {"index_copy index_copy_", "write scatter(x, ids, rows)"},
    {"put", "write scatter(ravel(x), ids, values).reshape(x.shape)"},
    {"masked_fill masked_fill_", "write where(mask, value, x)"},
    {"repeat_interleave", "write repeat(x, n, axis)"},
    {"argpartition partition",
     "topk(x, k, largest=False) has the k least values and their positions"},
    {"mm bmm", "write a @ b"},
    {"linear", "write x @ w.T + b"},
    {"scaled_dot_product_attention",
     "write attention(q, k, v, mask, causal, scale); with causal the last query sees every key, "
     "unlike PyTorch's"},
    {"conv1d conv2d", "write conv(x, w, stride, padding, dilation, groups), and add any bias"},
    {"max_pool1d max_pool2d",
     "write max_pool(x, size, stride, padding), with a pair for size in 2-D"},
    {"avg_pool1d avg_pool2d",
     "write avg_pool(x, size, stride, padding), with a pair for size in 2-D"},
    {"rand random random_sample", "write uniform(shape, seed)"},
    {"randn standard_normal", "write normal(shape, seed)"},
    {"tensor as_tensor", "write array(x)"},
    {"empty", "write zeros(shape)"},
    {"empty_like", "write zeros_like(x)"},
    {"around", "write round(x, decimals)"},
    {"true_divide", "write a / b"},
    {"bitwise_and", "write a & b"},
    {"bitwise_or", "write a | b"},
    {"bitwise_xor", "write a ^ b"},
    {"expit", "write sigmoid(x)"},
    {"numel", "write x.size"},
    {"dim", "write x.ndim"},
    {"to type", "write x.astype(dtype)"},
    {"half", "write f16(x)"},
    {"long", "write i64(x)"},
    {"contiguous clone detach cpu cuda numpy", "leave it out, since it would change nothing"},
    {"float64 double f64", kWidestFloat},
    {"print", "to see a value, make it an output, as in 'return a, b'"},
});

// These come first for a method, since the function of that name means something else.
constexpr auto kMethodAdvice = std::to_array<Advice>({
    {"sort", "tensors never change, so write x = sort(x)"},
    {"size", "write x.shape, or x.shape[axis]"},
    {"pow", "write a ** b"},
    {"int", "write i32(x)"},
    {"float", "write f32(x)"},
    {"split", "for n equal parts, write split(x, n, axis)"},
    {"scatter scatter_ scatter_add scatter_add_",
     "along the first axis, write scatter(x, ids, rows) or scatter_add(x, ids, rows)"},
});

constexpr auto kRandomAdvice = std::to_array<Advice>({
    {"uniform", "write uniform(shape, seed), which is from 0 to 1"},
    {"normal", "write normal(shape, seed), which is standard"},
    {"permutation", "write argsort(uniform([n], seed))"},
});

constexpr auto kLinalgAdvice = std::to_array<Advice>({
    {"norm", "write np.linalg.norm(x, ord, axis)"},
    {"vector_norm", "write norm(x, ord, axis), or for all axes norm(ravel(x), ord)"},
    {"matmul", "write a @ b"},
    {"trace", "write trace(x, 0, -2, -1)"},
    {"diagonal", "write diagonal(x, 0, -2, -1)"},
});

// The functions of `math` that differ from NumPy's.
constexpr auto kMathAdvice = std::to_array<Advice>({
    {"ceil", "write int(ceil(x))"},
    {"floor", "write int(floor(x))"},
    {"trunc", "write int(x)"},
    {"pow", "write pow(a, b)"},
    {"remainder isclose", "NumPy's function of that name is built in, but means something else"},
});

// These functions have another meaning, or other arguments, in PyTorch.
constexpr absl::string_view kOtherInPyTorch =
    "max min sort split transpose flatten repeat var std pow pad normal median equal range round "
    "scatter scatter_add take layer_norm rms_norm norm size meshgrid sign";

// The text is our name for the parameter. It is suggested only for a function that has it.
constexpr auto kRenamedKeywords = std::to_array<Advice>({
    {"dim dims", "axis"},
    {"dims", "axes"},
    {"dims", "reps"},
    {"keepdim", "keepdims"},
    {"kernel_size", "size"},
    {"attn_mask", "mask"},
    {"diagonal", "k"},
});

constexpr auto kKeywordAdvice = std::to_array<Advice>({
    {"start_dim", "to keep the first axis, write x.reshape(len(x), -1)"},
    {"unbiased", "write ddof=1 for True, and ddof=0 for False"},
    {"descending reverse", "topk(x, x.shape[-1]) has the values and positions in descending order"},
    {"out", "tensors never change, so assign the result"},
    {"device requires_grad", "leave it out"},
    {"dtype", "cast the operands, as in f32(x)"},
});

bool IsAmong(absl::string_view name, absl::string_view names) {
  return absl::c_any_of(absl::StrSplit(names, ' '),
                        [&](absl::string_view each) { return each == name; });
}

std::string LookUp(std::span<const Advice> table, absl::string_view name) {
  const auto found =
      std::ranges::find_if(table, [&](const Advice& row) { return IsAmong(name, row.names); });
  return found == table.end() ? "" : absl::StrCat("; ", found->text);
}

// Points to the function of this name, or to what replaces it.
std::string AdviceToCall(absl::string_view name) {
  const Builtin* builtin = FindBuiltin(name);
  if (builtin == nullptr) return AdviceForFunction(name);
  return absl::StrCat("; write np.", name, "(", SignatureOf(builtin->parameters), ")",
                      IsAmong(name, kOtherInPyTorch) ? ", and mind that it is not PyTorch's" : "");
}

// `module` is the last part of its name. A function in any other, such as np.subtract.outer, only
// shares its name with ours.
std::string AdviceInModule(absl::string_view module, absl::string_view name) {
  const auto first_of = [](const std::string& a, const std::string& b) {
    return a.empty() ? b : a;
  };
  if (module == "add" && name == "at") return "; write scatter_add(x, ids, rows)";
  if (module == "linalg") return LookUp(kLinalgAdvice, name);
  if (module == "math") return first_of(LookUp(kMathAdvice, name), AdviceToCall(name));
  if (IsAmong(module, "random rng")) {
    return first_of(first_of(LookUp(kRandomAdvice, name), AdviceForFunction(name)),
                    "; random numbers come from uniform(shape, seed)");
  }
  if (module == "special" && IsAmong(name, "softmax log_softmax")) {
    return absl::StrCat("; write ", name, "(x, axis), where SciPy's default axis is None");
  }
  if (!IsAmong(module, "torch F functional special jnp")) return "";
  return AdviceToCall(name == "pow" ? "power" : name);
}

}  // namespace

std::string AdviceForFunction(absl::string_view name) { return LookUp(kFunctionAdvice, name); }

std::string AdviceForMethod(absl::string_view name) {
  const std::string advice = LookUp(kMethodAdvice, name);
  return advice.empty() ? AdviceToCall(name) : advice;
}

std::string AdviceForModule(absl::string_view module, absl::string_view name) {
  const absl::string_view root = module.substr(0, module.find('.'));
  if (!IsAmong(root, "np numpy torch F nn math scipy special linalg jnp jax random rng")) return "";
  return absl::StrCat("the language has no ", module, ".", name,
                      AdviceInModule(module.substr(module.rfind('.') + 1), name));
}

std::string AdviceForKeyword(absl::string_view function,
                             std::span<const absl::string_view> parameters,
                             absl::string_view keyword) {
  if (function == "conv" && keyword == "bias") return "; add it, as in y + b[:, None, None]";
  if (function == "gelu" && keyword == "approximate") return "; for tanh, write gelu_tanh(x)";
  if (function == "attention" && keyword == "is_causal") {
    return "; write causal=, with which the last query sees every key, unlike PyTorch's";
  }
  for (const auto& [names, parameter] : kRenamedKeywords) {
    if (IsAmong(keyword, names) && absl::c_linear_search(parameters, parameter)) {
      return absl::StrCat("; write ", parameter, "=");
    }
  }
  return LookUp(kKeywordAdvice, keyword);
}

std::string AdviceForName(absl::string_view name) {
  const absl::string_view last = name.substr(name.rfind('.') + 1);
  if (IsAmong(last, "float64 double f64")) return absl::StrCat("; ", kWidestFloat);
  if (!IsAmong(name.substr(0, name.find('.')), "torch math jnp") || last == name) return "";
  const std::string spelling = absl::StrCat("np.", last);
  return FindNamedValue(spelling) ? absl::StrCat("; write ", spelling) : "";
}

}  // namespace halfpipe::language
