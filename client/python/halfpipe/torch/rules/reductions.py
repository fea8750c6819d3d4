"""Reductions, scans and sorts."""

import math
from typing import Any

from halfpipe.torch import views
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import (
    Operand,
    Size,
    Term,
    binary,
    call,
    cast,
    elementwise,
    float_function,
    promote,
)

Axes = int | list[int] | None


def reduce(
    function: str, x: Term, dim: Axes, keepdim: bool, dtype: str | None = None, **keywords: Any
) -> Term:
    """An empty list of axes means all of them, as it does in PyTorch."""
    axes = [dim] if isinstance(dim, int) else list(dim or [])
    options: dict[str, Any] = {}
    if axes and x.rank:
        axes = [-1 if axis == x.rank - 1 else axis for axis in axes]
        options["axis"] = axes[0] if len(axes) == 1 else axes
    if keepdim:
        options["keepdims"] = True
    return Term(function, (x,), dtype or promote(x), keywords=options | keywords)


@rule("sum mean prod logsumexp")
def total(op: Call, x: Term, dim: Axes = None, keepdim: bool = False) -> Term:
    x = x if op.dtype == "i64" and not x.is_float else op.convert(x)
    return reduce(op.name, x, dim, keepdim, x.dtype if x.is_float else "i64")


@rule("any all")
def logical(op: Call, x: Term, dim: Axes = None, keepdim: bool = False) -> Term:
    x = cast(x, "bool")
    return x if dim == [] else reduce(op.name, x, dim, keepdim)


@rule("amax amin max.default min.default")
def extreme(op: Call, x: Term, dim: Axes = None, keepdim: bool = False) -> Term:
    return reduce(op.name[-3:], x, dim, keepdim)


@rule("argmax argmin")
def position(op: Call, x: Term, dim: int | None, keepdim: bool) -> Term:
    return reduce(f"arg{op.name[-3:]}", x, dim, keepdim, "i64")


@rule("max.dim min.dim")
def extreme_and_position(op: Call, x: Term, dim: int, keepdim: bool) -> list[Term]:
    return [extreme(op, x, dim, keepdim), position(op, x, dim, keepdim)]


@rule("var std var_mean std_mean")
def spread(
    op: Call,
    x: Term,
    dim: Axes = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: Operand = None,
) -> Term | list[Term]:
    ddof = int(unbiased) if correction is None else correction
    result = reduce(op.name[:3], x, dim, keepdim, ddof=ddof)
    return [result, reduce("mean", x, dim, keepdim)] if op.name.endswith("mean") else result


@rule("linalg_vector_norm")
def vector_norm(op: Call, x: Term, ord: float, dim: Axes, keepdim: bool) -> Term:
    if ord == 2:
        return float_function("sqrt", reduce("sum", x * x, dim, keepdim))
    if ord == 0:
        return reduce("sum", binary("!=", x, 0), dim, keepdim, "i64")
    size = elementwise("abs", x)
    if ord == 1 or math.isinf(ord):
        return reduce("sum" if ord == 1 else "max" if ord > 0 else "min", size, dim, keepdim)
    return binary("**", reduce("sum", binary("**", size, ord), dim, keepdim), 1 / ord)


@rule("norm")
def norm(op: Call, x: Term, p: float | None, dim: Axes = None, keepdim: bool = False) -> Term:
    return vector_norm(op, x, 2 if p is None else p, dim, keepdim)


@rule("cdist")
def cdist(op: Call, x1: Term, x2: Term, p: float, compute_mode: object) -> Term:
    rows = views.reshape(x1, (*x1.shape[:-1], 1, x1.shape[-1]))
    columns = views.reshape(x2, (*x2.shape[:-2], 1, *x2.shape[-2:]))
    return vector_norm(op, rows - columns, p, -1, False)


@rule("cumsum cumprod")
def scan(op: Call, x: Term, dim: int) -> Term:
    x = op.convert(x)
    return reduce(op.name, x, dim, False, x.dtype if x.is_float else "i64") if x.rank else x


@rule("sort")
def sort(op: Call, x: Term, dim: int, descending: bool) -> list[Term]:
    refuse_if(x.rank == 0, "its operand is a scalar")
    return topk(op, x, x.shape[dim], dim, descending)


@rule("argsort")
def argsort(op: Call, x: Term, dim: int, descending: bool) -> Term:
    return sort(op, x, dim, descending)[1]


@rule("topk")
def topk(op: Call, x: Term, k: Size, dim: int, largest: bool) -> list[Term]:
    refuse_if(x.rank == 0, "its operand is a scalar")
    if largest:
        pair = call("topk", x, k, axis=dim)
        return [Term("item", (pair, i), dtype) for i, dtype in enumerate((promote(x), "i64"))]
    # Halfpipe's `topk` would put NaN first among the smallest, and PyTorch puts it last.
    both = (("sort", promote(x)), ("argsort", "i64"))
    return [
        views.narrow(Term(name, (x,), dtype, x.shape, {"axis": dim}), dim, 0, k)
        for name, dtype in both
    ]
