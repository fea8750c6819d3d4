"""What the soak's callers share: the choice of calls, cancels, deadlines, and the tally."""

import asyncio
import collections
import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import grpc
import halfpipe
import numpy as np

T = TypeVar("T")

PATIENCE = 120
Inputs = Mapping[str, halfpipe.Input]
Tally = collections.Counter[str]
# Makes one or more calls, and returns whether their answers were right.
Kind = Callable[[], bool]

# The calls of all threads run here, since only a task can be cancelled in the middle of a call.
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def wait_for(call: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(call, LOOP).result()


class Caller:
    """One connection, which makes one call at a time, and hides no failure by a retry."""

    def __init__(self, address: str, seed: int, index: int) -> None:
        self.client = halfpipe.AsyncClient(address, timeout=PATIENCE, retry_for=0)
        self.name = f"client{index}"
        self.rng = np.random.default_rng([seed, index])
        self.timeout: float = PATIENCE
        self.cancels = False

    def kinds(self) -> dict[Kind, float]:
        """Each with its probability."""
        raise NotImplementedError

    def call_until(self, end: float) -> Tally:
        kinds, counts = self.kinds(), Tally()
        while time.monotonic() < end:
            kind = list(kinds)[self.rng.choice(len(kinds), p=list(kinds.values()))]
            hurried, self.cancels = self.rng.random(2) < 0.1
            self.timeout = self.size(10, 100_000) * 1e-6 if hurried else PATIENCE
            try:
                outcome, why = "right" if kind() else "wrong", ""
            except concurrent.futures.CancelledError:
                outcome = "cancelled"
            except halfpipe.Error as error:
                code, why = error.code.name, str(error)
                late = hurried and code in ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED")
                cancelled = self.cancels and code == "CANCELLED"
                outcome = "cancelled" if cancelled else "late" if late else "failed"
            if outcome in ("wrong", "failed"):
                sys.stderr.write(f"{self.name}: {kind.__name__} {outcome} {why}\n")
            counts[outcome] += 1
        return counts

    def size(self, low: int, high: int) -> int:
        return int(low * (high / low) ** self.rng.random())

    def perhaps_cancel(self, call: Coroutine[Any, Any, T]) -> T:
        async def until(seconds: float) -> T:
            task = asyncio.create_task(call)
            LOOP.call_later(seconds, task.cancel)
            return await task

        return wait_for(until(self.size(10, 20_000) * 1e-6) if self.cancels else call)

    def run(self, program: str, inputs: Inputs, **options: Any) -> halfpipe.Outputs:
        call = self.client.run(program, inputs, timeout=self.timeout, **options)
        return self.perhaps_cancel(call)

    def stream(self, program: str, inputs: Inputs) -> bytes:
        """The elements of the one output, by RunStream however small the call is."""

        async def elements() -> bytes:
            async with self.client.stream(program, inputs, timeout=self.timeout) as chunks:
                return b"".join([chunk.elements.tobytes() async for chunk in chunks])

        return self.perhaps_cancel(elements())

    def refusal(self, code: grpc.StatusCode, program: str, inputs: Inputs, **options: Any) -> str:
        """The message of the error with which the call must end, or "" if it succeeds."""
        try:
            self.run(program, inputs, **options)
        except halfpipe.Error as error:
            if error.code != code:
                raise
            return error.message
        return ""

    def delete(self, name: str) -> bool:
        return wait_for(self.client.delete(name)) == 1
