"""Convolutions, pools and resizing."""

import functools
import itertools
import math
from typing import Any

from halfpipe.torch import views
from halfpipe.torch.rules.helpers import helper
from halfpipe.torch.rules.reductions import reduce
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.sizes import differs, larger, ratio
from halfpipe.torch.terms import ALL, Size, Term, arange, call, cast, elementwise, promote

helper("""
def adaptive_mean(x, axis, size):
    n = x.shape[axis]
    window, place = arange(size), arange(n)[:, None]
    inside = (place >= window * n // size) & (place * size < (window + 1) * n)
    return swapaxes(swapaxes(x, axis, -1) @ f32(inside) / sum(inside, axis=0), axis, -1)
""")

helper("""
# Element i of the result lies at `i * step + offset` in x.
def interpolate(x, axis, size, step, offset, cubic):
    place = arange(size) * step + offset
    total = 0
    for tap in [-1, 0, 1, 2] if cubic else [0, 1]:
        d = abs(floor(place) + tap - place)
        near, far = (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3
        weight = where(d <= 1, near, far) if cubic else 1 - d
        values = take(x, i64(floor(place)) + tap, axis, mode="clip")
        total = total + values * reshape(weight, [size] + [1] * (-1 - axis))
    return total
""")


def _each(values: Any, count: int) -> list[Any]:
    """One value for each spatial axis."""
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * count if len(values) == 1 else values


def _options(**options: tuple[list[Size], Size]) -> dict[str, Any]:
    """The keywords whose values, each given beside its default, need to be written."""
    return {
        name: values[0] if len(set(values)) == 1 else values
        for name, (values, default) in options.items()
        if set(values) != {default}
    }


def _conv(
    op: Call, x: Term, w: Term, stride: Any, padding: Any, dilation: Any, groups: int
) -> Term:
    x, w = op.factors(x, w)
    keywords = _options(
        stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1), groups=([groups], 1)
    )
    return Term("conv", (x, w), promote(x, w), keywords=keywords)


def _conv3d(
    op: Call, x: Term, w: Term, stride: Any, padding: Any, dilation: Any, groups: int
) -> Term:
    """A 2D convolution of each output frame, whose input frames count as more channels."""
    x = views.pad(x, [(padding[0], padding[0]), (0, 0), (0, 0)])
    *batch, channels, _, height, width = x.shape
    (outputs, frames, *plane), taps = op.shape[-4:], w.shape[2]
    starts = views.on_axis(arange(frames), 0, 2) * stride[0]
    windows = call("moveaxis", views.along(x, -3, starts + arange(taps) * dilation[0]), -4, -5)
    images = views.reshape(windows, (math.prod(batch) * frames, channels * taps, height, width))
    w = views.reshape(w, (outputs, w.shape[1] * taps, *w.shape[3:]))
    y = _conv(op, images, w, stride[1:], padding[1:], dilation[1:], groups)
    return call("swapaxes", views.reshape(y, (*batch, frames, outputs, *plane)), -4, -3)


def _spread(x: Term, axis: int, stride: int) -> Term:
    """Puts `stride - 1` zeros after each element along a negative axis."""
    if stride == 1:
        return x
    cut = x.rank + axis + 1
    apart = views.reshape(x, (*x.shape[:cut], 1, *x.shape[cut:]))
    padded = views.pad(apart, [(0, stride - 1)] + [(0, 0)] * (-1 - axis))
    return views.reshape(padded, views.resized(x.shape, axis, x.shape[axis] * stride))


def _conv_transpose(
    op: Call, x: Term, w: Term, stride: Any, padding: Any, dilation: Any, groups: int, extra: Any
) -> Term:
    """A plain convolution, with the kernel reversed, of the input with zeros between elements."""
    inputs, outputs, *kernel = w.shape
    axes, widths = range(-len(kernel), 0), []
    for axis in axes:
        x = _spread(x, axis, stride[axis])
        before = dilation[axis] * (kernel[axis] - 1) - padding[axis]
        after = before + extra[axis] - (stride[axis] - 1)
        x = views.narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        widths.append((max(before, 0), max(after, 0)))
    w = views.swap(views.reshape(w, (groups, inputs // groups, outputs, *kernel)), 1, 2)
    w = views.reshape(w, (groups * outputs, inputs // groups, *kernel))
    w = call("flip", w, list(axes), shape=w.shape)
    plain = _conv3d if len(kernel) == 3 else _conv
    return plain(op, views.pad(x, widths), w, [1] * len(axes), [0] * len(axes), dilation, groups)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def convolution(
    op: Call,
    x: Term,
    weight: Term,
    bias: Term | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Term:
    refuse_if(not x.is_float, "its operands are integers")
    count = weight.rank - 2
    stride, dilation = _each(stride, count), _each(dilation, count)
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        x, padding = views.pad(x, [(0, span % 2) for span in spans]), [n // 2 for n in spans]
    window = stride, _each(0 if padding == "valid" else padding, count), dilation, groups
    if transposed or "transpose" in op.name:
        y = _conv_transpose(op, x, weight, *window, _each(output_padding, count))
    else:
        y = (_conv3d if count == 3 else _conv)(op, x, weight, *window)
    return y + views.on_axis(bias, 0, count + 1) if bias else y


def _overhang(op: Call, x: Term, size: Any, stride: Any, padding: Any) -> list[Size]:
    """How far the last window reaches past the padding, which only ceil_mode allows."""
    return [
        larger((op.shape[a] - 1) * stride[a] + size[a] - x.shape[a] - 2 * padding[a], 0)
        for a in range(-len(size), 0)
    ]


def _pool(function: str, x: Term, size: list[Size], stride: list[Size], padding: Any) -> Term:
    keywords = _options(stride=(stride, None), padding=(_each(padding, len(size)), 0))
    return call(function, x, size, **keywords)


@rule("max_pool1d max_pool2d max_pool2d_with_indices")
def max_pool(
    op: Call, x: Term, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Term:
    refuse_if(not x.is_float, "its operand is an integer")
    count = 1 if "1d" in op.name else 2
    size, stride, padding, dilation = (
        _each(values, count) for values in (kernel_size, stride or kernel_size, padding, dilation)
    )
    dense = set(dilation) == {1}
    if dense and not ceil_mode:
        return _pool("max_pool", x, size, stride, padding)
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, size, strict=True)]
    beyond = _overhang(op, x, spans, stride, padding)
    widths = [(p, p + more) for p, more in zip(padding, beyond, strict=True)]
    x = views.pad(x, widths, constant_values=-math.inf)
    if dense:
        return _pool("max_pool", x, size, stride, 0)
    taps = [
        [slice(i * d, i * d + (n - 1) * s + 1, s) for i in range(k)]
        for k, d, s, n in zip(size, dilation, stride, op.shape[-count:], strict=True)
    ]
    parts = [views.index(x, [ALL] * (x.rank - count) + list(t)) for t in itertools.product(*taps)]
    return functools.reduce(functools.partial(elementwise, "maximum"), parts)


@rule("avg_pool1d avg_pool2d")
def avg_pool(
    op: Call,
    x: Term,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Term:
    refuse_if(not x.is_float, "its operand is an integer")
    count = 1 if "1d" in op.name else 2
    size, stride, padding = (_each(v, count) for v in (kernel_size, stride or kernel_size, padding))
    beyond = _overhang(op, x, size, stride, padding) if ceil_mode else [0] * count

    def pooled(x: Term, padding: list[Size]) -> Term:
        if not any(n != 0 for n in beyond):
            return _pool("avg_pool", x, size, stride, padding)
        widths = [(p, p + more) for p, more in zip(padding, beyond, strict=True)]
        return _pool("avg_pool", views.pad(x, widths), size, stride, 0)

    mean = pooled(x, padding)
    if divisor_override:
        return mean * (math.prod(size) / divisor_override)
    if (count_include_pad or set(padding) == {0}) and set(beyond) == {0}:
        return mean
    # Divides by the share of each window that counts.
    counted = [
        n + 2 * p * count_include_pad for n, p in zip(x.shape[-count:], padding, strict=True)
    ]
    ones = views.full((1, *counted), 1.0, "f32")
    return mean / pooled(ones, [0] * count if count_include_pad else padding)


@rule("avg_pool3d")
def avg_pool3d(op: Call, x: Term, kernel_size: Any, stride: Any, padding: Any) -> Term:
    """Pools each frame, and then the frames."""
    size, stride, padding = (_each(v, 3) for v in (kernel_size, stride or kernel_size, padding))
    count, frames = math.prod(x.shape[:-3]), x.shape[-3]
    x = views.reshape(x, (count, *x.shape[-3:]))
    x = _pool("avg_pool", x, size[1:], stride[1:], padding[1:])
    x = views.reshape(x, (count, frames, math.prod(op.shape[-2:])))
    x = _pool("avg_pool", x, [size[0], 1], [stride[0], 1], [padding[0], 0])
    return views.reshape(x, op.shape)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")
def adaptive_avg_pool(op: Call, x: Term, output_size: list[Size]) -> Term:
    axes = list(range(-int(op.name[-2]), 0))
    if all(op.shape[axis] == 1 for axis in axes):
        return reduce("mean", x, axes, True)
    for axis in axes:
        if x.shape[axis] != op.shape[axis]:
            shape = views.resized(x.shape, axis, op.shape[axis])
            x = Term("adaptive_mean", (x, axis, op.shape[axis]), "f32", shape)
    return x


@rule("adaptive_max_pool1d adaptive_max_pool2d")
def adaptive_max_pool(op: Call, x: Term, output_size: list[Size]) -> Term:
    axes = list(range(-int(op.name[-2]), 0))
    if all(op.shape[axis] == 1 for axis in axes):
        return reduce("max", x, axes, True)
    refuse_if(any(x.shape[a] % op.shape[a] != 0 for a in axes), "its windows differ in size")
    return call("max_pool", x, [x.shape[axis] // op.shape[axis] for axis in axes])


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
@rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
@rule("upsample_bicubic2d.vec")
def upsample(
    op: Call, x: Term, scale_factors: list[float] | None, align_corners: bool = False
) -> Term:
    refuse_if(not x.is_float and "nearest" not in op.name, "its operand is an integer")
    for axis in range(2 - x.rank, 0):
        old, new = x.shape[axis], op.shape[axis]
        shape = views.resized(x.shape, axis, new)
        factor = scale_factors[axis] if scale_factors else None
        step = 1 / factor if factor else ratio(old, new)
        if factor and factor != int(factor):
            # Whether PyTorch heeds a factor that leaves a size as it is, or doubles it, varies.
            op.require(differs(new, old) & (differs(new, 2 * old) if factor > 2 else True))
        if old == new:
            continue
        if "nearest" not in op.name:
            step = ratio(old - 1, larger(new - 1, 1)) if align_corners else step
            offset = 0 if align_corners else (step - 1) * 0.5
            x = Term("interpolate", (x, axis, new, step, offset, "cubic" in op.name), "f32", shape)
        elif factor and factor == int(factor):
            x = call("repeat", x, int(factor), axis=axis % x.rank, shape=shape)
        else:
            places = cast(cast(arange(new), "f32") * step, "i64")
            x = call("take", x, places, axis, mode="clip", shape=shape)
    return x
