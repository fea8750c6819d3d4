"""The steps that a sentence-transformers model lists after its encoder, in `modules.json`."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

# Finds a file of the model by its relative path; reads a JSON file of it.
Finder = Callable[[str], str | None]
Reader = Callable[[str], Any]


def _mean(tokens: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    weights = weights[:, :, None].float()
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1)


def _at(tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return tokens[torch.arange(tokens.shape[0]), places]


# In the order in which sentence-transformers joins them, by their flags and their short names.
_MODES: dict[tuple[str, str], Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    ("cls_token", "cls"): lambda x, mask: _at(x, mask.argmax(1)),
    ("max_tokens", "max"): lambda x, mask: x.masked_fill(mask[:, :, None] == 0, -1e9).amax(1),
    ("mean_tokens", "mean"): _mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda x, mask: _mean(x, mask, 0.5),
    ("weightedmean_tokens", "weightedmean"): lambda x, mask: _mean(x, _positions(mask)),
    ("lasttoken", "lasttoken"): lambda x, mask: _at(x, _positions(mask).argmax(1)),
}


class _Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


def _dense(folder: str, find: Finder, read: Reader) -> torch.nn.Module:
    config, weights = read(f"{folder}/config.json"), find(f"{folder}/model.safetensors")
    if not config or not weights:
        raise ValueError(f"it lacks {folder}/config.json or {folder}/model.safetensors")
    name = config["activation_function"]
    if name.rpartition(".")[2] not in ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"):
        raise ValueError(f"the activation {name!r} in {folder} is not supported")
    dense = torch.nn.Sequential()
    dense.linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    dense.activation = getattr(torch.nn, name.rpartition(".")[2])()
    dense.load_state_dict(safetensors.torch.load_file(weights))
    return dense


class Pooling(torch.nn.Module):
    """Turns the tokens' vectors into one embedding for each text."""

    def __init__(self, modules: list[dict[str, Any]], find: Finder, read: Reader) -> None:
        super().__init__()
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise ValueError(
                f"its modules, {kinds}, are not Transformer, Pooling, Dense and Normalize"
            )
        config = read(f"{modules[1]['path']}/config.json") or {}
        by_name = {name: pool for (_, name), pool in _MODES.items()}
        flagged = [name for flag, name in _MODES if config.get(f"pooling_mode_{flag}")]
        names = config.get("pooling_mode") or flagged
        names = [names] if isinstance(names, str) else names
        if not names or set(names) - by_name.keys():
            raise ValueError(f"its pooling mode is missing or unknown: {names}")
        self.description = (
            " and ".join(names) + " pooling" + ", normalized" * ("Normalize" in kinds)
        )
        self._pools = [by_name[name] for name in names]
        self.steps = torch.nn.Sequential()
        for kind, module in zip(kinds[2:], modules[2:], strict=True):
            self.steps.append(
                _dense(module["path"], find, read) if kind == "Dense" else _Normalize()
            )

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.steps(torch.cat([pool(tokens, mask) for pool in self._pools], dim=-1))
