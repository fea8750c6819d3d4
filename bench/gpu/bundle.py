"""Runs the bundle's programs on the bundle's own libraries."""

import contextlib
import fnmatch
import importlib.util
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
# Leaves some of 8 minutes for what is under way, and for writing the report.
MOST_SECONDS = 450


class CheckFailed(Exception):
    pass


def command_for(program: str, *arguments: str) -> list[str]:
    # PyTorch's packages may hold the machine's only NVRTC and cuBLASLt.
    torch = importlib.util.find_spec("torch")
    wheels = Path(torch.origin).parents[1].glob("nvidia/*/lib") if torch and torch.origin else []
    system = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    folders = [FOLDER / "lib", *system, *sorted(wheels), "/usr/local/cuda/lib64"]
    libraries = ":".join(str(folder) for folder in folders if folder)
    loader = str(FOLDER / "lib" / "ld-linux-x86-64.so.2")
    return [loader, "--library-path", libraries, str(FOLDER / "bin" / program), *arguments]


class Bundle:
    """`scratch` is an empty folder. `cases` are shell patterns that pick benchmark cases."""

    def __init__(self, device: str, logs: Path, scratch: Path, cases: list[str]) -> None:
        self.device = device
        self.logs = logs
        self.scratch = scratch
        self.kernel_cache = scratch / "kernels"
        self._cases = cases
        self._deadline = time.monotonic() + MOST_SECONDS
        for program in (FOLDER / "bin").iterdir():
            (logs / f"{program.name}.log").write_text("")

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def wants(self, case: str) -> bool:
        """A case is named as in gelu_large.f16, and a pattern may leave out the type."""
        names = case, case.partition(".")[0]
        return any(fnmatch.filter(names, pattern) for pattern in self._cases)

    def seconds(self, most: float) -> float:
        """A time limit that also keeps the whole report within its own."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise CheckFailed(f"the report has used up its {MOST_SECONDS} s")
        return min(most, left)

    def run(
        self, program: str, *arguments: str, seconds: int = 30, env: Mapping[str, str] | None = None
    ) -> tuple[str, str]:
        """Returns what the program printed, which also goes to its log, and how it failed."""
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            try:
                code = subprocess.run(
                    command_for(program, *arguments),
                    stdout=file,
                    stderr=file,
                    timeout=self.seconds(seconds),
                    env={**os.environ, **(env or {})},
                ).returncode
                failure = f"exited with {code}" if code else ""
            except subprocess.TimeoutExpired as error:
                failure = f"did not end in {error.timeout:.0f} s"
            file.seek(0)
            output = file.read()
        with (self.logs / f"{program}.log").open("a") as log:
            log.write(output)
        return output, failure

    def kernels_switched_off(self) -> list[str]:
        """A server's results are right all the same, so only its log shows this."""
        log = (self.logs / "halfpipe-server.log").read_text()
        return sorted(set(re.findall(r"cuda:\d+ runs without .*", log)))

    def cli(self, address: str, *arguments: str) -> str:
        output, failure = self.run("halfpipe", *arguments, f"--server={address}", seconds=60)
        if failure:
            raise CheckFailed(f"halfpipe {failure}:\n{output[-3000:]}")
        return output

    @contextlib.contextmanager
    def server(self, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[str]:
        """Yields the address of a server that is ready."""
        log = self.logs / "halfpipe-server.log"
        with tempfile.TemporaryDirectory() as folder, log.open("a") as file:
            socket = Path(folder, "socket")
            address = f"unix:{socket}"
            usual = [f"--listen={address}", f"--device={self.device}"]
            command = command_for(
                "halfpipe-server", *usual, f"--kernel_cache={self.kernel_cache}", *flags
            )
            deadline = time.monotonic() + self.seconds(60)
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env={**os.environ, **(env or {})}
            )
            health = command_for("halfpipe", "health", f"--server={address}", "--retry_for=0s")
            try:
                while not socket.exists() or subprocess.run(health, capture_output=True).returncode:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise CheckFailed(f"the server did not start:\n{log.read_text()[-3000:]}")
                    time.sleep(0.05)
                yield address
                process.terminate()
                if process.wait(25) != 0:
                    raise CheckFailed(f"on SIGTERM the server exited with {process.returncode}")
            finally:
                process.kill()
                process.wait()
