"""Halfpipe beside the libraries that a user would call instead.

The peers run in this process. Halfpipe is timed by the client's clock, over resident inputs and
stored outputs, less the time of an empty call.
"""

import argparse
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator

import numpy as np
from onnx.helper import make_node

from bench import minilm
from bench.libraries import Call, jax, to_torch, torch, with_jax, with_onnxruntime
from bench.measure import (
    HALVES,
    MIB,
    Row,
    against_fastest,
    check_close,
    duration,
    normal,
    race,
    require,
    timed,
)
from bench.server import Server
from bench.timer import Timer

F = torch.nn.functional
rng = np.random.default_rng(0)


@dataclasses.dataclass
class Workload:
    program: str  # with one output
    tensors: dict[str, np.ndarray]
    peers: dict[str, Call]  # the first one's result also checks Halfpipe's
    flags: tuple[str, ...] = ()
    tolerance: float = 0.02
    moved_bytes: int = 0  # if the memory's speed may limit the goal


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
    arrays = 1 + len(set(re.findall(r"\b[abc]\b", expression)))
    moved_bytes = arrays * tensors["a"].nbytes
    # PyTorch rounds after every operation.
    return Workload(f"y = {expression}", tensors, peers, tolerance=0.04, moved_bytes=moved_bytes)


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


def attention() -> Workload:
    tensors = {name: normal(rng, (1, 2, 4096, 64), "f16") for name in "qkv"}
    halves = [to_torch(array) for array in tensors.values()]
    wide = [tensor.float() for tensor in halves]
    peers = {
        "PyTorch f32": lambda: F.scaled_dot_product_attention(*wide, is_causal=True),
        "PyTorch": lambda: F.scaled_dot_product_attention(*halves, is_causal=True),
    }
    return Workload("y = attention(q, k, v, causal=True)", tensors, peers)


def sentences(batch: int, length: int) -> Workload:
    import transformers  # takes seconds

    transformers.logging.disable_progress_bar()
    model = transformers.BertModel.from_pretrained(minilm.folder(), dtype=torch.float32)
    inputs = minilm.random_inputs(rng, batch, length)
    ids = torch.from_numpy(inputs["ids"])
    peers = {
        "PyTorch f32": lambda: F.normalize(model(ids).last_hidden_state.sum(1)),
        "ONNX Runtime": lambda: minilm.in_onnxruntime(**inputs),
    }
    peers["ONNX Runtime"]()  # loads the model
    return Workload(minilm.PROGRAM, inputs, peers, minilm.server_flags())


def compare(name: str, goal: float, workload: Workload, rounds: int) -> Row:
    with Server(*workload.flags) as server:
        for tensor, array in workload.tensors.items():
            server.client.put(tensor, array)
        ((output, got),) = server.client.run(workload.program).items()
        want = next(iter(workload.peers.values()))().float().numpy()
        check_close(name, got, want, workload.tolerance)
        peers = {peer: timed(call) for peer, call in workload.peers.items()}
        seconds = server.race(workload.program, {output: "y"}, peers, rounds, 0.1)
        stored = server.client.get("y")
        require(stored.tobytes() == got.tobytes(), f"{name}: a timed call gave other bits")
    row = against_fastest(name, seconds, goal)
    if not row.met and workload.moved_bytes:
        lower_to_memory_speed(row, seconds["Halfpipe"], workload.moved_bytes, rounds)
    return row


def lower_to_memory_speed(row: Row, seconds: float, moved_bytes: int, rounds: int) -> None:
    """No goal asks for more than 0.85 of the memory's speed."""
    size = 96 * MIB
    with Timer() as timer:
        (adding,) = race({"add": timer.contender("add", size)}, rounds, 0.1).values()
    limit = adding * moved_bytes / size
    reachable = round(0.85 * row.figure * seconds / limit, 2)
    if row.at_least is not None and reachable < row.at_least:
        row.at_least = reachable
        row.detail += f"; the goal is set by the memory, which takes {duration(limit)}"


def workloads() -> Iterator[tuple[str, float, Callable[[], Workload]]]:
    partial = functools.partial
    sizes = {(2048, 2048, 2048): 1, (512, 1536, 384): 1.05, (16, 4096, 4096): 1.1}
    for (m, n, k), goal in (sizes | {(1, 14336, 4096): 1.4}).items():
        for dtype in HALVES:
            yield f"Linear {m} x {n} x {k}, {dtype}", goal, partial(linear, m, n, k, dtype)
    for expression, goal in {"a + b": 1, "silu(a) * b + c": 3, "gelu(a)": 3}.items():
        for dtype in HALVES:
            yield f"`{expression}`, {dtype}", goal, partial(elementwise, expression, dtype)
    yield "Search, 1 query", 1.4, partial(search, 1)
    yield "Search, 32 queries", 2.8, partial(search, 32)
    yield "Causal attention, 2 heads of 4096 x 64", 1.1, attention
    yield "MiniLM, 1 x 32 tokens", 1.25, partial(sentences, 1, 32)
    yield "MiniLM, 8 x 128 tokens", 1.07, partial(sentences, 8, 128)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for name, goal, make in workloads():
        if options.only.search(name):
            yield compare(name, goal, make(), math.ceil(6 * options.effort))
