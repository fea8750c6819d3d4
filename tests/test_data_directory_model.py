"""Random stores, deletes, backups and restarts of a real server, against a model in NumPy.

HALFPIPE_SEED picks another sequence.
"""

import os
import subprocess
from pathlib import Path
from typing import Any

import halfpipe
import numpy as np
from harness import BIN, DTYPES, TIMEOUT, Server, eventually

NAMES = ["a", "a.b", "a.B", "ab", "../é %?#'\"", "1e3"]
# From empty, past a slab's limit and the catalogue's, to more than a chunk.
SIZES = [0, 200, 30_000, 40_000, 100_000, 300_000, 300_000, 2_500_000, 8_500_000]


class Operator:
    def __init__(self, folder: Path, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.folder = folder
        self.data = folder / "0"
        self.server = Server(f"--data_dir={self.data}")
        self.tensors: dict[str, np.ndarray] = {}
        self.durable: set[str] = set()

    def pick(self, choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def rows(self, like: np.ndarray, count: int) -> np.ndarray:
        return self.random.integers(0, 4, (count, *like.shape[1:]), np.uint8).astype(like.dtype)

    def store(self, program: str, inputs: dict, results: dict[str, tuple[str, np.ndarray]]) -> None:
        """`results` has each output's resident name and expected value."""
        options: dict[str, Any] = {"store": {out: name for out, (name, _) in results.items()}}
        if self.random.random() < 0.15:
            options["ttl"] = 3600
        self.server.run(program, inputs, **options)
        for name, array in results.values():
            self.tensors[name] = array
            (self.durable.discard if "ttl" in options else self.durable.add)(name)

    def upload(self) -> None:
        dtype = np.dtype(DTYPES[self.pick([*DTYPES, "f16", "f32"])])
        like, name = np.empty((0, self.pick([3, 64, 250])), dtype), self.pick(NAMES)
        array = self.rows(like, self.pick(SIZES) // (like.shape[1] * dtype.itemsize))
        self.server.put(name, array)
        self.tensors[name] = array
        self.durable.add(name)

    def derive(self, source: str) -> None:
        t, inputs = self.tensors[source], {"t": halfpipe.Resident(source)}
        target = self.pick([source, source, self.pick(NAMES)])
        other = self.pick([name for name in NAMES if name != target])
        n = int(len(t) * self.pick([0.3, 0.9, 0.999]))
        new = self.rows(t, self.pick([1, 1, 20, 700]))
        longer = np.concatenate([t, new])
        kind = self.pick(["alias", "cut", "cast", "product", "two", *["append", "scatter"] * 3])
        if kind == "alias":
            self.store("t", inputs, {"result": (other, t)})
        elif kind == "cut":
            self.store(f"t[:{n}]", inputs, {"result": (target, t[:n])})
        elif kind == "cast":
            dtype = self.pick(["u8", "i8"] if t.itemsize == 1 else list(DTYPES))
            self.store(f"{dtype}(t)", inputs, {"result": (target, t.astype(DTYPES[dtype]))})
        elif kind == "product" and len(t) > 0 and t.dtype.kind in "fV":
            for _ in range(3):  # enough to interleave it
                self.server.run("max(t[:1] @ t.T)", inputs)
        elif kind == "two":
            program = f"p = concat([t, new])\nq = t[:{n}]\nreturn p, q"
            self.store(program, inputs | {"new": new}, {"p": (target, longer), "q": (other, t[:n])})
        elif kind == "append":
            self.store("concat([t, new])", inputs | {"new": new}, {"result": (target, longer)})
        elif kind == "scatter" and len(t) > 0:
            ids, changed = self.random.integers(-len(t), len(t), len(new)), t.copy()
            for index, row in zip(ids, new, strict=True):
                changed[index] = row
            inputs |= {"ids": ids, "new": new}
            self.store("scatter(t, ids, new)", inputs, {"result": (target, changed)})

    def delete(self, prefix: str) -> None:
        gone = {name for name in self.tensors if f"{name}.".startswith(f"{prefix}.")}
        assert self.server.client.delete(prefix=prefix) == len(gone)
        self.tensors = {name: array for name, array in self.tensors.items() if name not in gone}
        self.durable -= gone

    def restart(self) -> None:
        way = self.pick(["kill", "kill", "stop", "restore"])
        if way == "restore":
            old, self.data = self.data, self.folder / str(int(self.data.name) + 1)
            backup = f"{self.data}.backup"
            for folder, flag in ((old, "--backup"), (self.data, "--restore")):
                line = [BIN / "halfpipe-server", f"--data_dir={folder}", f"{flag}={backup}"]
                subprocess.run(line, check=True, capture_output=True, timeout=TIMEOUT)
        if way != "stop":
            self.server.kill()
        self.server.stop()
        self.server = Server(f"--data_dir={self.data}")
        self.tensors = {name: self.tensors[name] for name in sorted(self.durable)}
        assert sorted(self.server.names()) == list(self.tensors)
        for name, want in self.tensors.items():
            got = self.server.get(name)
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            assert np.array_equal(got.view(np.uint8), want.view(np.uint8)), name


def test_a_restart_finds_what_was_stored(tmp_path: Path) -> None:
    operator = Operator(tmp_path, int(os.environ.get("HALFPIPE_SEED", 1)))
    try:
        for step in range(1, 301):
            chance = operator.random.random()
            if chance < 0.1 or not operator.tensors:
                operator.upload()
            elif chance < 0.15:
                operator.delete(operator.pick(NAMES))
            else:
                operator.derive(operator.pick(list(operator.tensors)))
            if step % 30 == 0:
                operator.restart()
        for name in NAMES:
            operator.delete(name)
        eventually(lambda: not any((operator.data / "pieces").iterdir()))
    finally:
        operator.server.stop()
