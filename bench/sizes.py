"""A call at a size that the server has not seen, over the same call at a size that it has.

A size is new only once, so there is no best time to take. Each is called twice in a row instead,
and the figure is the median ratio of those pairs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

from bench import llama, minilm
from bench.measure import Row, check_close, duration, require
from bench.server import TIMEOUT, Server, request, unpack

Pairs = list[tuple[float, float]]  # seconds at a new size, and at the same size again


def time_pair(server: Server, requests: list[object], output: str, pairs: Pairs) -> np.ndarray:
    """Times two calls that must give the same output, and returns that."""
    seconds, results = [], []
    for each in requests:
        start = time.perf_counter()
        reply = server.stub.Run(each, timeout=TIMEOUT)
        seconds.append(time.perf_counter() - start)
        results.append(unpack(reply.outputs[output]))
    require(np.array_equal(*results), "a new size and a repeated one gave different answers")
    pairs.append((seconds[0], seconds[1]))
    return results[0]


def sentences(folder: str, rng: np.random.Generator, rounds: int) -> Pairs:
    """Lengths of ordinary sentences, in random order. Each round has a new server."""
    embed, flags = minilm.random_minilm(folder)
    pairs: Pairs = []
    for _ in range(rounds):
        answers = []
        with Server(*flags) as server:
            for index, length in enumerate([64, *rng.permutation(range(8, 64))]):
                ids = rng.integers(1000, 30_000, (1, length))
                call = request(minilm.PROGRAM, {"ids": ids, "mask": np.ones_like(ids)})
                # The first call compiles the program, which is not what a new size costs.
                got = time_pair(server, [call, call], "embedding", pairs if index else [])
                answers.append((ids, got))
        for ids, got in answers:  # afterwards, since PyTorch's threads would slow the server
            check_close("MiniLM", got, embed(ids).numpy())
    return pairs


def tokens(folder: str, rng: np.random.Generator, rounds: int) -> Pairs:
    """Two chats go in step, so that both calls really append. They take turns to go first."""
    logits_of, flags = llama.random_llama(folder)
    prompt, steps = rng.integers(1000, 40_000, 64), rng.integers(1000, 40_000, (40 * rounds, 1))
    pairs: Pairs = []
    answers = []
    names = ["cache.a", "cache.b"]
    with Server(*flags) as server:
        for index, ids in enumerate([prompt, *steps]):
            names.reverse()
            calls = [
                request(
                    llama.PROGRAM,
                    {"ids": ids, "past": name if index else llama.EMPTY_CACHE},
                    store={"present": name},
                    ttl={"seconds": TIMEOUT},
                )
                for name in names
            ]
            # The prompt and the first single token compile the program.
            answers.append(time_pair(server, calls, "token", pairs if index > 1 else []))
    logits = logits_of(np.concatenate([prompt, *steps]))[len(prompt) - 1 :]
    for token, want in zip(answers, logits, strict=True):
        require(want.max() - want[token] < 0.02, "a Llama token: wrong result")
    return pairs


def summary(name: str, pairs: Pairs) -> Row:
    new, repeated = (statistics.mean(seconds) for seconds in zip(*pairs, strict=True))
    # The means also show a size that is rarely met but costs a whole compile.
    detail = f"means of {len(pairs)} pairs: new {duration(new)}, repeated {duration(repeated)}"
    return Row(name, statistics.median(a / b for a, b in pairs), detail, at_most=1.05)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    workloads: dict[str, Callable[[str, np.random.Generator, int], Pairs]] = {
        "MiniLM at a new length, over a repeated one": sentences,
        "A Llama token at a new length, over a repeated one": tokens,
    }
    for name, measure in workloads.items():
        if options.only.search(name):
            with tempfile.TemporaryDirectory() as folder:
                rng = np.random.default_rng(options.seed)
                pairs = measure(folder, rng, max(round(3 * options.effort), 1))
            yield summary(name, pairs)
