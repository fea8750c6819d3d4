"""Retries, restarts, tokens, TLS and proxies, through both clients."""

import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import halfpipe
import pytest
from grpc import StatusCode
from halfpipe import _credentials, _wire
from harness import Certificates, eventually, free_address


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:1", "host:65536", "h:0"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        halfpipe.Client(address)


def test_the_environment_gives_the_defaults(connect, start_server, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("secret\n")
    server = start_server(f"--token_file={tmp_path}/tokens", address=f"unix:{tmp_path}/socket")
    monkeypatch.setenv("HALFPIPE_ADDRESS", server.address)
    monkeypatch.setenv("HALFPIPE_TOKEN", "secret")
    assert connect().run("1")["result"] == 1
    with pytest.raises(halfpipe.Error, match="UNAUTHENTICATED.*sent no token"):
        connect(server.address).run("1")


def test_an_absent_server_is_named(connect):
    address = free_address()
    with pytest.raises(halfpipe.Error, match=f"UNAVAILABLE: {address}") as caught:
        connect(address, retry_for=0.1).delete("x")
    assert "may or may not" not in caught.value.message


def test_a_change_waits_for_a_server_that_restarts(connect, start_server):
    first = start_server()
    client = connect(first.address, follow_restarts=True, retry_for=60)
    client.run("1")
    first.kill()
    time.sleep(0.1)
    restart = threading.Timer(0.3, lambda: start_server(address=first.address))
    restart.start()
    client.run("5", store={"result": "n"})
    restart.join()
    assert client.get("n") == 5


def test_a_restart_is_reported_once(connect, start_server):
    first = start_server()
    client = connect(first.address)
    client.put("w", 1)
    first.kill()
    start_server(address=first.address)
    client.check_health()
    with pytest.raises(halfpipe.RestartError, match="restarted"):
        client.put("other", 2)
    assert client.list() == []
    with pytest.raises(halfpipe.Error, match="(?s)NOT_FOUND.*has restarted"):
        client.get("w")


class Flaky:
    """A mock that fails each method's first calls, and gives its streams the replies it is told."""

    def __init__(self):
        self.failures, self.calls, self.replies, self.ending = 0, 0, [], None
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods = {name: unary(self.run) for name in ("Run", "DeleteTensors")}
        methods |= {"RunStream": stream(self.run_stream), "GetServerInfo": unary(lambda *_: b"")}
        health = {"Check": unary(lambda *_: b"\x08\x01")}
        handlers = [
            grpc.method_handlers_generic_handler("halfpipe.v1.ComputeService", methods),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]
        self.server = grpc.server(ThreadPoolExecutor(2), handlers)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def run(self, _request, context):
        self.calls += 1
        if self.calls <= self.failures:
            context.abort(StatusCode.UNAVAILABLE, "away")
        return b""

    def run_stream(self, requests, context):
        list(requests)
        self.run(None, context)
        yield from (_wire.RunStreamResponse(**reply).SerializeToString() for reply in self.replies)
        if self.ending:
            context.abort(self.ending, "away")


@pytest.fixture
def flaky():
    mock = Flaky()
    yield mock
    mock.server.stop(0)


HEADER = {"header": {"outputs": [{"name": "y", "dtype": "i32", "shape": [2]}]}}


def chunk(offset, data, name="y"):
    return {"chunk": {"name": name, "offset": offset, "data": data}}


@pytest.mark.parametrize(
    "call", [lambda c: c.run("1"), lambda c: c.put("x", 1), lambda c: list(c.stream("1"))]
)
def test_what_is_safe_to_repeat_is_retried(connect, flaky, call):
    flaky.failures = 2
    call(connect(flaky.address))
    assert flaky.calls == 3


@pytest.mark.parametrize(
    "call", [lambda c: c.run("w + 1", store={"result": "w"}), lambda c: c.delete("w")]
)
def test_a_change_is_sent_once(connect, flaky, call):
    flaky.failures = 1
    with pytest.raises(halfpipe.Error, match="may or may not have taken effect"):
        call(connect(flaky.address))
    assert flaky.calls == 1


def test_a_stream_is_not_repeated_after_its_first_chunk(connect, flaky):
    flaky.replies, flaky.ending = [HEADER, chunk(0, b"\1\0\0\0")], StatusCode.UNAVAILABLE
    stream = connect(flaky.address).stream("1")
    assert next(stream).elements == 1
    with pytest.raises(halfpipe.Error, match="UNAVAILABLE"):
        next(stream)
    assert flaky.calls == 1 and stream.stats is None


@pytest.mark.parametrize(
    "chunks",
    [[], [chunk(1, bytes(4))], [chunk(0, bytes(7))], [chunk(0, bytes(12))], [chunk(0, b"", "z")]],
)
def test_a_malformed_stream_gives_no_array(connect, flaky, chunks):
    flaky.replies = [HEADER, *chunks]
    with pytest.raises(halfpipe.Error, match="INTERNAL.*malformed"):
        connect(flaky.address).run("1", progress=lambda _: None)


def test_a_token_file_is_reread_when_its_token_is_refused(connect, start_server, tmp_path):
    tokens, file = tmp_path / "tokens", tmp_path / "token"
    tokens.write_text("new\n")
    file.write_text("old")
    client = connect(start_server(f"--token_file={tokens}").address, token_file=file)
    with pytest.raises(halfpipe.Error, match=f"UNAUTHENTICATED.*first token in {file}"):
        client.run("1")
    file.write_bytes(b"\xef\xbb\xbf# mine\r\n\r\n new \r\nother\r\n")
    assert client.delete("x") == 0
    file.write_text("")
    time.sleep(_credentials._REREAD_SECONDS)
    assert client.run("1")["result"] == 1


def test_bad_credentials_fail_at_once(tmp_path):
    files, address = Certificates(tmp_path), free_address()
    (tmp_path / "blank").write_text("# none\n")
    (tmp_path / "cut").write_bytes(files.ca.read_bytes() * 2 + b"-----BEG")
    mismatched = halfpipe.Tls(cert_file=files.client_cert, key_file=files.server_key)
    for options, cause in [
        ({"token": "a\nb"}, "printable"),
        ({"token": "a", "token_file": files.ca}, "not both"),
        ({"token_file": tmp_path / "blank"}, "holds no token"),
        ({"tls": halfpipe.Tls(ca_file=tmp_path / "blank")}, "no whole certificates"),
        ({"tls": halfpipe.Tls(ca_file=tmp_path / "cut")}, "middle of a PEM block"),
        ({"tls": mismatched}, "not a certificate and its unencrypted key"),
    ]:
        with pytest.raises(ValueError, match=cause):
            halfpipe.Client(address, **options)


def test_tls_files_may_break_and_be_renewed(connect, start_server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_credentials, "_REREAD_SECONDS", 0)
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
    old, new = (Certificates(tmp_path / each, "DNS:halfpipe.test") for each in ("old", "new"))

    def start(files, **options):
        server = start_server(*files.server_flags(mutual=True), wait=False, **options)
        eventually(lambda: "listening" in server.log())
        return server

    first = start(old)
    with pytest.raises(halfpipe.Error, match="UNAVAILABLE"):
        connect(first.address, tls=True, retry_for=0).run("1")
    identity = {"cert_file": old.client_cert, "key_file": old.client_key}
    tls = halfpipe.Tls(ca_file=old.ca, server_name="halfpipe.test", **identity)
    client = connect(first.address, tls=tls, follow_restarts=True)
    assert client.run("1")["result"] == 1

    old.client_key.write_text("")
    first.kill()
    second = start(old, address=first.address)
    assert [client.run("2")["result"] for _ in range(2)] == [2, 2]
    assert caplog.text.count("client.key is empty") == 1

    second.kill()
    shutil.copytree(tmp_path / "new", tmp_path / "old", dirs_exist_ok=True)
    start(new, address=first.address)
    assert client.run("3")["result"] == 3


@pytest.fixture
def proxy(monkeypatch):
    """A socket that the environment names as the proxy, and that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for variable in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield listener


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_loopback_goes_through_no_proxy(connect, server, proxy, host):
    client = connect(server.address.replace("127.0.0.1", host), timeout=10)
    assert client.run("1")["result"] == 1


def test_another_host_goes_through_the_proxy(connect, proxy, monkeypatch):
    # The name is given to the proxy alone, and never to a resolver.
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [])
    with pytest.raises(halfpipe.Error, match="DEADLINE_EXCEEDED"):
        connect("halfpipe.invalid:50051").info(timeout=0.3)
    proxy.settimeout(10)
    with proxy.accept()[0] as connection:
        assert connection.recv(100).startswith(b"CONNECT halfpipe.invalid:50051")
