"""The speed goals, beside eager PyTorch."""

from __future__ import annotations

import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from bundle import Bundle
from torch.nn import functional

REPEATS = 20
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
FIRST_CALL_GOAL_MS = 300


@dataclass
class Case:
    program: str
    shapes: dict[str, list[int]]
    peer: Callable[..., torch.Tensor]
    # As a multiple of PyTorch's speed, and of a copy's bandwidth.
    goal: float
    bandwidth_goal: float | None = None


def cases(shrink: int) -> list[Case]:
    big, small, long = 8192 // shrink, 4096 // shrink, 2**28 // shrink**2
    return [
        Case("a @ b", {"a": [big, big], "b": [big, big]}, torch.matmul, 0.95),
        Case("a @ b", {"a": [small, small], "b": [small, small]}, torch.matmul, 0.95),
        Case(
            "gelu(x @ w.T + b)",
            {"x": [big, small], "w": [small, small], "b": [small]},
            lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
            0.9,
        ),
        Case(
            "silu(a) * b + c",
            {"a": [long], "b": [long], "c": [long]},
            lambda a, b, c: functional.silu(a) * b + c,
            1.7,
            bandwidth_goal=0.85,
        ),
    ]


def noise(dtype: str, shape: list[int], seed: int) -> str:
    """Evenly spread from -1 to 1. Plainer data would draw less power and run at a higher clock."""
    i = f"reshape(arange({math.prod(shape)}), {shape})"
    return f"{dtype}(i32({i} * ({i} * 1103515245 + {2654435761 * (2 * seed + 1)})) / 2 ** 31)"


def time_halfpipe(
    bundle: Bundle, program: str, dtype: str, shapes: dict[str, list[int]]
) -> dict[str, float]:
    inputs = [f"{name}={noise(dtype, shapes[name], seed)}" for seed, name in enumerate(shapes)]
    output = bundle.run(
        "gpu-timer",
        f"--program={program}",
        f"--inputs={';'.join(inputs)}",
        f"--cpu={bundle.device == 'cpu'}",
        f"--server={bundle.address}",
        f"--repeats={REPEATS}",
    )
    return json.loads(output.splitlines()[-1])


def time_once(device: str, work: Callable[..., object], *arguments: torch.Tensor) -> float:
    # On a GPU this keeps the stream busy, so that Python's own time stays outside the events.
    work(*arguments)
    if device == "cpu":
        begin = time.perf_counter()
        work(*arguments)
        return (time.perf_counter() - begin) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work(*arguments)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def time_torch(device: str, work: Callable[..., object], *arguments: torch.Tensor) -> float:
    return statistics.median(time_once(device, work, *arguments) for _ in range(REPEATS))


def judged(bundle: Bundle, value: float, goal: float) -> str:
    if bundle.device == "cpu":
        return f"{value:.2f}"
    return f"{value:.2f} (goal {goal}: {'met' if value >= goal else 'missed'})"


def measure(bundle: Bundle, case: Case, dtype: str) -> list[str]:
    ours = time_halfpipe(bundle, case.program, dtype, case.shapes)
    tensors = [
        torch.empty(shape, dtype=DTYPES[dtype], device=bundle.device).uniform_(-1, 1)
        for shape in case.shapes.values()
    ]
    theirs = time_torch(bundle.device, case.peer, *tensors)
    bandwidth = ""
    if case.bandwidth_goal:
        # A copy moves two tensors, and the program its inputs and one output.
        copy = time_torch(bundle.device, torch.Tensor.copy_, *tensors[:2])
        share = (len(tensors) + 1) / 2 * copy / ours["device_ms"]
        bandwidth = judged(bundle, share, case.bandwidth_goal)
    return [
        f"`{case.program}`",
        f"{dtype}{next(iter(case.shapes.values()))}",
        *(f"{ms:.3f}" for ms in [ours["device_ms"], ours["rpc_ms"], theirs]),
        judged(bundle, theirs / ours["device_ms"], case.goal),
        bandwidth,
    ]


def run_benchmark(bundle: Bundle) -> str:
    on_cpu = bundle.device == "cpu"
    torch.set_num_threads(1)  # as many as gpu-timer uses on the CPU
    heading = ["Work", "First input", "Device, ms", "RPC, ms", "PyTorch, ms"]
    heading += ["Speed over PyTorch's", "Bandwidth over a copy's"]
    rows = [heading, ["---"] * len(heading)]
    with bundle.server():
        shapes = {"a": [2**20], "b": [2**20]}
        first = time_halfpipe(bundle, "tanh(a) * b - a / 3", "f16", shapes)["first_rpc_ms"]
        for case in cases(shrink=64 if on_cpu else 1):
            rows += [measure(bundle, case, dtype) for dtype in DTYPES]
    verdict = "met" if first < FIRST_CALL_GOAL_MS else "missed"
    goal = "" if on_cpu else f" (goal {FIRST_CALL_GOAL_MS}: {verdict})"
    method = (
        "These small CPU runs only prove the benchmark."
        if on_cpu
        else "Device and PyTorch times come from CUDA events. The goals are for an H100."
    )
    return "\n".join(
        [
            f"Medians of {REPEATS} runs, with resident inputs and outputs. {method}\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            f"\nFirst call of a new program: {first:.0f} ms{goal}.",
        ]
    )
