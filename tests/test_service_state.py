"""Resident tensors: updates that must happen once, and memory that must come back."""

import grpc
import numpy as np
import psutil
import pytest
from harness import TIMEOUT, pb, pb_grpc, refused, request

MIB = 1 << 20
UPDATE = "n = count + 1\ny = ones([{}]) > 0\nreturn n, y"


@pytest.fixture
def counter(server):
    server.put("count", np.int64(0))
    return lambda: server.get("count")


def test_an_update_whose_reply_is_too_large_stores_nothing(server, counter):
    with refused("RESOURCE_EXHAUSTED", "max_reply_bytes", "RunStream"):
        server.call(UPDATE.format(4 * MIB), store={"n": "count"})
    assert counter() == 0
    server.stream(UPDATE.format(4 * MIB), store={"n": "count"})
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
        server.call("0", max_reply_bytes=-1)


def test_streamed_chunks_fit_the_stated_limit(server):
    replies = list(server.open("arange(100000)", max_reply_bytes=50_000))
    assert max(reply.ByteSize() for reply in replies) <= 50_000
    data = b"".join(reply.chunk.data for reply in replies)
    assert np.frombuffer(data, np.int64).tolist() == list(range(100000))


def fill_with_rows(server):
    names, rows = [], {f"x{i}": np.ones(384, np.float32) for i in range(250)}
    with refused("RESOURCE_EXHAUSTED"):
        while True:
            store = {row: f"{len(names) + i:070}" for i, row in enumerate(rows)}
            server.call("0", rows, store=store)
            names += store.values()
    return names


def test_deleting_small_tensors_makes_room_for_a_large_one(start_server):
    server = start_server("--memory_limit=128MiB", "--device=cpu")
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    names = fill_with_rows(server)
    doomed = [name for index, name in enumerate(names) if index % 4]
    reply = server.stub.DeleteTensors(pb.DeleteTensorsRequest(names=doomed), timeout=TIMEOUT)
    assert reply.deleted_count == len(doomed)
    server.call("ones([80, 1024, 256])", store={"result": "large"})
    assert server.get(names[4]).tolist() == [1] * 384
    if server.is_sanitized():
        pytest.skip("AddressSanitizer holds freed memory back")
    assert process.memory_info().rss - before < (128 + 32) * MIB


def test_changing_weights_never_fill_the_server(start_server):
    server, hour = start_server("--memory_limit=32MiB", "--device=cpu"), {"seconds": 3600}
    server.put("kept", np.float32(7), ttl=hour)
    for step in range(16):
        name = server.put_weights(np.full(MIB, step, np.int32))
        assert server.run("max(w)", {"w": pb.Tensor(resident=name)})["result"] == step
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
        assert server.run("", program_name=name)["result"].tolist() == [2, 4]
