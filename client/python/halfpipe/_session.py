"""A client's state between calls, and the rules for sending a call again."""

import enum
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from grpc import StatusCode
from halfpipe import _wire
from halfpipe._address import check_address
from halfpipe._channel import Channel, Metadata, finish
from halfpipe._credentials import Pem, Tls, TlsFiles, TokenSource
from halfpipe._errors import Error, RestartError, amended

T = TypeVar("T")
OpenChannel = Callable[[str, Pem | None, str | None], Channel]

# The size that takes the server's fastest path.
_CHUNK_BYTES = 1 << 20
# Bounds the wait for a peer that accepts the connection and then never answers.
_PROBE_SECONDS = 20
# HealthCheckResponse(status=SERVING), serialized.
_SERVING = b"\x08\x01"
# Unless the client or the stream has been closed, CANCELLED is a server shutting down.
_AWAY = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)


class Effect(enum.Enum):
    # Any instance of the server may answer it.
    INSPECTS = enum.auto()
    # It reads, or stores what a second try would store again.
    REPEATABLE = enum.auto()
    # A second try might apply it twice.
    CHANGES = enum.auto()


class Attempt:
    """One try at a call. It may make several RPCs, and keeps a failed one's trailers."""

    # Set to forbid another try.
    is_last = False

    def __init__(self, channel: Channel, metadata: Metadata, deadline: float) -> None:
        self.channel = channel
        self.metadata = metadata
        self.deadline = deadline
        self.trailers: dict[str, str] = {}

    def timeout(self) -> float | None:
        if self.deadline == math.inf:
            return None
        # gRPC would send a call that is already late, and it might yet succeed.
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Error(StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")
        return left

    async def unary(self, method: str, request: bytes, timeout: float | None = None) -> bytes:
        left = self.timeout()
        if left is not None and (timeout is None or left < timeout):
            timeout = left
        try:
            return await self.channel.unary(method, request, timeout, self.metadata)
        except grpc.RpcError as failure:
            raise self.error(failure) from None

    def error(self, failure: Any) -> Error:
        self.trailers = dict(tuple(failure.trailing_metadata() or ()))
        request_id = self.trailers.get(_wire.REQUEST_ID_KEY, "")
        return Error(failure.code(), failure.details() or "", request_id)


class Session:
    """Thread-safe. It holds its lock over no wait, so coroutines may share it too."""

    def __init__(
        self,
        open_channel: OpenChannel,
        address: str,
        tls: Tls | None,
        tokens: TokenSource,
        retry_for: float,
        follow_restarts: bool,
    ) -> None:
        check_address(address)
        self.address = address
        # The most bytes of elements in one request, or 0 until the server has told its limit.
        self.chunk_bytes = 0
        self.max_message_bytes = math.inf
        # Held by the one call that uploads Weights, so that others do not upload them too.
        self.upload_gate = threading.Lock()
        self._open_channel = open_channel
        self._tls_files = TlsFiles(tls) if tls else None
        self._server_name = tls.server_name if tls else None
        self._tokens = tokens
        self._retry_for = retry_for
        self._follow_restarts = follow_restarts
        self._instance_id = ""
        self._has_restarted = False
        self._lock = threading.Lock()
        # Newest first. Older ones serve other event loops, or may still be finishing calls.
        self._channels: list[Channel] = []
        self._closed = False

    async def close(self) -> None:
        with self._lock:
            channels, self._channels, self._closed = self._channels, [], True
        for channel in channels:
            await channel.close()

    async def call(
        self, effect: Effect, deadline: float, send: Callable[[Attempt], Awaitable[T]]
    ) -> T:
        give_up, pause, token_renewed, suspect = deadline, 0.02, False, False
        while True:
            attempt = Attempt(self._channel(), self._metadata(effect), deadline)
            may_have_changed = False
            try:
                if not self.chunk_bytes:
                    await self._greet(attempt)
                    attempt.metadata, suspect = self._metadata(effect), True
                if effect is Effect.CHANGES:
                    # Its one try must not be spent on a server that is known to be away.
                    if suspect or not attempt.channel.is_connected():
                        await check_health(attempt)
                    may_have_changed = True
                return await send(attempt)
            except Error as error:
                # The server checks the token before it does anything, so any call may go again.
                if error.code is StatusCode.UNAUTHENTICATED and not token_renewed:
                    token_renewed = True
                    token = self._tokens.reread()
                    if token and _authorization(token) not in attempt.metadata:
                        continue
                now = time.monotonic()
                give_up = min(give_up, now + self._retry_for)
                is_last = may_have_changed or attempt.is_last or self._closed or now >= give_up
                if error.code not in _AWAY or is_last:
                    raise self.explained(error, attempt, may_have_changed) from None
            # With jitter, so that the clients of a restarted server do not all return at once.
            await attempt.channel.sleep(min(pause * random.uniform(0.5, 1), give_up - now))
            pause, suspect = min(pause * 2, 1), True

    def explained(self, error: Error, attempt: Attempt, may_have_changed: bool) -> Error:
        """Adds what the client knows, and notices a restart."""
        if error.code in _AWAY or error.code is StatusCode.DEADLINE_EXCEEDED:
            doubt = "; the call may or may not have taken effect" if may_have_changed else ""
            if self._closed:
                return Error(StatusCode.CANCELLED, f"the client was closed{doubt}")
            return amended(error, f"{self.address}: {error.message}{doubt}")
        if error.code is StatusCode.UNAUTHENTICATED:
            return amended(error, f"{error.message} ({self._tokens.advice()})")
        # The restart may have been reported to another thread.
        if error.code is StatusCode.NOT_FOUND and self._has_restarted:
            note = "(the server has restarted since this client connected)"
            return amended(error, f"{error.message}\n{note}")
        required = dict(attempt.metadata).get(_wire.INSTANCE_ID_KEY)
        answered = attempt.trailers.get(_wire.INSTANCE_ID_KEY, required)
        if error.code is StatusCode.FAILED_PRECONDITION and answered and required:
            if answered == required:
                return error
            with self._lock:
                if self._instance_id == required:
                    self._instance_id = answered
                self._has_restarted = True
            return RestartError(
                error.code,
                f"the server at {self.address} has restarted or been replaced: its instance_id was "
                f"{required} and is now {answered}. Store again the tensors that it lost, and "
                "repeat the call",
                error.request_id,
            )
        return error

    async def _greet(self, attempt: Attempt) -> None:
        reply = await attempt.unary("GetServerInfo", b"", _PROBE_SECONDS)
        info = _wire.GetServerInfoResponse.FromString(reply)
        with self._lock:
            if not self._instance_id and not self._follow_restarts:
                self._instance_id = info.instance_id
            self.max_message_bytes = info.max_message_bytes or math.inf
            # The other half of a message is for the program and the names.
            self.chunk_bytes = min(info.max_message_bytes // 2 or _CHUNK_BYTES, _CHUNK_BYTES)

    def _metadata(self, effect: Effect) -> Metadata:
        token = self._tokens.current()
        metadata: Metadata = (_authorization(token),) if token else ()
        if self._instance_id and effect is not Effect.INSPECTS:
            metadata += ((_wire.INSTANCE_ID_KEY, self._instance_id),)
        return metadata

    def _channel(self) -> Channel:
        with self._lock:
            if self._closed:
                raise ValueError("the client is closed")
            pem = self._tls_files.current() if self._tls_files else None
            for channel in self._channels:
                if channel.is_usable():
                    # New TLS files are for the next connection.
                    if channel.pem == pem or channel.is_connected():
                        return channel
                    break
            for channel in [each for each in self._channels if each.is_orphaned()]:
                self._channels.remove(channel)
                finish(channel.close())
            self._channels.insert(0, self._open_channel(self.address, pem, self._server_name))
            return self._channels[0]


async def check_health(attempt: Attempt) -> None:
    if await attempt.unary("Health", b"", _PROBE_SECONDS) != _SERVING:
        raise Error(
            StatusCode.UNAVAILABLE,
            "the server is NOT_SERVING: it is loading, draining or without its GPU",
        )


def _authorization(token: str) -> tuple[str, str]:
    return "authorization", f"Bearer {token}"
