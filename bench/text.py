"""The CLI reading a large CSV file, beside numpy.loadtxt."""

import argparse
import functools
import io
import math
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.measure import BIN, MIB, Row, race, require, timed, times
from bench.server import Server

FILE_BYTES = 100_000_000
# How each kind of file writes its values, and how many columns it has.
TABLES = {
    "floats of 7 digits": ("%.7g", 64),
    "floats as `savetxt` writes them": ("%.18e", 10),
    "integer ids": ("%d", 3),
}


def write_table(path: Path, style: str, columns: int) -> None:
    """Repeats a block of rows, since formatting them all would take longer than the race."""
    rng, shape = np.random.default_rng(0), (200_000 // columns, columns)
    block = io.BytesIO()
    values = rng.integers(0, 10**7, shape) if style == "%d" else rng.standard_normal(shape)
    np.savetxt(block, values, style, ",")
    path.write_bytes(block.getvalue() * round(FILE_BYTES / block.tell()))


def reading(name: str, server: Server, path: Path, rounds: int) -> Iterator[Row]:
    """The CLI's time and memory are those of the whole command, with its start and its upload."""
    style, columns = TABLES[name]
    write_table(path, style, columns)
    dtype = np.int64 if style == "%d" else np.float32
    load = functools.partial(np.loadtxt, path, dtype, delimiter=",")
    command: list[str | Path] = [
        BIN / "halfpipe",
        "put",
        "table",
        path,
        f"--server={server.address}",
    ]
    # A child of this process would inherit its peak, so GNU time stands between them.
    peak_kib = subprocess.check_output(["time", "-f%M", *command], stderr=subprocess.STDOUT)
    require(np.array_equal(server.client.get("table"), load()), f"{name}: wrong result")

    put = functools.partial(subprocess.check_call, command)
    best = race({"Halfpipe": timed(put), "NumPy": timed(load)}, rounds, 0)
    yield Row(f"100 MB of {name}", best["NumPy"] / best["Halfpipe"], times(best), at_least=2)
    peak, size = int(peak_kib) * 1024, path.stat().st_size
    yield Row("Its peak memory, over the file's size", peak / size, f"{peak // MIB} MiB", at_most=2)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        for name in filter(options.only.search, TABLES):
            yield from reading(name, server, Path(folder, "x.csv"), math.ceil(3 * options.effort))
