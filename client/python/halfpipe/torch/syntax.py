"""Prints one expression, with no more parentheses than it needs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from halfpipe.torch.names import is_index
from halfpipe.torch.terms import COMPARISONS, Term, Unsupported, Word

_LEVELS = ("or",), ("and",), COMPARISONS, "|", "^", "&", ("+", "-"), ("*", "/", "//", "%", "@")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
_UNARY, _POWER, _ATOM = range(len(_LEVELS), len(_LEVELS) + 3)

_SIZE_OPERATORS = {"FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
_SIZE_OPERATORS |= {"IntTrueDiv": "/", "FloatTrueDiv": "/", "And": "and", "Or": "or"}
_SIZE_OPERATORS |= {"FloatPow": "**", "PowByNatural": "**", "Pow": "**"}
# Each is applied innermost first.
_SIZE_FUNCTIONS = {"ToFloat": "float", "TruncToInt": "int", "TruncToFloat": "trunc", "Abs": "abs"}
_SIZE_FUNCTIONS |= {"FloorToInt": "floor int", "floor": "floor int", "RoundToInt": "rint int"}
_SIZE_FUNCTIONS |= {"CeilToInt": "ceil int", "ceiling": "ceil int", "Identity": ""}


class Code(NamedTuple):
    text: str
    precedence: int = _ATOM

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def infix(symbol: str, a: Code, b: Code) -> Code:
    if symbol == "**":
        return Code(f"{a.at_least(_ATOM)} ** {b.at_least(_UNARY)}", _POWER)
    level = _PRECEDENCE[symbol]
    # Comparisons do not chain, and `a * b @ w` would look like `a * (b @ w)`.
    left = a.at_least(level + (symbol in (*COMPARISONS, "@")))
    return Code(f"{left} {symbol} {b.at_least(level + 1)}", level)


def _prefixed(symbol: str, x: Code) -> Code:
    return Code(symbol + x.at_least(_POWER), _UNARY)


def _called(function: str, *arguments: Code) -> Code:
    return Code(f"{function}({', '.join(each.text for each in arguments)})")


def dotted(start: str, parts: Sequence[str]) -> str:
    """A part in brackets, such as "[i]", is written as it is."""
    return start + "".join(
        f"[{part}]" if is_index(part) else part if part[0] == "[" else f".{part}" for part in parts
    )


def number(value: float) -> Code:
    is_negative = math.copysign(1, value) < 0 and not math.isnan(value)
    return Code(repr(value), _UNARY if is_negative else _ATOM)


def formula(size: Any, part: Callable[[Any], Code]) -> Code:
    """A SymPy expression or condition. `part` prints its operands."""
    kind = type(size).__name__
    if isinstance(size, sympy.Number):
        return number(int(size) if size.is_Integer else float(size))
    if size is sympy.true or size is sympy.false:
        return Code(str(size))
    if isinstance(size, sympy.Rel):
        return infix(size.rel_op, part(size.lhs), part(size.rhs))
    if kind == "Not":
        return Code(f"(not {part(size.args[0]).text})")
    if kind in ("Add", "Mul") and not size.has(sympy.Float):
        numerator, denominator = size.as_numer_denom()
        if denominator != 1:
            return infix("//", part(numerator), part(denominator))
    if kind == "Add":
        first, *rest = sorted(size.as_ordered_terms(), key=lambda x: x.could_extract_minus_sign())
        code = part(first)
        for x in rest:
            sign = -1 if x.could_extract_minus_sign() else 1
            code = infix("+" if sign > 0 else "-", code, part(sign * x))
        return code
    if kind == "Mul":
        if size.could_extract_minus_sign():
            return _prefixed("-", part(-size))
        return functools.reduce(functools.partial(infix, "*"), map(part, size.args))
    operands = map(part, size.args)
    if kind in _SIZE_OPERATORS:
        return functools.reduce(functools.partial(infix, _SIZE_OPERATORS[kind]), operands)
    if kind in ("Max", "Min"):
        return functools.reduce(functools.partial(_called, kind.lower()), operands)
    if kind in _SIZE_FUNCTIONS or kind.startswith("OpaqueUnaryFn_"):
        functions = _SIZE_FUNCTIONS.get(kind, kind.removeprefix("OpaqueUnaryFn_")).split()
        return functools.reduce(lambda x, name: _called(name, x), functions, next(operands))
    raise Unsupported(f"the size {size} uses {kind}, which has no translation")


def expression(term: Term, lookup: Callable[[Any], Code]) -> Code:
    """`lookup` prints the operands that are terms or symbolic sizes."""

    def show(value: Any) -> Code:
        if isinstance(value, Term | sympy.Basic):
            return lookup(value)
        if isinstance(value, slice):
            bounds = [value.start, value.stop] + [value.step] * (value.step is not None)
            return Code(":".join("" if n is None else show(n).text for n in bounds))
        if isinstance(value, list | tuple):
            items = ", ".join(show(item).text for item in value)
            return Code(f"[{items}]" if isinstance(value, list) else f"({items})")
        if isinstance(value, int | float):
            return number(value)
        return Code(value if isinstance(value, Word) else repr(value))

    match term.op, term.args:
        case "index", (x, entries):
            return Code(f"{show(x).at_least(_ATOM)}[{', '.join(show(e).text for e in entries)}]")
        case "item", (x, position):
            return Code(f"{show(x).text}[{position}]")
        case "attribute", (x, name):
            return Code(f"{show(x).at_least(_ATOM)}.{name}")
        case "neg" | "~", (x,):
            return _prefixed("-" if term.op == "neg" else "~", show(x))
        case symbol, (a, b) if symbol in _PRECEDENCE or symbol == "**":
            return infix(symbol, show(a), show(b))
    keywords = [Code(f"{name}={show(value).text}") for name, value in term.keywords.items()]
    return _called(term.op, *map(show, term.args), *keywords)
