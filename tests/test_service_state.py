"""Resident tensors: updates that must happen once, and memory that must come back."""

import concurrent.futures
import contextlib
import itertools
import threading

import grpc
import halfpipe
import numpy as np
import psutil
import pytest
from harness import TIMEOUT, eventually, refused
from wire import pb, pb_grpc, request

MIB = 1 << 20
UPDATE = "n = count + 1\ny = ones([{}]) > 0\nreturn n, y"


@pytest.fixture
def counter(server):
    server.put("count", np.int64(0))
    return lambda: server.get("count")


def test_an_update_whose_reply_is_too_large_stores_nothing(server, counter):
    with refused("RESOURCE_EXHAUSTED", "max_reply_bytes", "RunStream"):
        server.wire.call(UPDATE.format(4 * MIB), store={"n": "count"})
    assert counter() == 0
    server.wire.stream(UPDATE.format(4 * MIB), store={"n": "count"})
    assert counter() == 1


def test_the_server_and_grpc_agree_on_every_size_near_the_limit(server, counter):
    limit, outcomes = 5000, []
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", limit)]) as c:
        for size in range(limit - 120, limit):
            update = request(UPDATE.format(size), store={"n": "count"}, max_reply_bytes=limit)
            outcomes.append(pb_grpc.ComputeServiceStub(c).Run.future(update).exception() is None)
    assert outcomes[0] and not outcomes[-1]
    assert counter() == sum(outcomes)


def test_a_client_with_a_raised_limit_states_it_only_for_updates(server, counter):
    program = UPDATE.format(5 * MIB)
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as c:
        run = pb_grpc.ComputeServiceStub(c).Run
        assert len(run(request(program)).outputs["y"].data) == 5 * MIB
        run(request(program, store={"n": "elsewhere"}))
        run(request(program, store={"n": "count"}, max_reply_bytes=6 * MIB))
    assert counter() == 1
    with refused("INVALID_ARGUMENT", "max_reply_bytes"):
        server.wire.call("0", max_reply_bytes=-1)


def test_streamed_chunks_fit_the_stated_limit(server):
    replies = list(server.wire.open("arange(100000)", max_reply_bytes=50_000))
    assert max(reply.ByteSize() for reply in replies) <= 50_000
    data = b"".join(reply.chunk.data for reply in replies)
    assert np.frombuffer(data, np.int64).tolist() == list(range(100000))


def fill_with_rows(server):
    names, rows = [], {f"x{i}": np.ones(384, np.float32) for i in range(250)}
    with refused("RESOURCE_EXHAUSTED"):
        while True:
            store = {row: f"{len(names) + i:070}" for i, row in enumerate(rows)}
            server.wire.call("0", rows, store=store)
            names += store.values()
    return names


def test_deleting_small_tensors_makes_room_for_a_large_one(start_server):
    server = start_server("--memory_limit=128MiB", "--device=cpu")
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    names = fill_with_rows(server)
    doomed = [name for index, name in enumerate(names) if index % 4]
    assert server.client.delete(*doomed) == len(doomed)
    server.run("ones([80, 1024, 256])", store={"result": "large"})
    assert server.get(names[4]).tolist() == [1] * 384
    if server.is_sanitized():
        pytest.skip("AddressSanitizer holds freed memory back")
    assert process.memory_info().rss - before < (128 + 32) * MIB


def test_changing_weights_never_fill_the_server(start_server):
    server = start_server("--memory_limit=32MiB", "--device=cpu")
    server.put("kept", np.float32(7), ttl=3600)
    for step in range(16):
        name = server.put_weights(np.full(MIB, step, np.int32))
        assert server.run("max(w)", {"w": halfpipe.Resident(name)})["result"] == step
    assert 4 < len(server.names("sha256.")) < 8
    assert server.get("kept") == 7


def test_repeated_flags_add_up(start_server, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, 2]))
    flags = [f"--load={name}={tmp_path}/x.npy" for name in "ab"]
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"of_{name}.hp").write_text(f"{name} * 2")
        flags.append(f"--programs={tmp_path / name}")
    server = start_server(*flags)
    for name in ("of_a", "of_b"):
        assert server.run(halfpipe.Named(name))["result"].tolist() == [2, 4]


def append(server, rows, by_stream=False):
    call = server.wire.stream if by_stream else server.wire.call
    call("concat([corpus, rows])", {"rows": rows}, store={"result": "corpus"})


def test_a_tensor_grows_from_nothing_until_memory_is_full(start_server):
    server, count = start_server("--memory_limit=64MiB", "--device=cpu"), 0
    server.put("corpus", np.zeros((0, 1024), np.int32))
    with refused("RESOURCE_EXHAUSTED", "--memory_limit"):
        while True:
            append(server, np.full((64, 1024), count, np.int32))
            count += 1
    assert count * MIB / 4 > 60 * MIB
    assert server.run("corpus[63::64, -1]")["result"].tolist() == list(range(count))
    server.run("corpus[:256]", store={"result": "corpus"})
    eventually(lambda: server.used_bytes() < 2 * MIB)


def test_a_corpus_of_bytes_grows_between_searches(server, rng):
    corpus = rng.integers(-128, 128, (1001, 99), np.int8)
    query = rng.integers(-3, 4, 99).astype(np.float16)
    server.put("corpus", corpus[:700])
    for end in range(743, 1002, 43):
        append(server, corpus[end - 43 : end], by_stream=end % 2)
        scores = server.run("f32(query @ f16(corpus).T)", {"query": query})["result"]
        np.testing.assert_array_equal(scores, corpus[:end] @ query.astype(np.float32))
    np.testing.assert_array_equal(server.get("corpus"), corpus, strict=True)


def test_racing_runs_and_streams_all_append(server):
    server.put("corpus", np.full((2000, 512), -1, np.int32))

    def add(index):
        append(server, np.full((1 + index % 3 * 100, 512), index, np.int32), index % 2)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(120)))
    added = server.run("corpus[2000:, 511]")["result"].tolist()
    runs = sorted((index, len(list(rows))) for index, rows in itertools.groupby(added))
    assert runs == [(index, 1 + index % 3 * 100) for index in range(120)]


def test_racing_updates_each_get_their_own_reply(server, counter):
    def draw(_):
        return int(server.run("n = count + 1\ny = n * 1\nreturn n, y", store={"n": "count"})["y"])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(draw, range(200))) == list(range(1, 201))


@pytest.mark.parametrize("returned, count", [("", 11), (", y", 10)])
def test_an_open_stream_blocks_no_writer(server, counter, returned, count):
    may_close = threading.Event()

    def messages():
        program = f"n = count + 1\ny = n * 2\nreturn n{returned}"
        yield pb.RunStreamRequest(start=request(program, store={"n": "count"}))
        may_close.wait(TIMEOUT)

    replies = server.stub.RunStream(messages(), timeout=TIMEOUT)
    assert next(replies).HasField("header")
    server.run("count + 10", store={"result": "count"})
    may_close.set()
    with refused("ABORTED", "'count'") if returned else contextlib.nullcontext():
        list(replies)
    assert counter() == count


def test_waiting_for_a_turn_ends_with_the_deadline_or_the_drain(start_server):
    server = start_server("--drain_time=100ms", "--device=cpu")
    server.put("count", np.float32(0))

    def update(program, timeout=TIMEOUT):
        return server.stub.Run.future(request(program, store={"result": "count"}), timeout=timeout)

    def start_endless():
        call = update("count + sum(f32(arange(2**20))[:, None] * f32(arange(2**19)) + count)")
        eventually(lambda: server.info().active_runs == 1)
        eventually(lambda: update("count", timeout=0.3).code().name == "DEADLINE_EXCEEDED")
        eventually(lambda: server.info().active_runs == 1)
        return call

    endless, waiting = start_endless(), update("count + 1")
    endless.cancel()
    assert waiting.code().name == "OK"
    assert server.get("count") == 1

    endless, waiting = start_endless(), update("count + 1")
    eventually(lambda: server.info().active_runs == 2)
    server.process.terminate()
    assert server.process.wait(TIMEOUT) == 0
    assert endless.code().name == "UNAVAILABLE"
    assert waiting.code().name in ("UNAVAILABLE", "OK")
