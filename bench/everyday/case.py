"""How the `everyday` table describes a program and its inputs."""

import dataclasses
import functools
from typing import Any, Self

M = 1_000_000


@dataclasses.dataclass(frozen=True)
class Input:
    """Floats are normal, times `scale`. Integers are uniform, from 0 to `below`."""

    dtype: str
    shape: tuple[int, ...]
    scale: float = 1
    below: int = 1000
    ascending: bool = False


def of_type(dtype: str, *shape: int, **options: Any) -> Input:
    return Input(dtype, shape, **options)


f16, bf16, f32, i32, i64 = (
    functools.partial(of_type, dtype) for dtype in ("f16", "bf16", "f32", "i32", "i64")
)
flags = functools.partial(of_type, "bool", below=2)


class Case:
    """A program, the same in PyTorch if it is spelled differently there, and its inputs.

    PyTorch's expression can use `torch` and `F`. Its tensors must match the outputs, in order.
    """

    def __init__(self, name: str, program: str, in_torch: str = "", /, **inputs: Input) -> None:
        self.name, self.program, self.inputs = name, program, inputs
        self.in_torch = self.answer = in_torch or program
        self.may_differ = 0.0
        self.in_numpy = ""
        self.is_random = False

    def beside_numpy(self, in_numpy: str) -> Self:
        """Times NumPy too. Its expression can use `np`, and the generator `rng`."""
        self.in_numpy = in_numpy
        return self

    def checked_as_normal(self) -> Self:
        """Holds the result to the standard normal distribution, and not to PyTorch's numbers."""
        self.is_random = True
        return self

    def checked_by(self, answer: str) -> Self:
        """Takes the answer from another expression than the one that is timed."""
        self.answer = answer
        return self

    def allowing(self, share: float) -> Self:
        """Lets that share of the integers differ, as where a near tie depends on a sum's order."""
        self.may_differ = share
        return self
