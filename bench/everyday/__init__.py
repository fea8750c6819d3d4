"""Ordinary one-line programs beside PyTorch, to find the cliffs. They are timed as in peers.py."""

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from statistics import geometric_mean

import ml_dtypes
import numpy as np

from bench.everyday.case import Case, Input
from bench.everyday.cases import FAMILIES
from bench.libraries import Call, to_torch, torch
from bench.measure import (
    DTYPES,
    FLOATS,
    HALVES,
    Row,
    against_fastest,
    check_close,
    dtype_name,
    normal,
    require,
    timed,
)
from bench.server import Server

LEAST, MEAN = 0.8, 1.6
# A shorter time is lost in the noise of a call.
SHORTEST = 20e-6


def make(rng: np.random.Generator, spec: Input) -> np.ndarray:
    if spec.dtype in FLOATS:
        array = normal(rng, spec.shape, spec.dtype, spec.scale)
    else:
        array = rng.integers(0, spec.below, spec.shape).astype(DTYPES[spec.dtype])
    return np.sort(array) if spec.ascending else array


def in_torch(expression: str, tensors: dict[str, torch.Tensor]) -> Call:
    scope = {"torch": torch, "F": torch.nn.functional, **tensors}
    return functools.partial(eval, compile(expression, "case", "eval"), scope)


def check(case: Case, got: np.ndarray, answer: torch.Tensor) -> None:
    """`got` is flat. Floats must be close, and all else equal."""
    require(got.size == answer.numel(), f"{case.name}: {got.size} elements, not {answer.numel()}")
    is_float = dtype_name(got) in FLOATS
    require(is_float == answer.is_floating_point(), f"{case.name}: the type is {got.dtype}")
    if case.is_random:
        moments = [np.mean(got.astype(np.float64) ** power) for power in (1, 2, 3, 4)]
        is_normal = np.allclose(moments, [0, 1, 0, 3], atol=50 / math.sqrt(got.size))
        return require(is_normal, f"{case.name}: the moments are {moments}")
    if not is_float:
        wrong = np.mean(got != answer.numpy().ravel())
        return require(wrong <= case.may_differ, f"{case.name}: wrong result")
    is_single = {dtype_name(got), *(spec.dtype for spec in case.inputs.values())}.isdisjoint(HALVES)
    step = float(ml_dtypes.finfo(got.dtype).smallest_subnormal)
    with np.errstate(over="ignore"):
        want = answer.float().numpy().ravel().astype(got.dtype).astype(np.float64)
    got, finite = got.astype(np.float64), np.isfinite(want)
    same = np.array_equal(got[~finite], want[~finite], equal_nan=True)
    require(same, f"{case.name}: wrong infinity or NaN")
    got, want = got[finite], want[finite]
    # Subnormals may differ by their last place, and are scaled so that they can be squared.
    got = np.where(np.abs(got - want) <= step, want, got)
    scale = np.abs(want).max(initial=step)
    check_close(case.name, got / scale, want / scale, 1e-3 if is_single else 0.02)


def compare(name: str, case: Case, rounds: int) -> Row:
    rng = np.random.default_rng(0)
    arrays = {tensor: make(rng, spec) for tensor, spec in case.inputs.items()}
    native = {tensor: to_torch(array) for tensor, array in arrays.items()}
    wide = {tensor: x.float() if x.is_floating_point() else x for tensor, x in native.items()}
    peers = {"PyTorch": in_torch(case.in_torch, native)}
    if any(spec.dtype in HALVES for spec in case.inputs.values()):
        peers["PyTorch f32"] = in_torch(case.in_torch, wide)
    if case.in_numpy:
        code = compile(case.in_numpy, "case", "eval")
        peers["NumPy"] = functools.partial(eval, code, {"np": np, "rng": rng, **arrays})
    contenders = {peer: timed(call) for peer, call in peers.items()}
    with Server() as server:
        for tensor, array in arrays.items():
            server.client.put(tensor, array)
        store = {output: f"out.{output}" for output in server.client.explain(case.program).outputs}
        seconds = server.race(case.program, store, contenders, rounds, 0.08)
        answer = in_torch(case.answer, wide)()
        answers = [answer] if isinstance(answer, torch.Tensor) else answer
        for stored, want in zip(store.values(), answers, strict=True):
            check(case, server.client.get(stored).ravel(), want)
    return against_fastest(name, {who: max(s, SHORTEST) for who, s in seconds.items()}, LEAST)


def mean_of(name: str, results: list[Row], goal: float | None = None) -> Row:
    ratios = [row.figure for row in results]
    detail = f"Of {len(ratios)}, from {min(ratios):.2f} to {max(ratios):.2f}"
    return Row(name, geometric_mean(ratios), detail, at_least=goal)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    by_family: dict[str, list[Row]] = {}
    for family, cases in FAMILIES.items():
        for case in cases:
            if options.only.search(name := f"{family}: `{case.name}`"):
                row = compare(name, case, math.ceil(3 * options.effort))
                by_family.setdefault(family, []).append(row)
                yield dataclasses.replace(row, recorded=False)
    ranked = sorted(itertools.chain(*by_family.values()), key=lambda row: row.figure)
    if not ranked:
        return
    yield mean_of("Geometric mean", ranked, MEAN)
    slower = f"{sum(row.figure < 1 for row in ranked)} are under 1"
    yield Row(f"Programs under {LEAST}", sum(not row.met for row in ranked), slower, at_most=0)
    yield from (mean_of(family, results) for family, results in by_family.items())
    yield from ranked[:5]
