"""Sizes, which are integers or SymPy expressions of the inputs' dynamic sizes."""

from typing import Any

import sympy
import torch
from halfpipe.torch.terms import Shape, Size
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(value: Any) -> Any:
    """A Python number if `value` is constant, and otherwise a SymPy expression."""
    if isinstance(value, SYMBOLIC):
        value = value.node.expr
    if isinstance(value, sympy.Number):
        return int(value) if value.is_Integer else float(value)
    return bool(value) if value is sympy.true or value is sympy.false else value


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(plain, tensor.shape))


def symbols_in(value: Any) -> set[sympy.Symbol]:
    """Of a tensor's shape, a number, or a nest of them."""
    sizes = (
        size
        for leaf in pytree.tree_leaves(value)
        for size in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])
    )
    return {symbol for size in sizes for symbol in getattr(plain(size), "free_symbols", ())}


def differs(a: Size, b: Size) -> Any:
    return sympy.Ne(a, b)


def at_most(a: Size, b: Size) -> Any:
    return sympy.Le(a, b)


def larger(a: Size, b: Size) -> Size:
    return plain(functions.Max(a, b))


def ratio(a: Size, b: Size) -> Any:
    return plain(functions.IntTrueDiv(a, b))
