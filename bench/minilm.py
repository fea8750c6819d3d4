"""all-MiniLM-L6-v2 for examples/minilm.hp, and its published ONNX export."""

import functools
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime

from bench.measure import ROOT, THREADS

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PROGRAM = (ROOT / "examples/minilm.hp").read_text()
VOCABULARY = 30_522


@functools.cache
def folder() -> Path:
    files = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(NAME, allow_patterns=files))


def server_flags() -> tuple[str, ...]:
    return f"--load=minilm={folder()}", "--load_dtype=f16"


def random_inputs(rng: np.random.Generator, batch: int, length: int) -> dict[str, np.ndarray]:
    ids = rng.integers(0, VOCABULARY, (batch, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


@functools.cache
def session() -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return onnxruntime.InferenceSession(path, options)


def in_onnxruntime(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each token's vector, in f32. The export ends before the pooling."""
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return session().run(None, feed)[0]


def embeddings(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """What the program should return, according to ONNX Runtime."""
    pooled = (in_onnxruntime(ids, mask) * mask[:, :, None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
