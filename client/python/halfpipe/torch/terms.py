"""Expressions of Halfpipe's language, as a graph that rules build and the writer prints."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

DTYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "bool",
}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
FLOATS = ("f16", "bf16", "f32")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
ALL = slice(None)
# A mask's -inf does not come out of these.
_CLEARS_MASK = {"@", "linear", "einsum", "conv", "attention", "softmax", "exp", "sigmoid", "tanh"}
_CLEARS_MASK |= {"layer_norm", "normalize", "rms_norm", "nan_if_all_masked"}

# An int, or a SymPy expression of the inputs' sizes.
Size = Any
Shape = tuple[Size, ...]
# A Term, a Python number or a Size.
Operand = Any
Path = tuple[str, ...]


class Unsupported(Exception):
    """An operator, or this use of it, has no exact translation. The message says why."""


class Word(str):
    """An argument that is printed without quotes, such as a type."""


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda x, y: binary(symbol, y, x) if reflected else binary(symbol, x, y)


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """A tensor: an operator or a function, applied to terms, constants, lists and slices.

    `op` is an operator's symbol, a function's name, or one of these:
    "input" (name), "weight" (path), "module" (the path of a prefix of weights' names),
    "index" (tensor, entries), "attribute" (tensor, name) and "item" (tuple, position).
    """

    op: str
    args: tuple[Any, ...]
    # The type in Halfpipe. A float's may differ from PyTorch's; any other is the same.
    dtype: str
    # Known for the result of every ATen operator, but not always for a rule's temporaries.
    shape: Any = None
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The path of the module that first computed it.
    scope: Path = ()
    # Whether -inf may have been put there on purpose, as a mask does.
    masked: bool = False

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __and__, __or__ = _operator("&"), _operator("|")

    def __neg__(self) -> Term:
        return elementwise("neg", self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_leaf(self) -> bool:
        return self.op in ("input", "weight", "module")

    def leaves(self) -> Iterator[Any]:
        return _leaves((self.args, self.keywords))

    def operands(self) -> list[Term]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Term)]

    def outline(self) -> Hashable:
        """Equal for terms that are written alike, whatever their operands are."""

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Term):
                return ...
            return leaf if isinstance(leaf, int | float | str | None) else (str(leaf),)

        return self.op, repr(map_leaves(describe, (self.args, self.keywords)))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


class Graph:
    """Holds each distinct term once, operands first, so `is` tells whether two are the same."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Term] = {}
        self._added: dict[Term, Term] = {}

    def add(self, term: Term, scope: Path) -> Term:
        if term in self._added:
            return self._added[term]
        term.args, term.keywords = map_leaves(
            lambda leaf: self.add(leaf, scope) if isinstance(leaf, Term) else leaf,
            (term.args, term.keywords),
        )
        kept = self._by_key.setdefault((term.outline(), *term.operands()), term)
        if kept is term:
            term.scope = scope
            if term.is_float and term.op not in _CLEARS_MASK:
                term.masked |= term.op == "log" or any(map(_is_masked, term.leaves()))
        elif kept.shape is None:
            kept.shape = term.shape
        self._added[term] = kept
        return kept

    def needed_by(self, results: Iterable[Term]) -> list[Term]:
        needed = set(results)
        for term in reversed(self._by_key.values()):
            if term in needed:
                needed.update(term.operands())
        return [term for term in self._by_key.values() if term in needed]


def _is_masked(leaf: Any) -> bool:
    return leaf.masked if isinstance(leaf, Term) else isinstance(leaf, float) and math.isinf(leaf)


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise Unsupported(f"Halfpipe has no {dtype}")
    return DTYPES[dtype]


def dtype_of(x: Operand) -> str:
    if isinstance(x, Term):
        return x.dtype
    if isinstance(x, bool):
        return "bool"
    return "i64" if isinstance(x, int) or getattr(x, "is_integer", None) is True else "f32"


def promote(*operands: Operand) -> str:
    """The type of an elementwise result, by the table in docs/language.md."""
    tensors = {x.dtype for x in operands if isinstance(x, Term)}
    constants = {dtype_of(x) for x in operands if not isinstance(x, Term)}
    if floats := tensors.intersection(FLOATS):
        return floats.pop() if len(floats) == 1 else "f32"
    if "f32" in constants:
        return "f32"
    if tensors - {"bool"}:
        return "i64" if "i64" in tensors else "i32"
    return "i64" if "i64" in constants else "bool"


def broadcast_shape(*operands: Operand) -> Shape | None:
    shapes = [x.shape for x in operands if isinstance(x, Term)]
    if any(shape is None for shape in shapes):
        return None
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def call(function: str, x: Term, *others: Any, shape: Any = None, **keywords: Any) -> Term:
    """A function whose result has the type of its first argument."""
    return Term(function, (x, *others), x.dtype, shape, keywords)


def elementwise(function: str, *operands: Operand, dtype: str | None = None) -> Term:
    return Term(function, operands, dtype or promote(*operands), broadcast_shape(*operands))


def float_function(function: str, *operands: Operand) -> Term:
    return elementwise(function, *operands, dtype=promote(*operands, 1.0))


def _in_range(*operands: Operand) -> list[Operand]:
    """Widens 16-bit operands that meet a constant such as finfo(float32).min."""
    large = any(isinstance(x, int | float) and 65504 < abs(x) < math.inf for x in operands)
    return [widen(x) if large else x for x in operands]


def binary(symbol: str, x: Operand, y: Operand) -> Term:
    x, y = _in_range(x, y)
    dtype = promote(x, y)
    if symbol in COMPARISONS:
        dtype = "bool"
    elif symbol == "/":
        dtype = promote(x, y, 1.0)
    elif dtype == "bool" and symbol not in ("&", "|", "^"):
        dtype = "i64"
    return elementwise(symbol, x, y, dtype=dtype)


def where(condition: Term, x: Operand, y: Operand) -> Term:
    x, y = _in_range(x, y)
    return elementwise("where", condition, x, y, dtype=promote(x, y))


def cast(x: Operand, dtype: str) -> Term:
    """Also makes a scalar tensor of a constant."""
    if isinstance(x, Term) and x.dtype == dtype:
        return x
    return elementwise(dtype, x, dtype=dtype)


def widen(x: Operand) -> Operand:
    return cast(x, "f32") if isinstance(x, Term) and x.is_float else x


def as_element(value: float, dtype: str) -> float:
    """The constant as a tensor of that type would take it."""
    return float(value) if dtype in FLOATS else bool(value) if dtype == "bool" else int(value)


def constant_value(x: Operand) -> Any:
    """The number that `x` is, or that this scalar tensor holds; otherwise None."""
    if isinstance(x, Term):
        # A cast to another type may change the constant.
        is_literal = x.op == x.dtype == dtype_of(x.args[0])
        x = x.args[0] if is_literal else None
    return x if isinstance(x, int | float) else None


def arange(size: Size) -> Term:
    return Term("arange", (size,), "i64", (size,))
