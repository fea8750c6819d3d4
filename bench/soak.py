"""Many clients at once for a long time. Small whole numbers keep every answer exact."""

import argparse
import collections
import concurrent.futures
import contextlib
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc
import numpy as np

from bench.measure import DTYPES, Row
from bench.server import Server, chunks, pb, request, stream_messages, unpack

CLIENTS = 64
PATIENCE = 120
DEPTH, COLUMNS = 256, 512
# Version v of the shared weights is BASE + v, so a result shows which one a call saw.
BASE = np.random.default_rng(0).integers(-3, 4, (COLUMNS, DEPTH)).astype(np.float32)
VERSIONS = 32


class Client:
    """Each kind of call returns whether its answer was right."""

    def __init__(self, server: Server, seed: int, index: int) -> None:
        self.stub = server.connect()
        self.name = f"client{index}"
        self.rng = np.random.default_rng([seed, index])
        self.timeout: float = PATIENCE
        self.cancels = False

    def call_until(self, stop: threading.Event) -> collections.Counter[str]:
        kinds: dict[Callable[[], bool], float] = {
            self.small: 0.3,
            self.new_program: 0.25,
            self.product: 0.25,
            self.bad_program: 0.04,
            self.replace_weights: 0.04,
            self.store_and_fetch: 0.06,
            self.stream: 0.05,
            self.abandon_upload: 0.01,
        }
        counts: collections.Counter[str] = collections.Counter()
        while not stop.is_set():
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
                print(f"{self.name}: {kind.__name__} {outcome} {why}", file=sys.stderr)
            counts[outcome] += 1
        return counts

    def size(self, low: int, high: int) -> int:
        return int(low * (high / low) ** self.rng.random())

    def numbers(self, *shape: int) -> np.ndarray:
        dtype = ("f16", "bf16", "f32")[self.rng.integers(3)]
        return np.resize(self.rng.integers(-3, 4, 4093).astype(DTYPES[dtype]), shape)

    def perhaps_cancel(self, call: Any) -> Any:
        if self.cancels:
            time.sleep(self.size(10, 20_000) * 1e-6)
            call.cancel()
        return call

    def run(self, program: str, x: np.ndarray, **options: Any) -> dict[str, np.ndarray]:
        call = self.stub.Run.future(request(program, {"x": x}, **options), timeout=self.timeout)
        outputs = self.perhaps_cancel(call).result().outputs
        return {name: unpack(tensor) for name, tensor in outputs.items()}

    def open(self, messages: Iterable[Any]) -> Any:
        return self.perhaps_cancel(self.stub.RunStream(messages, timeout=self.timeout))

    def small(self) -> bool:
        x = self.numbers(self.size(1, 50_000))
        return np.array_equal(self.run("x * x + 1", x)["result"], x.astype(np.float32) ** 2 + 1)

    def new_program(self) -> bool:
        x = self.numbers(self.size(1, 30), self.size(1, 100))
        lines, want = ["y = f32(x)"], x.astype(np.float32)
        for _ in range(self.size(1, 30)):
            c = int(self.rng.integers(-1000, 1000))
            text, want = [
                (f"y + {c}", want + c),
                (f"abs(y - {c})", np.abs(want - c)),
                (f"where(y > {c}, y, -y)", np.where(want > c, want, -want)),
                ("max(y, axis=-1, keepdims=True) - y", want.max(-1, keepdims=True) - want),
                ("y.T", want.T),
            ][self.rng.integers(5)]
            lines.append(f"y = {text}")
        return np.array_equal(self.run("\n".join([*lines, "return y"]), x)["y"], want)

    def product(self) -> bool:
        x = self.numbers(self.size(1, 200), DEPTH).astype(np.float16)
        got = self.run("f32(x @ w.T)", x)["result"]
        wide = x.astype(np.float32)
        # einsum() starts no threads of its own.
        extra, sums = got - np.einsum("ik,jk", wide, BASE), wide.sum(1, keepdims=True)
        row = np.abs(sums).argmax()
        version = extra[row, 0] / sums[row, 0] if sums[row, 0] else 0
        return version in range(VERSIONS) and bool(np.all(extra == version * sums))

    def bad_program(self) -> bool:
        name = f"missing{self.rng.integers(1 << 40)}"
        try:
            self.run(f"x + {name}", self.numbers(8))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
            return name in error.details()
        return False

    def replace_weights(self) -> bool:
        w = (BASE + self.rng.integers(VERSIONS)).astype(np.float16)
        return not self.run("x", w, store={"result": "w"})

    def store_and_fetch(self) -> bool:
        """Names are never used again. Whatever a call leaves behind expires."""
        x, name = self.numbers(self.size(1, 20_000)), f"{self.name}.t{self.rng.integers(1 << 40)}"
        self.run("x + 1", x, store={"result": name}, ttl={"seconds": 30})
        got = self.run(f"{name} - x", x)["result"]
        deleted = self.stub.DeleteTensors(pb.DeleteTensorsRequest(names=[name]), timeout=PATIENCE)
        return bool(np.all(got == 1)) and deleted.deleted_count == 1

    def stream(self) -> bool:
        x = self.numbers(self.size(1, 2000), 1024).astype(np.float32)
        call = self.open(stream_messages("x - max(x, axis=1, keepdims=True)", x.shape, "f32", [x]))
        want = x - x.max(1, keepdims=True)
        return b"".join(chunk.data for chunk in chunks(call)) == want.tobytes()

    def abandon_upload(self) -> bool:
        """Sends half of a tensor to store, stalls, and leaves."""
        x, name, self.cancels = self.numbers(1 << 18).astype(np.float16), f"{self.name}.half", True
        rest: queue.Queue[None] = queue.Queue()

        def blocks() -> Iterator[np.ndarray]:
            yield x
            rest.get()

        with contextlib.suppress(grpc.RpcError):
            list(self.open(stream_messages("x", (2 * x.size,), "f16", blocks(), store={"x": name})))
        rest.put(None)
        return not self.stub.ListTensors(pb.ListTensorsRequest(prefix=name)).tensors


def rows(options: argparse.Namespace) -> Iterator[Row]:
    length = options.soak_seconds
    if length <= 0 or not options.only.search("soak"):
        return
    stop, samples = threading.Event(), []
    with Server() as server, concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        server.put("w", BASE.astype(np.float16))
        clients = [Client(server, options.seed, index) for index in range(CLIENTS)]
        results = [pool.submit(client.call_until, stop) for client in clients]
        try:
            end = time.monotonic() + length
            while time.monotonic() < end:
                time.sleep(length / 1000)
                samples.append(server.resident_mib())
        finally:
            stop.set()
        counts = sum((result.result() for result in results), collections.Counter[str]())
        time.sleep(1)
        left = server.stub.GetServerInfo(pb.GetServerInfoRequest()).active_runs

    tally = ", ".join(
        f"{counts[outcome]:,} {outcome}" for outcome in ("right", "cancelled", "late")
    )
    name = f"Wrong answers and other failures in {length:g} s"
    yield Row(name, counts["wrong"] + counts["failed"], tally, at_most=0)
    yield Row("Calls still active a second later", left, at_most=0)
    # The resident set moves with the calls in flight, so it is taken as medians: one over the last
    # sixth of the first tenth of the run, and one over each later tenth.
    first, *later = np.array_split(samples, 10)
    start, *sizes = (statistics.median(part) for part in (first[len(first) * 5 // 6 :], *later))
    detail = f"From {start:.0f}, by tenths of the run: " + ", ".join(f"{s:.0f}" for s in sizes)
    name = f"Growth of the resident set after {length / 10:g} s, MiB"
    yield Row(name, max(sizes) - start, detail, at_most=20)
