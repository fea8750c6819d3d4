"""A chat with SmolLM2. The KV cache stays on the server, and each token appends a row to it."""

import contextlib
import io
import json
import math
import random
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

import grpc
import halfpipe
import numpy as np
from service import EXAMPLES, argument_parser, connect, model_folder
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
# The marks around each message, in the ChatML format.
START, END = "<|im_start|>", "<|im_end|>"


def step_program(config: dict[str, Any], temperature: float, top_p: float, seed: int) -> str:
    *body, last = (EXAMPLES / "llama.hp").read_text().splitlines()
    rope_base = config.get("rope_parameters", config)["rope_theta"]
    # On the line of the first comment, so that errors keep their line numbers.
    body[0] = f"rope_base = {rope_base}; eps = {config['rms_norm_eps']}  {body[0]}"
    if temperature > 0:
        body.append(f"temperature = {temperature}; top_p = {top_p}; seed = {seed}")
        body.append((EXAMPLES / "top_p.hp").read_text())
    return "\n".join([*body, last])


class Model:
    """Predicts the next token of one sequence, which may only grow.

    Each step renews the cache's ttl, so the server frees it even if this process dies.
    """

    def __init__(
        self, client: halfpipe.Client, program: str, config: dict[str, Any], ttl: int
    ) -> None:
        self._client, self._program, self._ttl = client, program, ttl
        self.name = f"generate.run{uuid.uuid4().hex}"
        features = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        row = (config["num_hidden_layers"], 2, config["num_key_value_heads"], features)
        self._empty_cache = np.zeros((0, *row), np.float16)
        self._cached = 0  # tokens

    def next_token(self, ids: list[int]) -> int:
        try:
            return self._step(ids)
        except halfpipe.Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND or not self._cached:
                raise
        self._cached = 0  # The cache has expired, so compute it again.
        return self._step(ids)

    def _step(self, ids: list[int]) -> int:
        past = halfpipe.Resident(self.name) if self._cached else self._empty_cache
        outputs = self._client.run(
            self._program,
            {"ids": ids[self._cached :], "past": past},
            store={"present": self.name},
            ttl=self._ttl,
        )
        self._cached = len(ids)
        return int(outputs["token"])


class Chat:
    def __init__(self, model: Model, tokenizer: Tokenizer, system: str, positions: int) -> None:
        self._model, self._tokenizer, self._positions = model, tokenizer, positions
        self._start, self._end = tokenizer.token_to_id(START), tokenizer.token_to_id(END)
        tokenizer.encode_special_tokens = True  # A mark that the user types is just text.
        self._ids: list[int] = []
        self._open("system", system)
        self._close()

    def answer(self, prompt: str, most_tokens: int) -> None:
        """Prints the reply as it comes, and then the rate."""
        self._open("user", prompt)
        self._close()
        self._open("assistant", "")
        room = self._positions - len(self._ids)
        if room <= 0:
            sys.exit(f"The chat is longer than the model's {self._positions} tokens.")

        text, times = DecodeStream(skip_special_tokens=True), [time.monotonic()]
        for _ in range(min(most_tokens, room)):
            token = self._model.next_token(self._ids)
            times.append(time.monotonic())
            if token == self._end:
                break
            self._ids.append(token)
            print(text.step(self._tokenizer, token) or "", end="", flush=True)
        self._close()
        print(flush=True)
        print(rate(times), file=sys.stderr)

    def _open(self, role: str, text: str) -> None:
        self._ids += [self._start, *self._encode(f"{role}\n{text}")]

    def _close(self) -> None:
        self._ids += [self._end, *self._encode("\n")]

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # Bytes that were not UTF-8 become '?'.
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def rate(times: list[float]) -> str:
    """From the time of the request and that of each token. The first waits for the prompt."""
    start, first, *later = times
    summary = f"First token after {first - start:.2f} s"
    if not later:
        return summary
    return f"{summary}, then {len(later)} at {len(later) / (later[-1] - first):.1f} tokens/s"


def typed_prompts() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    interactive = sys.stdin.isatty()
    if interactive:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if prompt := input("\n> " if interactive else "").strip():
                yield prompt


def main() -> None:
    parser = argument_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("prompts", nargs="*", help="one for each turn; by default the lines of standard input")
    add("--tokens", type=int, default=256, help="the most tokens of one reply")
    add("--system", default=SYSTEM, help="the system prompt")
    add("--ttl", type=int, default=600, help="the seconds for which an idle chat keeps its cache")
    add("--temperature", type=float, default=0, help="0 always takes the most likely token")
    add("--top_p", type=float, default=0.9, help="the share of the probability to sample from")
    add("--seed", type=int, default=random.getrandbits(63), help="by default, new in each run")
    options = parser.parse_args()
    if options.tokens < 1 or options.ttl < 1:
        parser.error("--tokens and --ttl must be at least 1")
    if not (0 <= options.temperature < math.inf and 0 <= options.top_p <= 1):
        parser.error("--temperature must be 0 or more, and --top_p from 0 to 1")
    if not 0 <= options.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")

    folder = model_folder(options.model)
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (
        config.get("model_type") != "llama"
        or not config.get("tie_word_embeddings")
        or rope.get("rope_type", rope.get("type", "default")) != "default"
        or tokenizer.token_to_id(START) is None
    ):
        parser.error("--model must be a Llama with tied embeddings, unscaled RoPE and ChatML")

    with (
        connect(options.server, f"--load=lm={folder}", "--load_dtype=f16") as client,
        contextlib.suppress(KeyboardInterrupt),
    ):
        program = step_program(config, options.temperature, options.top_p, options.seed)
        model = Model(client, program, config, options.ttl)
        chat = Chat(model, tokenizer, options.system, config["max_position_embeddings"])
        for prompt in options.prompts or typed_prompts():
            chat.answer(prompt, options.tokens)


if __name__ == "__main__":
    main()
