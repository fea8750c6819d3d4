"""The table of rules, each of which translates some of ATen's operators into terms."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from halfpipe.torch.terms import FLOATS, Operand, Shape, Term, Unsupported, cast, dtype_name
from halfpipe.torch.views import VIEWS

# Arguments that do not change a result's values, or that the result's type already reflects.
_IRRELEVANT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"}
_IRRELEVANT |= {"copy", "implicit", "cudnn_enable", "cudnn_enabled", "momentum", "sparse_grad"}
_IRRELEVANT |= {"sparse", "padding_idx", "scale_grad_by_freq", "stable", "sorted", "output_size"}
_IRRELEVANT |= {"half_to_float", "requires_grad"}


@dataclasses.dataclass(frozen=True)
class Precision:
    # The type of most of the model's parameters, and the one that takes its place.
    original: torch.dtype
    working: str


@dataclasses.dataclass(frozen=True)
class Call:
    """What a rule knows about the call, besides its arguments."""

    name: str
    # PyTorch's type and shape of each result.
    dtypes: list[torch.dtype]
    shapes: list[Shape]
    # The tensors among the arguments, as PyTorch's fakes, which have a type and a shape.
    operands: list[torch.Tensor]
    precision: Precision
    # Adds a condition on sizes to the program's assertions.
    require: Callable[[Any], None]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        """The type for a result that is cast, or made from constants.

        It is f32 in place of a type that the working type replaces, since that may have a smaller
        range: finfo(bfloat16).min is not an f16.
        """
        name, precision = dtype_name(self.dtypes[0]), self.precision
        is_replaced = self.dtypes[0] == precision.original and name != precision.working
        return "f32" if is_replaced else name

    def convert(self, x: Operand) -> Operand:
        """Casts a tensor to the result's type, unless both are floats."""
        if not isinstance(x, Term) or (x.is_float and self.dtype in FLOATS):
            return x
        return cast(x, self.dtype)

    def factors(self, *operands: Term) -> list[Term]:
        """The operands of a product, all in the working type if one is, as GPUs need for speed."""
        working = self.precision.working
        if working == "f32" or all(x.dtype != working for x in operands):
            return list(operands)
        return [x if _is_stored(x) else cast(x, working) for x in operands]


def _is_stored(x: Term) -> bool:
    while x.op in VIEWS:
        x = x.args[0]
    return x.op == "weight"


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # If so, it is given operands without their broadcasts, and its result is broadcast instead.
    pointwise: bool

    def apply(self, call: Call, schema: Any, given: dict[str, Any]) -> Any:
        """Passes arguments by ATen's names, with `x` for the first.

        One that the function does not take must have its default, so none is silently ignored.
        A function whose result's shape says all that it needs takes the others as `**_`.
        """
        parameters = dict(inspect.signature(self.function).parameters)
        takes_any = parameters.pop("_", None) is not None
        arguments = {}
        for position, argument in enumerate(schema.arguments):
            name = argument.name if position or argument.name in parameters else "x"
            value = given.get(argument.name, argument.default_value)
            if name in parameters:
                arguments[name] = value
            elif not takes_any and name not in _IRRELEVANT and value != argument.default_value:
                raise Unsupported(f"its argument '{argument.name}' is not supported")
        for name, parameter in list(parameters.items())[1:]:
            if name not in arguments and parameter.default is parameter.empty:
                raise Unsupported("this overload is not supported")
        return self.function(call, **arguments)


RULES: dict[str, Rule] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def rule(names: str, *, pointwise: bool = False) -> Callable[[Function], Function]:
    """Registers a rule for operators such as `add`, or for one overload, such as `max.other`."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, pointwise)))
        return function

    return register


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)
