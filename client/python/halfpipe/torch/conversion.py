"""`convert`, and the model that it returns."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from halfpipe.torch import exporting, guards, loops, signature, small_sizes
from halfpipe.torch.declarations import Declarations
from halfpipe.torch.lowering import lower
from halfpipe.torch.names import RESERVED, Names, identifier
from halfpipe.torch.rules.helpers import HELPERS
from halfpipe.torch.terms import DTYPES, FLOATS, Unsupported
from halfpipe.torch.translate import Translation
from halfpipe.torch.writer import Writer
from torch.export import ExportedProgram


class Converted:
    """A model as a Halfpipe program and its weights.

    Attributes:
        inputs, outputs: their names in the program, in the order of the flattened arguments
            and results.
        weights: the tensors that the program reads, by their names in the model.
    """

    def __init__(
        self,
        exported: ExportedProgram,
        translation: Translation,
        conditions: list[Any],
        title: str,
    ) -> None:
        self._inputs = signature.inputs(exported, translation.inputs)
        self._outputs = signature.outputs(exported, translation.outputs)
        if not self._outputs:
            raise ValueError("the model returns no tensor")
        self._terms = translation.graph.needed_by(self._outputs.values())
        self._steps = loops.roll(self._terms, self._outputs.values())
        self._conditions, self._title = conditions, identifier(title)
        self._size_names = guards.chosen_names(exported)
        self.inputs, self.outputs = list(self._inputs), list(self._outputs)
        self.weights = translation.weights.read_by(self._terms)
        self._write("net")  # So that `convert` raises what cannot be written.

    def program(self, name: str = "net") -> str:
        """The program's text, which reads the weights as resident tensors under `name`."""
        if name != identifier(name) or name in RESERVED or name in self.inputs + self.outputs:
            other = Names([*RESERVED, *self.inputs, *self.outputs]).new(name)
            raise ValueError(
                f"{name!r} cannot name the model, since the program writes its weights as "
                f"NAME.weight: it must be an identifier with no other meaning, such as '{other}'"
            )
        return self._write(name)

    def _write(self, name: str) -> str:
        names = Names([*RESERVED, name, *self.inputs, *self.outputs])
        head = Declarations(self._inputs, self._size_names, names)
        head.require(self._conditions)
        body = Writer(name, self._inputs, head, names).write(self._steps, self._outputs)
        called = {term.op for term in self._terms}
        comment = (
            f"# {self._title}, converted from PyTorch. Load its weights with --load={name}=FILE."
        )
        parts = [[comment, *head.lines()], *([HELPERS[f]] for f in HELPERS if f in called), body]
        text = "\n\n".join("\n".join(part).strip("\n") for part in parts)
        return text.replace("\n\n\n", "\n\n") + "\n"

    def save(self, folder: str | os.PathLike[str], name: str) -> None:
        """Writes `NAME.hp` and `NAME.safetensors` into `folder`, which is made if need be.

        Serve them with `--programs=FOLDER --load=NAME=FOLDER/NAME.safetensors`.
        """
        text, folder = self.program(name), Path(folder)
        # The server refuses a file that holds no tensor.
        tensors = _unshared(self.weights) or {"unused": torch.zeros(0)}
        folder.mkdir(parents=True, exist_ok=True)
        # A server may be watching the folder. It ignores hidden files, and a rename is atomic.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as staging:
            program, weights = (Path(staging, f"{name}.{kind}") for kind in ("hp", "safetensors"))
            program.write_text(text)
            safetensors.torch.save_file(tensors, weights, {"format": "pt"})
            weights.chmod(program.stat().st_mode)
            for file in weights, program:
                file.replace(folder / file.name)


def _unshared(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as two views of one weight do."""
    tensors, seen = {}, set()
    for name, weight in weights.items():
        tensor = weight.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return tensors


def convert(
    module: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dtype: str | torch.dtype | None = None,
) -> Converted:
    """Translates a module, or a program that `torch.export` made, into Halfpipe's language.

    Args:
        args, kwargs, dynamic_shapes: an example call and the sizes that may vary, as for
            `torch.export.export`. Arguments that are not tensors become constants.
        dtype: "f16", "bf16" or "f32", for the parameters and for float inputs and outputs.
            By default each keeps its type.

    Raises:
        NotImplementedError: naming each operator that has no exact translation, and its lines.
    """
    working = DTYPES.get(dtype) if isinstance(dtype, torch.dtype) else dtype
    if dtype is not None and working not in FLOATS:
        raise ValueError(f"dtype must be 'f16', 'bf16' or 'f32', not {dtype!r}")
    is_exported = isinstance(module, ExportedProgram)
    if is_exported and (args or kwargs or dynamic_shapes):
        raise ValueError("an ExportedProgram already has its example and its dynamic shapes")
    example = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *example)
    with exporting.exportable(module):
        exported = module if is_exported else exporting.export(module, *example, dynamic_shapes)
        try:
            lowered, translation = lower(exported, working)
            conditions = guards.conditions(exported) + guards.conditions(lowered)
            if not is_exported:
                conditions = small_sizes.amend(conditions, module, exported)
            conditions = guards.simplified(conditions + translation.conditions)
            converted = Converted(exported, translation, conditions, type(module).__name__)
        except Unsupported as why:
            raise NotImplementedError(f"the model cannot be converted: {why}") from None
    if dynamic_shapes:
        exporting.warn_of_fixed_sizes(module, dynamic_shapes, converted._inputs)
    return converted
