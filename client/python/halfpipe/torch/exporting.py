"""Calls `torch.export`, and steers it past the places where it would fail or fix a size."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from halfpipe.torch.terms import Term
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils import _pytree as pytree

_CELLS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
# For export's errors that hold these words, and do not say what to do.
_ADVICE = {
    "to be a constant (1)": "Give each dynamic size at least 2 in the example.",
    "the generated guard": "With Dim.AUTO, the model's own limits become the program's assertions.",
    "Cache'> in output": "A decoder is converted without its cache: pass use_cache=False.",
}


@torch.library.custom_op("halfpipe::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    cell: str,
) -> list[Tensor]:
    """PyTorch finds a recurrent layer's shapes by unrolling it, which fixes the length."""
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    return list(getattr(torch, cell)(x, hx if cell == "lstm" else hx[0], params, *options))


@_recurrent.register_fake
def _recurrent_shapes(x: Tensor, hx: Sequence[Tensor], *options: Any) -> list[Tensor]:
    *_, bidirectional, _, _ = options
    width = hx[0].shape[-1] * (1 + bidirectional)
    return [x.new_empty(*x.shape[:2], width), *map(torch.empty_like, hx)]


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # Such a call arrives as `max_pool1d_with_indices` instead.
) -> Tensor:
    """The 2D operator keeps a dynamic length, and the 1D one does not."""
    is_whole = isinstance(kernel_size, torch.SymInt) and kernel_size == input.shape[-1]
    if statically_known_true(is_whole) and (padding, dilation) == (0, 1):
        return input.amax(-1, keepdim=True)
    window = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    planar = functional.max_pool2d(input.unsqueeze(-2), *map(pytree.tree_leaves, window), ceil_mode)
    return planar.squeeze(-2)


class _KeepLengthsDynamic(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.max_pool1d, torch.max_pool1d):
            return _max_pool1d(*args, **kwargs or {})
        # The overload for packed sequences has its weights in that place.
        if func in _CELLS and not kwargs and isinstance(args[3], bool):
            x, hx, *rest, batch_first = args
            if isinstance(x.shape[batch_first], torch.SymInt):
                return _recurrent(x, pytree.tree_leaves(hx), *rest, batch_first, _CELLS[func])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def exportable(module: torch.nn.Module | ExportedProgram) -> Iterator[None]:
    """Turns off, for a while, two defaults that change no tensor that the module returns."""
    with contextlib.ExitStack() as restore:
        # torch.nn's transformer layers would become one opaque operator each.
        fast_path = torch.backends.mha
        restore.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        # A decoder of `transformers` would also return its cache, an object that export refuses.
        for part in module.modules() if isinstance(module, torch.nn.Module) else ():
            config: Any = getattr(part, "config", None)
            if hasattr(config, "model_type") and getattr(config, "use_cache", False):
                restore.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        yield


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    # Given one tensor for two inputs, export would read one of those inputs in place of both.
    copies = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
    try:
        with _KeepLengthsDynamic(), warnings.catch_warnings():
            # Every recurrent layer causes this one, by caching a list of its own weights.
            warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
            return torch.export.export(module, *copies, dynamic_shapes=dynamic_shapes, strict=False)
    except RuntimeError as error:
        for words, advice in _ADVICE.items():
            if words in str(error):
                error.add_note(advice)
        raise


def warn_of_fixed_sizes(
    module: torch.nn.Module, dynamic_shapes: Any, inputs: Mapping[str, Term]
) -> None:
    """Export fixes a `Dim.AUTO` in silence, and the first call at another size would fail."""
    if not isinstance(dynamic_shapes, Mapping):
        names = inspect.signature(module.forward).parameters
        given = [name for name in names if name in inputs]
        is_aligned = len(given) == len(dynamic_shapes)
        dynamic_shapes = dict(zip(given, dynamic_shapes, strict=True)) if is_aligned else {}
    for name, term in inputs.items():
        dims = dynamic_shapes.get(name) or {}
        for axis, dim in dims.items() if isinstance(dims, Mapping) else enumerate(dims):
            if dim == Dim.AUTO and isinstance(size := term.shape[axis], int):
                why = "give it at least 2 in the example" if size < 2 else "the model depends on it"
                warnings.warn(f"axis {axis} of '{name}' is fixed at {size}: {why}", stacklevel=3)
