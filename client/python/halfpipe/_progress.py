"""Counts the bytes that a stream has moved, and draws them as a bar."""

import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeAlias


@dataclasses.dataclass(frozen=True)
class Progress:
    """Bytes of elements. `to_receive` is 0 until the server has announced the outputs."""

    sent: int = 0
    to_send: int = 0
    received: int = 0
    to_receive: int = 0


# True draws a bar on stderr.
ProgressOption: TypeAlias = bool | Callable[[Progress], object]


class Meter:
    """Uploads and downloads advance it from different threads, and it reports one at a time."""

    def __init__(self, option: ProgressOption) -> None:
        self._bar = _Bar() if option is True else None
        self._report = option if callable(option) else self._bar
        self._progress = Progress()
        # The function that it reports to may close the stream, and so this meter.
        self._lock = threading.RLock()

    def add(self, **counts: int) -> None:
        with self._lock:
            if self._report is None:
                return
            totals = {name: getattr(self._progress, name) + n for name, n in counts.items()}
            self._progress = dataclasses.replace(self._progress, **totals)
            self._report(self._progress)

    def close(self) -> None:
        with self._lock:
            if self._bar and self._report:
                self._bar.end(self._progress)
            self._report = None


class _Bar:
    _WIDTH = 30
    _REDRAW_SECONDS = 0.1

    def __init__(self) -> None:
        self._start = self._next_draw = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + self._REDRAW_SECONDS
            self._draw(progress, "")

    def end(self, progress: Progress) -> None:
        self._draw(progress, "\n")

    def _draw(self, progress: Progress, end: str) -> None:
        done, total = progress.sent + progress.received, progress.to_send + progress.to_receive
        share = done / total if total else 0
        speed = done / max(time.monotonic() - self._start, 1e-6)
        bar = f"[{'#' * int(share * self._WIDTH):{self._WIDTH}}] {share:4.0%}"
        sizes = f"{done / 2**20:.1f} of {total / 2**20:.1f} MiB, {speed / 2**20:5.0f} MiB/s"
        print(f"\r{bar} {sizes}", end=end, file=sys.stderr, flush=True)
