"""Batching by step: many callers at once, whose calls share each pass over the resident weights.

Nothing is taken off Halfpipe's times, and every timed answer must have the bits that it has alone.
"""

import argparse
import concurrent.futures
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bench import minilm
from bench.generation import race_llama_cpp
from bench.llama import chosen_llama
from bench.measure import Row, against_fastest, check_close, normal, race, require, timed, times
from bench.server import Server

Sentence = dict[str, np.ndarray]  # the inputs of one call


def conversations(name: str, callers: int, options: argparse.Namespace) -> Row:
    lengths, rounds = range(60, 60 + callers), math.ceil(3 * options.effort)
    _, token = race_llama_cpp(chosen_llama(options), lengths, rounds)
    return against_fastest(name, token, 1.5)


def sorted_batches(sentences: Sequence[Sentence], size: int) -> Iterator[Sentence]:
    """Sentences of similar lengths go together, so that they need little padding."""
    ordered = sorted(sentences, key=lambda each: each["ids"].size)
    for start in range(0, len(ordered), size):
        batch = ordered[start : start + size]
        pads = [((0, 0), (0, batch[-1]["ids"].size - each["ids"].size)) for each in batch]
        yield {
            key: np.concatenate([np.pad(s[key], pad) for s, pad in zip(batch, pads, strict=True)])
            for key in ("ids", "mask")
        }


def sentences(name: str, callers: int, options: argparse.Namespace) -> Row:
    rng = np.random.default_rng(0)
    inputs = [minilm.random_inputs(rng, 1, n) for n in rng.integers(6, 38, max(256, 4 * callers))]
    batches = list(sorted_batches(inputs, 16))
    with (
        Server(*minilm.server_flags()) as server,
        concurrent.futures.ThreadPoolExecutor(callers) as pool,
    ):

        def embed(sentence: Sentence) -> np.ndarray:
            return server.client.run(minilm.PROGRAM, sentence)["embedding"]

        def at_once() -> None:
            got = np.concatenate(list(pool.map(embed, inputs)))
            require(got.tobytes() == alone.tobytes(), f"{name}: company changed a result")

        alone = np.concatenate(list(map(embed, inputs)))
        check_close(name, alone, np.concatenate([minilm.embeddings(**each) for each in inputs]))
        calls: dict[str, Callable[[], object]] = {
            "Halfpipe": at_once,
            "ONNX Runtime one by one": lambda: [minilm.in_onnxruntime(**s) for s in inputs],
            "ONNX Runtime in sorted batches": lambda: [minilm.in_onnxruntime(**b) for b in batches],
        }
        rounds = math.ceil(4 * options.effort)
        seconds = race({who: timed(call) for who, call in calls.items()}, rounds, 0)
    return against_fastest(name, {who: total / len(inputs) for who, total in seconds.items()}, 1)


def single_rows(name: str, callers: int, options: argparse.Namespace) -> Row:
    rng = np.random.default_rng(0)
    x, w = normal(rng, (8 * callers, 4096), "f16"), normal(rng, (14336, 4096), "f16")
    calls = np.split(x, len(x))
    with Server() as server, concurrent.futures.ThreadPoolExecutor(callers) as pool:
        server.client.put("w", w)

        def answer(row: np.ndarray) -> np.ndarray:
            return server.client.run("x @ w.T", {"x": row})["result"]

        def run(each: Callable[..., Any]) -> None:
            got = [result.tobytes() for result in each(answer, calls)]
            require(got == want, f"{name}: company changed a result")

        alone = list(map(answer, calls))
        want = [result.tobytes() for result in alone]
        ways = {"at once": timed(lambda: run(pool.map)), "in turn": timed(lambda: run(map))}
        seconds = race(ways, math.ceil(4 * options.effort), 0.5)
    exact = x.astype(np.float32) @ w.astype(np.float32).T
    check_close(name, np.concatenate(alone), exact, 0.01)
    each = {way: total / len(calls) for way, total in seconds.items()}
    speedup, call_times = each["in turn"] / each["at once"], f"a call: {times(each)}"
    return Row(name, speedup, "Halfpipe against itself", at_least=3.5, unrecorded=call_times)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    for pattern, usual, measure in (
        ("A token in each of {} conversations of different lengths", 8, conversations),
        ("MiniLM, {} callers with one sentence each", 32, sentences),
        ("{} one-row callers, against the same calls in turn", 16, single_rows),
    ):
        callers = options.callers or usual
        if options.only.search(name := pattern.format(callers)):
            yield measure(name, callers, options)
