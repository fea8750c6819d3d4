"""Turns what users pass into NumPy arrays, and those into the bytes of the wire."""

import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "f16": np.dtype("<f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype("<f4"),
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
    "u8": np.dtype("u1"),
    "i8": np.dtype("i1"),
    "bool": np.dtype("?"),
}
# The types that Halfpipe lacks are converted as the CLI converts files.
_CONVERTED = {"f8": "f32", "i2": "i32", "u2": "i32", "u4": "i64", "u8": "i64"}
_NATIVE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {
    np.dtype(code): name for code, name in _CONVERTED.items()
}
_NAMES = {dtype.newbyteorder(): name for dtype, name in _NATIVE_NAMES.items()} | _NATIVE_NAMES


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The Halfpipe type in which elements of this type are sent."""
    try:
        return _NAMES[dtype]
    except KeyError:
        raise _no_type_for(dtype) from None


def _no_type_for(dtype: object) -> TypeError:
    return TypeError(f"Halfpipe has no type for {dtype}; it has {', '.join(DTYPES)}")


def to_array(value: Any) -> Array:
    """Shares the memory of an array or a tensor, whatever its layout."""
    array = value if type(value) is np.ndarray else _view(value)
    is_u64 = dtype_name(array.dtype) == "i64" and array.dtype.kind == "u" and array.itemsize == 8
    if is_u64 and (most := array.max(initial=0)) >= 2**63:
        raise ValueError(f"{most} does not fit i64")
    return array


def _view(value: Any) -> Array:
    # A program that has a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _view_tensor(torch, value)
    if isinstance(value, str):
        raise TypeError("text is no tensor; for a resident tensor, pass halfpipe.Resident(name)")
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise ValueError("some elements are masked; choose their value with .filled()")
    array = np.asarray(value)
    # NumPy makes objects or floats of integers that fit no one integer type.
    if isinstance(value, int | list | tuple) and (
        array.dtype == object or (array.dtype == float and (array >= 2**63).any())
    ):
        items = np.asarray(value, object).ravel()
        if all(isinstance(item, int) for item in items):
            for item in items:
                if not -(2**63) <= item < 2**63:
                    raise ValueError(f"{item} does not fit i64")
    return array


def _view_tensor(torch: Any, tensor: Any) -> Array:
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no elements")
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}; pass tensor.cpu()")
    if tensor.is_nested:
        raise TypeError("the tensor is nested; pass tensor.to_padded_tensor(0)")
    if tensor.layout != torch.strided:
        raise TypeError(f"the tensor's layout is {tensor.layout}; pass tensor.to_dense()")
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.resolve_neg().view(torch.int16).numpy()).view(DTYPES["bf16"])
    try:
        return np.asarray(tensor.numpy(force=True))
    except TypeError:
        raise _no_type_for(tensor.dtype) from None


def wire_size(array: Array) -> int:
    return array.size * DTYPES[_NAMES[array.dtype]].itemsize


def wire_elements(array: Array) -> Array:
    """A dense little-endian vector of a Halfpipe type. It is a copy only if it must be."""
    return np.asarray(array, DTYPES[_NAMES[array.dtype]], "C").ravel()


def blocks(array: Array, most_bytes: int) -> Iterator[Array]:
    """Views that cover the array in row-major order, each at most `most_bytes` on the wire."""
    if array.size == 0:
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = most_bytes // (wire_size(array) // len(array))
    if rows == 0:
        for row in array:
            yield from blocks(row, most_bytes)
    else:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
