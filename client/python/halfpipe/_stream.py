"""Results chunk by chunk."""

from typing import Self

from grpc import StatusCode
from halfpipe._channel import finish
from halfpipe._errors import Error
from halfpipe._exchange import Exchange
from halfpipe._inputs import TensorType
from halfpipe._job import Job
from halfpipe._progress import ProgressOption
from halfpipe._results import Chunk, RunStats
from halfpipe._run import call_with_weights
from halfpipe._session import Attempt, Effect, Session


class BaseStream:
    """The call starts when the first chunk is asked for, and can be retried until that has come."""

    def __init__(
        self, session: Session, job: Job, effect: Effect, deadline: float, progress: ProgressOption
    ) -> None:
        # The type of each output, empty ones included, once iteration has begun.
        self.outputs: dict[str, TensorType] = {}
        # None until the call has succeeded.
        self.stats: RunStats | None = None
        self._session = session
        self._job = job
        self._effect = effect
        self._deadline = deadline
        self._progress = progress
        self._exchange: Exchange | None = None
        self._closed = False

    def close(self) -> None:
        """Cancels the call, unless it has ended. Whoever is waiting for a chunk gets CANCELLED."""
        self._closed = True
        if self._exchange:
            self._exchange.close()

    async def _next(self) -> Chunk | None:
        if self._closed:
            return None
        try:
            step = self._continue(self._exchange) if self._exchange else self._open()
            exchange, chunk = await step
        except BaseException:
            self.close()
            raise
        if chunk is None:
            self._closed = True
            self.stats = RunStats._read(exchange.serialized_stats)
        return chunk

    async def _open(self) -> tuple[Exchange, Chunk | None]:
        async def send(attempt: Attempt) -> tuple[Exchange, Chunk | None]:
            # Another thread or task may close the stream at any point here.
            try:
                if not self._closed:
                    chunk_bytes = self._session.chunk_bytes
                    self._exchange = Exchange(attempt, self._job, chunk_bytes, self._progress)
                    if not self._closed:
                        return self._exchange, await self._exchange.next_chunk()
                raise Error(StatusCode.CANCELLED, "the stream was closed")
            finally:
                attempt.is_last = self._closed

        exchange, chunk = await call_with_weights(
            self._session, self._job, self._effect, self._deadline, send
        )
        self.outputs = exchange.types
        return exchange, chunk

    async def _continue(self, exchange: Exchange) -> tuple[Exchange, Chunk | None]:
        try:
            return exchange, await exchange.next_chunk()
        except Error as error:
            changes = self._effect is Effect.CHANGES
            raise self._session.explained(error, exchange.attempt, changes) from None


class Stream(BaseStream):
    """An iterator of chunks. Closing or dropping it before its end cancels the call."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if chunk := finish(self._next()):
            return chunk
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(BaseStream):
    """A Stream for `async for` and `async with`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if chunk := await self._next():
            return chunk
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
