"""Resident weights that clients multiply by, while others read, grow, shrink and replace them.

Every version of a matrix is the first rows of one array of small whole numbers, plus one number
that names the version. So each answer is exact, and shows if it mixed two versions.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from halfpipe import Resident

from bench.measure import DTYPES
from bench.server import Server
from bench.soak.caller import Caller, Kind

VERSIONS = 32


class Family:
    """The versions that two resident names hold. They may share rows."""

    def __init__(self, name: str, dtype: str, fewest: int, most: int, depth: int) -> None:
        self.dtype, self.fewest, self.most, self.depth = dtype, fewest, most, depth
        self.names, self.base_name = [f"{name}.a", f"{name}.b"], f"{name}.base"
        rng = np.random.default_rng(depth)
        self.base = rng.integers(-3, 4, (most, depth), np.int8)
        self.base[0, 0] = 0  # so that a version's first element is its number
        # Callers pick their rows among these, which leaves them little to compute.
        self.x = rng.integers(-3, 4, (64, depth), np.int8)
        self.products = np.einsum("ik,jk", self.x, self.base, dtype=np.int32)
        self.sums = self.x.sum(1, keepdims=True)

    def version(self, rows: int, number: int) -> np.ndarray:
        return (self.base[:rows] + np.int8(number)).astype(DTYPES[self.dtype])


@functools.cache
def families() -> list[Family]:
    """1 to 3 MiB each. One has an odd K, and one a K that is summed in more than one chain."""
    return [
        Family("even", "f16", 1024, 1400, 512),
        Family("odd", "bf16", 700, 1000, 777),
        Family("deep", "f16", 270, 400, 4200),
    ]


def upload(server: Server) -> None:
    for family in families():
        server.client.put(family.base_name, family.version(family.most, 0))
        for name in family.names:
            server.client.put(name, family.version(family.fewest, 0))


def one_version(got: np.ndarray, base: np.ndarray, slope: Any = 1) -> bool:
    """Whether `got` is `base + slope * number`, for the number of a single version."""
    if got.shape != base.shape:
        return False
    extra, slope = got.astype(np.float32) - base, np.broadcast_to(slope, got.shape)
    steepest = np.abs(slope).argmax() if any(slope.strides) else 0
    number = extra.flat[steepest] / (slope.flat[steepest] or 1)
    return number in range(VERSIONS) and bool(np.all(extra == number * slope))


class Sharer(Caller):
    """The programs call the matrix `w`, so that calls on different matrices share a program."""

    def kinds(self) -> dict[Kind, float]:
        kinds: dict[Callable[[Family, str], bool], float] = {
            self.on_the_right: 0.5,
            self.on_the_left: 0.12,
            self.along_the_other_axis: 0.05,
            self.by_some_rows: 0.04,
            self.gather: 0.08,
            self.read_block: 0.04,
            self.download: 0.03,
            self.append: 0.08,
            self.shrink: 0.02,
            self.replace: 0.02,
            self.compute_anew: 0.02,
        }
        return {self.on_some_matrix(kind): share for kind, share in kinds.items()}

    def on_some_matrix(self, kind: Callable[[Family, str], bool]) -> Kind:
        @functools.wraps(kind)
        def call() -> bool:
            # Crowding one family for a while makes calls meet there. The others' weights are left
            # without a reader, which is when the server can change them in place.
            crowded = int(time.monotonic() * 4) + (self.rng.random() < 0.1)
            family = families()[crowded % len(families())]
            return kind(family, self.pick_name(family))

        return call

    def pick_name(self, family: Family) -> str:
        return family.names[int(self.rng.random() < 0.2)]

    def pick_rows(self, family: Family) -> np.ndarray:
        most = 5 if self.rng.random() < 0.8 else 200
        return self.rng.integers(0, len(family.x), self.size(1, most))

    def length(self, family: Family) -> int:
        return int(self.rng.integers(family.fewest, family.most))

    def read(self, program: str, family: Family, name: str, x: np.ndarray) -> np.ndarray:
        x = x.astype(DTYPES[family.dtype])
        return self.run(program, {"w": Resident(name), "x": x})["result"]

    def is_product(self, got: np.ndarray, family: Family, rows: np.ndarray) -> bool:
        want = family.products[rows, : max(got.shape[1], family.fewest)]
        return one_version(got, want, family.sums[rows])

    def on_the_right(self, family: Family, name: str) -> bool:
        rows = self.pick_rows(family)
        got = self.read("f32(x @ w.T)", family, name, family.x[rows])
        return self.is_product(got, family, rows)

    def on_the_left(self, family: Family, name: str) -> bool:
        rows = self.pick_rows(family)
        got = self.read("f32(w @ x)", family, name, family.x[rows].T)
        return self.is_product(got.T, family, rows)

    def by_some_rows(self, family: Family, name: str) -> bool:
        rows, start = self.pick_rows(family), int(self.rng.integers(40))
        got = self.read(f"f32(x @ w[{start}:{family.fewest}].T)", family, name, family.x[rows])
        return one_version(got, family.products[rows, start : family.fewest], family.sums[rows])

    def along_the_other_axis(self, family: Family, name: str) -> bool:
        """The rows are K here, so the reply also says how many there were."""
        x = self.rng.integers(-3, 4, (self.size(1, 4), family.most), np.int8)
        program = "rows = i64(w.shape[0]); y = f32(x[:, :w.shape[0]] @ w); return y, rows"
        got = self.run(program, {"w": Resident(name), "x": x.astype(DTYPES[family.dtype])})
        x = x[:, : int(got["rows"])]
        want = np.einsum("ik,kj", x, family.base[: x.shape[1]], dtype=np.int32)
        return one_version(got["y"], want, x.sum(1, keepdims=True))

    def gather(self, family: Family, name: str) -> bool:
        """Gathers rows and multiplies by the same matrix, as a model with tied embeddings does."""
        ids, rows = self.rng.integers(0, family.fewest, self.size(1, 40)), self.pick_rows(family)
        x = family.x[rows].astype(DTYPES[family.dtype])
        program = "found = w[ids]; y = f32(x @ w.T); return found, y"
        got = self.run(program, {"w": Resident(name), "ids": ids, "x": x})
        gathered = one_version(got["found"], family.base[ids])
        return gathered and self.is_product(got["y"], family, rows)

    def read_block(self, family: Family, name: str) -> bool:
        row, column = self.rng.integers(family.fewest - 40), self.rng.integers(family.depth - 40)
        program = f"x[{row}:{row + 40}, {column}:{column + 40}].T"
        got = self.run(program, {"x": Resident(name)})["result"]
        return one_version(got.T, family.base[row : row + 40, column : column + 40])

    def download(self, family: Family, name: str) -> bool:
        if self.rng.random() < 0.5:
            got = self.run("x", {"x": Resident(name)})["result"]
        else:
            data = self.stream("x", {"x": Resident(name)})
            got = np.frombuffer(data, DTYPES[family.dtype]).reshape(-1, family.depth)
        return one_version(got, family.base[: max(len(got), family.fewest)])

    def update(self, program: str, family: Family, name: str) -> bool:
        """Storing under the other name leaves two versions that share their rows."""
        store = {"y": name if self.rng.random() < 0.8 else self.pick_name(family)}
        return not self.run(program, {"w": Resident(name)}, store=store)

    def append(self, family: Family, name: str) -> bool:
        new = f"{family.base_name}[w.shape[0]:w.shape[0] + {self.size(1, 40)}] + w[0, 0]"
        return self.update(f"y = concat([w, {new}])", family, name)

    def shrink(self, family: Family, name: str) -> bool:
        return self.update(f"y = w[:{self.length(family)}]", family, name)

    def compute_anew(self, family: Family, name: str) -> bool:
        number = self.rng.integers(VERSIONS)
        return self.update(f"y = w - w[0, 0] + {number}", family, name)

    def replace(self, family: Family, name: str) -> bool:
        w = family.version(self.length(family), int(self.rng.integers(VERSIONS)))
        return not self.run("x", {"x": w}, store={"result": name})
