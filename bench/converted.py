"""MiniLM as `halfpipe-convert` writes it, beside the hand-written examples/minilm.hp."""

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import halfpipe
import numpy as np
import torch
import transformers
from halfpipe.torch import convert, pretrained

from bench import minilm
from bench.measure import Row, check_close, race, timed, times
from bench.server import Server

SIZES = (1, 16), (1, 128), (32, 16), (8, 256)


def save_both(folder: str) -> None:
    transformers.logging.disable_progress_bar()
    model = pretrained.load(minilm.NAME)
    example = model.sample(2, 9)
    sizes = dict.fromkeys(example, dict.fromkeys(model.dynamic_axes, torch.export.Dim.AUTO))
    convert(model.module, kwargs=example, dynamic_shapes=sizes, dtype="f16").save(folder, "net")
    Path(folder, "by_hand.hp").write_text(minilm.PROGRAM)


def compare(name: str, client: halfpipe.Client, batch: int, length: int, rounds: int) -> Row:
    by_hand = minilm.random_inputs(np.random.default_rng(0), batch, length)
    ids, mask = by_hand["ids"], by_hand["mask"]
    mask[1::2, length // 2 :] = 0
    converted = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    calls = {
        "converted": functools.partial(client.run, halfpipe.Named("net"), converted),
        "by hand": functools.partial(client.run, halfpipe.Named("by_hand"), by_hand),
    }
    check_close(name, calls["converted"]()["embedding"], calls["by hand"]()["embedding"])
    seconds = race({each: timed(call) for each, call in calls.items()}, rounds, 0.1)
    return Row(name, seconds["converted"] / seconds["by hand"], times(seconds), at_most=1.1)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    rounds = max(1, round(10 * options.effort))
    with tempfile.TemporaryDirectory() as folder:
        save_both(folder)
        flags = f"--programs={folder}", f"--load=net={folder}/net.safetensors"
        with Server(*flags, *minilm.server_flags()) as server:
            for batch, length in SIZES:
                name = f"Converted MiniLM, {batch} x {length} tokens: time over the hand-written"
                if options.only.search(name):
                    yield compare(name, server.client, batch, length, rounds)
