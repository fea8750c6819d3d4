"""Clients whose messages and habits cost the server far more than they cost them."""

import contextlib
import signal
import subprocess
import sys
import threading
import time

import grpc
import numpy as np
import psutil
import pytest
from harness import BIN, PYTHON_ENVIRONMENT, ROOT, TIMEOUT, eventually, free_address, refused
from wire import pb, pb_grpc, request

MIB = 1 << 20
RUN = "/halfpipe.v1.ComputeService/Run"
CHECK = "/grpc.health.v1.Health/Check"
ONE = np.ones(1, np.float16)


def field(number, body):
    heading, length = bytearray([number << 3 | 2]), len(body)
    while length >= 128:
        heading.append(length & 127 | 128)
        length >>= 7
    return bytes([*heading, length]) + body


def test_an_unread_reply_stays_charged(start_server):
    server = start_server("--device=cpu", "--drain_time=0s")
    message = request("f32(arange(4000000))", as_values=True).SerializeToString()
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.unary_stream(RUN)(message)
        call.initial_metadata()
        eventually(lambda: server.info().active_runs == 0 and server.used_bytes() < 33_000_000)
        assert server.used_bytes() > 32_000_000
    eventually(lambda: server.used_bytes() == 0)


def test_a_stored_tensor_keeps_no_room_of_an_overwritten_field(start_server):
    server = start_server("--device=cpu")
    tensor = pb.Tensor(dtype="bool", shape=[4096]).SerializeToString()
    tensor += field(3, bytes(24 * MIB)) + field(3, bytes(4096))
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    for index in range(24):
        rest = request("x", store={"result": f"t{index}"}).SerializeToString()
        server.channel.unary_unary(RUN)(rest + field(2, field(1, b"x") + field(2, tensor)))
    # Of 576 MiB; AddressSanitizer holds back up to 256.
    assert process.memory_info().rss - before < 400 * MIB


@pytest.mark.parametrize("kind", ["group", "packed", "nested"])
def test_parsing_is_charged_at_every_depth(start_server, kind):
    server = start_server("--memory_limit=32MiB")
    start = {
        "group": b"\x7b" + b"\x12\x00" * MIB + b"\x7c",
        "packed": field(2, field(2, field(2, bytes(4 * MIB)))),
        "nested": b"\x12\x00" * 200_000,
    }[kind]
    with refused("RESOURCE_EXHAUSTED", "parsing the message"):
        server.channel.unary_unary(RUN + "Stream")(field(1, start))


def test_health_and_reflection_take_only_small_messages(server):
    for method in (CHECK, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"):
        with refused("RESOURCE_EXHAUSTED", "at most 4 KiB"):
            server.channel.unary_unary(method)(field(1, b"x" * 5000))


def test_an_admitted_upload_is_not_refused_halfway(start_server):
    server = start_server("--memory_limit=128MiB", "--device=cpu")
    x = np.ones(60 * MIB, np.float16)
    server.wire.stream("x", {"x": x}, store={"result": "w"}, chunk_bytes=12 * MIB)
    assert server.names() == ["w"]


def test_a_connection_has_a_limit_on_uncharged_calls(server):
    with grpc.insecure_channel(server.address) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        calls = [watch(b"") for _ in range(256)]
        assert all(next(call) for call in calls)
        with refused("RESOURCE_EXHAUSTED", "256"):
            next(watch(b""))
        assert server.serving()


def test_a_health_check_that_asks_nothing_does_not_hold_up_the_drain(start_server):
    server, done = start_server("--drain_time=10m"), threading.Event()
    call = server.channel.stream_stream(CHECK)(iter(done.wait, True))
    assert server.serving()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(TIMEOUT) == 0
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    done.set()


def test_an_unread_log_stops_neither_calls_nor_the_exit():
    address = free_address()
    with contextlib.ExitStack() as stack:
        command = [BIN / "halfpipe-server", f"--listen={address}"]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        stack.callback(process.kill)
        channel = stack.enter_context(grpc.insecure_channel(address))
        check = channel.unary_unary(CHECK)
        eventually(lambda: check(b"", wait_for_ready=True, timeout=TIMEOUT) == b"\x08\x01")
        for _ in range(1000):
            with refused("INVALID_ARGUMENT"):
                check(field(1, b"\xff"), timeout=TIMEOUT)  # protobuf logs each
        assert pb_grpc.ComputeServiceStub(channel).Run(request("x", {"x": ONE})).outputs
        process.terminate()
        assert process.wait(TIMEOUT) == 0


def test_a_stream_of_failures_is_logged_whole_but_in_batches(start_server):
    server, calls, start = start_server("--device=cpu"), 500, time.monotonic()
    for _ in range(calls):
        with refused("INVALID_ARGUMENT"):
            server.channel.unary_unary(RUN)(b"\xff", timeout=TIMEOUT)
    eventually(lambda: server.log().count("status=INVALID_ARGUMENT") == calls)
    threads = (psutil.Process(each.id) for each in psutil.Process(server.process.pid).threads())
    writer = next(thread for thread in threads if thread.name() == "hp-log")
    # After the first 50 lines it writes a batch every 20 ms, with up to two waits for each.
    assert writer.num_ctx_switches().voluntary < 150 + 100 * (time.monotonic() - start)


UPLOAD_FOREVER = """
import grpc, sys, time
from wire import pb, pb_grpc, request
def messages():
    yield pb.RunStreamRequest(start=request("x", {"x": pb.Tensor(dtype="f16", shape=[9])}))
    time.sleep(600)
list(pb_grpc.ComputeServiceStub(grpc.insecure_channel(sys.argv[1])).RunStream(messages()))
"""


def test_a_vanished_peer_loses_its_call(start_server):
    server = start_server("--keepalive_time=2s")
    command = [sys.executable, "-c", UPLOAD_FOREVER, server.address]
    with subprocess.Popen(command, cwd=ROOT / "tests", env=PYTHON_ENVIRONMENT) as peer:
        try:
            eventually(lambda: server.info().active_runs == 1)
            peer.send_signal(signal.SIGSTOP)
            eventually(lambda: server.info().active_runs == 0)
        finally:
            peer.kill()
