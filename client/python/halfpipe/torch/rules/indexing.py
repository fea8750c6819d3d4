"""Gathers, and the scatters that assignments to parts of a tensor become."""

from typing import Any

from halfpipe.torch import views
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.rules.shapes import as_slice
from halfpipe.torch.sizes import at_most
from halfpipe.torch.terms import (
    ALL,
    Operand,
    Size,
    Term,
    arange,
    binary,
    call,
    cast,
    elementwise,
    promote,
    where,
    widen,
)


@rule("embedding")
def embedding(op: Call, weight: Term, indices: Term) -> Term:
    return index(op, weight, [indices])


def _as_slices(op: Call, x: Term, indices: list[Any]) -> Term | None:
    """`x[arange(m)[:, None], arange(n)]` is a view. transformers builds its masks this way."""
    axes: list[Any] = [views.position_axis(each) for each in indices]
    if None in axes or axes != sorted(set(axes)):
        return None
    entries: list[Any] = [None] * max(each.rank for each in indices)
    for size, axis, each in zip(x.shape, axes, indices, strict=False):
        length = each.shape[axis]
        op.require(at_most(length, size))
        entries[axis] = ALL if length == size else slice(length)
    return views.index(x, entries)


def _is_mask(index: Term | None) -> bool:
    return index is not None and index.dtype in ("bool", "u8")


@rule("index.Tensor _unsafe_index")
def index(op: Call, x: Term, indices: list[Any]) -> Term:
    refuse_if(op.name != "embedding" and any(map(_is_mask, indices)), "an index is a mask")
    entries = [ALL if each is None else each for each in indices]
    return _as_slices(op, x, indices) or views.index(x, entries)


@rule("index_select")
def index_select(op: Call, x: Term, dim: int, index: Term) -> Term:
    refuse_if(x.rank == 0, "its operand is a scalar")
    return views.along(x, dim, views.reshape(index, [op.shape[dim]]))


def _cropped(x: Term, like: Term, skip: int | None = None) -> Term:
    for axis, size in enumerate(like.shape):
        if axis != skip:
            x = views.narrow(x, axis, 0, size)
    return x


@rule("gather")
def gather(op: Call, x: Term, dim: int, index: Term) -> Term:
    refuse_if(x.rank == 0 or index.rank == 0, "an operand is a scalar")
    return call("take_along_axis", _cropped(x, index, dim % x.rank), index, axis=dim)


@rule("take_along_dim")
def take_along_dim(op: Call, x: Term, indices: Term, dim: int | None) -> Term:
    if dim is None:
        return take(op, x, views.flatten(indices, 0))
    return call("take_along_axis", x, indices, axis=dim)


@rule("take")
def take(op: Call, x: Term, index: Term) -> Term:
    return call("take", x, index)


@rule("isin.Tensor_Tensor")
def isin(op: Call, elements: Term, test_elements: Term, invert: bool, **_: object) -> Term:
    return Term("isin", (elements, test_elements), "bool", keywords={"invert": invert})


@rule("bucketize.Tensor")
def bucketize(op: Call, x: Term, boundaries: Term, right: bool, **_: object) -> Term:
    refuse_if(boundaries.rank != 1, "the sorted tensor is not a vector")
    keywords = {"side": "right" if right else "left"}
    return Term("searchsorted", (widen(boundaries), widen(x)), "i64", keywords=keywords)


@rule("searchsorted.Tensor")
def searchsorted(
    op: Call, sorted_sequence: Term, self: Term, right: bool, side: str | None, out_int32: bool
) -> Term:
    return bucketize(op, self, sorted_sequence, right or side == "right")


@rule("slice_scatter")
def slice_scatter(
    op: Call, x: Term, src: Term, dim: int, start: Size, end: Size, step: Size
) -> Term:
    src, part = op.convert(src), as_slice(start, end, step)
    if src.shape == x.shape:
        return src
    if step != 1:
        places = views.along(arange(x.shape[dim]), 0, part, (src.shape[dim],))
        return index_put(op, x, [None] * (dim % x.rank) + [places], src, accumulate=False)
    before = [] if part.start is None else [views.along(x, dim, slice(start))]
    rest = views.along(x, dim, slice(part.start, None))
    beyond = [ALL] * (dim % x.rank) + [slice(src.shape[dim], None)]
    after = [] if part.stop is None else [views.index(rest, beyond)]
    return views.concat([*before, src, *after], dim)


@rule("select_scatter")
def select_scatter(op: Call, x: Term, src: Term, dim: int, index: Size) -> Term:
    size, axis = x.shape[dim], dim % x.rank
    op.require(at_most(-size, index) & at_most(index + 1, size))
    chosen = views.on_axis(binary("==", arange(size), index % size), axis, x.rank)
    return where(chosen, views.index(op.convert(src), [ALL] * axis + [None]), x)


def _scatter(x: Term, places: list[Term], values: Term, accumulate: bool) -> Term:
    dtype = promote(x, values) if x.is_float or accumulate else x.dtype
    ids = tuple(places) if len(places) > 1 else places[0]
    return call("scatter_add" if accumulate else "scatter", cast(x, dtype), ids, values)


@rule("index_put _unsafe_index_put")
def index_put(op: Call, x: Term, indices: list[Any], values: Term, accumulate: bool) -> Term:
    used = [axis for axis, each in enumerate(indices) if each is not None]
    first, given = used[0], [indices[axis] for axis in used]
    values = op.convert(values)
    if any(map(_is_mask, given)):
        mask, after = given[0], x.rank - first - given[0].rank
        same_everywhere = all(n == 1 for n in values.shape[: max(values.rank - after, 0)])
        refuse_if(len(given) > 1 or not same_everywhere, "the values' places depend on a mask")
        values = views.reshape(values, values.shape[max(values.rank - after, 0) :])
        mask = views.index(cast(mask, "bool"), [ALL] * mask.rank + [None] * after)
        return where(mask, x + values if accumulate else values, x)
    refuse_if(used[-1] - first >= len(used), "a slice stands between two index tensors")
    rank = first + max(each.rank for each in given)
    whole = [views.on_axis(arange(x.shape[axis]), axis, rank) for axis in range(first)]
    return _scatter(x, whole + given, values, accumulate)


@rule("scatter.src scatter.value scatter_add")
def scatter(
    op: Call, x: Term, dim: int, index: Term, src: Term | None = None, value: Operand = None
) -> Term:
    refuse_if(x.rank == 0 or index.rank == 0, "an operand is a scalar")
    places = [views.on_axis(arange(n), axis, x.rank) for axis, n in enumerate(index.shape)]
    places[dim] = index
    values = cast(value, op.dtype) if src is None else _cropped(src, index)
    return _scatter(x, places, values, op.name == "scatter_add")


@rule("masked_scatter")
def masked_scatter(op: Call, x: Term, mask: Term, source: Term) -> Term:
    mask = views.broadcast(mask, op.shape)
    places = views.reshape(Term("cumsum", (mask,), "i64"), op.shape) - 1
    return where(mask, call("take", source, elementwise("maximum", places, 0)), x)


@rule("embedding_bag")
def embedding_bag(
    op: Call,
    weight: Term,
    indices: Term,
    offsets: Term,
    mode: int,
    per_sample_weights: Term | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Term:
    refuse_if(mode not in (0, 1), "its mode is neither 'sum' nor 'mean'")
    refuse_if(padding_idx is not None, "it has a padding_idx")
    places = arange(indices.shape[0])
    bags = Term("searchsorted", (offsets, places), "i64", keywords={"side": "right"}) - 1
    rows = views.index(weight, [indices])
    rows = rows * views.on_axis(per_sample_weights, 0, 2) if per_sample_weights else rows
    total = call("scatter_add", views.full(op.shape, 0.0, "f32"), bags, rows)
    if mode == 0:
        return total
    counts = call("scatter_add", views.full((op.shape[0], 1), 0, "i64"), bags, 1)
    return total / elementwise("maximum", counts, 1)
