"""SmolLM2-135M with random weights, since speed does not depend on their values."""

from collections.abc import Callable

import numpy as np
import torch

from bench.measure import ROOT

# Both constants are the defaults of LlamaConfig.
PROGRAM = "rope_base = 10000; eps = 1e-6\n" + (ROOT / "examples/llama.hp").read_text()
EMPTY_CACHE = np.zeros((0, 30, 2, 3, 64), np.float16)


def random_llama(folder: str) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[str, ...]]:
    """Returns PyTorch's function from token ids to logits, and the flags that serve it."""
    import transformers  # takes seconds

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.save_pretrained(folder)

    def logits(ids: np.ndarray) -> np.ndarray:
        return np.asarray(model(torch.from_numpy(ids)[None]).logits[0])

    return logits, (f"--load=lm={folder}", "--load_dtype=f16")
