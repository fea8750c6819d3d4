"""The first call of a new program: with nothing compiled, and after a restart."""

import contextlib
import time
from collections.abc import Callable

import checkpoints
import torch
from agreement import check_close, tolerance
from bundle import Bundle
from connection import Connection
from findings import Findings
from torch.nn import functional

GOAL_MS = 300
METHOD = """Whole RPCs in f16, with inputs and outputs in the call. NVRTC's own cache is off \
(CUDA_CACHE_DISABLE=1). The first server has an empty --kernel_cache, and the second what the \
first left there. MiniLM's first call also uploads its weights. Start-up includes the self-check."""

# A program, its inputs, and its result in PyTorch.
Call = tuple[str, dict[str, torch.Tensor], torch.Tensor]


def elementwise(_: Bundle) -> Call:
    a, b = torch.randn(2, 2**18).half()
    return "tanh(a) * b - a / 3", {"a": a, "b": b}, a.float().tanh() * b - a / 3


def gelu_product(_: Bundle) -> Call:
    x, w, b = (torch.randn(shape).half() for shape in [(256, 384), (1536, 384), (1536,)])
    want = functional.gelu(x.float() @ w.float().T + b)
    return "gelu(x @ w.T + b)", {"x": x, "w": w, "b": b}, want


def minilm(bundle: Bundle) -> Call:
    inputs = checkpoints.sentences(bundle)
    want = checkpoints.embed(checkpoints.load_minilm(bundle, torch.float32), **inputs)
    return checkpoints.MINILM_PROGRAM, inputs, want


CALLS: dict[str, Callable[[Bundle], Call]] = {
    "first_elementwise": elementwise,
    "first_gelu": gelu_product,
    "first_minilm": minilm,
}


def milliseconds(connection: Connection, call: Call) -> float:
    program, inputs, want = call
    start = time.perf_counter()
    (got,) = connection.run(program, inputs).values()
    elapsed = time.perf_counter() - start
    check_close("the result", torch.tensor(got), want, tolerance("f16"))
    return elapsed * 1e3


def run_first_calls(bundle: Bundle, findings: Findings) -> None:
    torch.manual_seed(5)
    calls = {name: make(bundle) for name, make in CALLS.items() if bundle.wants(f"{name}.f16")}
    if not calls:
        return
    flags = [f"--kernel_cache={bundle.scratch / 'first-kernels'}"]
    if "first_minilm" in calls:
        flags += [f"--load=minilm={checkpoints.minilm_folder(bundle)}", "--load_dtype=f16"]

    findings.say(METHOD)
    findings.table("Case", "Server", "First call, ms", "Second call, ms")
    starts = []
    for server in "new", "restarted":
        begin = time.perf_counter()
        with (
            findings.attempt(f"the {server} server"),
            bundle.server(*flags, env={"CUDA_CACHE_DISABLE": "1"}) as address,
            contextlib.closing(Connection(bundle, address)) as connection,
        ):
            starts.append(f"The {server} server was ready in {time.perf_counter() - begin:.1f} s.")
            for name, call in calls.items():
                with findings.row(f"{name}.f16") as cells:
                    cells.append(server)
                    first = milliseconds(connection, call)
                    verdict = f" (goal {GOAL_MS}: {'met' if first < GOAL_MS else 'missed'})"
                    cells.append(f"{first:.0f}{'' if bundle.on_cpu else verdict}")
                    cells.append(f"{milliseconds(connection, call):.1f}")
    findings.say(" ".join(starts))
