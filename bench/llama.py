"""The Llama that is measured, and conversations with it through examples/llama.hp."""

import argparse
import functools
import json
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import halfpipe
import numpy as np
import safetensors
import safetensors.numpy

from bench.measure import ROOT, normal, require
from bench.server import TIMEOUT

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_FEATURES = 64  # of a Llama with random weights


class Llama:
    """A checkpoint in the layout of Hugging Face's transformers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if (
            config.get("model_type") != "llama"
            or not config.get("tie_word_embeddings")
            or rope.get("rope_type", rope.get("type", "default")) != "default"
        ):
            raise SystemExit(f"{folder} is not a Llama with tied embeddings and unscaled RoPE")
        self.rope_base = (config | rope)["rope_theta"]
        heads = config["num_attention_heads"]
        self.head_features = config.get("head_dim") or config["hidden_size"] // heads
        row = config["num_hidden_layers"], 2, config["num_key_value_heads"], self.head_features
        self.empty_cache = np.zeros((0, *row), np.float16)
        self.flags = f"--load=lm={folder}", "--load_dtype=f16"
        constants = f"rope_base = {self.rope_base}; eps = {config['rms_norm_eps']}\n"
        self.program = constants + (ROOT / "examples/llama.hp").read_text()

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """In f16, as the server holds them."""
        for path in sorted(self.folder.glob("*.safetensors")):
            with safetensors.safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  (the file is not iterable)
                    if name.startswith("model."):
                        yield name, file.get_tensor(name).astype(np.float16)

    def random_ids(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.integers(0, self.config["vocab_size"], count)

    def step(self, ids: np.ndarray, cache: str, *, first: bool) -> dict[str, Any]:
        """The arguments of a run that feeds `ids`, and starts or extends the KV cache so named."""
        past = self.empty_cache if first else halfpipe.Resident(cache)
        return {
            "program": self.program,
            "inputs": {"ids": ids, "past": past},
            "store": {"present": cache},
            "ttl": TIMEOUT,
        }


def random_llama(folder: Path, width: int, depth: int, vocabulary: int = 49152) -> Llama:
    """Writes a Llama with SmolLM2's proportions, which has a width of 576 and a depth of 30."""
    heads, hidden = width // HEAD_FEATURES, round(8 * width / 3 / 64) * 64
    key_heads = max(n for n in range(1, max(heads // 3, 1) + 1) if heads % n == 0)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_heads * HEAD_FEATURES, width),
        "self_attn.v_proj": (key_heads * HEAD_FEATURES, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(depth) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    # Each product keeps the scale of its input, and the weights of the norms are near 1.
    weights = {
        f"model.{name}.weight": normal(rng, shape, "f16", shape[-1] ** -0.5) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return Llama(folder)


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """Lasts until this process exits."""
    return tempfile.TemporaryDirectory()


@functools.cache
def open_llama(model: str, width: int | None, depth: int | None) -> Llama:
    if width or depth:
        return random_llama(Path(scratch().name), width or 576, depth or 30)
    if not Path(model).is_dir():
        import huggingface_hub

        files = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
        model = huggingface_hub.snapshot_download(model, allow_patterns=files)
    return Llama(Path(model))


def chosen_llama(options: argparse.Namespace) -> Llama:
    return open_llama(options.llama or DEFAULT, options.llama_width, options.llama_depth)


def check_token(token: int, logits: np.ndarray) -> None:
    """`logits` are a peer's. It rounds differently, so it may rank close tokens the other way."""
    behind = (logits.max() - logits[token]) / logits.std()
    require(behind < 0.1, f"a wrong token, {behind:.2f} standard deviations behind the peer's")


class Conversation:
    """Greedy generation with one call for each token."""

    def __init__(self, client: halfpipe.Client, llama: Llama) -> None:
        self._client, self._llama = client, llama
        self.cache = f"cache.c{uuid.uuid4().hex}"
        self.tokens: list[int] = []  # the answer to each call

    def feed(self, ids: np.ndarray) -> None:
        call = self._llama.step(ids, self.cache, first=not self.tokens)
        self.tokens.append(int(self._client.run(**call)["token"]))

    def generate(self, count: int) -> None:
        for _ in range(count):
            self.feed(np.array(self.tokens[-1:]))
