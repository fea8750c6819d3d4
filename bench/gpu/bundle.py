"""Runs the bundle's programs on the bundle's own libraries."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent


class CheckFailed(Exception):
    pass


class Bundle:
    def __init__(self, device: str, logs: Path) -> None:
        self.device = device
        self.logs = logs
        self.address = ""
        # PyTorch's packages may hold the machine's only NVRTC and cuBLASLt.
        wheels = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/lib"))
        system = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        folders = [FOLDER / "lib", *system, *wheels, "/usr/local/cuda/lib64"]
        self._library_path = ":".join(str(folder) for folder in folders if folder)

    def command(self, program: str, *arguments: str) -> list[str]:
        loader = str(FOLDER / "lib" / "ld-linux-x86-64.so.2")
        path = str(FOLDER / "bin" / program)
        return [loader, "--library-path", self._library_path, path, *arguments]

    def run(self, program: str, *arguments: str, seconds: int = 30) -> str:
        """Returns what the program printed, which also goes to its log."""
        log = self.logs / f"{program}.log"
        with log.open("a+") as file:
            start = file.tell()
            try:
                code = subprocess.run(
                    self.command(program, *arguments),
                    stdout=file,
                    stderr=file,
                    timeout=seconds,
                    env={**os.environ, "HALFPIPE_DEVICE": self.device},
                ).returncode
                outcome = f"exited with {code}" if code else ""
            except subprocess.TimeoutExpired:
                outcome = f"did not end in {seconds} s"
            file.seek(start)
            output = file.read()
        if outcome:
            raise CheckFailed(f"{program} {outcome}:\n{output[-3000:]}")
        return output

    def cli(self, *arguments: str) -> str:
        return self.run("halfpipe", *arguments, f"--server={self.address}")

    @contextlib.contextmanager
    def server(self) -> Iterator[None]:
        log = self.logs / "halfpipe-server.log"
        with tempfile.TemporaryDirectory() as folder, log.open("a") as file:
            socket = Path(folder, "socket")
            self.address = f"unix:{socket}"
            flags = [f"--listen={self.address}", f"--device={self.device}"]
            process = subprocess.Popen(
                self.command("halfpipe-server", *flags), stdout=file, stderr=file
            )
            try:
                deadline = time.monotonic() + 40
                while not socket.exists():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise CheckFailed(f"the server did not start:\n{log.read_text()[-3000:]}")
                    time.sleep(0.1)
                self.cli("health", "--retry_for=25s")
                yield
                process.terminate()
                if process.wait(25) != 0:
                    raise CheckFailed(f"on SIGTERM the server exited with {process.returncode}")
            finally:
                process.kill()
                process.wait()
