"""What the Python examples share: a model's files, and a server that holds it."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import halfpipe
import huggingface_hub

EXAMPLES = Path(__file__).resolve().parent
BIN = Path(os.environ.get("HALFPIPE_BIN", EXAMPLES.parent / "build/release/bin"))


def argument_parser(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a Hugging Face name or a folder")
    parser.add_argument("--server", help="a server that has the model, in place of a new one")
    return parser


def model_folder(model: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    if not Path(model).is_dir():
        model = huggingface_hub.snapshot_download(model, allow_patterns=files)
    return Path(model)


@contextlib.contextmanager
def connect(address: str | None, *flags: str) -> Iterator[halfpipe.Client]:
    """A client of `address`, or if there is none, of a new server with these flags.

    A failed call ends the example with the server's message.
    """
    with contextlib.ExitStack() as stack:
        if not address:
            try:
                server = halfpipe.LocalServer(*flags, command=BIN / "halfpipe-server")
            except RuntimeError as error:
                sys.exit(str(error))
            address = stack.enter_context(server).address
        try:
            yield stack.enter_context(halfpipe.Client(address, follow_restarts=True))
        except halfpipe.Error as error:
            sys.exit(str(error))
