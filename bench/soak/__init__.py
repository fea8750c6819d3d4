"""Many clients at once for a long time. Every answer must be exact."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bench.measure import Row
from bench.server import Server
from bench.soak import conversations, matrices
from bench.soak.caller import Caller, Tally
from bench.soak.mixed import MixedCaller

MakeCaller = Callable[[str, int, int], Caller]


def run_crowd(make: MakeCaller, indices: range, address: str, seed: int, seconds: float) -> Tally:
    callers = [make(address, seed, index) for index in indices]
    end = time.monotonic() + seconds
    with concurrent.futures.ThreadPoolExecutor(len(callers)) as pool:
        return sum(pool.map(lambda caller: caller.call_until(end), callers), Tally())


def soak(seed: int, seconds: float) -> tuple[dict[str, Tally], list[float], int]:
    """Returns each crowd's outcomes, samples of the resident set, and the calls left active."""
    with tempfile.TemporaryDirectory() as folder:
        llama = conversations.small_llama(Path(folder))
        scripts = conversations.rehearse(llama, seed)
        talker = functools.partial(conversations.Talker, llama=llama, scripts=scripts)
        crowds: dict[str, tuple[MakeCaller, range]] = {
            "mixed calls": (MixedCaller, range(40)),
            "conversations": (talker, range(40, 52)),
            "changing weights": (matrices.Sharer, range(52, 64)),
        }
        # Each crowd has a process. Under one interpreter lock, calls that could share a pass over
        # the weights would seldom be in the server together. gRPC does not survive a fork.
        spawn = multiprocessing.get_context("spawn")
        with (
            Server(*llama.flags) as server,
            concurrent.futures.ProcessPoolExecutor(len(crowds), spawn) as pool,
        ):
            matrices.upload(server)
            results = {
                name: pool.submit(run_crowd, *crowd, server.address, seed, seconds)
                for name, crowd in crowds.items()
            }
            samples = []
            while concurrent.futures.wait(results.values(), seconds / 1000).not_done:
                samples.append(server.resident_mib())
            time.sleep(1)
            left = server.client.info().active_runs
    return {name: result.result() for name, result in results.items()}, samples, left


def rows(options: argparse.Namespace) -> Iterator[Row]:
    length = options.soak_seconds
    if length <= 0 or not options.only.search("soak"):
        return
    tallies, samples, left = soak(options.seed, length)
    for crowd, counts in tallies.items():
        detail = ", ".join(f"{counts[each]:,} {each}" for each in ("right", "cancelled", "late"))
        name = f"Wrong answers and other failures in {length:g} s: {crowd}"
        yield Row(name, counts["wrong"] + counts["failed"], detail, at_most=0)
    yield Row("Calls still active a second later", left, at_most=0)
    # The resident set moves with the calls in flight, so it is taken as medians: one over the last
    # sixth of the first tenth of the run, and one over each later tenth.
    first, *later = np.array_split(samples, 10)
    start, *sizes = (statistics.median(part) for part in (first[len(first) * 5 // 6 :], *later))
    detail = f"From {start:.0f}, by tenths of the run: " + ", ".join(f"{s:.0f}" for s in sizes)
    name = f"Growth of the resident set after {length / 10:g} s, MiB"
    yield Row(name, max(sizes) - start, detail, at_most=20)
