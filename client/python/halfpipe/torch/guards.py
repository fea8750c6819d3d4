"""The conditions on the inputs' sizes under which an exported graph is right."""

import ast
import bisect
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from halfpipe.torch.sizes import plain, shape_of, symbols_in
from halfpipe.torch.terms import Unsupported
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

_OPERATORS: dict[type, Any] = {ast.Add: sympy.Add, ast.Mult: sympy.Mul, ast.Sub: lambda a, b: a - b}
_OPERATORS |= {ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod}
_OPERATORS |= {ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le}
_OPERATORS |= {ast.Gt: sympy.Gt, ast.GtE: sympy.Ge, ast.And: sympy.And, ast.Or: sympy.Or}


def _user_inputs(program: ExportedProgram) -> list[Any]:
    """Their fake values, in the order of the flattened arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    return [
        node.meta.get("val")
        for node, spec in zip(placeholders, specs, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]


def _shape_env(program: ExportedProgram) -> Any:
    tensors = (x for x in _user_inputs(program) if isinstance(x, torch.Tensor))
    return next((n.node.shape_env for x in tensors for n in x.shape if symbols_in(n)), None)


def chosen_names(program: ExportedProgram) -> dict[sympy.Symbol, str]:
    """The names of the `torch.export.Dim`s that the user gave."""
    env = _shape_env(program)
    names = {}
    for symbol, sources in (env.var_to_sources if env else {}).items():
        for source in sources:
            name = env.source_name_to_debug_name.get(source.name, "")
            if name.isidentifier():
                names[env.replace(symbol)] = name
    return names


def _saved_guards(program: ExportedProgram) -> Iterator[Any]:
    """A program from `torch.export.load` has its guards as text, such as `L['x'].size()[1] < 9`."""
    args, kwargs = pytree.tree_unflatten(_user_inputs(program), program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    arguments = dict(zip(names, args, strict=False)) | kwargs
    sizes = {
        f"L{pytree.keystr(path)}.size()[{axis}]": sympy.sympify(size)
        for path, tensor in pytree.tree_leaves_with_path(arguments)
        if isinstance(tensor, torch.Tensor)
        for axis, size in enumerate(shape_of(tensor))
    }

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as value):
                return sympy.Integer(value)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(a), read(b))
            case ast.BoolOp(op, operands):
                return _OPERATORS[type(op)](*map(read, operands))
            case ast.Call(ast.Name("min" | "max" as name), operands):
                return getattr(functions, name.title())(*map(read, operands))
        if (text := ast.unparse(node)) not in sizes:
            raise Unsupported(f"the saved guard on {text} cannot be read; convert the module")
        return sizes[text]

    for text in program._guards_code:
        if re.search(r"\.size\(\)", text):
            yield read(ast.parse(text, mode="eval").body)


def conditions(program: ExportedProgram) -> list[Any]:
    """What the inputs' sizes must satisfy for the graph to be the module's.

    Export also assumes that no dynamic size is 0 or 1. That is left to `small_sizes`.
    """
    env = _shape_env(program)
    if env is None:
        return []
    found = []
    for size, bounds in program.range_constraints.items():
        if bounds.lower.is_Integer and bounds.lower > 2:
            found.append(size >= bounds.lower)
        if bounds.upper.is_Integer:
            found.append(size <= bounds.upper)
    found += [guard.expr for guard in env.guards] or _saved_guards(program)
    found += [each.expr for group in env.deferred_runtime_asserts.values() for each in group]
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.target is torch.ops.aten._assert_scalar.default:
                found += [plain(test.meta["val"]) for test in node.all_input_nodes]
    known = symbols_in(_user_inputs(program))
    replaced = (env.replace(sympy.sympify(condition)) for condition in found)
    return [condition for condition in replaced if condition.free_symbols <= known]


def stride_exclusions(program: ExportedProgram) -> Iterator[tuple[Any, sympy.Symbol, int]]:
    """Guards that exclude one size only since a slice is contiguous there, and that size.

    `table[:, :S]` leaves `S != 1024`, for example, if the table has 1024 columns.
    """
    env = _shape_env(program)
    for guard in env.guards if env else ():
        asker = getattr(guard.sloc.framework_loc, "name", "")
        condition = env.replace(guard.expr)
        if asker != "check_contiguous_sizes_strides" or not isinstance(condition, sympy.Ne):
            continue
        gap = condition.lhs - condition.rhs
        for size in condition.free_symbols:
            if (excluded := size - gap * gap.coeff(size)).is_Integer:
                yield condition, size, int(excluded)


def _truth(condition: Any, lowest: dict[Any, int], highest: Any = int_oo) -> Any:
    """Whether it holds for all sizes in those bounds or for none; otherwise None."""
    ranges = {size: ValueRanges(lowest[size], highest) for size in condition.free_symbols}
    try:
        values = bound_sympy(condition, ranges)
    except (KeyError, NotImplementedError, AssertionError):  # It lacks some functions.
        return None
    return bool(values.lower) if values.is_singleton() else None


def _first_possible(condition: Any, size: sympy.Symbol, lowest: int) -> int:
    """The condition is false for every size from `lowest` to just below the result."""

    def may_hold(highest: int) -> bool:
        return _truth(condition, {size: lowest}, highest) is not False

    if may_hold(lowest):
        return lowest
    return lowest + bisect.bisect_left(range(lowest, 1 << 16), True, key=may_hold)


def simplified(conditions: list[Any]) -> list[Any]:
    """Replaces the many guards that only say that a size is large enough by one bound."""
    parts = (part for each in conditions for part in sympy.And.make_args(sympy.sympify(each)))
    distinct = [part for part in dict.fromkeys(parts) if part is not sympy.true]
    lowest = {size: 1 for part in distinct for size in part.free_symbols}
    for part in distinct:
        if len(part.free_symbols) == 1:
            (size,) = part.free_symbols
            lowest[size] = _first_possible(part, size, lowest[size])
    bounds = [size >= n for size, n in lowest.items() if n > 1]
    return bounds + [part for part in distinct if not _truth(part, lowest)]
