"""Whole models through a server, beside the same models in eager `transformers`."""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import checkpoints
import halfpipe
import numpy as np
import torch
from agreement import DTYPES, check_close, tolerance
from bundle import Bundle, CheckFailed
from connection import Connection
from findings import Findings

ROUNDS = 4
RUNS = 6
METHOD = f"""Medians of {ROUNDS * RUNS} calls by the host's clock, from token ids on the host to \
the result on the host. Halfpipe's is a whole RPC from Python. The two sides take turns, {RUNS} \
calls at a time, after one untimed turn. Each token is appended to the cache of the one before. \
The weights are random, and results are checked against the same model in f32."""


def time_in_turns(*contenders: Callable[[], object]) -> list[float]:
    """The median of each, in milliseconds."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + ROUNDS):
        for contender, own in zip(contenders, times, strict=True):
            for _ in range(RUNS):
                start = time.perf_counter()
                contender()
                own.append((time.perf_counter() - start) * 1e3)
    return [median(own[RUNS:]) for own in times]


class Models:
    """Each method times one case and hands the figures to `note`, before it checks the results."""

    def __init__(self, bundle: Bundle, connection: Connection, dtype: str) -> None:
        self._bundle, self._connection, self._dtype = bundle, connection, dtype

    def minilm(self, note: Callable[..., None]) -> None:
        inputs = checkpoints.sentences(self._bundle)
        model = checkpoints.load_minilm(self._bundle, DTYPES[self._dtype])

        def ours() -> np.ndarray:
            return self._connection.run(checkpoints.MINILM_PROGRAM, inputs)["embedding"]

        note(*time_in_turns(ours, lambda: checkpoints.embed(model, **inputs)))
        inputs["mask"][1, 5:] = 0
        want = checkpoints.embed(checkpoints.load_minilm(self._bundle, torch.float32), **inputs)
        check_close("the embeddings", torch.tensor(ours()), want, tolerance(self._dtype))

    def token(self, note: Callable[..., None], prompt: int) -> None:
        model = checkpoints.load_llama(self._bundle, DTYPES[self._dtype])
        config = model.config
        program = re.sub(r"\bf16\b", self._dtype, checkpoints.LLAMA_PROGRAM)
        # Both sides are fed these, since near ties would soon set their own choices apart.
        count = prompt + (1 + ROUNDS) * RUNS
        ids = torch.randint(config.vocab_size, [count], generator=torch.Generator().manual_seed(4))
        our_steps, their_steps = (iter(ids.split([prompt] + [1] * (count - prompt))) for _ in "ab")

        row = config.num_hidden_layers, 2, config.num_key_value_heads, config.head_dim
        our_cache: halfpipe.Input = torch.zeros(0, *row, dtype=DTYPES[self._dtype])
        their_cache: Any = None
        tokens: list[int] = []

        def ours() -> None:
            nonlocal our_cache
            inputs, name = {"ids": next(our_steps), "past": our_cache}, f"cache{prompt}"
            outputs = self._connection.run(program, inputs, store={"present": name}, ttl=600)
            our_cache = halfpipe.Resident(name)
            tokens.append(int(outputs["token"]))

        @torch.inference_mode()
        def theirs() -> int:
            nonlocal their_cache
            step = next(their_steps).to(model.device)[None]
            output = model(step, past_key_values=their_cache, use_cache=True, logits_to_keep=1)
            their_cache = output.past_key_values
            return int(output.logits[0, -1].argmax())

        ours()
        theirs()
        note(*time_in_turns(ours, theirs))
        rows = self._connection.run(f"f32(past[{prompt - 1}::5])", {"past": our_cache})["result"]
        self._check_tokens(ids, tokens, torch.tensor(rows))

    @torch.inference_mode()
    def _check_tokens(self, ids: torch.Tensor, tokens: list[int], rows: torch.Tensor) -> None:
        """`tokens` follow the last of `ids`, and `rows` are the cache at every fifth of those."""
        model = checkpoints.load_llama(self._bundle, torch.float32)
        output = model(ids.to(model.device)[None], use_cache=True, logits_to_keep=len(tokens))
        layers = output.past_key_values.layers
        cache = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
        allowed = tolerance(self._dtype)
        check_close("the cache", rows, cache.permute(3, 0, 1, 2, 4)[-len(tokens) :: 5], allowed)
        for logits, token in zip(output.logits[0].cpu(), tokens, strict=True):
            if not logits[token] >= logits.max() * (1 - 2 * allowed):
                best = f"{int(logits.argmax())}'s is {logits.max():.4f}"
                raise CheckFailed(f"token {token}'s logit is {logits[token]:.4f}, and {best}")


def run_models(bundle: Bundle, findings: Findings) -> None:
    long_prompt = 96 if bundle.on_cpu else 2048
    # Each case's method, and its goal as a multiple of PyTorch's speed.
    cases: dict[str, tuple[Callable[..., None], float]] = {
        "minilm": (Models.minilm, 1.5),
        "token_after_16": (functools.partial(Models.token, prompt=16), 3),
        "token_after_2048": (functools.partial(Models.token, prompt=long_prompt), 3),
    }
    chosen = {
        dtype: [name for name in cases if bundle.wants(f"{name}.{dtype}")] for dtype in DTYPES
    }
    if not any(chosen.values()):
        return
    findings.say("These small CPU runs only prove the benchmark." if bundle.on_cpu else METHOD)
    findings.table("Case", "Halfpipe, ms", "PyTorch, ms", "Speed over PyTorch's")

    def note(cells: list[str], goal: float, ours: float, theirs: float) -> None:
        cells += [f"{ours:.3f}", f"{theirs:.3f}", findings.judged(theirs / ours, goal)]

    for dtype, names in chosen.items():
        # The cases share a server until one fails, since that may have lost it the GPU.
        while names:
            with findings.attempt(f"the server for {dtype}"), contextlib.ExitStack() as stack:
                waiting, names = names, []
                flags = [f"--load_dtype={dtype}"]
                if "minilm" in waiting:
                    flags.append(f"--load=minilm={checkpoints.minilm_folder(bundle)}")
                if waiting != ["minilm"]:
                    flags.append(f"--load=lm={checkpoints.llama_folder(bundle)}")
                connection = Connection(bundle, stack.enter_context(bundle.server(*flags)))
                stack.callback(connection.close)
                failures = len(findings.failures)
                while waiting and len(findings.failures) == failures:
                    name = waiting.pop(0)
                    method, goal = cases[name]
                    with findings.row(f"{name}.{dtype}") as cells:
                        method(
                            Models(bundle, connection, dtype), functools.partial(note, cells, goal)
                        )
                names = waiting
