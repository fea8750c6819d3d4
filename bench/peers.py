"""Halfpipe beside the libraries that a user would call instead.

The peers run in this process. Halfpipe is timed by the client's clock, over resident inputs and
stored outputs, less the time of an empty call.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx.helper import make_node

from bench.libraries import Call, jax, to_torch, torch, with_jax, with_onnxruntime
from bench.measure import (
    HALVES,
    Row,
    against_fastest,
    check_close,
    normal,
    race,
    require,
    timed,
    times,
)
from bench.minilm import PROGRAM, random_minilm
from bench.server import Server, request

F = torch.nn.functional
rng = np.random.default_rng(0)


@dataclasses.dataclass
class Workload:
    program: str  # with one output
    tensors: dict[str, np.ndarray]
    peers: dict[str, Call]  # the first one's result also checks Halfpipe's
    flags: tuple[str, ...] = ()
    tolerance: float = 0.02


def linear(m: int, n: int, k: int, dtype: str) -> Workload:
    x, w, b = normal(rng, (m, k), dtype), normal(rng, (n, k), dtype, k**-0.5), normal(rng, n, dtype)
    tx, tw, tb = map(to_torch, (x, w, b))
    wide_w, wide_b = tw.float(), tb.float()
    nodes = [make_node("Gemm", ["x", "w", "b"], ["t"], transB=1), make_node("Gelu", ["t"], ["y"])]
    peers = {
        "PyTorch f32": lambda: F.gelu(F.linear(tx.float(), wide_w, wide_b)).to(tx.dtype),
        "PyTorch": lambda: F.gelu(F.linear(tx, tw, tb)),
        "JAX": with_jax(lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False), x, w.T, b),
        "ONNX Runtime": with_onnxruntime(nodes, {"x": x}, {"w": w, "b": b}),
    }
    return Workload("y = gelu(x @ w.T + b)", {"x": x, "w": w, "b": b}, peers)


def elementwise(expression: str, dtype: str) -> Workload:
    tensors = {name: normal(rng, 1 << 24, dtype) for name in "abc"}
    function = f"lambda a, b, c: {expression}"
    in_torch = eval(function, {"silu": F.silu, "gelu": F.gelu})
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
    in_jax = eval(function, {"silu": jax.nn.silu, "gelu": exact_gelu})
    peers: dict[str, Call] = {
        "PyTorch": functools.partial(in_torch, *map(to_torch, tensors.values())),
        "JAX": with_jax(in_jax, *tensors.values()),
    }
    # PyTorch rounds after every operation.
    return Workload(f"y = {expression}", tensors, peers, tolerance=0.04)


def search(queries: int) -> Workload:
    q, corpus = normal(rng, (queries, 384), "f16"), normal(rng, (500_000, 384), "f16")
    tq, tc = to_torch(q), to_torch(corpus)
    wide = tc.float()
    peers = {
        "PyTorch f32": lambda: F.linear(tq.float(), wide).topk(10).values,
        "PyTorch": lambda: F.linear(tq, tc).topk(10),
    }
    program = "s, ids = topk(f32(q @ corpus.T), 10); return s"
    return Workload(program, {"q": q, "corpus": corpus}, peers, tolerance=1e-4)


def minilm(batch: int, length: int, folder: str) -> Workload:
    embed, flags = random_minilm(folder)
    ids = rng.integers(0, 30_000, (batch, length))
    tensors = {"ids": ids, "mask": np.ones_like(ids)}
    return Workload(PROGRAM, tensors, {"PyTorch f32": lambda: embed(ids)}, flags)


def compare(name: str, goal: float, workload: Workload, rounds: int) -> Row:
    with Server(*workload.flags) as server:
        for tensor, array in workload.tensors.items():
            server.put(tensor, array)
        ((output, got),) = server.run(workload.program).items()
        want = next(iter(workload.peers.values()))().float().numpy()
        check_close(name, got, want, workload.tolerance)
        ours = {
            "empty": request("f16(1)"),
            "Halfpipe": request(workload.program, store={output: "y"}),
        }
        calls = workload.peers | {n: functools.partial(server.stub.Run, r) for n, r in ours.items()}
        seconds = race(
            {n: timed(call) for n, call in calls.items()}, rounds, 0.1, (*workload.peers,)
        )
    seconds["Halfpipe"] -= seconds.pop("empty")
    return against_fastest(name, seconds, goal)


def coalescing(name: str, rounds: int, callers: int = 16) -> Row:
    calls = [request("x @ w.T", {"x": normal(rng, (1, 4096), "f16")}) for _ in range(callers * 4)]
    with Server() as server, concurrent.futures.ThreadPoolExecutor(callers) as pool:
        server.put("w", normal(rng, (14336, 4096), "f16"))

        def answers(each: Callable[..., Any]) -> list[bytes]:
            return [reply.outputs["result"].data for reply in each(server.stub.Run, calls)]

        require(answers(map) == answers(pool.map), f"{name}: company changed a result")
        ways = {"at once": lambda: answers(pool.map), "in turn": lambda: answers(map)}
        seconds = race({way: timed(call) for way, call in ways.items()}, rounds, 0.3)
    each = {way: total / len(calls) for way, total in seconds.items()}
    speedup, call_times = each["in turn"] / each["at once"], f"a call: {times(each)}"
    return Row(name, speedup, "Halfpipe against itself", at_least=2, unrecorded=call_times)


def workloads(folder: str) -> Iterator[tuple[str, float, Callable[[], Workload]]]:
    partial = functools.partial
    sizes = {(2048, 2048, 2048): 1.05, (512, 1536, 384): 1, (16, 4096, 4096): 1.1}
    for (m, n, k), goal in (sizes | {(1, 14336, 4096): 1.4}).items():
        for dtype in HALVES:
            yield f"Linear {m} x {n} x {k}, {dtype}", goal, partial(linear, m, n, k, dtype)
    for expression, goal in {"a + b": 0.95, "silu(a) * b + c": 2.5, "gelu(a)": 3}.items():
        for dtype in HALVES:
            yield f"`{expression}`, {dtype}", goal, partial(elementwise, expression, dtype)
    yield "Search, 1 query", 1.4, partial(search, 1)
    yield "Search, 32 queries", 1.5, partial(search, 32)
    yield "MiniLM, 1 x 32 tokens", 1.5, partial(minilm, 1, 32, folder)
    yield "MiniLM, 8 x 128 tokens", 1.2, partial(minilm, 8, 128, folder)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    rounds = math.ceil(6 * options.effort)
    with tempfile.TemporaryDirectory() as folder:
        for name, goal, make in workloads(folder):
            if options.only.search(name):
                yield compare(name, goal, make(), rounds)
    if options.only.search(name := "16 callers, against the same calls in turn"):
        yield coalescing(name, rounds)
