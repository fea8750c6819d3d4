"""What changing sizes cost: a length that the server has not seen, and a tensor that grows.

A size is new only once, so there is no best time to take. Each is called twice in a row instead,
and the figure is the median ratio of those pairs.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench import minilm
from bench.llama import chosen_llama
from bench.llama_peer import open_context
from bench.measure import Row, check_close, duration, normal, require, times
from bench.server import Server

Pairs = list[tuple[float, float]]  # seconds at a new size, and at the same size again


def time_pair(server: Server, calls: list[dict[str, Any]], output: str, pairs: Pairs) -> np.ndarray:
    """Times two calls that must give the same output, and returns that."""
    seconds, results = [], []
    for each in calls:
        start = time.perf_counter()
        outputs = server.client.run(**each)
        seconds.append(time.perf_counter() - start)
        results.append(outputs[output])
    require(np.array_equal(*results), "a new size and a repeated one gave different answers")
    pairs.append((seconds[0], seconds[1]))
    return results[0]


def sentences(name: str, options: argparse.Namespace, rounds: int) -> Row:
    """Lengths of ordinary sentences, in random order. Each round has a new server."""
    rng = np.random.default_rng(options.seed)
    pairs: Pairs = []
    for _ in range(rounds):
        answers = []
        with Server(*minilm.server_flags()) as server:
            for index, length in enumerate([64, *rng.permutation(range(8, 64))]):
                inputs = minilm.random_inputs(rng, 1, length)
                call = {"program": minilm.PROGRAM, "inputs": inputs}
                # The first call compiles the program, which is not what a new size costs.
                got = time_pair(server, [call, call], "embedding", pairs if index else [])
                answers.append((inputs, got))
        for inputs, got in answers:  # afterwards, since the peer's threads would slow the server
            check_close(name, got, minilm.embeddings(**inputs))
    return summary(name, pairs)


def tokens(name: str, options: argparse.Namespace, rounds: int) -> Row:
    """Two chats go in step, so that both calls really append. They take turns to go first."""
    llama, rng = chosen_llama(options), np.random.default_rng(options.seed)
    prompt, steps = llama.random_ids(rng, 64), llama.random_ids(rng, 40 * rounds)
    pairs: Pairs = []
    answers = []
    caches = ["cache.a", "cache.b"]
    with Server(*llama.flags) as server:
        for index, ids in enumerate([prompt, *steps[:, None]]):
            caches.reverse()
            calls = [llama.step(ids, cache, first=index == 0) for cache in caches]
            # The prompt and the first single token compile the program.
            answers.append(int(time_pair(server, calls, "token", pairs if index > 1 else [])))
    with open_context(llama, 1, len(prompt) + len(steps), flash=False) as context:
        for ids, answer in zip([prompt, *steps[:, None]], answers, strict=True):
            context.feed({0: ids.tolist()}, {0: answer})
    return summary(name, pairs)


def appends(name: str, options: argparse.Namespace, rounds: int) -> Row:
    """The mean time of an append, so that a rare copy of the whole tensor counts."""
    rng = np.random.default_rng(options.seed)
    block, count = normal(rng, (100, 384), "f16"), 100 * rounds
    blocks = {"small": 30, "large": 3000}
    seconds = dict.fromkeys(blocks, 0.0)
    with Server() as server:
        for corpus, size in blocks.items():
            server.client.put(corpus, np.tile(block, (size, 1)))
        for _ in range(count):
            for corpus in blocks:
                start = time.perf_counter()
                server.client.run(f"concat([{corpus}, x])", {"x": block}, store={"result": corpus})
                seconds[corpus] += (time.perf_counter() - start) / count
        for corpus, size in blocks.items():
            want = block.tobytes() * (size + count)
            require(server.client.get(corpus).tobytes() == want, f"{name}: wrong result")
    return Row(name, seconds["small"] / seconds["large"], times(seconds), at_least=0.7)


def summary(name: str, pairs: Pairs) -> Row:
    new, repeated = (statistics.mean(seconds) for seconds in zip(*pairs, strict=True))
    # The means also show a size that is rarely met but costs a whole compile.
    detail = f"means of {len(pairs)} pairs: new {duration(new)}, repeated {duration(repeated)}"
    return Row(name, statistics.median(a / b for a, b in pairs), detail, at_most=1.05)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    workloads = {
        "MiniLM at a new length, over a repeated one": sentences,
        "A Llama token at a new length, over a repeated one": tokens,
        "Appending 100 rows of 384 f16: to 3,000 rows, over to 300,000": appends,
    }
    for name, measure in workloads.items():
        if options.only.search(name):
            yield measure(name, options, max(round(3 * options.effort), 1))
