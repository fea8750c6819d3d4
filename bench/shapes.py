"""Products of seeded random shapes, timed in process, to find the cliffs."""

import argparse
import dataclasses
import math
import random
import sys
from collections.abc import Iterator
from statistics import geometric_mean

import numpy as np
from onnx.helper import make_node

from bench.libraries import Call, to_torch, with_jax, with_onnxruntime
from bench.measure import HALVES, Row, against_fastest, check_close, normal, race, timed
from bench.timer import Timer

# The ranges of batch, rows, columns and depth. Sizes are spread evenly in their logarithm.
KINDS = {
    "odd": ((1, 1), (33, 1500), (33, 1500), (33, 1500)),
    "thin": ((1, 1), (1, 32), (128, 16384), (128, 8192)),
    "tall": ((1, 1), (1000, 100_000), (1, 64), (16, 1024)),
    "small K": ((1, 1), (64, 4096), (64, 4096), (1, 32)),
    "batched": ((2, 256), (1, 256), (4, 256), (4, 256)),
}
# Below this, a peer's time would be mostly Python's.
MIN_FLOPS, MAX_FLOPS, MAX_ELEMENTS = 4e6, 2e9, 2e7
GOAL = 0.8


@dataclasses.dataclass
class Product:
    kind: str
    x: tuple[int, ...]
    w: tuple[int, ...]
    transposed: bool
    resident: bool
    dtype: str

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.x)} @ {list(self.w)}{'.mT' * self.transposed}"
        return f"{self.kind}, {'resident' if self.resident else 'new'} `{text}`"


def draw(seed: int, index: int) -> Product:
    rng = random.Random(f"{seed} {index}")
    kind, ranges = list(KINDS.items())[index % len(KINDS)]
    while True:
        b, m, n, k = (round(low * (high / low) ** rng.random()) for low, high in ranges)
        elements = b * (m * k + k * n + m * n)
        if MIN_FLOPS <= 2 * b * m * n * k <= MAX_FLOPS and elements <= MAX_ELEMENTS:
            break
    batch = (b,) if b > 1 else ()
    transposed, resident = rng.random() < 0.5, rng.random() < 0.5
    w = (*batch, n, k) if transposed else (*batch, k, n)
    return Product(kind, (*batch, m, k), w, transposed, resident, rng.choice(HALVES))


def peers(product: Product, x: np.ndarray, w: np.ndarray) -> dict[str, Call]:
    """A peer may widen, transpose or pack resident weights beforehand."""
    tx, tw = to_torch(x), to_torch(w)
    tw = tw.mT if product.transposed else tw
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    if product.resident:
        wide, right = tw.float(), np.ascontiguousarray(w.mT if product.transposed else w)
        return {
            "PyTorch f32": lambda: (tx.float() @ wide).to(tx.dtype),
            "PyTorch": lambda: tx @ tw,
            "JAX": with_jax(lambda x, w: x @ w, x, right),
            "ONNX Runtime": with_onnxruntime(nodes, {"x": x}, {"w": right}),
        }
    if product.transposed:
        order = [*range(w.ndim - 2), w.ndim - 1, w.ndim - 2]
        nodes = [
            make_node("Transpose", ["w"], ["t"], perm=order),
            make_node("MatMul", ["x", "t"], ["y"]),
        ]
    return {
        "PyTorch f32": lambda: (tx.float() @ tw.float()).to(tx.dtype),
        "PyTorch": lambda: tx @ tw,
        "JAX": with_jax(lambda x, w: x @ (w.mT if product.transposed else w), x, w),
        "ONNX Runtime": with_onnxruntime(nodes, {"x": x, "w": w}, {}),
    }


def compare(timer: Timer, name: str, product: Product, effort: float) -> Row:
    rng = np.random.default_rng(0)
    x, w = normal(rng, product.x, product.dtype), normal(rng, product.w, product.dtype)
    program = "x @ w.mT" if product.transposed else "x @ w"
    got = timer.load(program, {"x": x, "w": w}, ["w"] * product.resident)
    calls = peers(product, x, w)
    check_close(name, got, calls["PyTorch f32"]().float().numpy().ravel(), tolerance=0.01)
    contenders = {"Halfpipe": timer.contender()} | {peer: timed(c) for peer, c in calls.items()}
    return against_fastest(name, race(contenders, math.ceil(3 * effort), 0.015, (*calls,)), GOAL)


def means(results: dict[str, Row], products: dict[str, Product]) -> Row:
    by_kind: dict[str, list[float]] = {}
    for name, row in results.items():
        by_kind.setdefault(products[name].kind, []).append(row.figure)
    detail = ", ".join(f"{kind} {geometric_mean(ratios):.2f}" for kind, ratios in by_kind.items())
    mean = geometric_mean(row.figure for row in results.values())
    return Row(f"Geometric mean of {len(results)}", mean, detail, at_least=1.1)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    drawn = (draw(options.seed, index) for index in range(200))
    products = {f"#{index} {product}": product for index, product in enumerate(drawn)}
    results = {}
    with Timer() as timer:
        for name in filter(options.only.search, products):
            row = results[name] = compare(timer, name, products[name], options.effort)
            if options.verbose:
                print(f"{row.figure:6.2f} {name}: {row.detail}", file=sys.stderr)
        if not results:
            return
        yield means(results, products)
        # The lowest of many noisy ratios is mostly noise, so these get a longer race.
        for rank, name in enumerate(sorted(results, key=lambda name: results[name].figure)):
            if rank < 10 or not results[name].met:
                results[name] = compare(timer, name, products[name], 3 * options.effort)
    ranked = sorted(results.values(), key=lambda row: row.figure)
    slower = f"{sum(row.figure < 1 for row in ranked)} are under 1"
    yield Row(f"Shapes under {GOAL}", sum(not row.met for row in ranked), slower, at_most=0)
    yield from ranked[: 25 if options.verbose else 5]
