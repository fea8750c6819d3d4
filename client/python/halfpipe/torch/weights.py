"""The tensors that a converted model stores: their names, their types, and which are tied."""

import collections
import keyword
from collections.abc import Hashable, Iterable

import torch
from halfpipe.torch.names import Names, is_index
from halfpipe.torch.terms import DTYPES, TORCH_DTYPES, Path, Term, Unsupported, cast, dtype_name
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node


def stored_tensors(program: ExportedProgram) -> dict[str, tuple[str, torch.Tensor]]:
    """For each placeholder that is a parameter, a buffer or a constant: its name and value."""
    values = {**program.state_dict, **program.constants}
    return {
        spec.arg.name: (spec.target, values[spec.target])
        for spec in program.graph_signature.input_specs
        if isinstance(values.get(spec.target), torch.Tensor)
    }


def _memory(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _paths(names: Iterable[str]) -> dict[str, Path]:
    """Each name's parts. Only a part that a program could not spell is changed."""
    children: dict[Path, dict[str, str]] = collections.defaultdict(dict)
    split = {name: tuple(name.split(".")) for name in names}
    for parts in split.values():
        for depth, part in enumerate(parts):
            children[parts[:depth]][part] = part
    for spelling in children.values():
        words = [part for part in spelling if not is_index(part)]
        spelling.update(zip(words, Names(keyword.kwlist).new_for_each(words), strict=True))
    return {
        name: tuple(children[parts[:depth]][part] for depth, part in enumerate(parts))
        for name, parts in split.items()
    }


def _angle_sources(program: ExportedProgram) -> set[str]:
    """Nodes that feed a sine or a cosine, which magnifies the rounding of a frequency."""
    found: set[Node] = set()
    for node in reversed(program.graph.nodes):
        name = str(node.target).split(".")[1:2]
        if name in (["sin"], ["cos"]) or (node in found and name != ["linear"]):
            found.update(node.all_input_nodes)
    return {node.name for node in found}


class Weights:
    """Parameters take the working type. Buffers and constants keep their own.

    The latter are small, and hold what 16 bits would spoil: frequencies, variances and masks.
    """

    def __init__(self, program: ExportedProgram, dtype: str | None) -> None:
        self._stored = stored_tensors(program)
        self._kinds = {spec.arg.name: spec.kind for spec in program.graph_signature.input_specs}
        self._paths = _paths(name for name, _ in self._stored.values())
        self._first_names = {_memory(x): name for name, x in reversed(self._stored.values())}
        self._angles = _angle_sources(program)
        self._dtype = dtype
        self._terms: dict[Hashable, Term] = {}
        self._values: dict[Path, torch.Tensor] = {}

    def __contains__(self, placeholder: str) -> bool:
        return placeholder in self._stored

    def main_dtype(self) -> torch.dtype | None:
        """The float type of most of the parameters' elements."""
        counts: collections.Counter[torch.dtype] = collections.Counter()
        for placeholder, (_, value) in self._stored.items():
            if value.is_floating_point() and self._kinds[placeholder] == InputKind.PARAMETER:
                counts[value.dtype] += value.numel()
        return max(counts, key=counts.__getitem__, default=None)

    def term(self, placeholder: str) -> Term:
        name, value = self._stored[placeholder]
        if value.is_meta:
            raise ValueError(f"'{name}' is on the meta device, so it has no values to save")
        if value.layout != torch.strided or type(value.data) is not torch.Tensor:
            raise Unsupported("it is sparse, or of a subclass of Tensor")
        dtype, kind = dtype_name(value.dtype), self._kinds[placeholder]
        if kind == InputKind.CONSTANT_TENSOR and value.ndim == 0:
            return cast(value.item(), dtype)
        memory = _memory(value)
        if memory not in self._terms:
            name, value = self._first_names[memory], value.detach()
            is_frequency = placeholder in self._angles and value.squeeze().ndim <= 1
            if kind == InputKind.PARAMETER and value.is_floating_point() and not is_frequency:
                value = self._rounded(name, value)
            path = self._paths[name]
            self._values[path] = value
            term = Term("weight", (path,), DTYPES[value.dtype], tuple(value.shape))
            term.masked = kind != InputKind.PARAMETER and bool(value.isinf().any())
            self._terms[memory] = term
        return self._terms[memory]

    def _rounded(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if self._dtype != "f16" or value.dtype == torch.float16 or value.numel() == 0:
            return value.to(TORCH_DTYPES[self._dtype]) if self._dtype else value
        largest = float(value.nan_to_num(0, 0, 0).abs().max())
        if largest >= 65520:
            raise ValueError(f"'{name}' holds {largest:g}, too large for f16; use bf16 or f32")
        # If all its elements were subnormal, they would lose most of their digits.
        return value if 0 < largest < torch.finfo(torch.float16).tiny else value.half()

    def read_by(self, terms: Iterable[Term]) -> dict[str, torch.Tensor]:
        paths = []
        for term in terms:
            if term.op == "weight":
                paths.append(term.args[0])
            elif term.op == "module":
                paths += [(*term.args[0], member) for member in term.args[1]]
        return {".".join(path): self._values[path] for path in paths}


def module_of(**members: Term | None) -> Term | None:
    """The prefix `p` for which each member is `p.KEY`, if there is one."""
    prefixes = set()
    for key, term in members.items():
        if term is None or term.op != "weight" or term.args[0][-1] != key:
            return None
        prefixes.add(term.args[0][:-1])
    return Term("module", (prefixes.pop(), tuple(members)), "") if len(prefixes) == 1 else None
