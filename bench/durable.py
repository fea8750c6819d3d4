"""The data directory, beside plain file operations on the same disk."""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import halfpipe
import numpy as np
from halfpipe.v1 import compute_pb2 as pb

from bench.measure import MIB, ROOT, Contender, Row, duration, race, require, times
from bench.server import TIMEOUT, Server, connect

GIB = 1 << 30
rng = np.random.default_rng(0)


def noise(*shape: int) -> np.ndarray:
    return np.frombuffer(rng.bytes(4 * math.prod(shape)), np.int32).reshape(shape)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_and_sync(path: Path, block: np.ndarray, count: int = 1) -> None:
    with path.open("ab", buffering=0) as file:
        for _ in range(count):
            file.write(block.data)
        os.fsync(file.fileno())


def storing(name: str, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    block = noise(16, MIB // 4)
    shape, count = (GIB // MIB, MIB // 4), GIB // block.nbytes
    # Serialized beforehand, for a bare channel, so that the sender takes little of the cores that
    # it shares with the server.
    x = pb.Tensor(dtype="i32", shape=shape)
    start = pb.RunRequest(program="x", inputs={"x": x}, store={"result": "t"})
    messages = [pb.RunStreamRequest(start=start).SerializeToString()]
    for index, row in enumerate([*block] * count):
        chunk = pb.Chunk(name="x", offset=index * row.size, data=row.tobytes())
        messages.append(pb.RunStreamRequest(chunk=chunk).SerializeToString())

    def upload(flag: str, _budget: float) -> float:
        with Server(flag) as server, grpc.insecure_channel(server.address) as channel:
            call = channel.stream_stream("/halfpipe.v1.ComputeService/RunStream")
            seconds = seconds_of(lambda: list(call(iter(messages), timeout=TIMEOUT)))
            last = server.client.run("t[-1]")["result"]
            require(np.all(last == block[-1]), f"{name}: wrong result")
        shutil.rmtree(folder / "data", ignore_errors=True)
        os.sync()
        return seconds

    def write(_budget: float) -> float:
        seconds = seconds_of(lambda: write_and_sync(folder / "plain", block, count))
        (folder / "plain").unlink()
        os.sync()
        return seconds

    contenders: dict[str, Contender] = {
        "durably": functools.partial(upload, f"--data_dir={folder}/data"),
        "to memory": functools.partial(upload, "--data_dir="),
        "`write` and `fsync`": write,
    }
    best = race(contenders, math.ceil(3 * options.effort), 0)
    slower = max(seconds for who, seconds in best.items() if who != "durably")
    yield Row(name, slower / best["durably"], times(best), at_least=0.8)


def starting(name: str, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    row, flags = noise(MIB // 4), (f"--data_dir={folder}", "--memory_limit=5GiB")
    with Server(*flags) as server:
        for index in range(4):
            server.client.put(f"t.{index}", np.broadcast_to(row, (GIB // MIB, row.size)))
    files = sorted(path for path in folder.rglob("*") if path.is_file())

    def read_files() -> None:
        buffer = bytearray(MIB)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def evict() -> None:
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read(prepare: Callable[[], None], _budget: float) -> float:
        prepare()
        return seconds_of(read_files)

    def start(prepare: Callable[[], None], _budget: float) -> float:
        prepare()
        begin = time.perf_counter()
        with Server(*flags) as server:
            seconds = time.perf_counter() - begin
            require(np.all(server.client.run("t.3[-1]")["result"] == row), f"{name}: wrong result")
        return seconds

    for source, prepare in {"the disk": evict, "the page cache": read_files}.items():
        contenders = {
            "starting": functools.partial(start, prepare),
            "reading": functools.partial(read, prepare),
        }
        best = race(contenders, math.ceil(2 * options.effort), 0)
        yield Row(
            name.format(source), best["reading"] / best["starting"], times(best), at_least=0.8
        )


def changing(name: str, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    rows, sizes = noise(100, 64), {"1,000,000": 1_000_000, "1,000": 1000}

    def update(size: int, program: str, **inputs: np.ndarray) -> float:
        return seconds_of(lambda: server.client.run(program, inputs, store={"result": f"t.{size}"}))

    def append(size: int) -> float:
        seconds = update(size, f"concat([t.{size}, rows])", rows=rows)
        last = server.client.run(f"t.{size}[{size}:]")["result"]
        require(np.array_equal(last, rows), f"{name}: wrong result")
        update(size, f"t.{size}[:{size}]")
        return seconds

    def scatter(size: int) -> float:
        ids = rng.choice(size, len(rows), replace=False)
        seconds = update(size, f"scatter(t.{size}, ids, rows)", ids=ids, rows=rows)
        changed = server.client.run(f"t.{size}[ids]", {"ids": ids})["result"]
        require(np.array_equal(changed, rows), f"{name}: wrong result")
        return seconds

    with Server(f"--data_dir={folder}/data") as server:
        for size in sizes.values():
            server.client.put(f"t.{size}", noise(size, 64))
        for kind, change in {"append": append, "scatter": scatter}.items():
            samples: dict[str, list[float]] = {label: [] for label in (*sizes, "plain")}
            for _ in range(math.ceil(300 * options.effort)):
                for label, size in sizes.items():
                    samples[label].append(change(size))
                samples["plain"].append(seconds_of(lambda: write_and_sync(folder / "plain", rows)))
            large, small, plain = map(statistics.median, samples.values())
            detail = times({"to 1,000,000": large, "to 1,000": small, "`write` and `fsync`": plain})
            yield Row(name.format(kind), large / small, f"Medians: {detail}", at_most=1.5)


@contextlib.contextmanager
def meanwhile(call: Callable[[], object]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            call()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        result = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        result.result()


def reading(name: str, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    table = noise(200_000, 64)

    def sample() -> Iterator[float]:
        for pause in rng.uniform(0, 0.002, 300):
            time.sleep(pause)
            ids = rng.integers(0, len(table), 10)
            start = time.perf_counter()
            got = server.client.run("t[ids]", {"ids": ids})["result"]
            yield time.perf_counter() - start
            require(np.array_equal(got, table[ids]), f"{name}: wrong result")

    with Server(f"--data_dir={folder}") as server:
        server.client.put("t", table)
        writer, ids = connect(server.address), rng.choice(len(table), 100, replace=False)
        rows = {"ids": ids, "rows": table[ids]}
        stores: dict[str, Callable[[], object]] = {
            "stores of 49 MiB": lambda: writer.put("other", table),
            "scatters to the table that is read": lambda: writer.run(
                "scatter(t, ids, rows)", rows, store={"result": "t"}
            ),
        }
        for kind, store in stores.items():
            idle, busy = list[float](), list[float]()
            for _ in range(math.ceil(3 * options.effort)):
                idle += sample()
                with meanwhile(store):
                    busy += sample()
            p99 = {"idle": float(np.quantile(idle, 0.99)), "busy": float(np.quantile(busy, 0.99))}
            above = 1e3 * (p99["busy"] - p99["idle"])
            yield Row(name.format(kind), above, f"p99: {times(p99)}", at_most=10)


# One call counts, appends 16 KiB, changes 16 KiB in place, and replaces 512 KiB or 4 bytes.
STEP = """
n = {s}.count + 1
log = concat([{s}.log, n + i32(zeros([1, 4096]))])
table = scatter({s}.table, n % 32, n + i32(zeros([4096])))
whole = n + i32(zeros([{width}]))
return n, log, table, whole
"""
FIRST = """
n = i32(0); log = i32(zeros([0, 4096])); table = i32(zeros([32, 4096])); whole = i32(zeros([1]))
return n, log, table, whole
"""


def check_kept(server: Server, series: str, acknowledged: int) -> int:
    """Returns how many steps the series holds. Each must be there whole."""
    count = int(server.client.run(f"{series}.count")["result"])
    require(count in (acknowledged, acknowledged + 1), f"{count} steps, not {acknowledged}")
    log, table, whole = (
        server.client.get(f"{series}.{part}").ravel() for part in ("log", "table", "whole")
    )
    latest = np.maximum(count - (count - np.arange(32)) % 32, 0)
    require(np.array_equal(log, np.arange(1, count + 1).repeat(4096)), "an append is not whole")
    require(np.array_equal(table, latest.repeat(4096)), "a scatter is not whole")
    require(np.all(whole == count), "a store is not whole")
    return count


def kill_repeatedly(folder: Path, kills: int, seed: int) -> int:
    """Two callers store until the server is killed. Returns how many calls were acknowledged."""
    delays, total = np.random.default_rng(seed).uniform(0, 0.12, kills), 0
    widths, acknowledged = {"large": 131072, "small": 1}, dict[str, int]()

    def store(server: Server, series: str, program: str) -> None:
        names = {"n": "count", "log": "log", "table": "table", "whole": "whole"}
        stores = {output: f"{series}.{name}" for output, name in names.items()}
        server.client.run(program, store=stores)

    def keep_storing(server: Server, series: str) -> int:
        for done in itertools.count():
            try:
                store(server, series, STEP.format(s=series, width=widths[series]))
            except halfpipe.Error as error:
                require(error.code == grpc.StatusCode.UNAVAILABLE, str(error))
                return done
        raise AssertionError

    for delay in (*delays, None):
        with Server(f"--data_dir={folder}") as server:
            for series in widths:
                if series in acknowledged:
                    acknowledged[series] = check_kept(server, series, acknowledged[series])
                # Beyond a chunk of the log, it starts over.
                if acknowledged.get(series, math.inf) > 600:
                    server.client.delete(prefix=series)
                    store(server, series, FIRST)
                    acknowledged[series] = 0
            if delay is None:
                break
            with concurrent.futures.ThreadPoolExecutor(len(widths)) as pool:
                results = {series: pool.submit(keep_storing, server, series) for series in widths}
                time.sleep(delay)
                server.kill()
            for series, result in results.items():
                acknowledged[series] += result.result()
                total += result.result()
    return total


def killing(name: str, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    kills, start = math.ceil(1000 * options.effort), time.perf_counter()
    calls = kill_repeatedly(folder, kills, options.seed)
    detail = f"{calls:,} calls acknowledged, in {duration(time.perf_counter() - start)}"
    yield Row(name, kills, detail, at_least=kills)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    parts = {
        "Storing 1 GiB durably, over the speed of the slower of its two halves": storing,
        "Starting with 4 GiB, over the speed of reading the files from {}": starting,
        "A durable {} of 100 rows to 1,000,000, over the same to 1,000": changing,
        "Reads beside durable {}: p99 above idle, ms": reading,
        "Kills at random moments that lost nothing and left no call in part": killing,
    }
    disk = Path(options.disk or ROOT / "build")
    disk.mkdir(exist_ok=True)
    for name, part in parts.items():
        if options.only.search(name):
            with tempfile.TemporaryDirectory(dir=disk) as folder:
                yield from part(name, Path(folder), options)
