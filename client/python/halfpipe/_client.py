"""The two clients. Each call is defined once, in AsyncClient, and Client runs it to its end."""

import builtins
import functools
import math
import os
import time
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

import numpy.typing as npt
from halfpipe import _run, _wire
from halfpipe._arrays import Array
from halfpipe._asyncio_channel import AsyncioChannel
from halfpipe._channel import BlockingChannel, finish
from halfpipe._credentials import File, Tls, TokenSource
from halfpipe._inputs import (
    Input,
    Program,
    Resident,
    Seconds,
    TensorType,
    check_resident_name,
    in_seconds,
)
from halfpipe._job import Job, explain_request, input_array
from halfpipe._progress import ProgressOption
from halfpipe._results import Explanation, Outputs, ServerInfo, TensorInfo
from halfpipe._session import Attempt, Effect, Session, check_health
from halfpipe._stream import AsyncStream, BaseStream, Stream

P = ParamSpec("P")
T = TypeVar("T")
StreamT = TypeVar("StreamT", bound=BaseStream)

# gRPC counts nanoseconds since 1970 in 64 bits, and a deadline that overflows them has passed.
_LONGEST_TIMEOUT = 1e9


class _BaseClient(Generic[StreamT]):
    _channel_type: ClassVar[type[BlockingChannel] | type[AsyncioChannel]]
    _stream_type: type[StreamT]

    def __init__(
        self,
        address: str | None = None,
        *,
        tls: Tls | bool = False,
        token: str | None = None,
        token_file: File | None = None,
        timeout: Seconds | None = None,
        retry_for: Seconds = 10,
        follow_restarts: bool = False,
    ) -> None:
        """Connects on the first call. Times are seconds or timedeltas.

        address: HOST:PORT or unix:PATH. With none, as in the CLI, it is $HALFPIPE_ADDRESS or else
            127.0.0.1:50051, and the token is by default $HALFPIPE_TOKEN.
        tls: True trusts the usual authorities, and a `Tls` names files.
        token, token_file: A bearer token, or a file that holds one. The file may change.
        timeout: For each call that gives none of its own, retries included.
        retry_for: How long after its first failure a call goes on trying to reach the server.
        follow_restarts: Carry on with a restarted server, and raise no RestartError.
        """
        if address is None:
            address = os.environ.get("HALFPIPE_ADDRESS") or "127.0.0.1:50051"
            if token is None and token_file is None:
                token = os.environ.get("HALFPIPE_TOKEN")
        if not isinstance(tls, Tls | bool):
            raise TypeError(f"tls is True, False or a halfpipe.Tls, not {type(tls).__name__}")
        self._timeout = timeout
        self._session = Session(
            self._channel_type,
            address,
            Tls() if tls is True else tls or None,
            TokenSource(token, token_file),
            in_seconds(retry_for),
            follow_restarts,
        )

    def __repr__(self) -> str:
        return f"halfpipe.{type(self).__name__}({self.address!r})"

    @property
    def address(self) -> str:
        return self._session.address

    def stream(
        self,
        program: Program,
        inputs: Mapping[str, Input] | None = None,
        *,
        store: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        device: str | None = None,
        profile: bool = False,
        timeout: Seconds | None = None,
        progress: ProgressOption = False,
    ) -> StreamT:
        """Like `run`, but gives the outputs chunk by chunk as they are computed, and keeps none.

        The call starts with the iteration. The chunks are provisional, and the stores uncertain,
        until that ends normally.
        """
        job = Job(program, inputs, store, ttl, device, profile)
        effect = Effect.CHANGES if store else Effect.REPEATABLE
        return self._stream_type(self._session, job, effect, self._deadline(timeout), progress)

    def _deadline(self, timeout: Seconds | None) -> float:
        if timeout is None and (timeout := self._timeout) is None:
            return math.inf
        return time.monotonic() + min(in_seconds(timeout), _LONGEST_TIMEOUT)

    async def _ask(
        self, effect: Effect, timeout: Seconds | None, method: str, request: bytes
    ) -> bytes:
        deadline = self._deadline(timeout)
        return await self._session.call(effect, deadline, lambda at: at.unary(method, request))

    async def _put(
        self,
        arrays: Mapping[str, npt.ArrayLike],
        ttl: Seconds | None,
        device: str | None,
        timeout: Seconds | None,
        progress: ProgressOption,
    ) -> None:
        if arrays:
            program, names = _returning(arrays)
            inputs = {alias: input_array(name, arrays[name]) for alias, name in names.items()}
            job = Job(program, inputs, names, ttl, device)
            await _run.run(self._session, job, Effect.REPEATABLE, self._deadline(timeout), progress)

    async def _get(
        self, wanted: Collection[str], timeout: Seconds | None, progress: ProgressOption
    ) -> dict[str, Array]:
        if not wanted:
            return {}
        program, names = _returning(wanted)
        job = Job(program, {alias: Resident(name) for alias, name in names.items()})
        deadline = self._deadline(timeout)
        outputs = await _run.run(
            self._session, job, Effect.REPEATABLE, deadline, progress, expects_large_reply=True
        )
        return {name: outputs[alias] for alias, name in names.items()}


def _returning(names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """A program that returns an alias for each name, since it cannot spell every name."""
    aliases = {f"t{i:x}": name for i, name in enumerate(names)}
    return f"return {','.join(aliases)}", aliases


class AsyncClient(_BaseClient[AsyncStream]):
    """A connection to a server, for asyncio. Cancelling a task cancels its call."""

    _channel_type = AsyncioChannel
    _stream_type = AsyncStream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def close(self) -> None:
        """Closes the connection, and fails the calls that are still running with CANCELLED."""
        await self._session.close()

    async def run(
        self,
        program: Program,
        inputs: Mapping[str, Input] | None = None,
        *,
        store: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        device: str | None = None,
        profile: bool = False,
        timeout: Seconds | None = None,
        progress: ProgressOption = False,
    ) -> Outputs:
        """Runs a program, and returns each output that it does not store.

        program: Its text, or a `Named`.
        inputs: Arrays, PyTorch tensors, numbers, lists, `Resident` or `Weights`, by name.
        store: Maps an output or an input to the resident name under which to keep it.
        ttl: How long the stored tensors live. None: until they are deleted or replaced.
        device: "cpu", "cuda" or "cuda:N". None: the server chooses.
        profile: Fill in `stats.kernels` of the result.
        timeout: For the whole call. The server stops working then too.
        progress: True draws a bar on stderr. A function gets each `Progress`, on any thread.
        """
        job = Job(program, inputs, store, ttl, device, profile)
        effect = Effect.CHANGES if store else Effect.REPEATABLE
        return await _run.run(self._session, job, effect, self._deadline(timeout), progress)

    async def explain(
        self,
        program: Program,
        inputs: Mapping[str, Input | TensorType] | None = None,
        *,
        timeout: Seconds | None = None,
    ) -> Explanation:
        """Checks and plans a program without running it. No element is sent."""
        request = explain_request(program, inputs)
        reply = await self._ask(Effect.REPEATABLE, timeout, "Explain", request)
        return Explanation._read(_wire.ExplainResponse.FromString(reply))

    async def put(
        self,
        name: str,
        array: npt.ArrayLike,
        *,
        ttl: Seconds | None = None,
        device: str | None = None,
        timeout: Seconds | None = None,
        progress: ProgressOption = False,
    ) -> None:
        """Makes an array resident under `name`, in place of any tensor of that name."""
        check_resident_name(name)
        await self._put({name: array}, ttl, device, timeout, progress)

    async def put_many(
        self,
        arrays: Mapping[str, npt.ArrayLike],
        *,
        ttl: Seconds | None = None,
        device: str | None = None,
        timeout: Seconds | None = None,
        progress: ProgressOption = False,
    ) -> None:
        """Makes all of the arrays resident at once, or none."""
        await self._put(arrays, ttl, device, timeout, progress)

    async def get(
        self, name: str, *, timeout: Seconds | None = None, progress: ProgressOption = False
    ) -> Array:
        """Downloads a resident tensor."""
        check_resident_name(name)
        return (await self._get([name], timeout, progress))[name]

    async def get_many(
        self,
        names: Iterable[str] | None = None,
        *,
        prefix: str | None = None,
        timeout: Seconds | None = None,
        progress: ProgressOption = False,
    ) -> dict[str, Array]:
        """Downloads resident tensors, all as they were at one moment.

        In place of names, the prefix `net` covers `net` and `net.bias`, but not `network`.
        """
        if names is None and prefix:
            job, deadline = Job.reading(prefix), self._deadline(timeout)
            return await _run.run(
                self._session, job, Effect.REPEATABLE, deadline, progress, expects_large_reply=True
            )
        if names is None or prefix is not None:
            raise TypeError("get_many takes either names or a prefix that is not empty")
        if isinstance(names, str):
            raise TypeError("get_many takes a list of names; for one name, use get")
        return await self._get(dict.fromkeys(names), timeout, progress)

    async def list(
        self, prefix: str = "", *, timeout: Seconds | None = None
    ) -> builtins.list[TensorInfo]:
        """The resident tensors whose names start with `prefix`, in name order."""

        async def all_pages(attempt: Attempt) -> builtins.list[TensorInfo]:
            infos, request = [], _wire.ListTensorsRequest(prefix=prefix)
            while True:
                reply = await attempt.unary("ListTensors", request.SerializeToString())
                page = _wire.ListTensorsResponse.FromString(reply)
                infos += [TensorInfo._read(info) for info in page.tensors]
                if not page.next_page_token:
                    return infos
                request.page_token = page.next_page_token

        return await self._session.call(Effect.REPEATABLE, self._deadline(timeout), all_pages)

    async def delete(
        self, *names: str, prefix: str | None = None, timeout: Seconds | None = None
    ) -> int:
        """Deletes resident tensors in one change, and returns how many there were.

        The prefix `net` covers `net` and `net.bias`, but not `network`.
        """
        if prefix == "":
            raise ValueError("the prefix is empty")
        if not all(isinstance(name, str) for name in names):
            raise TypeError("delete takes each name as an argument, as in delete(*names)")
        request = _wire.DeleteTensorsRequest(names=names, prefix=prefix).SerializeToString()
        reply = await self._ask(Effect.CHANGES, timeout, "DeleteTensors", request)
        return int(_wire.DeleteTensorsResponse.FromString(reply).deleted_count)

    async def info(self, *, timeout: Seconds | None = None) -> ServerInfo:
        """The server's version, devices and load."""
        reply = await self._ask(Effect.INSPECTS, timeout, "GetServerInfo", b"")
        return ServerInfo._read(_wire.GetServerInfoResponse.FromString(reply))

    async def check_health(self, *, timeout: Seconds | None = None) -> None:
        """Raises unless the server is ready for calls, or becomes so within `retry_for`."""
        await self._session.call(Effect.INSPECTS, self._deadline(timeout), check_health)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(client, *args, **kwargs))

    return call


class Client(_BaseClient[Stream]):
    """A connection to a server. Its calls block, and any number of threads may share it."""

    _channel_type = BlockingChannel
    _stream_type = Stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    run = _blocking(AsyncClient.run)
    explain = _blocking(AsyncClient.explain)
    put = _blocking(AsyncClient.put)
    put_many = _blocking(AsyncClient.put_many)
    get = _blocking(AsyncClient.get)
    get_many = _blocking(AsyncClient.get_many)
    list = _blocking(AsyncClient.list)
    delete = _blocking(AsyncClient.delete)
    info = _blocking(AsyncClient.info)
    check_health = _blocking(AsyncClient.check_health)
