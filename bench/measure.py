"""What every part shares: tensors, timing in alternating rounds, and the rows of a report."""

import dataclasses
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import halfpipe
import numpy as np
from halfpipe import DTYPES

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("HALFPIPE_BIN", ROOT / "build/release/bin")).resolve()
THREADS = len(os.sched_getaffinity(0))
MIB = 1 << 20
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32")

# Works for about that many seconds, and returns the best time of one run.
Contender = Callable[[float], float]


@dataclasses.dataclass
class Row:
    name: str
    figure: float
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None
    # Printed after `detail`, but not recorded in the docs: times of a case that another row also
    # times. The machine's speed drifts, so the page would give that case several different times.
    unrecorded: str = ""
    # If false, the whole row is only printed.
    recorded: bool = True

    @property
    def met(self) -> bool:
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        return low <= self.figure <= high


def cpu_info(field: str) -> str:
    """Empty if /proc/cpuinfo has no such field on this architecture."""
    found = re.search(rf"(?m)^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else ""


def dtype_name(array: np.ndarray) -> str:
    return halfpipe.TensorType(array.dtype, array.shape).dtype


def normal(
    rng: np.random.Generator, shape: int | tuple[int, ...], dtype: str, scale: float = 1
) -> np.ndarray:
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(DTYPES[dtype])


def require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def check_close(name: str, got: np.ndarray, want: np.ndarray, tolerance: float = 0.02) -> None:
    """Each element is held to its own size plus the typical size, so one wrong edge shows."""
    require(got.shape == want.shape, f"{name}: the shape is {got.shape}, not {want.shape}")
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    allowed = tolerance * (np.abs(want) + np.sqrt(np.mean(np.square(want))))
    require(np.all(np.abs(got - want) <= allowed), f"{name}: wrong result")


def timed(call: Callable[[], object]) -> Contender:
    def best_seconds(budget: float) -> float:
        best, deadline = math.inf, time.perf_counter() + budget
        while (start := time.perf_counter()) < deadline or best == math.inf:
            call()
            best = min(best, time.perf_counter() - start)
        return best

    return best_seconds


def let_threads_park() -> None:
    """A peer's threads spin for a while after its call, and would slow the next contender."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def race(
    contenders: Mapping[str, Contender],
    rounds: int,
    budget: float,
    peers: tuple[str, ...] = (),
) -> dict[str, float]:
    """Each one's best time. They alternate, since a shared machine's speed drifts.

    After the first round, those of `peers` that take four times as long as another sit out.
    """
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        cutoff = 4 * min((best[name] for name in peers), default=math.inf)
        for name, contender in contenders.items():
            if name not in peers or best[name] <= cutoff:
                let_threads_park()
                best[name] = min(best[name], contender(budget))
    return best


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {duration(each)}" for name, each in seconds.items())


def against_fastest(name: str, seconds: dict[str, float], goal: float) -> Row:
    peer = min((each for each in seconds if each != "Halfpipe"), key=seconds.__getitem__)
    detail = times({each: seconds[each] for each in ("Halfpipe", peer)})
    return Row(name, seconds[peer] / seconds["Halfpipe"], detail, at_least=goal)
