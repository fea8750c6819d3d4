"""Halfpipe against what the machine allows, and against itself at another size. In process."""

import argparse
import math
from collections.abc import Callable, Iterator

import numpy as np

from bench.measure import HALVES, THREADS, Contender, Row, check_close, normal, race, times
from bench.timer import Timer

rng = np.random.default_rng(0)
Race = Callable[[dict[str, Contender]], dict[str, float]]


def load_product(timer: Timer, m: int, n: int, k: int, dtype: str = "f16") -> Contender:
    x, w = normal(rng, (m, k), dtype), normal(rng, (n, k), dtype)
    got = timer.load("x @ w.T", {"x": x, "w": w}, ["w"])
    check_close("x @ w.T", got, (x.astype(np.float32) @ w.astype(np.float32).T).ravel(), 0.01)
    return timer.contender()


def load_sum(timer: Timer, shape: tuple[int, ...], dtype: str = "f16") -> Contender:
    a, b = normal(rng, shape, dtype), normal(rng, shape, dtype)
    check_close("a + b", timer.load("a + b", {"a": a, "b": b}), (a + b).ravel(), 0)
    return timer.contender()


def load_chain(timer: Timer, statements: int) -> Contender:
    x = normal(rng, (16, 256), "f32")
    lines = [f"x = maximum(x * 0.5 + {i % 7}, x - 1)" for i in range(statements)]
    got = timer.load("\n".join([*lines, "return x"]), {"x": x})
    for i in range(statements):
        x = np.maximum(x * 0.5 + i % 7, x - 1)
    check_close("a long program", got, x.ravel(), 0)
    return timer.contender("compile")


def load_pieces(timer: Timer, pieces: int) -> Contender:
    x = normal(rng, (4, 64), "f32")
    program = f"parts = []\nfor i in range({pieces}):\n    parts += [x * i]\nconcat(parts)"
    want = np.arange(pieces, dtype=np.float32)[:, None] * x.ravel()
    check_close("a long concat", timer.load(program, {"x": x}), want.ravel(), 0)
    return timer.contender("compile")


def share(name: str, seconds: dict[str, float], amount: int, unit: str, goal: float) -> Row:
    rates = ", ".join(f"{who} {amount / each / 1e9:.1f} {unit}" for who, each in seconds.items())
    return Row(name, seconds["limit"] / seconds["Halfpipe"], at_least=goal, unrecorded=rates)


def large_product(name: str, run: Race, dtype: str) -> Row:
    flops = 2 * 2048**3
    with Timer() as timer:
        ours = load_product(timer, 2048, 2048, 2048, dtype)
        seconds = run({"Halfpipe": ours, "limit": timer.contender("fma", flops)})
    return share(name, seconds, flops, "GFLOP/s", 0.9)


def addition(name: str, run: Race, dtype: str) -> Row:
    size = 3 * 2 << 24
    with Timer() as timer:
        ours = load_sum(timer, (1 << 24,), dtype)
        seconds = run({"Halfpipe": ours, "limit": timer.contender("add", size)})
    return share(name, seconds, size, "GB/s", 0.85)


def one_row(name: str, run: Race, dtype: str) -> Row:
    size = 2 * 14336 * 4096
    with Timer() as timer:
        ours = load_product(timer, 1, 14336, 4096, dtype)
        seconds = run({"Halfpipe": ours, "limit": timer.contender("read", size)})
    return share(name, seconds, size, "GB/s", 0.85)


def two_threads(name: str, run: Race) -> Row:
    with Timer(1) as one, Timer(2) as two:
        timers = {"one": one, "two": two}
        seconds = run({n: load_product(timer, 2048, 2048, 2048) for n, timer in timers.items()})
    return Row(name, seconds["one"] / seconds["two"], at_least=1.85, unrecorded=times(seconds))


def tiny_steps(name: str, run: Race, steps: int = 2001) -> Row:
    """A chain of 4 x 4 products, none of which can be fused with the next."""
    x, shift = normal(rng, (1, 4), "f32"), np.roll(np.eye(4, dtype=np.float32), 1, axis=1)
    with Timer() as timer:
        program = f"for i in range({steps}):\n    x = x @ shift\nreturn x"
        got = timer.load(program, {"x": x, "shift": shift})
        check_close("a chain of products", got, np.roll(x, steps).ravel(), 0)
        seconds = run({"Halfpipe": timer.contender()})
    return Row(name, seconds["Halfpipe"] / steps * 1e6, at_most=1)


def tenfold(name: str, run: Race, load: Callable[[Timer, int], Contender], size: int) -> Row:
    with Timer() as small, Timer() as large:
        seconds = run({f"{size:,}:": load(small, size), f"{10 * size:,}:": load(large, 10 * size)})
    short, long = seconds.values()
    return Row(name, long / short, times(seconds), at_most=11)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    def run(contenders: dict[str, Contender]) -> dict[str, float]:
        return race(contenders, math.ceil(8 * options.effort), 0.2)

    shares = {
        "2048 x 2048 x 2048, {}, of the FMA peak": large_product,
        "`a + b`, {}, of the memory bandwidth": addition,
        "1 x 14336 x 4096, {}, of the memory bandwidth": one_row,
    }
    for pattern, measure in shares.items():
        for dtype in HALVES:
            if options.only.search(name := pattern.format(dtype)):
                yield measure(name, run, dtype)
    if options.only.search(name := "One of 2,001 tiny dependent steps, with its hand-over, µs"):
        yield tiny_steps(name, run)
    if options.only.search(name := "Two threads against one") and THREADS > 1:
        yield two_threads(name, run)
    if options.only.search(name := "Ten times the rows, against 1024 x 1024 weights"):
        yield tenfold(name, run, lambda timer, m: load_product(timer, m, 1024, 1024), 1000)
    if options.only.search(name := "Ten times the statements, compiled and run"):
        yield tenfold(name, run, load_chain, 1000)
    if options.only.search(name := "Ten times the pieces of a concat, compiled and run"):
        yield tenfold(name, run, load_pieces, 1000)
