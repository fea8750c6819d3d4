"""Operators that make a tensor from sizes."""

from halfpipe.torch import terms, views
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import Operand, Size, Term, Word, as_element, cast, dtype_of


@rule("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")
@rule("ones ones_like new_ones")
def constant(op: Call, **_: object) -> Term:
    return full(op, int("ones" in op.name))


@rule("full full_like new_full")
def full(op: Call, fill_value: Operand, **_: object) -> Term:
    if isinstance(fill_value, int | float):
        fill_value = as_element(fill_value, op.dtype)
    return views.full(op.shape, fill_value, op.dtype)


@rule("scalar_tensor")
def scalar_tensor(op: Call, s: Operand) -> Term:
    return full(op, s)


@rule("arange")
def arange(op: Call, end: Operand, start: Operand = 0, step: Operand = 1) -> Term:
    if any(dtype_of(bound) == "f32" for bound in (start, end, step)):
        refuse_if(not op.dtypes[0].is_floating_point, "its bounds are floats and its type is not")
        return cast(terms.arange(op.shape[0]), "f32") * step + start
    bounds = (start, end, step) if step != 1 else (start, end) if start != 0 else (end,)
    return Term("arange", bounds, "i64")


@rule("prims.iota")
def iota(op: Call, length: Size, start: Size, step: Size) -> Term:
    return arange(op, start + length * step, start, step)


@rule("linspace.default")
def linspace(op: Call, start: Operand, end: Operand, steps: Size) -> Term:
    refuse_if(not op.dtypes[0].is_floating_point, "its type is an integer")
    return Term("linspace", (start, end, steps), "f32")


@rule("eye")
def eye(op: Call, **_: object) -> Term:
    return Term("eye", op.shape, op.dtype, keywords={"dtype": Word(op.dtype)})


@rule("tril_indices triu_indices")
def triangle_indices(op: Call, row: Size, col: Size, offset: Size) -> Term:
    """A stable sort puts the places inside the triangle first, in order."""
    places = terms.arange(row * col)
    diagonals = places % col - places // col
    outside = diagonals > offset if op.name == "tril_indices" else diagonals < offset
    order = Term("argsort", (cast(outside, "i32"),), "i64", places.shape)
    inside = views.narrow(order, 0, 0, op.shape[1])
    return Term("stack", ([inside // col, inside % col],), "i64")


@rule("one_hot")
def one_hot(op: Call, x: Term, num_classes: Size) -> Term:
    return Term("one_hot", (x, num_classes), "i64")
