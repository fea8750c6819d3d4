"""Decides whether a converted model may be called with a dynamic size of 1.

Export assumes that every dynamic size is at least 2, and records nothing when the module's Python
code branches on that. Most graphs are right at 1 anyway, and a batch of one is the commonest call.
So the graph is compared with the module there, on the example cut down to that size. The
same check allows a size that export excludes only because a tensor's strides differ there.
"""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from halfpipe.torch import guards
from halfpipe.torch.sizes import shape_of
from halfpipe.torch.weights import stored_tensors
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

# The module is not run at a larger size, which could take long or exhaust memory.
_LARGEST_CHECK = 2048


def _agree(got: Any, want: Any) -> bool:
    if not isinstance(want, torch.Tensor):
        return bool(got == want)
    if got.shape != want.shape or not want.is_floating_point():
        return torch.equal(got, want)
    tolerance = 1e-3 if want.dtype == torch.float32 else 5e-2
    typical = float(want.float().nan_to_num(0, 0, 0).square().mean().sqrt()) if want.numel() else 0
    return torch.allclose(got, want, tolerance, tolerance * typical, equal_nan=True)


def _varied(x: torch.Tensor) -> torch.Tensor:
    """An example of zeros or ones would hide most differences."""
    if not x.is_floating_point() or x.numel() == 0 or x.min() != x.max():
        return x
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)


def _resized(x: torch.Tensor, shape: Iterable[int]) -> torch.Tensor:
    """Cuts or repeats `x` along each axis."""
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size, device=x.device) % max(x.shape[axis], 1))
    return x


def _is_right_at(module: torch.nn.Module, program: ExportedProgram, sizes: dict[Any, int]) -> bool:
    stored = stored_tensors(program)
    examples = iter(pytree.tree_leaves(program.example_inputs))
    everything, inputs = [], []
    for node in program.graph.find_nodes(op="placeholder"):
        value = stored[node.name][1] if node.name in stored else next(examples)
        if node.name not in stored:
            if isinstance(value, torch.Tensor):
                shape = (int(sympy.sympify(n).subs(sizes)) for n in shape_of(node.meta["val"]))
                value = _resized(_varied(value), shape)
            inputs.append(value)
        everything.append(value)
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            want = pytree.tree_leaves(module(*args, **kwargs))
            got = program.graph_module.forward(*everything)
        except Exception:  # The user's code may refuse this size in any way.
            return False
    return len(got) == len(want) and all(map(_agree, got, want))


def _waived(condition: Any, ones: tuple[Any, ...], sizes: dict[Any, int]) -> Any:
    """Export's reasoning about strides leaves guards such as `B * S != S`, which only 1 breaks."""
    own = [symbol for symbol in ones if symbol in condition.free_symbols]
    if len(condition.free_symbols) < 2 or not own or condition.subs(sizes) is not sympy.false:
        return condition
    return sympy.And(*(sympy.Eq(symbol, 1) for symbol in own)) | condition


def amend(conditions: list[Any], module: torch.nn.Module, program: ExportedProgram) -> list[Any]:
    """Forbids size 1 where the graph is wrong, and allows it where the graph is right."""
    examples = {
        symbol: int(size.node.shape_env.backed_var_to_val[symbol])
        for node in program.graph.find_nodes(op="placeholder")
        for size in getattr(node.meta.get("val"), "shape", ())
        if isinstance(size, torch.SymInt)
        for symbol in size.node.expr.free_symbols
    }

    def allows(*ones: Any) -> bool:
        sizes = examples | dict.fromkeys(ones, 1)
        if is_right := _is_right_at(module, program, sizes):
            amended[:] = [_waived(condition, ones, sizes) for condition in amended]
        return is_right

    amended, bounds, allowed = list(conditions), [], []
    # Sizes that are equal in the example go together, since the module may rely on that.
    for value in dict.fromkeys(examples.values()):
        group = [symbol for symbol in examples if examples[symbol] == value]
        if not allows(*group):
            bounds += [symbol > 1 for symbol in group]
            continue
        allowed.append(group)
        for symbol in group if len(group) > 1 else ():
            if not allows(symbol):
                others = (sympy.Eq(other, 1) for other in group if other != symbol)
                bounds.append((symbol > 1) | sympy.And(*others))
    # A branch may need several sizes to be 1, so every pair is tried, and then all.
    for count in sorted({2, len(allowed)} - {0, 1}):
        for groups in itertools.combinations(allowed, count):
            ones = list(itertools.chain(*groups))
            if not allows(*ones):
                bounds.append(sympy.Or(*(symbol > 1 for symbol in ones)))
    for condition, symbol, size in guards.stride_exclusions(program):
        if 1 < size <= _LARGEST_CHECK and _is_right_at(module, program, examples | {symbol: size}):
            amended = [each for each in amended if each != condition]
    return amended + bounds
