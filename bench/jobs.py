"""Jobs that the library makes possible: an image model, byte weights, k-means and changing rows."""

import argparse
import functools
import math
from collections.abc import Iterator

import numpy as np

from bench import resnet
from bench.libraries import to_torch, torch
from bench.measure import (
    MIB,
    ROOT,
    Row,
    against_fastest,
    check_close,
    normal,
    race,
    require,
    timed,
    times,
)
from bench.peers import Workload, compare
from bench.server import Server
from bench.timer import Timer

STEP = (ROOT / "examples/kmeans.hp").read_text()
POINTS, FEATURES, CENTRES = 1_000_000, 128, 256


def pictures(batch: int) -> Workload:
    pixels = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3), np.uint8)
    images = resnet.normalized(pixels)
    peers = {"PyTorch": resnet.in_pytorch(images), "ONNX Runtime": resnet.in_onnxruntime(images)}
    (logits,) = peers["ONNX Runtime"]()
    check_close("ResNet-18 in ONNX Runtime", logits, peers["PyTorch"]().numpy(), 1e-4)
    return Workload(resnet.PROGRAM, {"pixels": pixels}, peers, resnet.server_flags(), 1e-4)


def byte_weights(name: str, rounds: int, n: int = 14336, k: int = 4096) -> Row:
    rng = np.random.default_rng(0)
    x, scales = normal(rng, (1, k), "f16"), normal(rng, n, "f16", 0.01)
    w8 = rng.integers(-128, 128, (n, k), np.int8)
    want = (x.astype(np.float32) @ w8.astype(np.float32).T * scales).ravel()
    with Timer() as halves, Timer() as bytes_:
        for timer, w in (halves, w8.astype(np.float16)), (bytes_, w8):
            tensors = {"x": x, "w": w, "scales": scales}
            check_close(name, timer.load("(x @ f16(w).T) * scales", tensors, ["w"]), want, 0.01)
        seconds = race({"f16": halves.contender(), "i8": bytes_.contender()}, rounds, 0.2)
    return Row(name, seconds["f16"] / seconds["i8"], times(seconds), at_least=1.7)


def step_in_torch(points: torch.Tensor, centres: torch.Tensor, block: int) -> torch.Tensor:
    """Takes `block` points at a time, so that their distances can stay in cache."""
    lengths, sums = (centres * centres).sum(1), torch.zeros_like(centres)
    distances = torch.empty(block, len(centres))
    nearest = torch.empty(len(points), dtype=torch.int64)
    for part, chosen in zip(points.split(block), nearest.split(block), strict=True):
        scores = torch.addmm(lengths, part, centres.T, alpha=-2, out=distances[: len(part)])
        # min() gives the same indices as argmin(), in half the time.
        torch.min(scores, dim=1, out=(torch.empty(len(part)), chosen))
    sums.scatter_add_(0, nearest[:, None].expand_as(points), points)
    sizes = torch.bincount(nearest, minlength=len(centres))[:, None]
    return torch.where(sizes > 0, sums / sizes, centres)


def k_means(name: str, rounds: int) -> Iterator[Row]:
    """The points are f16 for Halfpipe. PyTorch gets them as f32, its fastest type on a CPU."""
    rng = np.random.default_rng(0)
    points = normal(rng, (POINTS, FEATURES), "f16")
    centres = points[:CENTRES].astype(np.float32)
    step = functools.partial(step_in_torch, to_torch(points).float(), to_torch(centres))
    blocks = {"PyTorch": POINTS, "PyTorch in blocks": 4096}
    peers = {peer: timed(functools.partial(step, block)) for peer, block in blocks.items()}
    store = {"moved": "moved", "nearest": "nearest"}
    with Server() as server:
        server.client.put("points", points)
        server.client.put("centres", centres)
        seconds = server.race(STEP, store, peers, rounds, 0.1)
        check_close(name, server.client.get("moved"), step(4096).numpy())
        peak = server.client.explain(STEP).peak_memory_bytes
    row = against_fastest(name, seconds, 2)
    row.unrecorded = times({peer: seconds[peer] for peer in peers})
    yield row
    yield Row("Its peak memory with the results, MiB", peak / MIB, at_most=100)


def changing_rows(name: str, function: str, rounds: int) -> Row:
    rng = np.random.default_rng(0)
    ones = np.ones((100, 384), np.float16)
    heights = {"small": 3000, "large": 300_000}
    with Server() as server:
        contenders, ids = {}, {}
        for table, height in heights.items():
            server.client.put(table, np.zeros((height, 384), np.float16))
            ids[table] = np.sort(rng.choice(height, 100, replace=False))
            program, inputs = f"{function}({table}, ids, rows)", {"ids": ids[table], "rows": ones}
            call = functools.partial(server.client.run, program, inputs, store={"result": table})
            contenders[table] = timed(call)
        seconds = race(contenders, rounds, 0.1)
        for table in heights:
            changed = np.flatnonzero(server.client.run(f"min({table}, axis=1)")["result"])
            require(np.array_equal(changed, ids[table]), f"{name}: wrong result")
    return Row(name, seconds["small"] / seconds["large"], times(seconds), at_least=0.7)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    rounds = math.ceil(6 * options.effort)
    for batch in (1, 16):
        if options.only.search(name := f"ResNet-18, batch {batch}"):
            yield compare(name, 1, pictures(batch), rounds)
    if options.only.search(name := "1 x 14336 x 4096: f16 weights, over i8"):
        yield byte_weights(name, rounds)
    if options.only.search(name := "One k-means step, 1,000,000 x 128 with 256 centres"):
        yield from k_means(name, rounds)
    for function in ("scatter", "scatter_add"):
        name = f"Storing a `{function}` of 100 rows of 384 f16: into 3,000 rows, over into 300,000"
        if options.only.search(name):
            yield changing_rows(name, function, rounds)
