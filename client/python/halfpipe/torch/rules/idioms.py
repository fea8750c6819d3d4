"""Recognizes functions that a model spells out in smaller operators."""

import math

from halfpipe.torch.rules.helpers import helper
from halfpipe.torch.terms import Operand, Term, call, promote

helper("""
def split_heads(x, count):
    batch, length, width = x.shape
    return transpose(reshape(x, [batch, length, count, width // count]), [0, 2, 1, 3])
""")

helper("""
def merge_heads(x):
    batch, count, length, width = x.shape
    return reshape(transpose(x, [0, 2, 1, 3]), [batch, length, count * width])
""")


def _is_close(value: Operand, wanted: float) -> bool:
    return isinstance(value, float) and math.isclose(value, wanted, rel_tol=1e-7)


def _is_square(square: Term, x: Term) -> bool:
    return (square.op, square.args) in (("**", (x, 2)), ("*", (x, x)), ("square", (x,)))


def _rms_norm(term: Term) -> Term | None:
    match term:
        case (
            Term("*", (Term() as x, Term("rsqrt", (Term("+", (Term("mean") as mean, eps)),))))
            | Term("*", (Term("rsqrt", (Term("+", (Term("mean") as mean, eps)),)), Term() as x))
            | Term("/", (Term() as x, Term("sqrt", (Term("+", (Term("mean") as mean, eps)),))))
        ):
            of_rows = mean.keywords == {"axis": -1, "keepdims": True}
            if of_rows and isinstance(eps, float) and _is_square(mean.args[0], x):
                return Term("rms_norm", (x, 1), x.dtype, term.shape, {"eps": eps})
        case Term("*", (Term("rms_norm", (x, 1)) as norm, Term() as weight)) | Term(
            "*", (Term() as weight, Term("rms_norm", (x, 1)) as norm)
        ):
            if norm.shape and weight.shape == norm.shape[-1:]:
                return Term("rms_norm", (x, weight), promote(x, weight), term.shape, norm.keywords)
    return None


def _gelu_tanh(term: Term) -> Term | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), as GPT-2 and T5 write it."""
    match term:
        case Term("*", (Term("*", (x, 0.5)), Term("+", (Term("tanh", (inner,)), 1)))):
            match inner:
                case Term("*", (Term("+", (same, Term("*", (Term("**", cube), 0.044715)))), scale)):
                    if same is x and cube == (x, 3) and _is_close(scale, math.sqrt(2 / math.pi)):
                        return Term("gelu_tanh", (x,), x.dtype, term.shape)
    return None


def _heads(term: Term) -> Term | None:
    match term:
        case Term(
            "transpose", (Term("reshape", (x, [batch, length, int() as n, _])), [0, 2, 1, 3])
        ):
            if n and x.shape and x.shape[:-1] == (batch, length):
                return call("split_heads", x, n, shape=term.shape)
        case Term("reshape", (Term("transpose", (x, [0, 2, 1, 3])) as moved, [batch, length, _])):
            if moved.shape and moved.shape[:2] == (batch, length):
                return call("merge_heads", x, shape=term.shape)
    return None


def recognize(term: Term) -> Term:
    return _rms_norm(term) or _gelu_tanh(term) or _heads(term) or term
