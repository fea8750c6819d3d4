"""Matrix products, norms and softmax."""

import math
import re

import torch
from halfpipe.torch import views
from halfpipe.torch.rules.attention import spelled_out_attention
from halfpipe.torch.rules.helpers import helper
from halfpipe.torch.rules.reductions import reduce
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import Operand, Size, Term, binary, call, float_function, promote
from halfpipe.torch.weights import module_of

_TRAINING = "it is in training mode; call .eval() on the model"

helper("""
def linear(x, p):
    return x @ p.weight.T + p.bias
""")

helper("""
def normalize(x, p, eps):
    return layer_norm(x, p.weight, p.bias, eps)
""")

helper("""
def batch_norm(x, p, eps):
    channels = [-1] + [1] * (x.ndim - 2)
    scale = p.weight * rsqrt(p.running_var + eps)
    return x * reshape(scale, channels) + reshape(p.bias - p.running_mean * scale, channels)
""")

helper("""
# As in PyTorch, a row that is all -inf gives NaN.
def nan_if_all_masked(result, x, axis):
    return where(max(f32(x), axis, keepdims=True) == -inf, nan, result)
""")


def _product(op: Call, x: Term, y: Term) -> Term:
    x, y = op.factors(x, y)
    return Term("@", (x, y), promote(x, y))


@rule("linear")
def linear(op: Call, x: Term, weight: Term, bias: Term | None) -> Term:
    if weight.rank == 2 and bias and (module := module_of(weight=weight, bias=bias)):
        x, _ = op.factors(x, weight)
        return Term("linear", (x, module), promote(x, weight, bias))
    product = _product(op, x, views.transpose(weight, range(weight.rank)[::-1]))
    return product + bias if bias else product


@rule("matmul mm bmm mv dot")
def matmul(
    op: Call,
    x: Term,
    other: Term | None = None,
    mat2: Term | None = None,
    vec: Term | None = None,
    tensor: Term | None = None,
) -> Term:
    y = next(filter(None, (other, mat2, vec, tensor)))
    return spelled_out_attention(op, x, y) or _product(op, x, y)


@rule("addmm")
def addmm(op: Call, x: Term, mat1: Term, mat2: Term, beta: Operand, alpha: Operand) -> Term:
    product = _product(op, mat1, mat2)
    product = product if alpha == 1 else product * alpha
    # With beta=0, PyTorch ignores even a NaN in `x`.
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


@rule("baddbmm")
def baddbmm(op: Call, x: Term, batch1: Term, batch2: Term, beta: Operand, alpha: Operand) -> Term:
    return addmm(op, x, batch1, batch2, beta, alpha)


@rule("einsum")
def einsum(op: Call, equation: str, tensors: list[Term], path: object) -> Term:
    equation = equation.replace(" ", "")
    if "->" not in equation:
        once = sorted(c for c in re.findall("[A-Za-z]", equation) if equation.count(c) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    refuse_if("..." in equation and "..." not in equation.split("->")[1], "it sums over '...'")
    factors = op.factors(*map(op.convert, tensors))
    return Term("einsum", (equation, *factors), promote(*factors))


@rule("softmax _softmax _safe_softmax log_softmax _log_softmax")
def softmax(op: Call, x: Term, dim: int) -> Term:
    refuse_if(x.rank == 0, "its operand is a scalar")
    x, axis = op.convert(x), {} if dim in (-1, x.rank - 1) else {"axis": dim}
    result = Term("log_softmax" if "log" in op.name else "softmax", (x,), x.dtype, x.shape, axis)
    if x.masked and op.name != "_safe_softmax":
        return call("nan_if_all_masked", result, x, dim)
    return result


def _normalize(function: str, x: Term, axes: int, factors: list[Term | None], eps: float) -> Term:
    """Over the last `axes` axes. `factors` are the weight and, for a layer norm, the bias."""
    flat = [
        views.flatten(factor, 0) if factor else default
        for factor, default in zip(factors, (1, 0), strict=False)
    ]
    rows = views.flatten(x, x.rank - axes)
    result = Term(function, (rows, *flat), promote(x, *flat), rows.shape, {"eps": eps})
    return views.reshape(result, x.shape)


@rule("layer_norm native_layer_norm")
def layer_norm(
    op: Call, x: Term, normalized_shape: list[Size], weight: Term, bias: Term, eps: float
) -> Term:
    if len(normalized_shape) == 1 and (module := module_of(weight=weight, bias=bias)):
        return Term("normalize", (x, module), promote(x, weight, bias), keywords={"eps": eps})
    return _normalize("layer_norm", x, len(normalized_shape), [weight, bias], eps)


@rule("rms_norm")
def rms_norm(
    op: Call, x: Term, normalized_shape: list[Size], weight: Term, eps: float | None
) -> Term:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalize("rms_norm", x, len(normalized_shape), [weight], eps)


def _per_channel(x: Term, rank: int, weight: Term | None, bias: Term | None) -> Term:
    x = x * views.on_axis(weight, 1, rank) if weight else x
    return x + views.on_axis(bias, 1, rank) if bias else x


@rule("group_norm")
def group_norm(
    op: Call, x: Term, num_groups: int, weight: Term | None, bias: Term | None, eps: float
) -> Term:
    length = x.shape[1] // num_groups * math.prod(x.shape[2:])
    groups = views.reshape(x, (x.shape[0], num_groups, length))
    normal = views.reshape(_normalize("layer_norm", groups, 1, [None, None], eps), x.shape)
    return _per_channel(normal, x.rank, weight, bias)


@rule("batch_norm instance_norm _native_batch_norm_legit_no_training")
def batch_norm(
    op: Call,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    running_mean: Term,
    running_var: Term,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Term:
    if training or use_input_stats:
        refuse_if(running_mean, _TRAINING)
        if use_input_stats:
            return group_norm(op, x, x.shape[1], weight, bias, eps)
        axes = [axis for axis in range(x.rank) if axis != 1]
        running_mean, running_var = (reduce(name, x, axes, False) for name in ("mean", "var"))
    statistics = {"running_mean": running_mean, "running_var": running_var}
    if module := module_of(weight=weight, bias=bias, **statistics):
        return Term(
            "batch_norm",
            (x, module),
            promote(x, weight, bias, *statistics.values()),
            keywords={"eps": eps},
        )
    scale = float_function("rsqrt", running_var + eps)
    centred = x - views.on_axis(running_mean, 1, x.rank)
    return _per_channel(centred, x.rank, scale * weight if weight else scale, bias)


@rule("_weight_norm")
def weight_norm(op: Call, v: Term, g: Term, dim: int) -> Term:
    # -1 stands for the whole tensor.
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != dim % v.rank]
    squares = binary("*", v, v)
    return v * (
        g * float_function("rsqrt", reduce("sum", squares, axes, True) if axes else squares)
    )
