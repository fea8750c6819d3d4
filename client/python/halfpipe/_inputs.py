"""What a call takes besides program text and arrays."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
from halfpipe import _arrays

Seconds: TypeAlias = float | timedelta


@dataclass(frozen=True)
class Named:
    """The program NAME.hp of the server's `--programs` folder."""

    name: str


@dataclass(frozen=True)
class Resident:
    """An input that is a tensor in the server's memory."""

    name: str

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("a resident name is empty")


@dataclass(frozen=True, init=False)
class TensorType:
    """A tensor without its elements. `dtype` may be given as Halfpipe's name or as NumPy's type."""

    dtype: str
    shape: tuple[int, ...]

    def __init__(self, dtype: npt.DTypeLike, shape: Iterable[int]) -> None:
        known = isinstance(dtype, str) and dtype in _arrays.DTYPES
        object.__setattr__(self, "dtype", dtype if known else _arrays.dtype_name(np.dtype(dtype)))
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Weights:
    """An input that is sent by the hash of its content, and uploaded whenever the server lacks it.

    The array is hashed once and is not copied, so it must not change afterwards. The server's copy
    is a cache that lasts for `ttl`, or with None until it is deleted.
    """

    def __init__(self, array: npt.ArrayLike, ttl: Seconds | None = 3600) -> None:
        self.array = _arrays.to_array(array)
        self.ttl = ttl
        digest = hashlib.sha256(f"{TensorType(self.array.dtype, self.array.shape)}\n".encode())
        for block in _arrays.blocks(self.array, 1 << 20):
            digest.update(_arrays.wire_elements(block).view("u1").data)
        self.name = f"sha256.{digest.hexdigest()}"


Program: TypeAlias = str | Named
# PyTorch's tensors count as ArrayLike.
Input: TypeAlias = npt.ArrayLike | Resident | Weights


def in_seconds(time: Seconds) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else time
