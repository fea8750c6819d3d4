"""Terms that only rearrange a tensor. A chain of them is merged into one where it can be."""

import math
from collections.abc import Sequence
from typing import Any

from halfpipe.torch.terms import ALL, Operand, Shape, Size, Term, call, cast, promote

VIEWS = ("reshape", "transpose", "index", "attribute", "broadcast_to", "split_heads", "merge_heads")


def compact(x: Operand) -> Operand:
    """`x` without its last broadcast, for a reader that broadcasts by itself."""
    return x.args[0] if isinstance(x, Term) and x.op == "broadcast_to" else x


def broadcast(x: Term, shape: Shape) -> Term:
    if x.shape == tuple(shape):
        return x
    return call("broadcast_to", compact(x), list(shape), shape=tuple(shape))


def full(shape: Shape, value: Operand, dtype: str) -> Term:
    return broadcast(cast(value, dtype), shape)


def reshape(x: Term, shape: Sequence[Size]) -> Term:
    shape = tuple(shape)
    if x.op == "reshape" and x.shape != shape:
        x = x.args[0]
    if x.shape == shape:
        return x
    return call("reshape", x, list(shape), shape=shape)


def flatten(x: Term, start: int) -> Term:
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:])))


def transpose(x: Term, axes: Sequence[int]) -> Term:
    order = [axis % len(axes) for axis in axes]
    shape = x.shape and tuple(x.shape[axis] for axis in order)
    natural = sorted(order)
    last_two_swapped = natural[:-2] + natural[:-3:-1]
    if x.op in ("transpose", "attribute"):
        inner = x.args[1] if x.op == "transpose" else last_two_swapped
        x, order = x.args[0], [inner[axis] for axis in order]
    if order == natural:
        return x
    if order == last_two_swapped:
        return call("attribute", x, "T" if len(order) == 2 else "mT", shape=shape)
    return call("transpose", x, order, shape=shape)


def swap(x: Term, first: int, second: int) -> Term:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def _merge(inner: Sequence[Any], outer: Sequence[Any]) -> list[Any] | None:
    """The entries of `x[inner][outer]` as one index, if no axis is cut by both."""
    if any(isinstance(entry, Term) or entry is ... for entry in (*inner, *outer)):
        return None
    merged, remaining = [], list(outer)
    for entry in inner:
        if not isinstance(entry, slice | None):
            merged.append(entry)
            continue
        while remaining and remaining[0] is None:
            merged.append(remaining.pop(0))
        applied = remaining.pop(0) if remaining else ALL
        if applied == ALL or entry == ALL:
            merged.append(entry if applied == ALL else applied)
        elif entry is not None or applied != 0:
            return None
    return merged + remaining


def index(x: Term, entries: Sequence[Any], shape: Shape | None = None) -> Term:
    """`x[entries]`, by NumPy's rules."""
    if x.op == "index" and (merged := _merge(x.args[1], entries)) is not None:
        x, entries = x.args[0], merged
    entries = list(entries)
    while entries and entries[-1] == ALL:
        entries.pop()
    return call("index", x, tuple(entries), shape=shape) if entries else x


def along(x: Term, axis: int, entry: Any, shape: Shape | None = None) -> Term:
    return index(x, [ALL] * (axis % x.rank) + [entry], shape)


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


def narrow(x: Term, axis: int, start: Size, length: Size) -> Term:
    if x.shape[axis] == length:
        return x
    part = slice(None if start == 0 else start, start + length)
    return along(x, axis, part, resized(x.shape, axis, length))


def on_axis(vector: Term, axis: int, rank: int) -> Term:
    """Makes a vector broadcast along `axis` of a tensor of that rank."""
    after = rank - 1 - axis % rank
    return index(vector, [ALL] + [None] * after, vector.shape and vector.shape + (1,) * after)


def concat(parts: Sequence[Term], axis: int, shape: Shape | None = None) -> Term:
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else promote(*parts)
    return Term("concat", (list(parts),), dtype, shape, {"axis": axis})


def pad(x: Term, widths: Sequence[tuple[Size, Size]], **options: Any) -> Term:
    """`widths` are those of the last axes."""
    if all(pair == (0, 0) for pair in widths):
        return x
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
    return call("pad", x, widths, shape=shape, **options)


def position_axis(x: Operand) -> int | None:
    """If `x` is `arange(n)` laid along one axis, that axis, counted from the end."""
    match x:
        case Term("arange", (_,), "i64"):
            return -1
        case Term("index", (Term("arange", (_,), "i64"), entries)):
            if all(entry is None or entry == ALL for entry in entries):
                return entries.index(ALL) - len(entries) if ALL in entries else -1
    return None
