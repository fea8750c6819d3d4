"""The C++ SDK and the server against bare gRPC, with both ends on this machine's cores."""

import argparse
import functools
import math
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence

from bench.measure import BIN, Row, race, require, times
from bench.server import TIMEOUT, Process, Server

WIRE = str(BIN / "bench-wire")
Flags = Sequence[str]


def wire(*arguments: str) -> list[float]:
    output = subprocess.check_output([WIRE, *arguments], timeout=TIMEOUT)
    return [float(word) for word in output.split()]


def small_calls(flags: Flags, budget: float, callers: int) -> tuple[float, float]:
    median, calls, failures = wire("call", f"--seconds={budget}", f"--callers={callers}", *flags)
    require(failures == 0, "a small call failed, or had a wrong result")
    return median, budget / calls


def median_call(flags: Flags, budget: float) -> float:
    return small_calls(flags, budget, callers=1)[0]


def time_between_calls(flags: Flags, budget: float) -> float:
    return small_calls(flags, budget, callers=8)[1]


def stream_time(flags: Flags, _budget: float) -> float:
    return wire("stream", "--stream_mib=1024", *flags)[0]


def rows(options: argparse.Namespace) -> Iterator[Row]:
    with (
        Server() as server,
        Process(WIRE, "echo") as synchronous,
        Process(WIRE, "echo", "--callbacks") as callbacks,
    ):
        echoes = {
            "synchronous echo": [f"--servers={synchronous.address}", "--echoes"],
            "callback echo": [f"--servers={callbacks.address}", "--echoes"],
        }

        def run(
            measure: Callable[[Flags, float], float], others: dict[str, list[str]], rounds: int
        ) -> tuple[float, dict[str, float]]:
            """Returns the fastest other's time over Halfpipe's, and all the times."""
            everyone = {"Halfpipe": [f"--servers={server.address}", "--sdk"]} | others
            contenders = {name: functools.partial(measure, f) for name, f in everyone.items()}
            seconds = race(contenders, math.ceil(rounds * options.effort), 0.4)
            return min(seconds[name] for name in others) / seconds["Halfpipe"], seconds

        if options.only.search(name := "A 1 KiB call's time, over a bare echo's"):
            with Process(WIRE, "raw-echo") as raw:
                same_api = "echo on the same API"
                echo = {same_api: [f"--servers={raw.address}", "--echoes"]}
                _, seconds = run(median_call, echo | echoes, 8)
            yield Row(name, seconds["Halfpipe"] / seconds[same_api], times(seconds), at_most=1.15)
        if options.only.search(name := "1 KiB calls a second from 8 callers, over PyTorch's"):
            with Process(sys.executable, "-m", "bench.torch_server") as python:
                peer = {"PyTorch behind Python gRPC": [f"--servers={python.address}"]}
                ratio, seconds = run(time_between_calls, peer, 8)
            detail = ", ".join(f"{who} {1 / each:,.0f}" for who, each in seconds.items())
            yield Row(name, ratio, detail, at_least=3)
        if options.only.search(name := "1 GiB streamed through `x + 1`, over an echo's throughput"):
            ratio, seconds = run(stream_time, echoes, 3)
            detail = ", ".join(f"{who} {2**30 / s / 1e9:.2f} GB/s" for who, s in seconds.items())
            yield Row(name, ratio, detail, at_least=0.8)
