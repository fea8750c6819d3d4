"""The listener, and what one connection can cost the others."""

import concurrent.futures
import contextlib
import re
import signal
import socket
import struct
import time

import grpc
import numpy as np
import psutil
import pytest
from harness import TIMEOUT, eventually, free_address
from wire import pb_grpc, request

MIB = 1 << 20
RUN = "/halfpipe.v1.ComputeService/Run"
ONE = np.ones(1, np.float16)


def dial(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, port))


def local_address(form, folder):
    if "unix" in form:
        return f"{form}{folder}/socket"
    if form == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6")
    return f"{form}:{free_address().split(':')[1]}"


@pytest.mark.parametrize("form", ["localhost", "[::1]", "unix:", "unix://", "unix-abstract:"])
def test_every_form_of_local_address_serves_without_tokens(start_server, tmp_path, form):
    server = start_server(address=local_address(form, tmp_path))
    assert server.wire.run("x + 1", {"x": ONE})["result"] == 2
    server.stop()
    assert not (tmp_path / "socket").exists()


def test_a_file_at_the_sockets_path_is_left_alone(start_server, tmp_path):
    (tmp_path / "notes").write_text("mine")
    server = start_server(address=f"unix:{tmp_path}/notes", wait=False)
    assert server.process.wait() == 1
    assert (tmp_path / "notes").read_text() == "mine"


def test_connections_stop_short_of_the_last_descriptors(start_server):
    server = start_server("--device=cpu", launcher=["prlimit", "--nofile=48:96"])
    process = psutil.Process(server.process.pid)
    assert process.rlimit(psutil.RLIMIT_NOFILE) == (96, 96)
    with contextlib.ExitStack() as stack:
        for _ in range(120):
            stack.enter_context(dial(server))
        eventually(lambda: "file descriptors" in server.log())
        assert process.num_fds() < 90
        assert server.serving()
    eventually(lambda: process.num_fds() < 48)
    server.cli("health")


def test_accepting_goes_on_after_the_descriptors_ran_out(start_server):
    server = start_server("--device=cpu")
    if server.is_sanitized():
        pytest.skip("UBSan opens a pipe to check a virtual call, and reports a fault if it cannot")
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    with dial(server):
        eventually(lambda: "Too many open files" in server.log())
    process.rlimit(psutil.RLIMIT_NOFILE, limits)
    server.cli("health")


def test_sighup_changes_nothing(server):
    server.process.send_signal(signal.SIGHUP)
    time.sleep(0.3)
    assert server.serving()


def was_disconnected(call):
    return call.code() == grpc.StatusCode.UNAVAILABLE or "Buffers full" in call.details()


@pytest.mark.parametrize("form", ["127.0.0.1", "[::1]", "unix:"])
def test_a_flood_of_large_messages_costs_only_its_senders(start_server, tmp_path, form):
    address = local_address(form, tmp_path)
    server = start_server("--memory_limit=64MiB", "--device=cpu", address=address)
    large = request("sum(x)", {"x": np.ones(6 * MIB, np.float32)}).SerializeToString()
    refusals = set()

    def flood(end):
        with server.connect() as channel:
            while time.monotonic() < end:
                calls = [channel.unary_unary(RUN).future(large) for _ in range(3)]
                failed = [call for call in calls if call.exception()]
                refusals.update(call.details() for call in failed if not was_disconnected(call))

    def spares_a_bystander():
        end = time.monotonic() + 3
        with concurrent.futures.ThreadPoolExecutor() as pool, server.connect() as channel:
            floods = [pool.submit(flood, end) for _ in range(4)]
            while time.monotonic() < end:
                stub = pb_grpc.ComputeServiceStub(channel)
                call = stub.Run.future(request("x + 1", {"x": ONE}))
                if call.exception() and "--memory_limit" not in call.details():
                    assert was_disconnected(call), call.details()
                    return False
            for future in floods:
                future.result()
        return True

    # If a busy machine delays the limiter, gRPC's own quota closes connections first, and may pick
    # any. Without the limiter that happens in every flood.
    assert any(spares_a_bystander() for _ in range(3))
    assert refusals and all("--memory_limit" in why for why in refusals), refusals


def frame(kind, stream, payload=b"", flags=0):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


class HalfSender:
    """An HTTP/2 client that sends most of a message, and then nothing."""

    DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8

    def __init__(self, server, sent_bytes, method=RUN):
        self.replies, self._socket = b"", dial(server)
        self._reader = self._socket.makefile("rb")
        fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in fields.items()).encode()
        self._socket.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + frame(self.SETTINGS, 0)
            + frame(self.HEADERS, 1, block, flags=4)
            + frame(self.DATA, 1, struct.pack(">BI", 0, sent_bytes + MIB))
        )
        self._windows, self._initial = [65530, 65530], 65535
        for _ in range(sent_bytes // 16384):
            while min(self._windows) < 16384 and not self.replies:
                self._read_frame()
            if self.replies:
                return
            self._socket.sendall(frame(self.DATA, 1, bytes(16384)))
            self._windows = [window - 16384 for window in self._windows]

    def _read_frame(self):
        heading, flags, stream = struct.unpack(">IBI", self._reader.read(9))
        kind, payload = heading & 255, self._reader.read(heading >> 8)
        if kind == self.WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == self.SETTINGS and not flags:
            initial = dict(struct.iter_unpack(">HI", payload)).get(4, self._initial)
            self._windows[1] += initial - self._initial
            self._initial = initial
            self._socket.sendall(frame(self.SETTINGS, 0, flags=1))
        elif kind == self.HEADERS:
            self.replies += payload

    def status_message(self):
        self._socket.settimeout(60)
        while b"grpc-status" not in self.replies:
            self._read_frame()
        return self.replies

    def close(self):
        self._reader.close()
        self._socket.close()


def test_a_drain_does_not_reset_a_client_that_is_still_reading(start_server):
    server, settings, ping = start_server("--device=cpu"), 4, 6
    with dial(server) as client, client.makefile("rb") as reader:
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings, 0))
        while heading := reader.read(9):
            size_and_kind, flags, _ = struct.unpack(">IBI", heading)
            kind, payload = size_and_kind & 255, reader.read(size_and_kind >> 8)
            if kind == settings and flags:
                server.process.send_signal(signal.SIGTERM)
            elif kind in (settings, ping):
                client.sendall(frame(kind, 0, payload if kind == ping else b"", flags=1))
        # A client far behind in a reply still sends these. A reset would lose the reply's end.
        for _ in range(3):
            client.sendall(frame(HalfSender.WINDOW_UPDATE, 0, struct.pack(">I", 1)))
            time.sleep(0.02)
    assert server.process.wait(TIMEOUT) == 0


def test_a_half_sent_message_gives_way_to_one_that_is_arriving(start_server):
    server = start_server("--memory_limit=64MiB", "--device=cpu")
    with (
        contextlib.closing(HalfSender(server, 62 * MIB)) as stalled,
        contextlib.closing(HalfSender(server, 15 * MIB)),
    ):
        time.sleep(1)
        with contextlib.closing(HalfSender(server, 8 * MIB)):
            assert re.search(b"this connection has 6[12].* MiB", stalled.status_message())
            assert server.wire.run("x + 1", {"x": ONE})["result"] == 2
            assert server.log().count("RESOURCE_EXHAUSTED") <= 1


def test_a_half_sent_health_check_evicts_no_weights(start_server):
    server = start_server("--memory_limit=32MiB", "--device=cpu")
    for step in range(6):
        server.put_weights(np.full(MIB, step, np.int32))
    check = "/grpc.health.v1.Health/Check"
    with contextlib.closing(HalfSender(server, 56 * MIB, check)) as stranger:
        assert b"--memory_limit" in stranger.status_message()
    assert len(server.names("sha256.")) == 6


def test_a_small_new_program_does_not_wait_for_long_compiles(start_server):
    server = start_server("--device=cpu")
    slow = "y = x + {}\nfor i in range(30000):\n    y = y * y\nreturn y"
    with server.connect() as channel:
        run = pb_grpc.ComputeServiceStub(channel).Run
        long = [run.future(request(slow.format(i), {"x": ONE})) for i in range(16)]
        eventually(lambda: server.info().active_runs >= 12)
        assert server.wire.run("x + 41", {"x": ONE})["result"] == 42
        assert sum(not call.done() for call in long) >= 8
