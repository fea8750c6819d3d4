"""MiniLM and SmolLM2-135M with random weights, since speed does not depend on their values."""

import functools
from pathlib import Path
from typing import Any

import torch
from bundle import FOLDER, Bundle
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, logging

logging.disable_progress_bar()

MINILM_PROGRAM = (FOLDER / "minilm.hp").read_text()
# Both constants are the defaults of LlamaConfig.
LLAMA_PROGRAM = "rope_base = 10000; eps = 1e-6\n" + (FOLDER / "llama.hp").read_text()


def save(model: Any, folder: Path) -> Path:
    # A new model's biases are all 0 and its norms' weights all 1, which would hide errors.
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += torch.randn_like(parameter) / 20
    # Then f16, bf16 and f32 all hold the same weights, but for the few below f16's normal range.
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@functools.cache
def minilm_folder(bundle: Bundle) -> Path:
    torch.manual_seed(1)
    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    with torch.device(bundle.device):
        return save(BertModel(config, add_pooling_layer=False), bundle.scratch / "minilm")


@functools.cache
def llama_folder(bundle: Bundle) -> Path:
    torch.manual_seed(2)
    config = LlamaConfig(
        vocab_size=1024 if bundle.on_cpu else 49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=3 if bundle.on_cpu else 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    with torch.device(bundle.device):
        return save(LlamaForCausalLM(config), bundle.scratch / "llama")


@functools.cache
def load_minilm(bundle: Bundle, dtype: torch.dtype) -> Any:
    model = BertModel.from_pretrained(minilm_folder(bundle), dtype=dtype, add_pooling_layer=False)
    return model.to(bundle.device)


@functools.cache
def load_llama(bundle: Bundle, dtype: torch.dtype) -> Any:
    """Converting a model instead would also round its rotary frequencies."""
    return LlamaForCausalLM.from_pretrained(llama_folder(bundle), dtype=dtype).to(bundle.device)


def sentences(bundle: Bundle) -> dict[str, torch.Tensor]:
    """The inputs of minilm.hp, on the host."""
    shape = (2, 16) if bundle.on_cpu else (32, 128)
    ids = torch.randint(30000, shape, generator=torch.Generator().manual_seed(3))
    return {"ids": ids, "mask": torch.ones_like(ids)}


@torch.inference_mode()
def embed(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """What minilm.hp computes, from the host to the host."""
    ids, mask = ids.to(model.device), mask.to(model.device)
    tokens = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((tokens.float() * mask[:, :, None]).sum(1)).cpu()
