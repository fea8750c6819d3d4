"""Times single programs, by gpu-timer and by eager PyTorch in turn."""

import contextlib
import json
import subprocess
import threading
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from agreement import DTYPES, check_close, tolerance
from bundle import Bundle, CheckFailed, command_for
from cases import Case, all_cases
from findings import Findings

ROUNDS = 7
RUNS = 3
METHOD = f"""Medians of {ROUNDS * RUNS} runs, with resident inputs and outputs. The two sides take \
turns, {RUNS} runs at a time, so they meet the same temperature and clocks. Times come from CUDA \
events, before the first kernel and after the last. On both sides the stream first reads 1 GiB, \
which empties L2 and hides the first launch. Halfpipe's whole call is by the host's clock, with no \
such read. Bandwidth counts each input and output once, and is compared with a copy of 1 GiB in \
the same turns. A sample of each result is checked. The goals are for an H100."""


class Timer:
    """One gpu-timer for all cases. After a failure the next case starts another."""

    def __init__(self, bundle: Bundle, cases: list[str], off: str) -> None:
        self._bundle = bundle
        flags = [f"--cpu={bundle.on_cpu}", f"--off={off}", f"--kernel_cache={bundle.kernel_cache}"]
        self._command = command_for("gpu-timer", "--driven", *flags, *cases)
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, command: str, number: int) -> Any:
        log = self._bundle.logs / "gpu-timer.log"
        seconds = self._bundle.seconds(60)
        if self._process is None:
            with log.open("a") as file:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    self._command, stdin=pipe, stdout=pipe, stderr=file
                )
        process = self._process
        assert process.stdin and process.stdout
        watchdog = threading.Timer(seconds, process.kill)
        watchdog.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{command} {number}\n".encode())
                process.stdin.flush()
            if reply := process.stdout.readline():
                return json.loads(reply)
            code = process.wait()
        finally:
            watchdog.cancel()
        self._process = None
        raise CheckFailed(f"gpu-timer exited with {code}:\n{log.read_text()[-1500:]}")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


class TorchTimer:
    """Gives PyTorch the sequence that gpu-timer gives Halfpipe: a call, a flush, a timed call."""

    def __init__(self, bundle: Bundle) -> None:
        self._on_cpu = bundle.on_cpu
        self._zeros = torch.zeros(2**18 if bundle.on_cpu else 2**28, device=bundle.device)
        self._source = torch.rand_like(self._zeros)
        self._target = torch.empty_like(self._zeros)

    def milliseconds(self, work: Callable[..., object], *arguments: torch.Tensor) -> float:
        work(*arguments)
        if self._on_cpu:
            begin = time.perf_counter()
            work(*arguments)
            return (time.perf_counter() - begin) * 1e3
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        self._zeros.sum()
        start.record()
        work(*arguments)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def copy_bytes_per_millisecond(self) -> float:
        moved = 2 * int(self._source.nbytes)
        return moved / self.milliseconds(torch.Tensor.copy_, self._target, self._source)


def run_benchmark(bundle: Bundle, findings: Findings, off: str) -> None:
    chosen = [
        (case, dtype)
        for case in all_cases(shrink=64 if bundle.on_cpu else 1)
        for dtype in DTYPES
        if bundle.wants(f"{case.name}.{dtype}")
    ]
    if not chosen:
        return
    if bundle.on_cpu:
        torch.set_num_threads(1)  # as many as gpu-timer uses
    timer = Timer(bundle, [case.for_timer(dtype) for case, dtype in chosen], off)
    torch_timer = TorchTimer(bundle)
    all_copies: list[float] = []

    def measure(index: int, case: Case, dtype: str, cells: list[str]) -> None:
        cells += [f"`{case.program}`", ", ".join(map(str, unique(case.shapes)))]
        samples = timer.ask("open", index)
        inputs = case.inputs(dtype, bundle.device)
        want = case.peer(*inputs)
        device_ms, call_ms, torch_ms, copies = [], [], [], []
        for _ in range(ROUNDS):
            times = timer.ask("time", RUNS)
            device_ms += times["device_ms"]
            call_ms += times["call_ms"]
            torch_ms += [torch_timer.milliseconds(case.peer, *inputs) for _ in range(RUNS)]
            if case.memory_bound:
                copies.append(torch_timer.copy_bytes_per_millisecond())
        all_copies.extend(copies)

        ours = median(device_ms)
        cells += [f"{median(times):.4f}" for times in (device_ms, call_ms, torch_ms)]
        cells.append(findings.judged(median(torch_ms) / ours, case.goal))
        if case.memory_bound:
            moved = sum(tensor.nbytes for tensor in [*inputs, want])
            cells.append(findings.judged(moved / ours / median(copies), case.bandwidth_goal))

        outputs = [torch.tensor(sample["values"], dtype=torch.float64) for sample in samples]
        sampled = want.flatten()[:: samples[0]["stride"]]
        check_close("the sample of the result", outputs[0], sampled, tolerance(dtype))
        if case.check:
            case.check(outputs, *inputs)

    findings.say("These small CPU runs only prove the benchmark." if bundle.on_cpu else METHOD)
    if off != "none":
        findings.say(f"Switched off: {off}.")
    findings.table(
        *("Case", "Program", "Inputs", "Halfpipe, ms", "Its whole call, ms", "PyTorch, ms"),
        *("Speed over PyTorch's", "Bandwidth over a copy's"),
    )
    with contextlib.closing(timer):
        for index, (case, dtype) in enumerate(chosen):
            with findings.row(f"{case.name}.{dtype}") as cells:
                measure(index, case, dtype, cells)
                torch.cuda.empty_cache()
    if all_copies:
        findings.say(f"The copy read and wrote {median(all_copies) / 1e6:.0f} GB/s in all.")


def unique(shapes: dict[str, list[int]]) -> list[list[int]]:
    return [list(shape) for shape in dict.fromkeys(map(tuple, shapes.values()))]
