"""Runs a Halfpipe program as Python, on NumPy's arrays, and compares results."""

import builtins
import warnings

import numpy as np


def scatter(x, ids, rows):
    x = x.copy()
    x[ids] = rows
    return x


def scatter_add(x, ids, rows):
    x = x.copy()
    np.add.at(x, ids, rows)
    return x


def logsumexp(a, axis=None, b=1, keepdims=False):
    return np.logaddexp.reduce(a + np.log(b, dtype=np.float64), axis, keepdims=keepdims)


def topk(x, k, axis=-1, largest=True):
    order = np.argsort(-1.0 * x if largest else x, axis, stable=True)
    ids = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, ids, axis), ids


def windows(x, size, stride, padding, dilation=1, fill=0):
    """[N, C, H', W', size, size]"""
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    spans = np.lib.stride_tricks.sliding_window_view(x, [(size - 1) * dilation + 1] * 2, (2, 3))
    return spans[:, :, ::stride, ::stride, ::dilation, ::dilation]


def conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    patches = np.split(windows(x, w.shape[-1], stride, padding, dilation), groups, axis=1)
    pairs = zip(patches, np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], axis=1)


def max_pool(x, size, stride=None, padding=0):
    return windows(x, size, stride or size, padding, fill=-np.inf).max((-1, -2))


def avg_pool(x, size, stride=None, padding=0):
    return windows(x, size, stride or size, padding).mean((-1, -2))


OWN = (scatter, scatter_add, logsumexp, topk, conv, max_pool, avg_pool)
NAMES = (
    vars(np)
    | {function.__name__: function for function in OWN}
    | {"np": np, "norm": np.linalg.norm, "__builtins__": builtins}
    | {"argsort": lambda a, axis=-1, kind=None: np.argsort(a, axis, stable=True)}
)


def run_in_numpy(program, inputs):
    """Returns every name that the program assigns, and the inputs."""
    names = NAMES | inputs
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        exec(program, names)
    return names


def assert_as_numpy(got, want, tolerance=0):
    """f32 stands for NumPy's float64."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (np.float32 if want.dtype == float else want.dtype, want.shape)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, want)
