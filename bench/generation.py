"""A Llama's prompts and tokens, beside llama.cpp and beside the speed of the memory.

Nothing is taken off Halfpipe's times: they include gRPC and this Python client.
"""

import argparse
import concurrent.futures
import hashlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bench.llama import Conversation, Llama, chosen_llama
from bench.llama_peer import open_context
from bench.measure import MIB, Row, against_fastest, let_threads_park, require
from bench.server import Server
from bench.timer import Timer

STEPS = 32


class Seconds(NamedTuple):
    prompt: float  # of all conversations, one after another
    token: float  # the mean of the steps in which every conversation gains a token


class Transcript(NamedTuple):
    tokens: list[int]
    cache_digest: bytes


def in_halfpipe(
    server: Server, llama: Llama, prompts: Sequence[np.ndarray], threads: int
) -> tuple[Seconds, list[Transcript]]:
    conversations = [Conversation(server.client, llama) for _ in prompts]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        for conversation, prompt in zip(conversations, prompts, strict=True):
            conversation.feed(prompt)
        middle = time.perf_counter()
        list(pool.map(lambda each: each.generate(STEPS), conversations))
        seconds = Seconds(middle - start, (time.perf_counter() - middle) / STEPS)
    transcripts = [
        Transcript(each.tokens, hashlib.sha256(server.client.get(each.cache).tobytes()).digest())
        for each in conversations
    ]
    server.client.delete(*(each.cache for each in conversations))
    return seconds, transcripts


def in_llama_cpp(
    llama: Llama, prompts: Sequence[np.ndarray], transcripts: Sequence[Transcript], flash: bool
) -> Seconds:
    """Is fed the tokens that Halfpipe chose, so that its logits can check each of them."""
    tokens = dict(enumerate(each.tokens for each in transcripts))
    length = max(map(len, prompts)) + STEPS
    with open_context(llama, len(prompts), length, flash) as context:
        reading = sum(
            context.feed({i: prompt.tolist()}, {i: tokens[i][0]})
            for i, prompt in enumerate(prompts)
        )
        steps = [
            context.feed(
                {i: each[step : step + 1] for i, each in tokens.items()},
                {i: each[step + 1] for i, each in tokens.items()},
            )
            for step in range(STEPS)
        ]
    return Seconds(reading, statistics.mean(steps))


def race_llama_cpp(
    llama: Llama,
    lengths: Sequence[int],
    rounds: int,
    after_halfpipe: Callable[[], object] = lambda: None,
) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's best time for prompts of those lengths, and for a token after them."""
    rng = np.random.default_rng(0)
    prompts = [llama.random_ids(rng, length) for length in lengths]
    measured: dict[str, list[Seconds]] = {}
    with Server(*llama.flags) as server:
        # This also compiles the program.
        _, alone = in_halfpipe(server, llama, prompts, threads=1)
        for _ in range(rounds):
            let_threads_park()
            seconds, transcripts = in_halfpipe(server, llama, prompts, threads=len(prompts))
            require(transcripts == alone, "a conversation's tokens or KV cache changed")
            measured.setdefault("Halfpipe", []).append(seconds)
            after_halfpipe()
            for name, flash in ("llama.cpp", False), ("llama.cpp with flash attention", True):
                measured.setdefault(name, []).append(in_llama_cpp(llama, prompts, alone, flash))
    return (
        {name: min(each.prompt for each in runs) for name, runs in measured.items()},
        {name: min(each.token for each in runs) for name, runs in measured.items()},
    )


def short_context(names: Sequence[str], llama: Llama, effort: float) -> Iterator[Row]:
    # The embeddings are also the last product's weights, so a token reads every weight once.
    size = sum(weight.nbytes for _, weight in llama.weights())
    whole_mib = math.ceil(size / MIB) * MIB
    passes: list[float] = []
    with Timer() as timer:
        read = timer.contender("read", whole_mib)
        rounds = math.ceil(6 * effort)
        _, token = race_llama_cpp(llama, [16], rounds, lambda: passes.append(read(0.5)))
    yield against_fastest(names[0], token, 1.1)
    ours, limit = size / token["Halfpipe"] / 1e9, whole_mib / min(passes) / 1e9
    detail = f"{size / 1e6:.0f} MB of weights at {ours:.1f} GB/s, a plain loop {limit:.1f} GB/s"
    yield Row(names[1], ours / limit, detail, at_least=0.85)


def long_context(names: Sequence[str], llama: Llama, effort: float) -> Iterator[Row]:
    prompt, token = race_llama_cpp(llama, [2048], math.ceil(3 * effort))
    yield against_fastest(names[0], token, 1.25)
    yield against_fastest(names[1], prompt, 1.4)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    # The rows of each pair come from the same runs.
    pairs = {
        ("A token after 16", "A token after 16, of the memory bandwidth"): short_context,
        ("A token after 2,048", "A prompt of 2,048 tokens"): long_context,
    }
    for names, measure in pairs.items():
        if any(map(options.only.search, names)):
            measured = measure(names, chosen_llama(options), options.effort)
            yield from (row for row in measured if options.only.search(row.name))
