"""A run's arguments, checked and converted once, and the requests that carry them."""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import Any

from halfpipe import _arrays, _wire
from halfpipe._arrays import Array
from halfpipe._inputs import (
    Input,
    Named,
    Program,
    Resident,
    Seconds,
    TensorType,
    Weights,
    in_seconds,
)


class Job:
    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, Input] | None,
        store: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        device: str | None = None,
        profile: bool = False,
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self.weights: dict[str, Weights] = {}
        self.input_bytes = 0
        self._request = request = _wire.RunRequest(max_reply_bytes=_wire.MAX_REPLY_BYTES)
        _set_program(request, program)
        for name, value in inputs.items() if inputs else ():
            if isinstance(value, Resident):
                request.inputs[name].resident = value.name
            elif isinstance(value, Weights):
                request.inputs[name].resident = value.name
                self.weights[name] = value
            else:
                self._add_array(name, input_array(name, value))
        if store:
            request.store.update(store)
        if ttl is not None:
            _set_duration(request.ttl, in_seconds(ttl))
        if device:
            request.device = device
        if profile:
            request.profile = True

    def inline_weights(self) -> None:
        """Makes the Weights plain inputs, which the server cannot evict."""
        while self.weights:
            name, weights = self.weights.popitem()
            self._request.inputs[name].Clear()
            self._add_array(name, weights.array)

    def unary_request(self) -> bytes:
        for name, array in self.arrays.items():
            self._request.inputs[name].data = _arrays.wire_elements(array).tobytes()
        return bytes(self._request.SerializeToString())

    def start_message(self) -> bytes:
        for name in self.arrays:
            self._request.inputs[name].ClearField("data")
        return bytes(_wire.RunStreamRequest(start=self._request).SerializeToString())

    def chunk_messages(self, chunk_bytes: int) -> Iterator[tuple[bytes, int]]:
        """Each message with the bytes of its elements. Only one chunk is converted at a time.

        The server can compute rows once it has all the weights, and those rows of the other inputs.
        Weights seldom have as many rows as the batch, so inputs with fewer rows go first, and
        inputs with equally many advance together.
        """

        def ranked(name: str, array: Array) -> Iterator[tuple[int, float, str, int, Array]]:
            offset = 0
            for block in _arrays.blocks(array, chunk_bytes):
                yield len(array) if array.ndim else 0, offset / array.size, name, offset, block
                offset += block.size

        for *_, name, offset, block in heapq.merge(*(ranked(*it) for it in self.arrays.items())):
            data = _arrays.wire_elements(block).view("u1").data
            yield _wire.chunk_request(name, offset, data), len(data)

    def _add_array(self, name: str, array: Array) -> None:
        _describe(self._request.inputs[name], array)
        self.arrays[name] = array
        self.input_bytes += _arrays.wire_size(array)


def explain_request(program: Program, inputs: Mapping[str, Input | TensorType] | None) -> bytes:
    request = _wire.ExplainRequest()
    _set_program(request, program)
    for name, value in inputs.items() if inputs else ():
        tensor = request.inputs[name]
        if isinstance(value, Resident):
            tensor.resident = value.name
        elif isinstance(value, TensorType):
            tensor.dtype = value.dtype
            tensor.shape.extend(value.shape)
        elif isinstance(value, Weights):
            _describe(tensor, value.array)
        else:
            _describe(tensor, input_array(name, value))
    return bytes(request.SerializeToString())


def _set_program(request: Any, program: Program) -> None:
    if isinstance(program, str):
        request.program = program
    elif isinstance(program, Named):
        request.program_name = program.name
    else:
        raise TypeError(f"a program is its text or a halfpipe.Named, not {type(program).__name__}")


def input_array(name: str, value: object) -> Array:
    if isinstance(value, TensorType):
        raise TypeError(f"the input {name!r} has no elements; only explain takes a bare type")
    try:
        return _arrays.to_array(value)
    except TypeError as fault:
        raise TypeError(f"the input {name!r}: {fault}") from None
    except ValueError as fault:
        raise ValueError(f"the input {name!r}: {fault}") from None


def _describe(tensor: Any, array: Array) -> None:
    tensor.dtype = _arrays.dtype_name(array.dtype)
    tensor.shape.extend(array.shape)


def _set_duration(duration: Any, seconds: float) -> None:
    if not 0 < seconds < 2**63:
        raise ValueError(f"a ttl is a positive time, or None for no limit, not {seconds}")
    duration.seconds = int(seconds)
    duration.nanos = min(math.ceil(seconds % 1 * 1e9), 999_999_999)
