"""Runs a job: in one message or as a stream, and with the Weights that the server lacks."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import numpy as np
from grpc import StatusCode
from halfpipe import _arrays, _wire
from halfpipe._errors import Error, amended, malformed_reply
from halfpipe._exchange import Exchange
from halfpipe._job import Job
from halfpipe._progress import ProgressOption
from halfpipe._results import Outputs
from halfpipe._session import Attempt, Effect, Session

T = TypeVar("T")

# The second round is for Weights that the first evicted, or that expired meanwhile.
_UPLOAD_ROUNDS = 2


def run(
    session: Session,
    job: Job,
    effect: Effect,
    deadline: float,
    progress: ProgressOption,
    expects_large_reply: bool = False,
) -> Awaitable[Outputs]:
    # Only a stream has progress to report.
    must_stream = expects_large_reply or bool(progress)

    async def send(attempt: Attempt) -> Outputs:
        nonlocal must_stream
        if not must_stream and (request := job.unary_request(session.chunk_bytes)):
            try:
                return _outputs_in(await attempt.unary("Run", request))
            except Error as error:
                if not _should_try_stream(error, attempt, len(request) > session.max_message_bytes):
                    raise
                must_stream = True
        return await _assemble(Exchange(attempt, job, session.chunk_bytes, progress))

    return call_with_weights(session, job, effect, deadline, send)


def _should_try_stream(error: Error, attempt: Attempt, is_oversized: bool) -> bool:
    # A 0.1.0 server gives no advice, so each of its refusals is worth one try. An error without the
    # server's trailers is gRPC's own, and may have come after the call stored, unless the request
    # was too large to be received.
    default = "yes" if is_oversized or _wire.INSTANCE_ID_KEY in attempt.trailers else "no"
    advice = attempt.trailers.get(_wire.TRY_STREAM_KEY, default)
    return error.code is StatusCode.RESOURCE_EXHAUSTED and advice == "yes"


def _outputs_in(serialized: bytes) -> Outputs:
    reply, outputs = _wire.RunResponse.FromString(serialized), Outputs()
    tensors = reply.outputs
    for name in sorted(tensors):
        tensor = tensors[name]
        # The copy makes the array writable.
        data = bytearray(tensor.data)
        try:
            array = np.ndarray(tensor.shape[:], _arrays.DTYPES[tensor.dtype], data)
        except (KeyError, TypeError, ValueError):
            array = None
        if array is None or array.nbytes != len(data):
            raise malformed_reply(f"{name!r} is no {tensor.dtype}{tensor.shape}")
        outputs[name] = array
    outputs._serialized_stats = reply.stats.SerializeToString()
    return outputs


async def _assemble(exchange: Exchange) -> Outputs:
    try:
        chunk = await exchange.next_chunk()
        outputs = Outputs(
            (name, np.empty(output.shape, _arrays.DTYPES[output.dtype]))
            for name, output in sorted(exchange.types.items())
        )
        while chunk:
            end = chunk.offset + chunk.elements.size
            outputs[chunk.name].reshape(-1)[chunk.offset : end] = chunk.elements
            chunk = await exchange.next_chunk()
    finally:
        exchange.close()
    outputs._serialized_stats = exchange.serialized_stats
    return outputs


def call_with_weights(
    session: Session,
    job: Job,
    effect: Effect,
    deadline: float,
    send: Callable[[Attempt], Awaitable[T]],
) -> Awaitable[T]:
    """A call that fails for want of a tensor has stored nothing, so it can be sent again."""
    if not job.weights:
        return session.call(effect, deadline, send)

    async def send_with_weights(attempt: Attempt) -> T:
        for rounds in range(_UPLOAD_ROUNDS + 1):
            try:
                return await send(attempt)
            except Error as error:
                if error.code not in (StatusCode.NOT_FOUND, StatusCode.DATA_LOSS):
                    raise
                damaged = error.code is StatusCode.DATA_LOSS
            if rounds < _UPLOAD_ROUNDS:
                await _supply(session, attempt, job, damaged)
        job.inline_weights()
        try:
            return await send(attempt)
        except Error as error:
            if error.code is not StatusCode.RESOURCE_EXHAUSTED:
                raise
            cause = "the server has no room for all of this call's Weights together"
            raise amended(error, f"{cause}: {error.message}") from None

    return session.call(effect, deadline, send_with_weights)


async def _supply(session: Session, attempt: Attempt, job: Job, damaged: bool) -> None:
    """Uploads the Weights that the server lacks, or all of them if one is `damaged`."""
    while not session.upload_gate.acquire(blocking=False):
        await attempt.channel.sleep(min(0.005, attempt.timeout() or 1))
    try:
        for weights in job.weights.values():
            question = _wire.ListTensorsRequest(prefix=weights.name, page_size=1)
            answer = await attempt.unary("ListTensors", question.SerializeToString())
            if damaged or not _wire.ListTensorsResponse.FromString(answer).tensors:
                upload = Job("x", {"x": weights.array}, {"result": weights.name}, weights.ttl)
                await _assemble(Exchange(attempt, upload, session.chunk_bytes, False))
    finally:
        session.upload_gate.release()
