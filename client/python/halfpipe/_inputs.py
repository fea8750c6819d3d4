"""What a call takes besides program text and arrays."""

import hashlib
import math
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
        check_resident_name(self.name)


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
        self.ttl = None if ttl is None else ttl_seconds(ttl)
        digest = hashlib.sha256(f"{TensorType(self.array.dtype, self.array.shape)}\n".encode())
        for block in _arrays.blocks(self.array, 1 << 20):
            data = _arrays.wire_elements(block).view("u1")
            # The server stores any true byte as 1, and checks the name against that.
            digest.update((data != 0 if block.dtype == bool else data).data)
        self.name = f"sha256.{digest.hexdigest()}"


Program: TypeAlias = str | Named
# PyTorch's tensors count as ArrayLike.
Input: TypeAlias = npt.ArrayLike | Resident | Weights


def in_seconds(time: Seconds) -> float:
    # A NumPy f32 is made a float, since a clock's reading added to it would lose whole minutes.
    seconds = time.total_seconds() if isinstance(time, timedelta) else float(time)
    if math.isnan(seconds):
        raise ValueError("a timeout, a ttl or retry_for is NaN")
    return seconds


def ttl_seconds(ttl: Seconds) -> float:
    if not 0 < (seconds := in_seconds(ttl)) < 2**63:
        raise ValueError(f"a ttl is a positive time, or None for no limit, not {seconds}")
    return seconds


def check_resident_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a resident name is text, not {type(name).__name__}")
    if not name:
        raise ValueError("a resident name is empty")
