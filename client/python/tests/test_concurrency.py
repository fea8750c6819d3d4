"""Threads, tasks and event loops, and calls that are ended from outside."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import halfpipe
import psutil
import pytest
from harness import eventually

SLOW = "sum(sin(arange(2**38)))"
# A progress function makes a call a stream.
PROGRESS = pytest.mark.parametrize("progress", [False, lambda _: None], ids=["unary", "stream"])


async def active(client, count):
    while (await client.info()).active_runs != count:
        await asyncio.sleep(0.01)


def wait_until_active(client, count):
    eventually(lambda: client.info().active_runs == count, 20)


def connections_to(server):
    port = int(server.address.rpartition(":")[2])
    return sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections())


def test_threads_share_a_client(server):
    with halfpipe.Client(server.address) as client, ThreadPoolExecutor(8) as pool:
        client.put("total", 0)
        add = "total + x"
        list(pool.map(lambda i: client.run(add, {"x": i}, store={"result": "total"}), range(200)))
        assert client.get("total") == sum(range(200))


def test_a_blocking_client_works_inside_an_event_loop(server):
    async def notebook_cell():
        with halfpipe.Client(server.address) as client:
            return sum(chunk.elements.sum() for chunk in client.stream("arange(4)"))

    assert asyncio.run(notebook_cell()) == 6


def test_an_async_client_outlives_its_loop(start_server):
    server = start_server()
    others = connections_to(server)
    client = halfpipe.AsyncClient(server.address)
    with asyncio.Runner() as lasting:
        for i in range(10):
            assert asyncio.run(client.run(f"{i} + 1"))["result"] == i + 1
            assert lasting.run(client.run(f"{i} + 2"))["result"] == i + 2
        eventually(lambda: connections_to(server) == others + 2, 10)
        lasting.run(client.close())
    eventually(lambda: connections_to(server) == others, 10)


def test_cancelling_a_task_cancels_its_call(server):
    async def main():
        async with halfpipe.AsyncClient(server.address) as client, asyncio.timeout(20):
            for progress in (False, lambda _: None):
                call = asyncio.create_task(client.run(SLOW, progress=progress))
                await active(client, 1)
                call.cancel()
                await active(client, 0)
                assert call.cancelled()

    asyncio.run(main())


@PROGRESS
def test_ctrl_c_cancels_a_blocking_call(client, progress):
    def interrupt():
        wait_until_active(client, 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A background job of a shell starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            client.run(SLOW, progress=progress)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until_active(client, 0)


@PROGRESS
@pytest.mark.parametrize("store, doubt", [(None, "$"), ({"result": "slow"}, "; the call may or")])
def test_closing_a_client_fails_its_calls(server, client, progress, store, doubt):
    expected = f"CANCELLED: the client was closed{doubt}"
    with ThreadPoolExecutor(1) as pool, halfpipe.Client(server.address) as closing:
        call = pool.submit(closing.run, SLOW, store=store, progress=progress)
        wait_until_active(client, 1)
    with pytest.raises(halfpipe.Error, match=expected):
        call.result()
    wait_until_active(client, 0)

    async def main():
        async with halfpipe.AsyncClient(server.address) as closing, asyncio.timeout(20):
            call = asyncio.create_task(closing.run(SLOW, store=store, progress=progress))
            await active(closing, 1)
        await asyncio.wait_for(call, 20)

    with pytest.raises(halfpipe.Error, match=expected):
        asyncio.run(main())
    wait_until_active(client, 0)


def test_a_stream_is_closed_by_another_thread_before_its_first_chunk(client):
    with ThreadPoolExecutor(1) as pool, client.stream(SLOW) as stream:
        reading = pool.submit(list, stream)
        wait_until_active(client, 1)
    with pytest.raises(halfpipe.Error, match="CANCELLED"):
        reading.result()
    wait_until_active(client, 0)


def test_a_stream_is_closed_by_another_task_before_its_first_chunk(server):
    async def main():
        async with halfpipe.AsyncClient(server.address) as client, asyncio.timeout(20):
            async with client.stream(SLOW) as stream:
                reading = asyncio.ensure_future(anext(stream))
                await active(client, 1)
            with pytest.raises(halfpipe.Error, match="CANCELLED"):
                await reading
            await active(client, 0)

    asyncio.run(main())


def test_a_progress_function_may_close_its_stream(client):
    stream = client.stream(
        "arange(2**33) + 1", progress=lambda now: now.received and stream.close()
    )
    assert len(list(stream)) == 1 and stream.stats is None
    wait_until_active(client, 0)
