"""Names the program's inputs and outputs after the module's arguments and results."""

import warnings
from collections.abc import Iterator
from typing import Any

from halfpipe.torch.names import Names
from halfpipe.torch.terms import Term
from torch.export import ExportedProgram


def _keys(spec: Any) -> list[Any]:
    """Of a dict, a named tuple, a dataclass or a `ModelOutput`; otherwise the positions."""
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its fields, and then those that are None.
    is_named = isinstance(keys, list | tuple) and len(keys) == spec.num_children
    return list(keys if is_named else range(spec.num_children))


def _paths(spec: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each leaf of a PyTorch `TreeSpec`."""
    if spec.is_leaf():
        yield path
    for key, child in zip(_keys(spec), spec.children(), strict=True):
        yield from _paths(child, (*path, key))


def _by_name(paths: list[tuple[Any, ...]], terms: list[Term | None], kind: str) -> dict[str, Term]:
    wishes, tensors = [], []
    for path, term in zip(paths, terms, strict=True):
        if term is not None:
            keys = path if path and isinstance(path[0], str) else (kind, *path)
            wishes.append("_".join(map(str, keys)))
            tensors.append(term)
    names = Names().new_for_each(wishes)
    for wish, name in zip(wishes, names, strict=True):
        if wish != name:
            warnings.warn(f"the {kind} {wish!r} is named '{name}' in the program", stacklevel=5)
    return dict(zip(names, tensors, strict=True))


def inputs(program: ExportedProgram, terms: list[Term | None]) -> dict[str, Term]:
    args, kwargs = program.call_spec.in_spec.children()
    names = dict(enumerate(program.module_call_graph[0].signature.forward_arg_names or []))
    positional = [(names.get(position, position), *rest) for position, *rest in _paths(args)]
    return _by_name([*positional, *_paths(kwargs)], terms, "input")


def outputs(program: ExportedProgram, terms: list[Term | None]) -> dict[str, Term]:
    return _by_name(list(_paths(program.call_spec.out_spec)), terms, "output")
