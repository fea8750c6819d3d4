"""Starts servers on loopback, and calls Halfpipe through stock gRPC stubs."""

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np

from bench.measure import BIN, DTYPES, MIB, ROOT, Contender, dtype_name, race, require, timed

# grpcio-tools compiles the contract as it is imported.
sys.path.append(str(ROOT / "proto"))
pb, pb_grpc = grpc.protos_and_services("halfpipe/v1/compute.proto")

Arrays = Mapping[str, np.ndarray]
TIMEOUT = 300


def pack(value: np.ndarray | str) -> Any:
    """An array, or the name of a resident tensor."""
    if isinstance(value, str):
        return pb.Tensor(resident=value)
    return pb.Tensor(dtype=dtype_name(value), shape=value.shape, data=value.tobytes())


def request(
    program: str, inputs: Mapping[str, np.ndarray | str] | None = None, **options: Any
) -> Any:
    tensors = {name: pack(value) for name, value in (inputs or {}).items()}
    return pb.RunRequest(program=program, inputs=tensors, **options)


def unpack(tensor: Any) -> np.ndarray:
    return np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tuple(tensor.shape))


def stream_messages(
    program: str, shape: tuple[int, ...], dtype: str, blocks: Iterable[np.ndarray], **options: Any
) -> Iterator[Any]:
    """For a program with one input, `x`, whose elements are those of `blocks`."""
    inputs = {"x": pb.Tensor(dtype=dtype, shape=shape)}
    yield pb.RunStreamRequest(start=pb.RunRequest(program=program, inputs=inputs, **options))
    offset = 0
    for block in blocks:
        flat, step = block.reshape(-1), MIB // block.itemsize
        for part in np.split(flat, range(step, flat.size, step)):
            yield pb.RunStreamRequest(chunk=pb.Chunk(name="x", offset=offset, data=part.tobytes()))
            offset += part.size


def chunks(replies: Iterable[Any]) -> Iterator[Any]:
    return (reply.chunk for reply in replies if reply.HasField("chunk"))


def connect(address: str) -> Any:
    """A stub with a connection of its own, which the server treats as another client."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return pb_grpc.ComputeServiceStub(grpc.insecure_channel(address, options))


class Process:
    """A program that prints `listening on ADDRESS` when it is ready."""

    def __init__(self, *command: str | Path) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT)
        deadline = time.monotonic() + TIMEOUT
        while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)\n", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                sys.exit(f"{command[0]} did not start:\n{self.log()}")
            time.sleep(0.005)
        self.address = found[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        crashed = self.process.returncode is None and self.process.poll() is not None
        self.kill()
        require(not crashed, f"a server ended by itself:\n{self.log()[-2000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def resident_mib(self, peak: bool = False) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) / 1024

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


class Server(Process):
    def __init__(self, *flags: str) -> None:
        super().__init__(BIN / "halfpipe-server", "--listen=127.0.0.1:0", "--device=cpu", *flags)
        self.stub = connect(self.address)

    def put(self, name: str, array: np.ndarray) -> None:
        self.put_blocks(name, array.shape, dtype_name(array), [array])

    def put_blocks(
        self, name: str, shape: tuple[int, ...], dtype: str, blocks: Iterable[np.ndarray]
    ) -> None:
        messages = stream_messages("x", shape, dtype, blocks, store={"result": name})
        list(self.stub.RunStream(messages, timeout=TIMEOUT))

    def download(self, name: str) -> bytes:
        ask = pb.RunStreamRequest(start=request("x", {"x": name}))
        replies = self.stub.RunStream(iter([ask]), timeout=TIMEOUT)
        return b"".join(chunk.data for chunk in chunks(replies))

    def run(self, program: str, inputs: Arrays | None = None) -> dict[str, np.ndarray]:
        reply = self.stub.Run(request(program, inputs), timeout=TIMEOUT)
        return {name: unpack(tensor) for name, tensor in reply.outputs.items()}

    def race(
        self, call: Any, peers: Mapping[str, Contender], rounds: int, budget: float
    ) -> dict[str, float]:
        """The best times of the peers, and of a request, less that of an empty one."""
        ours = {"empty": request("f16(1)"), "Halfpipe": call}
        runs = {name: timed(functools.partial(self.stub.Run, each)) for name, each in ours.items()}
        seconds = race({**peers, **runs}, rounds, budget, (*peers,))
        seconds["Halfpipe"] -= seconds.pop("empty")
        return seconds
