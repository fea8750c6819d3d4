"""The Python client beside the same calls through bare stubs, both from NumPy to NumPy."""

import argparse
import asyncio
import math
import resource
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import halfpipe
import numpy as np
from halfpipe.v1 import compute_pb2 as pb
from halfpipe.v1 import compute_pb2_grpc as pb_grpc

from bench.measure import MIB, Row, require, times
from bench.server import Server

PROGRAM = "y = x + 1"
Call = Callable[[], Awaitable[np.ndarray]]


def bare_request(x: np.ndarray) -> Any:
    tensor = pb.Tensor(dtype="f16", shape=x.shape, data=x.tobytes())
    return pb.RunRequest(program=PROGRAM, inputs={"x": tensor})


def bare_output(reply: Any) -> np.ndarray:
    y = reply.outputs["y"]
    return np.frombuffer(y.data, np.float16).reshape(tuple(y.shape))


def bare_stream(stub: Any, x: np.ndarray) -> np.ndarray:
    def messages() -> Iterator[Any]:
        inputs = {"x": pb.Tensor(dtype="f16", shape=x.shape)}
        yield pb.RunStreamRequest(start=pb.RunRequest(program=PROGRAM, inputs=inputs))
        for offset in range(0, x.size, MIB // 2):
            data = x[offset : offset + MIB // 2].tobytes()
            yield pb.RunStreamRequest(chunk=pb.Chunk(name="x", offset=offset, data=data))

    y = np.empty_like(x)
    for reply in stub.RunStream(messages()):
        if reply.HasField("chunk"):
            elements = np.frombuffer(reply.chunk.data, np.float16)
            y[reply.chunk.offset :][: elements.size] = elements
    return y


async def median_times(calls: dict[str, Call], rounds: int, repeats: int) -> dict[str, float]:
    """The contenders alternate, and every result is checked."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(repeats):
                start = time.perf_counter()
                y = await call()
                samples[name].append(time.perf_counter() - start)
                bits = y.view(np.uint16)
                require(bits.min() == bits.max() and y[0] == 2, f"{name}: wrong result")
                del y, bits
    return {name: statistics.median(each) for name, each in samples.items()}


async def small_calls(address: str, asynchronous: bool, rounds: int) -> dict[str, float]:
    x = np.ones(512, np.float16)
    api: Any = grpc.aio if asynchronous else grpc
    stub = pb_grpc.ComputeServiceStub(api.insecure_channel(address))
    client: Any = halfpipe.AsyncClient(address) if asynchronous else halfpipe.Client(address)

    async def ours() -> np.ndarray:
        outputs = client.run(PROGRAM, {"x": x})
        return (await outputs if asynchronous else outputs)["y"]

    async def bare() -> np.ndarray:
        reply = stub.Run(bare_request(x))
        return bare_output(await reply if asynchronous else reply)

    return await median_times({"Halfpipe": ours, "bare stubs": bare}, rounds, 100)


def large_rows(address: str, rounds: int) -> Iterator[Row]:
    x = np.ones(512 * MIB, np.float16)
    stub = pb_grpc.ComputeServiceStub(grpc.insecure_channel(address))
    client = halfpipe.Client(address)

    async def ours() -> np.ndarray:
        return client.run(PROGRAM, {"x": x})["y"]

    async def bare() -> np.ndarray:
        return bare_stream(stub, x)

    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    asyncio.run(median_times({"Halfpipe": ours}, 1, 1))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    seconds = asyncio.run(median_times({"Halfpipe": ours, "bare stubs": bare}, rounds, 1))
    ratio = seconds["bare stubs"] / seconds["Halfpipe"]
    yield Row("1 GiB up and back, over bare stubs' speed", ratio, times(seconds), at_least=0.9)
    extra = round((peak - before - x.nbytes) / MIB)
    yield Row("The client's MiB beyond the input and the output", extra, at_most=128)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with Server() as server:
        for kind in ("Client", "AsyncClient"):
            if options.only.search(name := f"A 1 KiB call's time by `{kind}`, over bare stubs'"):
                rounds = math.ceil(60 * options.effort)
                seconds = asyncio.run(small_calls(server.address, kind != "Client", rounds))
                ratio = seconds["Halfpipe"] / seconds["bare stubs"]
                yield Row(name, ratio, times(seconds), at_most=1.15)
        if options.only.search("1 GiB up and back"):
            yield from large_rows(server.address, math.ceil(5 * options.effort))
