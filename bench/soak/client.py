"""What the soak's clients share: the choice of calls, cancels, deadlines, and the tally."""

import collections
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc
import numpy as np

from bench.server import connect, pb, request, unpack

PATIENCE = 120
Tally = collections.Counter[str]
# Makes one or more calls, and returns whether their answers were right.
Kind = Callable[[], bool]


class Client:
    """One connection, which makes one call at a time."""

    def __init__(self, address: str, seed: int, index: int) -> None:
        self.stub = connect(address)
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
            except grpc.FutureCancelledError:
                outcome = "cancelled"
            except grpc.RpcError as error:
                code, why = error.code().name, f"{error.code().name}: {error.details()}"
                late = hurried and code in ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED")
                cancelled = self.cancels and code == "CANCELLED"
                outcome = "cancelled" if cancelled else "late" if late else "failed"
            if outcome in ("wrong", "failed"):
                sys.stderr.write(f"{self.name}: {kind.__name__} {outcome} {why}\n")
            counts[outcome] += 1
        return counts

    def size(self, low: int, high: int) -> int:
        return int(low * (high / low) ** self.rng.random())

    def perhaps_cancel(self, call: Any) -> Any:
        if self.cancels:
            time.sleep(self.size(10, 20_000) * 1e-6)
            call.cancel()
        return call

    def send(self, message: Any) -> dict[str, np.ndarray]:
        call = self.stub.Run.future(message, timeout=self.timeout)
        outputs = self.perhaps_cancel(call).result().outputs
        return {name: unpack(tensor) for name, tensor in outputs.items()}

    def run(self, program: str, x: np.ndarray | str, **options: Any) -> dict[str, np.ndarray]:
        return self.send(request(program, {"x": x}, **options))

    def refusal(self, message: Any, code: grpc.StatusCode) -> str:
        """The details of the error with which the call must end, or "" if it succeeds."""
        try:
            self.send(message)
        except grpc.RpcError as error:
            if error.code() != code:
                raise
            return str(error.details())
        return ""

    def open(self, messages: Iterable[Any]) -> Any:
        return self.perhaps_cancel(self.stub.RunStream(messages, timeout=self.timeout))

    def delete(self, name: str) -> bool:
        reply = self.stub.DeleteTensors(pb.DeleteTensorsRequest(names=[name]), timeout=PATIENCE)
        return bool(reply.deleted_count == 1)
