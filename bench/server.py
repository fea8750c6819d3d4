"""Starts servers on loopback, each with a client."""

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import grpc
import halfpipe
from halfpipe.v1 import compute_pb2, compute_pb2_grpc

from bench.measure import BIN, Contender, race, require, timed

TIMEOUT = 300


def connect(address: str) -> halfpipe.Client:
    """The server treats each as another client. It hides no failure by a retry."""
    return halfpipe.Client(address, timeout=TIMEOUT, retry_for=0)


def bare_stub(address: str) -> compute_pb2_grpc.ComputeServiceStub:
    """For what a client cannot do. It too has a connection of its own."""
    channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    return compute_pb2_grpc.ComputeServiceStub(channel)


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
        self.client = connect(self.address)

    def race(
        self,
        program: str,
        store: Mapping[str, str],
        peers: Mapping[str, Contender],
        rounds: int,
        budget: float,
    ) -> dict[str, float]:
        """The best times of the peers, and of a call on resident tensors, less an empty call's.

        Both are prebuilt requests on a bare stub. A client would do different work for each, and
        the difference would count as the server's.
        """
        run = bare_stub(self.address).Run
        ours = {
            "empty": compute_pb2.RunRequest(program="f16(1)"),
            "Halfpipe": compute_pb2.RunRequest(program=program, store=store),
        }
        runs = {name: timed(functools.partial(run, each)) for name, each in ours.items()}
        seconds = race({**peers, **runs}, rounds, budget, (*peers,))
        seconds["Halfpipe"] -= seconds.pop("empty")
        return seconds
