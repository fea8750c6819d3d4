"""MiniLM with random weights, since neither speed nor memory depends on their values."""

from collections.abc import Callable

import numpy as np
import torch

from bench.measure import ROOT

PROGRAM = (ROOT / "examples/minilm.hp").read_text()


def random_minilm(folder: str) -> tuple[Callable[[np.ndarray], torch.Tensor], tuple[str, ...]]:
    """Returns PyTorch's function from token ids to embeddings, and the flags that serve it."""
    import transformers  # takes seconds

    transformers.logging.disable_progress_bar()
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)
    model.save_pretrained(folder)

    def embed(ids: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.normalize(model(torch.from_numpy(ids)).last_hidden_state.sum(1))

    return embed, (f"--load=minilm={folder}", "--load_dtype=f16")
