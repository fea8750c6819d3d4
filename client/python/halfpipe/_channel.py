"""The channel that the protocol is written against, and its blocking form.

The protocol is written once, as coroutines that wait only on a Channel. A BlockingChannel never
suspends them, so `finish` runs one to its end with no event loop. Messages pass as bytes.
"""

import abc
import ctypes
import time
import weakref
from collections.abc import Coroutine, Iterator
from typing import Any, Protocol, TypeVar

import grpc
from halfpipe import _wire
from halfpipe._address import may_use_proxy
from halfpipe._credentials import Pem

T = TypeVar("T")
Metadata = tuple[tuple[str, str], ...]

_OPTIONS = {
    "grpc.max_receive_message_length": _wire.MAX_REPLY_BYTES,
    # Keepalive pings detect a dead server. The server allows one every 10 seconds.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's default backoff grows to two minutes, far longer than a restart takes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.enable_channelz": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.service_config_disable_resolution": 1,
}


class Replies(Protocol):
    """The receiving side of a stream. A failed call raises grpc.RpcError."""

    async def next(self) -> bytes | None: ...

    def cancel(self) -> None: ...


class Channel(abc.ABC):
    def __init__(self, api: Any, address: str, pem: Pem | None, server_name: str | None) -> None:
        """`api` is the module grpc or grpc.aio. `pem` is None for plain text."""
        self.pem = pem
        options: dict[str, int | str] = {**_OPTIONS}
        options["grpc.enable_http_proxy"] = int(may_use_proxy(address))
        if server_name:
            options["grpc.default_authority"] = server_name
            options["grpc.ssl_target_name_override"] = server_name
        if pem is None:
            self._channel = api.insecure_channel(address, list(options.items()))
        else:
            credentials = grpc.ssl_channel_credentials(*pem)
            self._channel = api.secure_channel(address, credentials, list(options.items()))
        paths = {m.name: f"/{_wire.SERVICE.full_name}/{m.name}" for m in _wire.SERVICE.methods}
        paths["Health"] = "/grpc.health.v1.Health/Check"
        self._run_stream = self._channel.stream_stream(paths.pop("RunStream"))
        self._unary = {
            name: self._channel.unary_unary(path, _registered_method=True)
            for name, path in paths.items()
        }

    @abc.abstractmethod
    async def unary(
        self, method: str, request: bytes, timeout: float | None, metadata: Metadata
    ) -> bytes: ...

    @abc.abstractmethod
    def run_stream(
        self, requests: Iterator[bytes], timeout: float | None, metadata: Metadata
    ) -> Replies:
        """Sends the requests in the background, whether or not the replies are read."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None:
        """Cancels the running calls. It does not suspend."""

    @abc.abstractmethod
    def is_connected(self) -> bool: ...

    def is_usable(self) -> bool:
        """Whether the caller's thread or event loop may make calls on it."""
        return True

    def is_orphaned(self) -> bool:
        """Whether nobody can make calls on it any more."""
        return False


class BlockingChannel(Channel):
    def __init__(self, address: str, pem: Pem | None, server_name: str | None) -> None:
        super().__init__(grpc, address, pem, server_name)

    async def unary(
        self, method: str, request: bytes, timeout: float | None, metadata: Metadata
    ) -> bytes:
        reply: bytes = self._unary[method](request, timeout, metadata)
        return reply

    def run_stream(
        self, requests: Iterator[bytes], timeout: float | None, metadata: Metadata
    ) -> Replies:
        return _BlockingReplies(self._run_stream(requests, timeout, metadata))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._channel.close()

    def is_connected(self) -> bool:
        # The public way to ask, subscribe(), answers late and from a thread that polls.
        state = self._channel._channel.check_connectivity_state(True)
        return bool(state == grpc.ChannelConnectivity.READY.value[0])


class _BlockingReplies:
    def __init__(self, call: Any) -> None:
        self._call = call
        weakref.finalize(call, _leak_at_exit, weakref.ref(call))

    async def next(self) -> bytes | None:
        return next(self._call, None)

    def cancel(self) -> None:
        self._call.cancel()


def _leak_at_exit(reference: weakref.ref[Any]) -> None:
    """Keeps Python from destroying a call that is alive at exit, as one is after Ctrl-C.

    Its destructor takes a lock, and would wait forever if Python had stopped one of gRPC's daemon
    threads while that held it.
    """
    if (call := reference()) is not None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(call))


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
