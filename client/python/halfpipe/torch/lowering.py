"""Rewrites an exported program, with PyTorch's own passes, until every operator has a rule."""

import copy
import re
import warnings
from typing import Any

import torch
from halfpipe.torch.translate import Failure, Translation
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind


def _mutates(program: ExportedProgram) -> bool:
    schemas = (
        getattr(node.target, "_schema", None)
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        # Export follows each tensor literal with this, which changes no value.
        if node.target is not torch.ops.aten.detach_.default
    )
    return any(schema and schema.is_mutable for schema in schemas)


def _decompose(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """Also replaces each in-place operator, and each write through a view, by a pure one."""
    # PyTorch would replay the guards, and fails to if `forward` takes **kwargs. They are read from
    # the original program instead.
    program = copy.copy(program)
    program._guards_code = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About PyTorch's use of its own API
        return program.run_decompositions(table)


def _decompositions() -> dict[Any, Any]:
    known = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
    # The rule for these refuses only the sizes at which they differ from PyTorch's own kernels.
    resizing = re.compile(r"aten\.upsample_(nearest|\w*linear|bicubic)\dd\.vec")
    return {target: how for target, how in known.items() if not resizing.fullmatch(str(target))}


def _refuse_state(program: ExportedProgram) -> None:
    specs = program.graph_signature.output_specs
    if changed := [repr(spec.target) for spec in specs if spec.kind != OutputKind.USER_OUTPUT]:
        raise NotImplementedError(
            f"the model changes {', '.join(changed)} in place, and a program changes neither its "
            "inputs nor its weights. If it is in training mode, call .eval() on it"
        )


def _cause(failure: Failure, original: list[Failure]) -> Failure:
    """The user knows the operator that the model called, and not the parts of its decomposition."""
    same_line = (each for each in original if each.source == failure.source)
    return next((each for each in same_line if str(each.target) in failure.origins), failure)


def _report(failures: list[Failure]) -> str:
    uses: dict[str, dict[str, None]] = {}
    for failure in failures:
        problem = f"{failure.target}: {failure.reason or 'it has no translation'}"
        uses.setdefault(problem, {})[failure.source] = None
    lines = ["the model cannot be converted:"]
    for problem, sources in uses.items():
        lines += [f"  {problem}", *(f"    at {source}" for source in sources if source)]
    if any("grouped_mm" in str(failure.target) for failure in failures):
        lines.append('Load a mixture of experts with experts_implementation="batched_mm".')
    return "\n".join(lines)


def lower(program: ExportedProgram, dtype: str | None) -> tuple[ExportedProgram, Translation]:
    """Only operators that fail are decomposed, so the others reach Halfpipe's fused functions."""
    decomposed = _mutates(program)
    if decomposed:
        program = _decompose(program, {})
    _refuse_state(program)
    translation = Translation(program, dtype)
    original = translation.failures
    tried: set[Any] = set()
    while translation.failures:
        known = _decompositions()
        targets = {failure.target for failure in translation.failures} & known.keys() - tried
        # Even with an empty table, PyTorch rewrites the views that are made of simpler ones.
        if decomposed and not targets:
            causes = [_cause(failure, original) for failure in translation.failures]
            raise NotImplementedError(_report(causes))
        tried, decomposed = tried | targets, True
        try:
            program = _decompose(program, {target: known[target] for target in targets})
        except Exception as error:  # A decomposition may fail in any way on symbolic sizes.
            raise NotImplementedError(_report(original)) from error
        translation = Translation(program, dtype)
    return program, translation
