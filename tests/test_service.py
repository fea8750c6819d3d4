"""The RPCs' edges, limits, rude clients, start-up and shutdown, through stock stubs."""

import concurrent.futures
import fcntl
import hashlib
import os
import queue
import re
import signal

import grpc
import numpy as np
import pytest
from harness import TIMEOUT, eventually, free_address, refused, scrape
from wire import describe, pb, request, stream_messages

MIB = 1 << 20
ONE = np.ones(1, np.float16)
HUGE = "f32(arange(32768))[:, None] + f32(arange(32768))"  # 4 GiB
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


class OpenStream:
    """A RunStream whose messages the test sends one by one."""

    def __init__(self, server, *messages):
        self._messages = queue.SimpleQueue()
        self.call = server.stub.RunStream(iter(self._messages.get, None), timeout=TIMEOUT)
        self.send(*messages)

    def send(self, *messages):
        for message in messages:
            self._messages.put(message)

    def close(self):
        self.send(None)


def start(program, **types):
    types = {name: describe(array) for name, array in types.items()}
    return pb.RunStreamRequest(start=request(program, types))


def chunk(**fields):
    return pb.RunStreamRequest(chunk=pb.Chunk(**fields))


@pytest.mark.parametrize("elements", [0, 1, 4095, 4096, MIB + 7])
def test_tensors_come_back_exactly_by_every_route(server, rng, elements):
    x = rng.integers(0, 1 << 16, elements, np.uint16).view(np.float16)
    for outputs in (
        server.wire.run("x", {"x": x}),
        server.wire.stream("x", {"x": x}),
        server.wire.stream("x", {"x": x}, chunk_bytes=3 * MIB),
    ):
        assert outputs["result"].tobytes() == x.tobytes()


def test_chunks_may_have_their_fields_in_any_order(server):
    def wrapped(*parts):
        body = b"".join(part.SerializeToString() for part in parts)
        return b"\x12" + bytes([len(body)]) + body

    x = np.arange(4, dtype=np.int32)
    messages = [
        start("x", x=x).SerializeToString(),
        wrapped(pb.Chunk(data=x[:2].tobytes()), pb.Chunk(name="x")),
        # The last of two values counts.
        wrapped(pb.Chunk(name="x", offset=2, data=bytes(8)), pb.Chunk(data=x[2:].tobytes())),
    ]
    method = server.channel.stream_stream(
        "/halfpipe.v1.ComputeService/RunStream",
        response_deserializer=pb.RunStreamResponse.FromString,
    )
    assert b"".join(reply.chunk.data for reply in method(iter(messages))) == x.tobytes()


def test_any_byte_of_a_streamed_bool_is_true_or_false(server):
    messages = [start("i32(m)", m=np.ones(3, bool)), chunk(name="m", data=b"\x00\x02\xff")]
    data = b"".join(reply.chunk.data for reply in server.stub.RunStream(iter(messages)))
    assert np.frombuffer(data, np.int32).tolist() == [0, 1, 1]


def test_values_stream_both_ways_in_bounded_chunks(server):
    x = np.arange(300_000, dtype=np.float32)
    first = start("x + 1", x=x)
    first.start.as_values = True
    _, *replies, _ = server.stub.RunStream(iter([first, chunk(name="x", values=x.tolist())]))
    assert max(len(reply.chunk.values) for reply in replies) <= MIB // 8
    assert [value for reply in replies for value in reply.chunk.values] == (x + 1).tolist()
    whole = server.wire.call("x + 1", {"x": x}, as_values=True).outputs["result"]
    assert list(whole.values) == (x + 1).tolist()


@pytest.mark.parametrize("parts", [[], ["chunk"], ["start", "start"], ["start", "empty"]])
def test_a_stream_out_of_order_is_refused(server, parts):
    known = {"start": start("x", x=ONE), "chunk": chunk(name="x"), "empty": pb.RunStreamRequest()}
    with refused("INVALID_ARGUMENT", "`start` first"):
        list(server.stub.RunStream(iter(known[part] for part in parts)))


def test_what_is_no_request_is_refused(server):
    with refused("INVALID_ARGUMENT", "RunRequest"):
        server.channel.unary_unary("/halfpipe.v1.ComputeService/Run")(b"\x0a\x7fshort")
    with refused("INVALID_ARGUMENT", "before its request"):
        server.channel.stream_unary("/halfpipe.v1.ComputeService/Run")(iter([]))
    with refused("UNIMPLEMENTED", "Walk"):
        server.channel.unary_unary("/halfpipe.v1.ComputeService/Walk")(b"")


def test_a_reply_that_cannot_be_encoded_stores_nothing(server):
    inputs, options = {"x": np.array([2**53 + 1])}, {"store": {"x": "inexact"}, "as_values": True}
    for route in (server.wire.run, server.wire.stream):
        with refused("OUT_OF_RANGE"):
            route("x", inputs, **options)
    assert server.names("inexact") == []


def test_an_upload_is_stored_only_when_its_side_is_closed(server):
    stream = OpenStream(server, *stream_messages("x + 1", {"x": ONE}, store={"x": "closing"}))
    assert [next(stream.call).WhichOneof("part") for _ in range(2)] == ["header", "chunk"]
    assert server.names("closing") == []
    stream.close()
    assert next(stream.call).stats.device
    assert server.names("closing") == ["closing"]


def test_content_names_are_verified(server):
    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    name = "sha256." + hashlib.sha256(b"f16[2, 3]\n" + x.tobytes()).hexdigest()
    with refused("INVALID_ARGUMENT", name):
        server.put(name, x.reshape(3, 2))
    server.put(name, x)
    assert server.get(name).tolist() == x.tolist()


def test_pages_survive_changes_between_them(server):
    def page(token):
        message = pb.ListTensorsRequest(prefix="page.", page_size=2, page_token=token)
        reply = server.stub.ListTensors(message)
        return [info.name for info in reply.tensors], reply.next_page_token

    for letter in "abcd":
        server.put(f"page.{letter}", ONE)
    names, token = page("")
    assert names == ["page.a", "page.b"]
    server.stub.DeleteTensors(pb.DeleteTensorsRequest(names=names))
    assert page(token) == (["page.c", "page.d"], "")
    with refused("INVALID_ARGUMENT", "page_token"):
        page("?")
    with refused("INVALID_ARGUMENT", "page_size"):
        server.stub.ListTensors(pb.ListTensorsRequest(page_size=-1))


def test_a_prefix_is_read_under_its_resident_names(server):
    wanted = {name: np.int64([i]) for i, name in enumerate(["tree", "tree.a b", "tree.c.d"])}
    server.client.put_many({**wanted, "treetop": ONE})
    for read in (server.wire.run, server.wire.stream):
        assert read("", read_prefix="tree") == wanted
    assert server.client.get_many(prefix="tree") == wanted
    with refused("NOT_FOUND", "'tre'"):
        server.wire.run("", read_prefix="tre")
    for others in ({"program": "1"}, {"inputs": {"x": ONE}}, {"store": {"t0": "tree.e"}}):
        with refused("INVALID_ARGUMENT", "read_prefix"):
            server.wire.run(**{"program": "", **others}, read_prefix="tree")


def test_explain_gives_the_peak_memory(server):
    x = pb.Tensor(dtype="f16", shape=[1 << 20, 1 << 10])
    plan = server.stub.Explain(pb.ExplainRequest(program="sum(x * x, axis=-1)", inputs={"x": x}))
    assert 2048 * MIB < plan.peak_memory_bytes < 2100 * MIB


def test_calls_name_their_instance_and_their_log_line(server):
    with refused("NOT_FOUND") as caught:
        server.wire.run("y = 1\nz = absent")
    trailers = dict(caught.value.trailing_metadata())
    assert trailers["halfpipe-instance-id"] == server.info().instance_id
    line = re.compile(rf"request={trailers['halfpipe-request-id']} .*=NOT_FOUND position=2:5\n")
    eventually(lambda: line.search(server.log()))

    message = request("x", {"x": ONE}, store={"x": "elsewhere"})
    with refused("FAILED_PRECONDITION", "another"):
        server.stub.Run(message, metadata=[("halfpipe-instance-id", "another")])
    assert server.names("elsewhere") == []
    server.stub.Run(message, metadata=[("halfpipe-instance-id", server.info().instance_id)])


def test_the_message_limit_holds_both_ways_and_streams_fit_it(start_server):
    server = start_server("--max_message_size=64KiB")
    x = np.arange(100_000, dtype=np.int32)
    with refused("RESOURCE_EXHAUSTED"):
        server.wire.run("x", {"x": x})
    with refused("RESOURCE_EXHAUSTED", "--max_message_size", "RunStream"):
        server.wire.run("y = arange(100000)", {"x": ONE}, store={"x": "w"})
    with refused("RESOURCE_EXHAUSTED"):
        server.wire.stream("x", {"x": x}, store={"result": "w"})
    assert server.names() == []
    assert (server.wire.stream("x", {"x": x}, chunk_bytes=60_000)["result"] == x).all()


def test_a_full_server_still_lets_tensors_be_deleted(start_server):
    server = start_server("--memory_limit=4MiB", "--device=cpu")
    server.put("large", np.ones(7 * MIB // 2, bool))
    with refused("RESOURCE_EXHAUSTED", "--memory_limit"):
        for index in range(1000):
            server.wire.run("x", {"x": np.ones(4096, bool)}, store={"result": f"small.{index}"})
    idle = [OpenStream(server) for _ in range(8)]
    assert server.serving()
    server.client.delete(*server.names())
    for stream in idle:
        stream.call.cancel()
    eventually(lambda: server.used_bytes() == 0)


def test_a_full_queue_refuses_at_once(start_server):
    metrics = free_address()
    server = start_server(
        "--max_queue=4",
        "--threads=1",
        "--device=cpu",
        "--max_run_time=99h",
        f"--metrics_listen={metrics}",
    )
    server.put("w", np.ones((4096, 4096), np.float16))
    assert server.wire.run("x + 1", {"x": ONE})["result"] == 2  # compiles it
    long = request("y = w\nfor i in range(1000):\n    y = y @ w\nreturn y", store={"y": "y"})

    def enqueue(depth):
        call = server.stub.Run.future(long)
        eventually(
            lambda: call.done() or scrape(metrics)['halfpipe_queue_depth{device="cpu"}'] == depth
        )
        assert not call.done(), call.exception()
        return call

    # One at a time, since compiles have as short a queue, and the last may not have left it yet.
    calls = [enqueue(1), enqueue(2)]
    with refused("RESOURCE_EXHAUSTED", "--max_queue"):
        server.wire.run("max(w)")
    # The briefest calls need no place in it.
    assert server.wire.run("x + 1", {"x": ONE})["result"] == 2
    assert all(call.cancel() for call in calls)
    eventually(lambda: server.info().active_runs == 0)
    assert server.wire.run("max(w)")["result"] == 1


def flood(server):
    """The status codes of many 4 MiB calls that come at once, on many connections."""
    message = request("sum(x)", {"x": np.ones(MIB, np.float32)}).SerializeToString()

    def connect(_):
        with server.connect() as channel:
            run = channel.unary_unary("/halfpipe.v1.ComputeService/Run")
            return [call.code().name for call in [run.future(message) for _ in range(8)]]

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        codes = {code for some in pool.map(connect, range(24)) for code in some}
    assert codes <= {"OK", "RESOURCE_EXHAUSTED"}
    return codes


def test_a_flood_of_large_messages_is_refused_and_survived(start_server):
    server = start_server("--memory_limit=32MiB", "--device=cpu")
    # A server that keeps up with one flood refuses none of it.
    eventually(lambda: "RESOURCE_EXHAUSTED" in flood(server))
    eventually(lambda: server.serving() and server.used_bytes() == 0)
    assert server.wire.run("sum(x)", {"x": np.ones(MIB, np.float32)})["result"] == MIB


def test_a_stop_right_after_a_flood_is_clean(start_server):
    server = start_server("--memory_limit=32MiB", "--device=cpu")
    flood(server)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(TIMEOUT) == 0, server.log()


def test_max_run_time_ends_every_kind_of_stall(start_server):
    server = start_server("--max_run_time=1s", "--device=cpu")
    silent = OpenStream(server)
    unfinished = OpenStream(server, start("x + 1", x=np.ones(MIB, np.float32)))
    unclosed = OpenStream(server, start("f32(1) + 1"))
    unread = server.wire.open(HUGE)
    eventually(lambda: server.log().count("DEADLINE_EXCEEDED") == 4)
    eventually(lambda: server.used_bytes() == 0)
    for call in (silent.call, unfinished.call, unclosed.call, unread):
        with refused("DEADLINE_EXCEEDED", "--max_run_time"):
            list(call)


def test_idle_streams_take_no_thread(start_server):
    server = start_server("--device=cpu")
    method = server.channel.unary_stream("/grpc.health.v1.Health/Watch")
    watches = [method(b"") for _ in range(250)]
    assert all(next(watch) == SERVING for watch in watches)
    assert server.wire.run("x + 1", {"x": ONE})["result"] == 2
    assert len(os.listdir(f"/proc/{server.process.pid}/task")) < 50 + 3 * os.cpu_count()


def test_the_drain_finishes_running_calls_and_takes_no_new_ones(start_server):
    server = start_server("--drain_time=10m")
    watch = server.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(watch) == SERVING
    idle = OpenStream(server)
    running = OpenStream(server, start("x + 1", x=ONE))
    assert next(running.call).HasField("header")
    states, unused = [], server.connect()
    unused.subscribe(states.append, try_to_connect=True)
    eventually(lambda: states and states[-1] == grpc.ChannelConnectivity.READY)

    server.process.send_signal(signal.SIGTERM)
    assert next(watch) == NOT_SERVING
    with refused("UNAVAILABLE", "draining"):
        list(idle.call)
    eventually(lambda: states[-1] != grpc.ChannelConnectivity.READY)
    with refused("UNAVAILABLE", "connect"):
        server.stub.ListTensors(pb.ListTensorsRequest())
    running.send(chunk(name="x", data=ONE.tobytes()), None)
    assert b"".join(reply.chunk.data for reply in running.call) == (ONE + 1).tobytes()
    assert server.process.wait(TIMEOUT) == 0


def test_the_drain_ends_what_outlasts_it(start_server):
    server = start_server("--drain_time=100ms")
    unfinished, unread = OpenStream(server, start("x + 1", x=ONE)), server.wire.open(HUGE)
    assert next(unfinished.call).HasField("header") and next(unread).HasField("header")
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(TIMEOUT) == 0
    with refused("UNAVAILABLE", "--drain_time"):
        list(unfinished.call)


def test_the_server_is_not_serving_until_its_files_are_loaded(start_server, tmp_path):
    (tmp_path / "slow.hp").write_text("f32(7)")
    with open(tmp_path / "slow.hp") as file:
        # Opening the file now waits until it is closed here. The signal that says so is harmless.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        server = start_server(f"--programs={tmp_path}", wait=False)
        check = server.channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", wait_for_ready=True, timeout=TIMEOUT) == NOT_SERVING
        with refused("UNAVAILABLE", "loading"):
            server.names()
    eventually(server.serving)
    assert server.wire.run("", program_name="slow")["result"] == 7


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--listen=50051", "HOST:PORT"),
        ("--listen=localhost:65536", "HOST:PORT"),
        ("--device=tpu", "--device"),
        ("--threads=0", "--threads"),
        ("--gpu_off=flash", "flash_attention"),
        ("--memory_limit=512", "--memory_limit"),
        ("--memory_limit=lots", "512MiB"),
        ("--max_message_size=4GiB", "--max_message_size"),
        ("--max_run_time=0s", "--max_run_time"),
        ("--load=weights.npy", "PREFIX=PATH"),
        ("--load=w=absent.npy", "absent.npy"),
        ("--load_dtype=i32", "--load_dtype"),
        ("--programs=absent", "absent"),
        ("weights.npy", "not a flag"),
    ],
)
def test_a_bad_flag_stops_start_up(start_server, flag, words):
    server = start_server(flag, wait=False)
    assert server.process.wait(TIMEOUT) == 1
    assert words in server.log()


def test_an_address_in_use_stops_start_up(start_server, tmp_path):
    metrics = f"--metrics_listen={free_address()}"
    first = start_server(metrics, address=f"unix:{tmp_path}/socket")
    for second in (
        start_server(address=first.address, wait=False),
        start_server(metrics, wait=False),
    ):
        assert second.process.wait(TIMEOUT) == 1
        assert "in use" in second.log()
    first.kill()  # leaves the socket's file
    assert start_server(address=first.address).serving()


def test_metrics_count_calls_and_hold_no_callers_text(start_server):
    address = free_address()
    server = start_server(f"--metrics_listen={address}", "--device=cpu", "--memory_limit=1GiB")
    for _ in range(3):
        server.wire.stream("x + 1", {"x": np.ones(MIB, np.float16)}, store={"x": "secret"})
    with refused("FAILED_PRECONDITION"):
        server.wire.run("secret", device="secret")
    with pytest.raises(grpc.RpcError):
        server.channel.unary_unary("/secret/secret")(b"")
    eventually(lambda: server.used_bytes() < 3 * MIB)

    metrics = scrape(address)
    assert not [name for name in metrics if "secret" in name]
    assert metrics['halfpipe_runs_total{device="cpu",status="OK"}'] == 3
    assert metrics['halfpipe_runs_total{device="none",status="FAILED_PRECONDITION"}'] == 1
    assert metrics['halfpipe_run_seconds_count{device="cpu"}'] == 3
    assert metrics['halfpipe_queue_wait_seconds_count{device="cpu"}'] == 3
    assert metrics['halfpipe_queue_depth{device="cpu"}'] == 0
    assert metrics['halfpipe_memory_limit_bytes{device="cpu"}'] == 1024 * MIB
    assert 2 * MIB < metrics['halfpipe_memory_used_bytes{device="cpu"}'] < 3 * MIB
    assert metrics["halfpipe_plan_cache_hits_total"] == 2
    assert metrics["halfpipe_plan_cache_resizes_total"] == metrics["halfpipe_reruns_total"] == 0
    for way in ("received", "sent"):
        assert 6 * MIB < metrics[f"halfpipe_{way}_bytes_total"] < 7 * MIB
