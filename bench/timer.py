"""Drives bench-timer, whose source lists the commands."""

import subprocess
from collections.abc import Collection, Mapping

import numpy as np

from bench.measure import BIN, THREADS, Contender, dtype_name, require


class Timer:
    def __init__(self, threads: int = THREADS) -> None:
        command = [str(BIN / "bench-timer"), str(threads)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        self._commands, self._replies = self._process.stdin, self._process.stdout

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def load(
        self, program: str, tensors: Mapping[str, np.ndarray], resident: Collection[str] = ()
    ) -> np.ndarray:
        """Returns the program's result, flat and in the type of the first tensor."""
        for name, array in tensors.items():
            words = name, dtype_name(array), int(name in resident), array.ndim, *array.shape
            self._send("tensor", *words, data=array.tobytes())
        self._send("program", len(program.encode()), data=program.encode())
        self._send("output")
        dtype = next(iter(tensors.values())).dtype
        return np.frombuffer(self._replies.read(int(self._reply())), dtype)

    def contender(self, command: str = "run", *arguments: int) -> Contender:
        def best_seconds(budget: float) -> float:
            self._send(command, budget, *arguments)
            return float(self._reply())

        return best_seconds

    def _send(self, *words: object, data: bytes = b"") -> None:
        self._commands.write(" ".join(map(str, words)).encode() + b"\n")
        self._commands.write(data)
        self._commands.flush()

    def _reply(self) -> bytes:
        line = self._replies.readline()
        require(bool(line), "bench-timer has ended")
        return line
