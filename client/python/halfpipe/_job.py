"""A run's arguments, checked and converted once, and the requests that carry them.

A request is joined from serialized fields, which protobuf allows. Most of them repeat from call to
call and are cached, since building messages would be the largest part of a small call's cost here.
"""

import functools
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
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
    check_resident_name,
    ttl_seconds,
)

T = TypeVar("T")

# Longer programs are not worth the cache's memory.
_MOST_CACHED_CHARACTERS = 4096
# The fields of an entry in a protobuf map.
_KEY, _VALUE = 1, 2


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
        cached = type(program) is Named or (
            type(program) is str and len(program) <= _MOST_CACHED_CHARACTERS
        )
        # All of the request but the arrays and the Weights.
        self._fields = [(_cached_program if cached else _program)(program)]
        if store or ttl is not None or device or profile:
            self._fields.append(_options(store, ttl, device, profile))
        for name, value in inputs.items() if type(inputs) is dict else _named(inputs):
            if not isinstance(name, str):
                raise TypeError(f"an input's name is text, not {name!r}")
            if isinstance(value, Resident):
                self._fields.append(_resident_input(name, value.name))
            elif isinstance(value, Weights):
                self.weights[name] = value
            elif isinstance(value, TensorType):
                raise TypeError(f"the input {name!r} has no elements; only explain takes a type")
            else:
                self.arrays[name] = input_array(name, value)

    @classmethod
    def reading(cls, prefix: str) -> "Job":
        job = cls("", None)
        job._fields.append(_wire.RunRequest(read_prefix=prefix).SerializeToString())
        return job

    def input_bytes(self) -> int:
        return sum(map(_arrays.wire_size, self.arrays.values()))

    def inline_weights(self) -> None:
        """Makes the Weights plain inputs, which the server cannot evict."""
        self.arrays |= {name: weights.array for name, weights in self.weights.items()}
        self.weights = {}

    def unary_request(self, most_bytes: int) -> bytes | None:
        """None if the elements take more than `most_bytes`."""
        fields = self._without_arrays()
        for name, array in self.arrays.items():
            heading, size, converted = _array_input(name, array.dtype, array.shape, True)
            if (most_bytes := most_bytes - size) < 0:
                return None
            fields += heading, (_arrays.wire_elements(array) if converted else array).tobytes()
        return b"".join(fields)

    def start_message(self) -> bytes:
        types = (_array_input(name, x.dtype, x.shape, False)[0] for name, x in self.arrays.items())
        start = b"".join([*self._without_arrays(), *types])
        return _wire.enclosed(_wire.RunStreamRequest.START_FIELD_NUMBER, start)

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
            chunk = _wire.Chunk(name=name, offset=offset).SerializeToString()
            chunk += _wire.enclosed(_wire.Chunk.DATA_FIELD_NUMBER, b"", len(data))
            heading = _wire.enclosed(_wire.RunStreamRequest.CHUNK_FIELD_NUMBER, chunk, len(data))
            yield b"".join((heading, data)), len(data)

    def _without_arrays(self) -> list[bytes]:
        fields = self._fields.copy()
        for name, weights in self.weights.items():
            fields.append(_resident_input(name, weights.name))
        return fields


def _named(inputs: Mapping[str, T] | None) -> Iterable[tuple[str, T]]:
    if inputs is None:
        return ()
    if not hasattr(inputs, "items"):
        raise TypeError(f"the inputs are a dict such as {{'x': x}}, not {type(inputs).__name__}")
    return inputs.items()


def _program(program: Program) -> bytes:
    request = _wire.RunRequest(max_reply_bytes=_wire.MAX_REPLY_BYTES)
    _set_program(request, program)
    return bytes(request.SerializeToString())


_cached_program = functools.lru_cache(256)(_program)


def _options(
    store: Mapping[str, str] | None, ttl: Seconds | None, device: str | None, profile: bool
) -> bytes:
    if not isinstance(store := store or {}, Mapping):
        raise TypeError(f"store is a dict such as {{'result': 'name'}}, not {type(store).__name__}")
    for name in store.values():
        check_resident_name(name)
    request = _wire.RunRequest(store=dict(store), device=device, profile=profile)
    if ttl is not None:
        seconds = ttl_seconds(ttl)
        request.ttl.seconds = int(seconds)
        request.ttl.nanos = min(math.ceil(seconds % 1 * 1e9), 999_999_999)
    return bytes(request.SerializeToString())


def _input(name: str, tensor: bytes, rest: int = 0) -> bytes:
    entry = _wire.enclosed(_KEY, name.encode()) + _wire.enclosed(_VALUE, tensor, rest)
    return _wire.enclosed(_wire.RunRequest.INPUTS_FIELD_NUMBER, entry, rest)


@functools.lru_cache(1024)
def _resident_input(name: str, resident: str) -> bytes:
    return _input(name, _wire.Tensor(resident=resident).SerializeToString())


@functools.lru_cache(1024)
def _array_input(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], with_data: bool
) -> tuple[bytes, int, bool]:
    """The input up to its elements, their size, and whether they must be converted."""
    sent_as = _arrays.dtype_name(dtype)
    size = math.prod(shape) * _arrays.DTYPES[sent_as].itemsize if with_data else 0
    tensor = _wire.Tensor(dtype=sent_as, shape=shape).SerializeToString()
    if size:
        tensor += _wire.enclosed(_wire.Tensor.DATA_FIELD_NUMBER, b"", size)
    return _input(name, tensor, size), size, dtype != _arrays.DTYPES[sent_as]


def explain_request(program: Program, inputs: Mapping[str, Input | TensorType] | None) -> bytes:
    request = _wire.ExplainRequest()
    _set_program(request, program)
    for name, value in _named(inputs):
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
    try:
        return _arrays.to_array(value)
    except TypeError as fault:
        raise TypeError(f"the input {name!r}: {fault}") from None
    except ValueError as fault:
        raise ValueError(f"the input {name!r}: {fault}") from None


def _describe(tensor: Any, array: Array) -> None:
    tensor.dtype = _arrays.dtype_name(array.dtype)
    tensor.shape.extend(array.shape)
