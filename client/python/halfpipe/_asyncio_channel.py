"""A Channel that waits on the running event loop."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import grpc
import grpc.aio
from halfpipe._channel import Channel, Metadata, Replies
from halfpipe._credentials import Pem
from halfpipe._errors import Error


class AsyncioChannel(Channel):
    def __init__(self, address: str, pem: Pem | None, server_name: str | None) -> None:
        super().__init__(grpc.aio, address, pem, server_name)
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._streams: weakref.WeakSet[Replies] = weakref.WeakSet()

    async def unary(
        self, method: str, request: bytes, timeout: float | None, metadata: Metadata
    ) -> bytes:
        self._check_open()
        try:
            reply: bytes = await self._unary[method](request, timeout=timeout, metadata=metadata)
            return reply
        except asyncio.CancelledError:
            _raise_unless_task_is_cancelled()
            raise

    def run_stream(
        self, requests: Iterator[bytes], timeout: float | None, metadata: Metadata
    ) -> Replies:
        self._check_open()
        replies = _AsyncioReplies(self._run_stream(timeout=timeout, metadata=metadata), requests)
        self._streams.add(replies)
        return replies

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        self._closed = True
        for replies in list(self._streams):  # Older versions of grpcio leave them running.
            replies.cancel()
        await self._channel.close()

    def is_connected(self) -> bool:
        return bool(self._channel.get_state(True) is grpc.ChannelConnectivity.READY)

    def is_usable(self) -> bool:
        return self._loop is asyncio.get_running_loop()

    def is_orphaned(self) -> bool:
        """A client may outlive its loop, as it does from one asyncio.run() to the next."""
        return self._loop.is_closed()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the client is closed")


class _AsyncioReplies:
    def __init__(self, call: Any, requests: Iterator[bytes]) -> None:
        self._call = call
        # Unlike call.read(), this gives the messages that are still unread when the status comes.
        self._messages = aiter(call)
        self._writer = asyncio.create_task(_write(call, requests))

    async def next(self) -> bytes | None:
        try:
            return await anext(self._messages, None)
        except asyncio.CancelledError:
            _raise_unless_task_is_cancelled()
            raise

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._call.cancel()
            self._writer.cancel()

    def __del__(self) -> None:
        self.cancel()


def _raise_unless_task_is_cancelled() -> None:
    """gRPC raises CancelledError for a closed call too, which would end its task silently."""
    if (task := asyncio.current_task()) and not task.cancelling():
        raise Error(grpc.StatusCode.CANCELLED, "the call was closed") from None


async def _write(call: Any, requests: Iterator[bytes]) -> None:
    # A write fails only when the call is over, and reading then says why.
    with contextlib.suppress(grpc.RpcError, grpc.aio.InternalError):
        await call.wait_for_connection()
        for request in requests:
            # If call.write() fails, it replaces the server's status and message with INTERNAL.
            await call._cython_call.send_serialized_message(request)
        await call.done_writing()
