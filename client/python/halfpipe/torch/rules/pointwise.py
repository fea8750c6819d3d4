"""Elementwise operators and casts."""

import torch
from halfpipe.torch.rules.idioms import recognize
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import (
    FLOATS,
    TORCH_DTYPES,
    Operand,
    Term,
    as_element,
    binary,
    cast,
    constant_value,
    dtype_name,
    elementwise,
    float_function,
    promote,
    where,
    widen,
)
from halfpipe.torch.views import on_axis, position_axis

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"not_equal": "!=", "less": "<", "less_equal": "<="}
_COMPARISONS |= {"greater": ">", "greater_equal": ">="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_NARROW = ("u8", "i8", "i32")


def _operands(op: Call, x: Operand, y: Operand) -> tuple[Operand, Operand]:
    """Both in the result's type. At least one is a tensor, and a constant is written bare."""
    x, y = op.convert(x), op.convert(y)
    if isinstance(x, Term) and (value := constant_value(y)) is not None:
        return x, value
    if isinstance(y, Term) and (value := constant_value(x)) is not None:
        return value, y
    return (x, y) if isinstance(x, Term) or isinstance(y, Term) else (cast(x, op.dtype), y)


@rule("clone contiguous detach detach_ alias lift_fresh lift_fresh_copy positive", pointwise=True)
@rule("resolve_conj resolve_neg alias_copy detach_copy", pointwise=True)
def identity(op: Call, x: Term) -> Term:
    return x


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout", pointwise=True)
def dropout(op: Call, x: Term, p: float, train: bool) -> Term:
    refuse_if(train and p > 0, "it is in training mode; call .eval() on the model")
    return x


@rule("to _to_copy type_as prims.convert_element_type", pointwise=True)
def to(op: Call, x: Term, other: Term | None = None) -> Term:
    if op.operands[0].dtype == op.dtypes[0]:
        return x
    if x.is_float and op.dtype in ("u8", "i8"):
        x = cast(x, "i64")  # PyTorch wraps, where Halfpipe's cast would saturate.
    return cast(x, op.dtype)


@rule("copy", pointwise=True)
def copy(op: Call, x: Term, src: Operand) -> Term:
    same = isinstance(src, Term) and op.operands[-1].dtype == op.dtypes[0]
    return src if same else cast(src, op.dtype)


@rule("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf sigmoid silu", pointwise=True)
@rule("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", pointwise=True)
def same_name(op: Call, x: Term) -> Term:
    return float_function(op.name, x)


@rule("abs relu square neg", pointwise=True)
def same_name_and_type(op: Call, x: Term) -> Term:
    return elementwise(op.name, op.convert(x))


@rule("floor ceil trunc round.default", pointwise=True)
def to_whole(op: Call, x: Term) -> Term:
    return elementwise("rint" if op.name == "round" else op.name, x) if x.is_float else x


@rule("sign sgn", pointwise=True)
def sign(op: Call, x: Term) -> Term:
    x = widen(x)
    return (x > 0) - (x < 0)  # 0 for NaN, as in PyTorch


@rule("isnan isinf isfinite", pointwise=True)
def classify(op: Call, x: Term) -> Term:
    return elementwise(op.name, _as_compared(op, cast(x, promote(x, 1.0))), dtype="bool")


@rule("nan_to_num", pointwise=True)
def nan_to_num(op: Call, x: Term, nan: Operand, posinf: Operand, neginf: Operand) -> Term:
    if not x.is_float:
        return x
    largest = torch.finfo(op.dtypes[0]).max
    limits = (largest if posinf is None else posinf), (-largest if neginf is None else neginf)
    keywords = dict(zip(("nan", "posinf", "neginf"), (nan or 0.0, *limits), strict=True))
    return Term("nan_to_num", (widen(x),), "f32", x.shape, keywords)


@rule("add sub subtract rsub", pointwise=True)
def add(op: Call, x: Operand, other: Operand, alpha: Operand = 1) -> Term:
    x, y = _operands(op, *((other, x) if op.name == "rsub" else (x, other)))
    if alpha != 1:
        y = y * alpha
    if y == 0 and op.dtype not in FLOATS:
        return x
    return binary("+" if op.name == "add" else "-", x, y)


@rule("mul multiply", pointwise=True)
def mul(op: Call, x: Operand, other: Operand) -> Term:
    x, y = _operands(op, x, other)
    return x if y == 1 else recognize(binary("*", x, y))


def _magnitude(x: Operand) -> Operand:
    return elementwise("abs", x) if isinstance(x, Term) else abs(x)


def _division_operands(op: Call, x: Operand, y: Operand) -> list[Operand]:
    """PyTorch wraps a constant to the result's type first, so bytes divided by -3 are by 253."""
    return [
        torch.tensor(n).to(op.dtypes[0]).item() if isinstance(n, int) and op.dtype in _NARROW else n
        for n in _operands(op, x, y)
    ]


@rule("div divide true_divide floor_divide", pointwise=True)
def div(op: Call, x: Operand, other: Operand, rounding_mode: str | None = None) -> Term:
    x, y = _division_operands(op, x, other)
    if op.name == "floor_divide" or rounding_mode == "floor":
        return binary("//", x, y)
    if rounding_mode is None:
        return x if y == 1 else recognize(binary("/", x, y))
    if op.dtype in FLOATS:
        return elementwise("trunc", binary("/", x, y))
    floor = binary("//", x, y)
    return floor + ((floor < 0) & binary("!=", binary("%", x, y), 0))


@rule("remainder fmod", pointwise=True)
def remainder(op: Call, x: Operand, other: Operand) -> Term:
    x, y = _division_operands(op, x, other)
    if op.name == "remainder":
        return binary("%", x, y)
    x = x if isinstance(x, Term) else cast(x, op.dtype)
    rest = _magnitude(x) % _magnitude(y)
    return where(widen(x) < 0, -rest, rest)


@rule("pow", pointwise=True)
def power(op: Call, x: Operand, exponent: Operand) -> Term:
    x, y = _operands(op, x, exponent)
    if op.dtype not in FLOATS:
        refuse_if(not isinstance(y, int) or y < 0, "an integer's exponent must be a constant")
    elif y == 1:
        return x
    elif y in (0.5, -0.5):
        return float_function("sqrt" if y > 0 else "rsqrt", x)
    return binary("**", x, y)


@rule("maximum minimum max.other min.other", pointwise=True)
def extreme(op: Call, x: Term, other: Term) -> Term:
    return elementwise(f"{op.name[:3]}imum", *_operands(op, x, other))


@rule("atan2 logaddexp", pointwise=True)
def float_pair(op: Call, x: Term, other: Term) -> Term:
    return float_function(op.name, x, other)


@rule("clamp clip clamp_min clamp_max", pointwise=True)
def clamp(op: Call, x: Term, min: Operand = None, max: Operand = None) -> Term:
    x, low, high = map(op.convert, (x, min, max))
    if low is not None and high is not None:
        return elementwise("clip", x, low, high)
    return elementwise("minimum", x, high) if low is None else elementwise("maximum", x, low)


def _as_compared(op: Call, x: Operand) -> Operand:
    """A comparison rounds its operands to their type, which must be no coarser than PyTorch's."""
    return widen(x) if any(each.dtype == torch.float32 for each in op.operands) else x


@rule(" ".join(_COMPARISONS), pointwise=True)
def compare(op: Call, x: Term, other: Operand) -> Term:
    if op.name == "ge" and other == 0 and position_axis(x) is not None:
        return cast(True, "bool")
    if promote(x, other) in FLOATS:
        x, other = (
            cast(y, "f32") if isinstance(y, Term) and not y.is_float else y for y in (x, other)
        )
    elif isinstance(other, Term):
        # A scalar tensor takes the type of the other operand, and so may wrap.
        common = dtype_name(torch.result_type(*op.operands))
        x, other = (
            y if fake.ndim else cast(y, common)
            for y, fake in zip((x, other), op.operands, strict=True)
        )
    elif isinstance(other, int) and x.dtype != "bool":
        limits = torch.iinfo(TORCH_DTYPES[x.dtype])
        refuse_if(not limits.min <= other <= limits.max, f"{other} does not fit {x.dtype}")
    return binary(_COMPARISONS[op.name], _as_compared(op, x), _as_compared(op, other))


@rule(" ".join(f"bitwise_{n} __{n}__ logical_{n}" for n in _BITWISE), pointwise=True)
def bitwise(op: Call, x: Operand, other: Operand) -> Term:
    symbol = _BITWISE[op.name.strip("_").split("_")[-1]]
    x, y = _operands(op, x, other)
    if op.dtype == "bool" and symbol != "^":
        for constant, rest in (x, y), (y, x):
            if isinstance(constant, int) and bool(constant) == (symbol == "&"):
                return rest
    return binary(symbol, x, y)


@rule("bitwise_not logical_not", pointwise=True)
def invert(op: Call, x: Term) -> Term:
    x = op.convert(x)
    return x.args[0] if x.op == "~" else elementwise("~", x)


@rule("__lshift__ __rshift__ bitwise_left_shift bitwise_right_shift", pointwise=True)
def shift(op: Call, x: Term, other: Operand) -> Term:
    bits = 63 if op.dtype == "i64" else 31
    refuse_if(other not in range(bits), f"the shift must be a constant below {bits}")
    return binary("*" if op.name in ("__lshift__", "bitwise_left_shift") else "//", x, 2**other)


def _choice(op: Call, x: Operand) -> Operand:
    value = constant_value(x)
    return op.convert(x) if value is None else as_element(value, op.dtype)


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar", pointwise=True)
def where_(op: Call, condition: Term, self: Operand, other: Operand) -> Term:
    return where(cast(condition, "bool"), _choice(op, self), _choice(op, other))


@rule("masked_fill", pointwise=True)
def masked_fill(op: Call, x: Term, mask: Term, value: Operand) -> Term:
    return where_(op, mask, value, x)


@rule("fill", pointwise=True)
def fill(op: Call, x: Term, value: Operand) -> Term:
    return cast(value, op.dtype)


@rule("addcmul addcdiv", pointwise=True)
def add_scaled(op: Call, x: Term, tensor1: Term, tensor2: Term, value: Operand) -> Term:
    scaled = tensor1 if value == 1 else tensor1 * value
    return x + binary("*" if op.name == "addcmul" else "/", scaled, tensor2)


@rule("gelu", pointwise=True)
def gelu(op: Call, x: Term, approximate: str) -> Term:
    return float_function("gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule("hardtanh relu6", pointwise=True)
def hardtanh(op: Call, x: Term, min_val: Operand = 0, max_val: Operand = 6) -> Term:
    return elementwise("clip", x, min_val, max_val)


@rule("hardsigmoid hardswish", pointwise=True)
def hard_gate(op: Call, x: Term) -> Term:
    gate = elementwise("clip", x + 3, 0, 6)
    return (x * gate if op.name == "hardswish" else gate) / 6


@rule("leaky_relu", pointwise=True)
def leaky_relu(op: Call, x: Term, negative_slope: Operand) -> Term:
    return where(x > 0, x, x * negative_slope)


@rule("prelu")
def prelu(op: Call, x: Term, weight: Term) -> Term:
    slope = on_axis(weight, 1, x.rank) if x.rank > 1 and weight.rank else weight
    return leaky_relu(op, x, slope)


@rule("elu", pointwise=True)
def elu(op: Call, x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    below = float_function("expm1", mul(op, x, input_scale))
    return mul(op, where(x > 0, x, mul(op, below, alpha)), scale)


@rule("softplus", pointwise=True)
def softplus(op: Call, x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return float_function(
        "softplus", x, *(() if (beta, threshold) == (1, 20) else (beta, threshold))
    )


@rule("mish", pointwise=True)
def mish(op: Call, x: Term) -> Term:
    return x * float_function("tanh", softplus(op, x))


@rule("log_sigmoid", pointwise=True)
def log_sigmoid(op: Call, x: Term) -> Term:
    return -softplus(op, -x)
