"""Greedy text generation with distilgpt2. The KV cache stays on the server."""

import itertools
import sys
import time
import uuid
from collections.abc import Iterator

import numpy as np
from service import EXAMPLES, Connection, argument_parser, model_folder, serve
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

STEP = (EXAMPLES / "distilgpt2.hp").read_text()
END_OF_TEXT = 50256
MAX_POSITIONS = 1024


def generate(connection: Connection, ids: list[int]) -> Iterator[int]:
    """Each step reads one cache and stores the next under a new name, so it is safe to repeat.

    The ttl removes the last cache, also if this process dies.
    """
    session = f"generate.run{uuid.uuid4().hex}"
    past: np.ndarray | str = np.zeros((6, 2, 12, 0, 64), np.float32)
    for step in itertools.count():
        present = f"{session}.{step}"
        inputs = {"ids": np.array(ids, np.int64), "past": past}
        outputs = connection.run(STEP, inputs, store={"present": present}, ttl={"seconds": 60})
        if isinstance(past, str):
            connection.delete(past)
        past, ids = present, [int(outputs["token"])]
        if ids[0] == END_OF_TEXT:
            return
        yield ids[0]


def main() -> None:
    parser = argument_parser(__doc__, "distilbert/distilgpt2")
    parser.add_argument("prompt", nargs="?", default="The history of the city begins with")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to add")
    parser.add_argument("--dtype", choices=["f32", "f16", "bf16"], default="f32")
    options = parser.parse_args()

    folder = model_folder(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids or [END_OF_TEXT]
    if not 0 <= options.tokens <= MAX_POSITIONS - len(prompt):
        parser.error(f"the prompt and --tokens must come to at most {MAX_POSITIONS} tokens")
    narrowing = [] if options.dtype == "f32" else [f"--load_dtype={options.dtype}"]

    with (
        serve(options.server, f"--load=gpt2={folder}", *narrowing) as address,
        Connection(address) as connection,
    ):
        print(options.prompt, end="", flush=True)
        start, count, text = time.monotonic(), 0, DecodeStream(skip_special_tokens=True)
        for token in itertools.islice(generate(connection, prompt), options.tokens):
            print(text.step(tokenizer, token) or "", end="", flush=True)
            count += 1
        print()
        print(f"{count} tokens in {time.monotonic() - start:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
