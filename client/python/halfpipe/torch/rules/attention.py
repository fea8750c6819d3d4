"""Attention, with masks kept small and grouped heads not repeated."""

import functools
import operator
from typing import Any

from halfpipe.torch import views
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import ALL, Operand, Size, Term, Word, constant_value, promote


def _conjuncts(mask: Term) -> list[Term]:
    mask = views.compact(mask)
    if mask.op == "&" and len(mask.operands()) == 2:
        return [part for side in mask.args for part in _conjuncts(side)]
    return [] if constant_value(mask) is True else [mask]


def _is_causal(mask: Term, length: Size) -> bool:
    if mask.shape is None or mask.shape[-2:] != (length, length):
        return False
    match mask:
        case Term("<=", (keys, queries)) | Term(">=", (queries, keys)):
            return (views.position_axis(queries), views.position_axis(keys)) == (-2, -1)
        case Term("tril", (ones, 0)):
            return constant_value(views.compact(ones)) is True
    return False


def _before_repeating(x: Term) -> Term:
    """Keys or values as they were before each head was repeated for its group of queries."""
    match x:
        case Term("reshape", (Term("broadcast_to", (Term("index", (heads, entries)), sizes)), _)):
            if entries == (ALL, ALL, None) and heads.shape is not None and len(sizes) == 5:
                batch, groups, copies, *rest = sizes
                merged = x.shape == (batch, groups * copies, *rest)
                if merged and heads.shape == (batch, groups, *rest):
                    return heads
        case Term("repeat", (heads, _)) if x.keywords["axis"] == x.rank - 3:
            return heads
    return x


def _attention(
    op: Call, q: Term, k: Term, v: Term, masks: list[Term], causal: bool, scale: Operand
) -> Term:
    keywords: dict[str, Any] = {}
    length = q.shape[-2]
    if length == k.shape[-2]:
        others = [mask for mask in masks if not _is_causal(mask, length)]
        causal, masks = causal or len(others) < len(masks), others
    elif causal:
        # PyTorch aligns the first query with the first key, and Halfpipe the last with the last.
        triangle = Term("tri", (length, k.shape[-2]), "bool", keywords={"dtype": Word("bool")})
        refuse_if(any(mask.is_float for mask in masks), "it has is_causal and a float mask")
        causal, masks = False, [*masks, triangle]
    if masks:
        join = operator.add if masks[0].is_float else operator.and_
        keywords["mask"] = functools.reduce(join, masks)
    if causal:
        keywords["causal"] = True
    depth = q.shape[-1]
    is_default = isinstance(depth, int) and isinstance(scale, float)
    if scale is not None and not (is_default and abs(scale * depth**0.5 - 1) < 1e-12):
        keywords["scale"] = scale
    fewer_k, fewer_v = _before_repeating(k), _before_repeating(v)
    if fewer_k.shape[:-1] == fewer_v.shape[:-1]:
        k, v = fewer_k, fewer_v
    factors = op.factors(q, k, v)
    if q.rank == 2:
        result = Term("attention", (*(views.index(x, [None]) for x in factors),), promote(*factors))
        result.keywords = keywords
        return views.index(result, [0])
    return Term("attention", tuple(factors), promote(*factors), keywords=keywords)


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    op: Call,
    query: Term,
    key: Term,
    value: Term,
    attn_mask: Term | None,
    dropout_p: float,
    is_causal: bool,
    scale: Operand,
    enable_gqa: bool,
) -> Term:
    refuse_if(dropout_p > 0, "it has dropout; call .eval() on the model")
    refuse_if(not query.rank == key.rank == value.rank, "its operands differ in rank")
    refuse_if(query.shape[:-2] != op.shape[:-2], "its queries are broadcast")
    refuse_if(key.shape[-3:-2] != value.shape[-3:-2], "its keys and values differ in heads")
    masks = _conjuncts(attn_mask) if attn_mask else []
    return _attention(op, query, key, value, masks, is_causal, scale)


def _split_scores(scores: Operand) -> tuple[Term, float, list[Term]] | None:
    """Reads `scores` as a product, times a constant, plus some biases."""
    match scores:
        case Term("@"):
            return scores, 1.0, []
        case Term("*" | "/" as symbol, (Term("@") as product, int() | float() as factor)) if factor:
            return product, factor if symbol == "*" else 1 / factor, []
        case Term("+", (Term() as inner, Term() as bias)) if bias.is_float:
            if parts := _split_scores(inner):
                return parts[0], parts[1], [*parts[2], bias]
    return None


def spelled_out_attention(op: Call, weights: Term, v: Term) -> Term | None:
    """`softmax(q @ k.mT * scale + bias) @ v` as one call, which holds no matrix of scores."""
    if weights.op != "softmax" or weights.keywords or not (parts := _split_scores(weights.args[0])):
        return None
    product, scale, biases = parts
    q, keys = product.args
    leading = op.shape[:-2]
    if not leading or product.shape != weights.shape:
        return None
    if any(x.shape is None or x.shape[:-2] != leading for x in (q, keys, v)):
        return None
    return _attention(op, q, views.swap(keys, -2, -1), v, biases, False, float(scale))
