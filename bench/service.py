"""What an operator fears: starved calls, overload, large tensors, and a lost replica."""

import argparse
import concurrent.futures
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
import numpy as np
from halfpipe.v1 import compute_pb2 as pb
from numpy.lib.stride_tricks import sliding_window_view

from bench import minilm
from bench.measure import MIB, THREADS, Row, check_close, duration, normal, require, times
from bench.server import TIMEOUT, Server, bare_stub, connect
from bench.wire import wire

rng = np.random.default_rng(0)


@contextlib.contextmanager
def repeating(calls: list[Callable[[], object]]) -> Iterator[list[float]]:
    """Makes each call over and over on its own thread. Yields the times at which calls end."""
    stop, ends = threading.Event(), []

    def repeat(call: Callable[[], object]) -> None:
        while not stop.is_set():
            call()
            ends.append(time.perf_counter())

    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        results = [pool.submit(repeat, call) for call in calls]
        try:
            yield ends
        finally:
            stop.set()
        for result in results:
            result.result()


def small_calls(name: str) -> Iterator[Row]:
    x, a = normal(rng, 512, "f16"), normal(rng, (4096, 4096), "f16")
    # Only the second is long enough to wait for a worker.
    programs = {"1 KiB": ("x + 1", x + 1), "1 MiB": ("x + max(a[:128])", x + a[:128].max())}

    def sample(program: str, want: np.ndarray) -> Iterator[float]:
        for pause in rng.uniform(0, 0.004, 400):
            time.sleep(pause)
            start = time.perf_counter()
            got = server.client.run(program, {"x": x})["result"]
            yield time.perf_counter() - start
            check_close(name, got, want, 0)

    with Server() as server:
        server.client.put("a", a)
        products = [
            functools.partial(connect(server.address).run, "a @ a.T", store={"result": "y"})
            for _ in range(2)
        ]
        for size, call in programs.items():
            idle, busy = list[float](), list[float]()
            for _ in range(3):
                idle += sample(*call)
                with repeating([*products]):
                    busy += sample(*call)
            p99 = {"idle": float(np.quantile(idle, 0.99)), "busy": float(np.quantile(busy, 0.99))}
            above = 1e3 * (p99["busy"] - p99["idle"])
            yield Row(name.format(size), above, f"p99: {times(p99)}", at_most=10)


class Goodput(NamedTuple):
    """Right answers a second."""

    measured: float
    with_all_cores: float  # leaves out the time that the callers took from the server's cores


class Moment:
    def __init__(self) -> None:
        self.wall, self.cpu = time.perf_counter(), time.process_time()

    def goodput(self, answers: int, end: float) -> Goodput:
        seconds, callers = end - self.wall, (time.process_time() - self.cpu) / THREADS
        return Goodput(answers / seconds, answers / (seconds - callers))


def overload(name: str, limit_mib: int = 128, length: float = 6) -> Iterator[Row]:
    """Calls of about 8 GFLOP, so that the callers need little of the cores that they share.

    They are prebuilt requests on bare stubs, whose futures keep the rate with no thread for a call.
    """
    x, w = normal(rng, (64, 1024), "f16"), normal(rng, (1024, 1024), "f16", 1024**-0.5)
    program = "for i in range(64):\n    x = rms_norm(x @ w, 1)\ny = x[:, :16]\nreturn y"
    tensor = pb.Tensor(dtype="f16", shape=x.shape, data=x.tobytes())
    message = pb.RunRequest(program=program, inputs={"x": tensor})

    def peak_goodput() -> Goodput:
        begin = Moment()
        with repeating([functools.partial(stub.Run, message) for stub in stubs[:4]]) as ends:
            time.sleep(length)
        return begin.goodput(len(ends), max(ends))

    def flood(rate: float, deadline: float) -> tuple[Goodput, list[float], int]:
        """Returns the goodput, the times of the refusals, and how many calls timed out."""
        ended: queue.Queue[tuple[float, float, Any]] = queue.Queue()

        def on_end(sent: float, call: Any) -> None:
            ended.put((sent, time.perf_counter(), call))

        begin, count = Moment(), int(rate * length)
        for index in range(count):
            time.sleep(max(0, begin.wall + index / rate - time.perf_counter()))
            sent, stub = time.perf_counter(), stubs[index % len(stubs)]
            call = stub.Run.future(message, timeout=deadline)
            call.add_done_callback(functools.partial(on_end, sent))
        served, refusals = [], []
        for sent, end, call in (ended.get(timeout=TIMEOUT) for _ in range(count)):
            if call.code() == grpc.StatusCode.OK:
                require(call.result().outputs["y"].data == want.tobytes(), f"{name}: wrong result")
                served.append(end)
            elif call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                refusals.append(end - sent)
            elif call.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise call
        goodput = begin.goodput(len(served), max([begin.wall + length, *served]))
        return goodput, refusals, count - len(served) - len(refusals)

    with Server(f"--memory_limit={limit_mib}MiB") as server:
        server.client.put("w", w)
        want = server.client.run(program, {"x": x})["y"]
        stubs = [bare_stub(server.address) for _ in range(16)]
        # Calls with a deadline are refused for want of time, and the others for want of memory.
        for kind, deadline in {"a 2 s deadline": 2, "no deadline": TIMEOUT}.items():
            # The machine's speed drifts, so both sides are means over the same stretch of time.
            peaks, floods, refusals, others = [peak_goodput()], list[Goodput](), list[float](), 0
            for _ in range(3):
                rate, refused, lost = flood(10 * peaks[-1].with_all_cores, deadline)
                floods, refusals, others = [*floods, rate], refusals + refused, others + lost
                peaks.append(peak_goodput())
            peak, goodput = (Goodput(*np.mean(each, axis=0)) for each in (peaks, floods))
            require(bool(refusals), f"{name}: no call was refused")
            detail = (
                f"By the clock {goodput.measured:.1f} calls a second against {peak.measured:.1f}; "
                f"{len(refusals):,} refused, 99% within "
                f"{duration(float(np.quantile(refusals, 0.99)))}; {others:,} timed out"
            )
            share = goodput.with_all_cores / peak.with_all_cores
            title = f"{name}, {kind}: goodput over peak, less the callers' CPU time"
            yield Row(title, share, detail, at_least=0.95)
        resident = server.resident_mib(peak=True)
    detail = f"`--memory_limit={limit_mib}MiB`"
    yield Row(f"{name}: peak resident set, MiB", resident, detail, at_most=limit_mib + 100)


def large_tensor(name: str, blocks: int = 3072) -> Iterator[Row]:
    """Random bits, NaNs among them, that differ in every MiB."""
    # The rows overlap in this process, and so take little memory here.
    bits = sliding_window_view(rng.integers(0, 1 << 16, MIB // 2 + blocks - 1, np.uint16), MIB // 2)
    with Server("--memory_limit=4GiB") as server:
        start = time.perf_counter()
        server.client.put("big", bits.view(np.float16))
        unchecked, index = bytearray(), 0
        for chunk in server.client.stream("big"):
            unchecked += chunk.elements.data
            while len(unchecked) >= MIB:
                require(unchecked[:MIB] == bits[index].tobytes(), f"{name}: a bit changed")
                del unchecked[:MIB]
                index += 1
        require(index == blocks and not unchecked, f"{name}: the size changed")
        detail = f"Bit-exact, in {duration(time.perf_counter() - start)} from Python"
        yield Row(name, server.resident_mib(peak=True) / 1024, detail, at_most=3.3)


def lost_replica(name: str) -> Iterator[Row]:
    with Server() as lost, Server() as kept, concurrent.futures.ThreadPoolExecutor() as pool:
        flags = f"--servers={lost.address},{kept.address}", "--sdk", "--callers=16", "--seconds=6"
        load = pool.submit(wire, "call", *flags)
        time.sleep(3)
        # The SDK uploads weights only to a replica that it has called.
        called = lost.client.list()
        require(bool(called) and not load.done(), f"{name}: the replica was not under load")
        lost.kill()
        _, calls, failures = load.result()
    yield Row(name, int(failures), f"Of {calls:,.0f} from 16 threads; SIGKILL", at_most=0)


def search_memory(name: str, count: int = 2_000_000) -> Iterator[Row]:
    q = normal(rng, (32, 384), "f16")
    # The rows overlap in this process, and so take little memory here.
    elements = normal(rng, count + 383, "f16")
    corpus, wide = (sliding_window_view(x, 384) for x in (elements, elements.astype(np.float32)))
    with Server() as server:
        idle = server.resident_mib()
        server.client.put("corpus", corpus)
        got = server.client.run("s, ids = topk(f32(q @ corpus.T), 10); return s, ids", {"q": q})
        extra = server.resident_mib(peak=True) - corpus.nbytes / MIB
    parts = np.array_split(wide, 200)
    scores = np.concatenate([q.astype(np.float32) @ part.copy().T for part in parts], axis=1)
    check_close(name, got["s"], np.sort(scores)[:, :-11:-1], 1e-5)
    check_close(name, got["s"], np.take_along_axis(scores, got["ids"], 1), 1e-5)
    detail = f"Includes the upload, and the idle server's {idle:.0f} MiB"
    yield Row(name, extra, detail, at_most=100)


def model_memory(name: str) -> Iterator[Row]:
    for batch, length in (8, 128), (32, 512):
        inputs = minilm.random_inputs(rng, batch, length)
        with Server(*minilm.server_flags()) as server:
            planned = server.client.explain(minilm.PROGRAM, inputs).peak_memory_bytes / MIB
            before = server.resident_mib()
            server.forget_peak()
            got = server.client.run(minilm.PROGRAM, inputs)["embedding"]
            grown = server.resident_mib(peak=True) - before
        check_close(name, got[:2], minilm.embeddings(inputs["ids"][:2], inputs["mask"][:2]))
        detail = f"`Explain`'s peak; the resident set grew by {grown:.0f}"
        yield Row(f"{name}, {batch} x {length} tokens, MiB", planned, detail)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    tests: dict[str, Callable[[str], Iterator[Row]]] = {
        "Small calls on {} beside saturating products: p99 above idle, ms": small_calls,
        "Tenfold overload": overload,
        "A 3 GiB tensor up and back: peak resident set, GiB": large_tensor,
        "One of two replicas killed under load: failed calls": lost_replica,
        "32 queries over 2,000,000 x 384 f16: peak MiB beyond the corpus": search_memory,
        "MiniLM's scratch": model_memory,
    }
    for name in filter(options.only.search, tests):
        yield from tests[name](name)
