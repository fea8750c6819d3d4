"""One RunStream call: its upload, and its replies as checked chunks."""

import math
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from halfpipe import _arrays, _wire
from halfpipe._errors import malformed_reply
from halfpipe._inputs import TensorType
from halfpipe._job import Job
from halfpipe._progress import Meter, ProgressOption
from halfpipe._results import Chunk
from halfpipe._session import Attempt


class Exchange:
    def __init__(
        self, attempt: Attempt, job: Job, chunk_bytes: int, progress: ProgressOption
    ) -> None:
        self.attempt = attempt
        self.types: dict[str, TensorType] = {}
        self.serialized_stats = b""
        self._received: dict[str, int] = {}
        self._meter = Meter(progress)
        self._meter.add(to_send=job.input_bytes())
        self._upload = _Upload(job, chunk_bytes, self._meter)
        self._replies = attempt.channel.run_stream(
            iter(self._upload), attempt.timeout(), attempt.metadata
        )

    async def next_chunk(self) -> Chunk | None:
        """Returns None once the call has succeeded. The elements are read-only."""
        try:
            while (message := await self._replies.next()) is not None:
                reply = _wire.RunStreamResponse.FromString(message)
                part = reply.WhichOneof("part")
                if part == "chunk":
                    return self._accept(reply.chunk)
                if part == "header":
                    self._expect(reply.header.outputs)
                elif part == "stats":
                    self.serialized_stats = reply.stats.SerializeToString()
            self._conclude()
        except grpc.RpcError as failure:
            self.close()
            # gRPC raises the call object itself, whose traceback then refers to it. That cycle
            # would keep every frame, and so the caller's arrays, until a garbage collection.
            failure.__traceback__ = None
            raise self._upload.take_fault() or self.attempt.error(failure) from None
        except BaseException:
            self.close()
            raise
        return None

    def close(self) -> None:
        """Cancels the call, unless it has ended."""
        self._replies.cancel()
        self._meter.close()

    def _expect(self, outputs: Any) -> None:
        for info in outputs:
            if info.dtype not in _arrays.DTYPES:
                raise malformed_reply(f"{info.name!r} has the unknown type {info.dtype!r}")
            self.types[info.name] = TensorType(info.dtype, info.shape)
            self._received[info.name] = 0
            self._meter.add(to_receive=math.prod(info.shape) * _arrays.DTYPES[info.dtype].itemsize)

    def _accept(self, chunk: Any) -> Chunk:
        name, offset, data = chunk.name, chunk.offset, chunk.data
        if self._received.get(name) != offset:
            raise malformed_reply(f"a chunk of {name!r} at {offset} was not expected")
        output = self.types[name]
        dtype = _arrays.DTYPES[output.dtype]
        count, rest = divmod(len(data), dtype.itemsize)
        if rest or offset + count > math.prod(output.shape):
            raise malformed_reply(f"a chunk of {len(data)} bytes does not fit {name!r}, {output}")
        self._received[name] += count
        self._meter.add(received=len(data))
        return Chunk(name, output, offset, np.frombuffer(data, dtype))

    def _conclude(self) -> None:
        for name, output in self.types.items():
            if self._received[name] != math.prod(output.shape):
                raise malformed_reply(f"{name!r} ends after {self._received[name]} elements")
        self._meter.close()


class _Upload:
    """The requests, which another thread or task pulls.

    It has no reference to the call, so dropping an Exchange cancels that.
    """

    def __init__(self, job: Job, chunk_bytes: int, meter: Meter) -> None:
        self._fault: BaseException | None = None
        self._start = job.start_message()
        self._chunks = job.chunk_messages(chunk_bytes)
        self._meter = meter

    def __iter__(self) -> Iterator[bytes]:
        yield self._start
        try:
            for message, size in self._chunks:
                self._meter.add(sent=size)
                yield message
        except GeneratorExit:
            raise
        except BaseException as fault:
            # gRPC would only log it. An upload that ends early fails, and stores nothing.
            self._fault = fault

    def take_fault(self) -> BaseException | None:
        """What ended the upload early. It is given up, because its traceback refers to this."""
        fault, self._fault = self._fault, None
        return fault
