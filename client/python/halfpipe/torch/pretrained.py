"""Loads a model of `transformers` by its name or folder, with inputs to convert and check it on."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from halfpipe.torch.pooling import Pooling
from transformers.models.auto import modeling_auto

Inputs = dict[str, torch.Tensor]

# The suffixes of the class names of models that have a head.
_HEADS = {
    "ForSequenceClassification": "a sequence classifier",
    "ForTokenClassification": "a token classifier",
    "ForQuestionAnswering": "an extractive question answerer",
    "ForImageClassification": "an image classifier",
}


@dataclasses.dataclass
class Pretrained:
    module: torch.nn.Module
    description: str
    # Random inputs with that many rows and, for text, about that many tokens.
    sample: Callable[[int, int], Inputs]
    dynamic_axes: tuple[int, ...]
    # Python that turns the user's data into `batch`, a dict of arrays.
    preparation: str
    # Weights that the checkpoint lacks, which `transformers` has made up.
    missing: set[str]


def _find(source: str, file: str) -> str | None:
    """The path of a file that the model may not have."""
    return transformers.utils.cached_file(source, file, _raise_exceptions_for_missing_entries=False)


def _read(source: str, file: str) -> Any:
    path = _find(source, file)
    return json.loads(Path(path).read_bytes()) if path else None


def _sample_text(model: Any, rows: int, length: int) -> Inputs:
    """Each row but the first is padded."""
    config = model.config
    length = min(length, getattr(config, "max_position_embeddings", 512) - 2)
    positions = torch.arange(length)
    mask = positions < length - torch.arange(rows)[:, None] * length // rows
    ids = torch.randint(config.vocab_size // 10, config.vocab_size, (rows, length))
    inputs = {"input_ids": ids.where(mask, config.pad_token_id or 0), "attention_mask": mask.long()}
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (mask & (positions > length // 2)).long()
    return inputs


def _image_shape(source: str, config: Any) -> list[int]:
    """The channels, height and width that the model's image processor produces."""
    if config.model_type == "timm_wrapper":
        return list(config.pretrained_cfg["input_size"])
    processor = _read(source, "preprocessor_config.json") or {}
    cropped = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = cropped or processor.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    return [getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]


def _load(kind: Any, source: str) -> tuple[Any, set[str]]:
    model, report = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    return model.eval(), set(report["missing_keys"])


def _encoder(source: str, config: Any) -> tuple[Any, set[str], str]:
    modules = _read(source, "modules.json")
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder &= not (config.is_encoder_decoder or getattr(config, "is_decoder", False))
    if not modules and not is_encoder:
        raise ValueError(
            f"it is a {(config.architectures or [config.model_type])[0]}, and this command takes "
            "text encoders and image classifiers. Convert it in Python, with halfpipe.torch.convert"
        )
    kind = (
        transformers.AutoModelForTextEncoding
        if config.is_encoder_decoder
        else transformers.AutoModel
    )
    model, missing = _load(kind, source)
    if modules:
        files = functools.partial(_find, source), functools.partial(_read, source)
        model.pooling = Pooling(modules, *files).eval()

    # A hook, since wrapping the model in another module would change its weights' names.
    def finish(model: Any, _: Any, inputs: Inputs, outputs: Any) -> Inputs:
        if not modules:
            return {"last_hidden_state": outputs.last_hidden_state}
        return {"embedding": model.pooling(outputs.last_hidden_state, inputs["attention_mask"])}

    model.register_forward_hook(finish, with_kwargs=True)
    return model, missing, "a text encoder" + (f" ({model.pooling.description})" if modules else "")


def load(source: str) -> Pretrained:
    """Raises OSError if there is no such model, and ValueError if it is of another kind."""
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise FileNotFoundError("the folder has no config.json")
    if source.startswith((".", "/", "~")) and not Path(source).is_dir():
        raise FileNotFoundError("there is no such folder")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    is_timm = config.model_type == "timm_wrapper"
    architecture = "ForImageClassification" if is_timm else (config.architectures or [""])[0]
    head = next((head for head in _HEADS if head in architecture), None)
    if head and not config.is_encoder_decoder:
        model, missing = _load(getattr(transformers, f"AutoModel{head}"), source)
        description = _HEADS[head]
    else:
        model, missing, description = _encoder(source, config)
    if head == "ForImageClassification":
        shape = _image_shape(source, config)
        preparation = (
            f"processor = transformers.AutoImageProcessor.from_pretrained({source!r})\n"
            'batch = processor(images, return_tensors="pt")'
        )

        def images(rows: int, _: int) -> Inputs:
            return {"pixel_values": torch.randn(rows, *shape)}

        return Pretrained(model, description, images, (0,), preparation, missing)
    texts = functools.partial(_sample_text, model)
    types = ", return_token_type_ids=True" * ("token_type_ids" in texts(1, 4))
    preparation = (
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({source!r})\n"
        f'batch = tokenizer(texts, padding=True, truncation=True, return_tensors="np"{types})'
    )
    return Pretrained(model, description, texts, (0, 1), preparation, missing)
