"""Walks an exported graph, and applies a rule to each operator that an output needs."""

import dataclasses
import operator
import re
from collections.abc import Sequence
from pathlib import Path as FilePath
from typing import Any

import torch
from halfpipe.torch import sizes, views
from halfpipe.torch.rules.registry import RULES, Call, Precision, Rule
from halfpipe.torch.terms import (
    DTYPES,
    FLOATS,
    Graph,
    Path,
    Term,
    Unsupported,
    cast,
    dtype_name,
    dtype_of,
)
from halfpipe.torch.weights import Weights
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

_MAX_RANK = 8
_TORCH = FilePath(torch.__file__).parent


@dataclasses.dataclass(frozen=True)
class Failure:
    target: Any
    reason: str
    # The innermost line outside PyTorch, as "file:line: code".
    source: str
    # The operators from whose decomposition this one came.
    origins: frozenset[str]


def _origins(sources: Any) -> frozenset[str]:
    return frozenset().union(*({each.target} | _origins(each.from_node) for each in sources))


def _source_line(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+).*\n *(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not FilePath(frame[0]).is_relative_to(_TORCH)]
    return "{}:{}: {}".format(*(own or frames)[-1]).rstrip(": ") if frames else ""


def _scope(node: Node) -> Path:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return tuple(filter(None, stack[-1][0].split("."))) if stack else ()


def _find_rule(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name = str(target).removeprefix("aten.")
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _needed(module: GraphModule) -> list[Node]:
    """The nodes that outputs need. A size needs no node, since export gives its formula."""
    needed = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        is_size = isinstance(node.meta.get("val"), sizes.SYMBOLIC)
        if node in needed and not (is_size and node.target is torch.ops.aten.sym_size.int):
            needed.update(node.all_input_nodes)
    return [node for node in module.graph.nodes if node in needed]


class Translation:
    """It goes on after a failure, with a stand-in for the result, so that all are reported."""

    def __init__(self, program: ExportedProgram, dtype: str | None) -> None:
        self.graph = Graph()
        self.weights = Weights(program, dtype)
        self.conditions: list[Any] = []
        self.failures: list[Failure] = []
        # One for each flattened argument; None where that is not a tensor.
        self.inputs: list[Term | None] = []
        self._dtype = dtype
        original = self.weights.main_dtype() or torch.float32
        self._precision = Precision(original, dtype or DTYPES.get(original, "f32"))
        placeholders = program.graph.find_nodes(op="placeholder")
        self._known_sizes = sizes.symbols_in([_tensors(n.meta.get("val")) for n in placeholders])
        needed = set(_needed(program.graph_module))
        arguments = [self._placeholder(node, node in needed) for node in placeholders]
        results = self._run(program.graph_module, arguments)
        # One for each flattened result; None where that is None.
        self.outputs = list(map(self._output, results, program.graph.output_node().args[0]))

    def _boundary_dtype(self, dtype: torch.dtype) -> str:
        name = dtype_name(dtype)
        return self._dtype if self._dtype and dtype.is_floating_point else name

    def _placeholder(self, node: Node, needed: bool) -> Any:
        value = node.meta.get("val")
        try:
            if node.name in self.weights:
                return self.graph.add(self.weights.term(node.name), ()) if needed else None
            if not isinstance(value, torch.Tensor):
                self.inputs.append(None)
                if sizes.symbols_in(value):
                    raise Unsupported("a dynamic number cannot be an input; pass a tensor")
                return value
            dtype, shape = self._boundary_dtype(value.dtype), sizes.shape_of(value)
            term = Term(
                "input", (len(self.inputs),), dtype, shape, masked=value.is_floating_point()
            )
            self.inputs.append(self.graph.add(term, ()))
            return term
        except Unsupported as why:
            return self._fail(node, f"'{node.name}'", str(why))

    def _output(self, result: Any, node: Any) -> Term | None:
        if result is None:
            return None
        if isinstance(result, Term):
            dtype = node.meta["val"].dtype
            result = cast(result, self._boundary_dtype(dtype)) if dtype in DTYPES else result
        elif isinstance(result, str):
            raise NotImplementedError(f"the model returns the string {result!r}")
        else:
            result = cast(result, dtype_of(result))
        return self.graph.add(result, ())

    def _run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in _needed(module):
            args, kwargs = map_arg((node.args, node.kwargs), values.get)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op != "placeholder":
                try:
                    values[node] = self._call(node, args, kwargs)
                except Unsupported as why:
                    values[node] = self._fail(node, node.target, str(why))

    def _fail(self, node: Node, target: Any, reason: str) -> Any:
        if target is operator.getitem:
            target = node.args[0].target
        origins = _origins(node.meta.get("from_node", ()))
        self.failures.append(Failure(target, reason, _source_line(node), origins))
        return self._stand_in(node)

    def _stand_in(self, node: Node) -> Any:
        def term(x: torch.Tensor) -> Term:
            stand_in = Term("input", (node.name,), DTYPES.get(x.dtype, "f32"), sizes.shape_of(x))
            return self.graph.add(stand_in, ())

        return pytree.tree_map_only(torch.Tensor, term, node.meta.get("val"))

    def _is_foreign(self, value: Any) -> bool:
        """Whether it has a type that Halfpipe lacks, or a size that depends on data."""
        has_bad_type = any(x.dtype not in DTYPES for x in _tensors(value))
        return has_bad_type or not sizes.symbols_in(value) <= self._known_sizes

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        target, value = node.target, node.meta.get("val")
        higher = torch.ops.higher_order
        if target is higher.wrap_with_set_grad_enabled:
            return self._run(args[1], args[2:])
        if target is higher.wrap_with_autocast and not args[2]:
            return self._run(args[4], args[5:])
        if target is operator.getitem:
            if args[1] >= len(args[0]):
                raise Unsupported(f"its result {args[1]} is not supported")
            return args[0][args[1]]
        if isinstance(value, (*sizes.SYMBOLIC, int, float)) and not self._is_foreign(value):
            return sizes.plain(value)
        operands = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        rule = _find_rule(target)
        if self.failures and self._is_foreign(operands) and (rule or not _tensors(value)):
            return self._stand_in(node)  # The cause has been reported.
        if not sizes.symbols_in(value) <= self._known_sizes:
            raise Unsupported("it makes a size or a Python number from a tensor's values")
        if rule is None:
            raise Unsupported("")
        return self._apply(rule, node, _tensors(operands), args, kwargs)

    def _require(self, condition: Any) -> None:
        if sizes.plain(condition) is False:
            raise Unsupported("it has no exact translation at these sizes")
        self.conditions.append(condition)

    def _apply(self, rule: Rule, node: Node, operands: list[Any], args: Any, kwargs: Any) -> Any:
        value, schema = node.meta["val"], node.target._schema
        expected = _tensors(value)
        dtypes = [dtype_name(x.dtype) for x in expected]
        if any(x.ndim > _MAX_RANK for x in expected):
            raise Unsupported(f"its result has more than {_MAX_RANK} axes")
        call = Call(
            name=schema.name.partition("::")[2],
            dtypes=[x.dtype for x in expected],
            shapes=[sizes.shape_of(x) for x in expected],
            operands=operands,
            precision=self._precision,
            require=self._require,
        )
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        if rule.pointwise:
            given = {name: views.compact(each) for name, each in given.items()}
        results = rule.apply(call, schema, given)
        terms = []
        for result, dtype, shape in zip(
            results if isinstance(results, list) else [results], dtypes, call.shapes, strict=False
        ):
            if not rule.pointwise and result.shape is None:
                result.shape = shape
            # Integers wrap to PyTorch's type. A float may stay in any float type.
            if not (result.is_float and dtype in FLOATS):
                result = cast(result, "f32" if dtype in FLOATS else dtype)
            result = views.broadcast(result, shape) if rule.pointwise else result
            terms.append(self.graph.add(result, _scope(node)))
        return terms if isinstance(value, list | tuple) else terms[0]
