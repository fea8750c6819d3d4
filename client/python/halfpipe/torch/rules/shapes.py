"""Operators that move elements to places that follow from sizes alone."""

import itertools
import sys

from halfpipe.torch import views
from halfpipe.torch.rules.idioms import recognize
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.sizes import differs
from halfpipe.torch.terms import ALL, Operand, Size, Term, arange, call, promote, widen


@rule("view.default reshape _unsafe_view view_copy.default flatten.using_ints unflatten.int")
@rule("view_as reshape_as ravel")
def reshape(op: Call, x: Term, **_: object) -> Term:
    return recognize(views.reshape(x, op.shape))


@rule("expand expand_as expand_copy broadcast_to")
def expand(op: Call, x: Term, **_: object) -> Term:
    return views.broadcast(x, op.shape)


@rule("broadcast_tensors")
def broadcast_tensors(op: Call, tensors: list[Term]) -> list[Term]:
    return [views.broadcast(x, op.shape) for x in tensors]


@rule("unsqueeze unsqueeze_copy")
def unsqueeze(op: Call, x: Term, dim: int) -> Term:
    return views.index(x, [ALL] * (dim % (x.rank + 1)) + [None])


@rule("squeeze squeeze_copy")
def squeeze(op: Call, x: Term, dim: int | list[int] | None = None) -> Term:
    if x.rank == 0:
        return x
    axes = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes:
        if x.shape[axis] != 1:
            op.require(differs(x.shape[axis], 1))  # Or the result would have another rank.
    dropped = {axis % x.rank for axis in axes if x.shape[axis] == 1}
    return views.index(x, [0 if axis in dropped else ALL for axis in range(x.rank)])


@rule("permute permute_copy")
def permute(op: Call, x: Term, dims: list[int]) -> Term:
    return recognize(views.transpose(x, dims))


@rule("transpose.int transpose_copy swapdims t t_copy mT")
def transpose(op: Call, x: Term, dim0: int = -2, dim1: int = -1) -> Term:
    return recognize(views.swap(x, dim0, dim1)) if x.rank > 1 else x


@rule("swapaxes")
def swapaxes(op: Call, x: Term, axis0: int, axis1: int) -> Term:
    return transpose(op, x, axis0, axis1)


@rule("numpy_T")
def reverse_axes(op: Call, x: Term) -> Term:
    return views.transpose(x, range(x.rank)[::-1])


@rule("movedim moveaxis")
def movedim(op: Call, x: Term, source: int | list[int], destination: int | list[int]) -> Term:
    return call("moveaxis", x, source, destination)


def as_slice(start: Size, end: Size, step: Size) -> slice:
    end = None if end == sys.maxsize else end
    return slice(None if start == 0 else start, end, None if step == 1 else step)


@rule("slice.Tensor slice_copy")
def slice_(op: Call, x: Term, dim: int, start: Size, end: Size, step: Size) -> Term:
    if op.shape == x.shape and start in (0, None) and step == 1:
        return x
    return views.along(x, dim, as_slice(start, end, step))


@rule("select.int select_copy")
def select(op: Call, x: Term, dim: int, index: Size) -> Term:
    return views.along(x, dim, index)


@rule("narrow.default")
def narrow(op: Call, x: Term, dim: int, start: Size, length: Size) -> Term:
    return views.narrow(x, dim, start if start == 0 else start % x.shape[dim], length)


@rule("split split_with_sizes split_with_sizes_copy unsafe_split chunk unsafe_chunk")
def split(op: Call, x: Term, dim: int, **_: object) -> list[Term]:
    lengths = [shape[dim] for shape in op.shapes]
    starts = itertools.accumulate(lengths, initial=0)
    return [views.narrow(x, dim, start, n) for n, start in zip(lengths, starts, strict=False)]


@rule("unbind.int")
def unbind(op: Call, x: Term, dim: int) -> list[Term]:
    return [views.along(x, dim, i) for i in range(len(op.shapes))]


@rule("cat concat concatenate")
def cat(op: Call, tensors: list[Term], dim: int) -> Term:
    # PyTorch skips an empty vector, whatever the rank of the others.
    parts = [op.convert(x) for x in tensors if x.shape != (0,) and x.shape[dim] != 0]
    return views.concat(parts, dim) if parts else views.full(op.shape, 0, op.dtype)


@rule("stack")
def stack(op: Call, tensors: list[Term], dim: int) -> Term:
    parts = [op.convert(x) for x in tensors]
    dtype = promote(*parts) if parts[0].is_float else op.dtype
    return Term("stack", (parts,), dtype, keywords={"axis": dim})


@rule("repeat")
def repeat(op: Call, x: Term, repeats: list[Size]) -> Term:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    if all(1 in pair for pair in zip(sizes, repeats, strict=True)):
        return views.broadcast(x, op.shape)
    return call("tile", x, repeats)


@rule("repeat_interleave.self_int")
def repeat_interleave(op: Call, x: Term, repeats: Size, dim: int | None) -> Term:
    return call("repeat", x, repeats, axis=dim if dim is None else dim % x.rank)


@rule("flip")
def flip(op: Call, x: Term, dims: list[int]) -> Term:
    return call("flip", x, dims) if dims and x.rank else x


@rule("roll")
def roll(op: Call, x: Term, shifts: list[Size], dims: list[int]) -> Term:
    return call("roll", x, shifts, dims or None)


@rule("tril triu")
def triangle(op: Call, x: Term, diagonal: Size) -> Term:
    return Term(op.name, (x, diagonal), promote(x))


@rule("diagonal.default")
def diagonal(op: Call, x: Term, offset: int, dim1: int, dim2: int) -> Term:
    return call("diagonal", x, offset, dim1, dim2)


@rule("unfold")
def unfold(op: Call, x: Term, dimension: int, size: Size, step: Size) -> Term:
    refuse_if(x.rank == 0, "its operand is a scalar")
    axis = dimension % x.rank
    starts = views.on_axis(arange(op.shape[axis]), 0, 2) * step
    order = [i for i in range(x.rank + 1) if i != axis + 1] + [axis + 1]
    return views.transpose(views.along(x, axis, starts + arange(size)), order)


@rule("pad constant_pad_nd")
def pad(op: Call, x: Term, pad: list[Size], value: Operand, mode: str = "constant") -> Term:
    widths = []
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        # A width that follows from sizes and turns out negative is refused by Halfpipe's `pad`.
        cuts = [-n if isinstance(n, int) and n < 0 else 0 for n in (before, after)]
        if any(cuts):
            refuse_if(mode != "constant", f"negative padding in mode '{mode}'")
            x = views.narrow(x, -axis, cuts[0], x.shape[-axis] - sum(cuts))
        widths.append((before + cuts[0], after + cuts[1]))
    if mode != "constant":
        modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
        return views.pad(x, widths[::-1], mode=modes[mode])
    if not value:
        return views.pad(x, widths[::-1])
    return views.pad(widen(x), widths[::-1], constant_values=value)


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
@rule("replication_pad1d replication_pad2d replication_pad3d")
def pad_from_inside(op: Call, x: Term, padding: list[Size]) -> Term:
    return pad(op, x, padding, None, "reflect" if "reflection" in op.name else "replicate")
