"""Starts real servers on loopback, and calls them through the Python client and the CLI.

HALFPIPE_BIN names the folder of the programs under test.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import grpc
import halfpipe
import pytest

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("HALFPIPE_BIN", ROOT / "build/release/bin")).resolve()
TIMEOUT = 120
# For a Python subprocess, which does not inherit pytest's import path.
PYTHON_ENVIRONMENT = {
    **os.environ,
    "HALFPIPE_BIN": str(BIN),
    "PYTHONPATH": str(Path(halfpipe.__file__).parents[1]),
}
DTYPES = halfpipe.DTYPES


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def eventually(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


def scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as page:
        lines = page.read().decode().splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


@contextlib.contextmanager
def refused(code, *words):
    """Expects a call to fail with the named status and a message that holds each word."""
    with pytest.raises((halfpipe.Error, grpc.RpcError)) as caught:
        yield caught
    error = caught.value
    if isinstance(error, grpc.RpcError):
        error = halfpipe.Error(error.code(), error.details())
    assert error.code.name == code, error.message
    for word in words:
        assert word in error.message


def environment(address, **variables):
    """For a shell or the CLI: the programs under test, aimed at `address` and nothing else."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HALFPIPE_", "FLAGS_"))}
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return {**inherited, "PATH": path, "HALFPIPE_ADDRESS": address, **variables}


def cli(address, *arguments, check=True, env=None, **options):
    """Runs `halfpipe`. Other options are those of subprocess.run()."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    result = subprocess.run(
        [BIN / "halfpipe", *arguments],
        env=environment(address, **(env or {})),
        text=True,
        timeout=TIMEOUT,
        **{**streams, **options},
    )
    assert result.returncode in ((0,) if check else (0, 1)), result.stderr
    assert "Sanitizer" not in (result.stderr or ""), result.stderr
    return result


class Server:
    """A running server. `credentials` are those of `channel`, and `token` goes with each call.

    `client` retries nothing, but picks the RPC and streams a reply that is too large. A test of one
    RPC or of its limits uses `wire`, or the bare `stub`.

    With wait=False it need not be ready, or start at all. `launcher` goes before its command.
    """

    def __init__(self, *flags, address=None, credentials=None, token=None, wait=True, launcher=()):
        self.address = address or free_address()
        self._token = token
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*launcher, BIN / "halfpipe-server", f"--listen={self.address}", *flags],
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        options = [
            ("grpc.initial_reconnect_backoff_ms", 20),
            ("grpc.max_reconnect_backoff_ms", 200),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if credentials:
            self.channel = grpc.secure_channel(self.address, credentials, options)
        else:
            self.channel = grpc.insecure_channel(self.address, options)
        try:
            if wait:
                eventually(lambda: self.process.poll() is not None or self.serving())
                assert self.process.returncode is None, self.log()
        except BaseException:
            self.kill()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Expects a clean exit, unless the test has itself waited for the server to end."""
        self.channel.close()
        if "client" in vars(self):
            self.client.close()
        if self.process.returncode is not None:
            return
        self.process.send_signal(signal.SIGTERM)
        try:
            assert self.process.wait(TIMEOUT) == 0, self.log()
        finally:
            self.kill()

    def is_sanitized(self):
        return "libasan" in Path(f"/proc/{self.process.pid}/maps").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def serving(self):
        check = self.channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            return check(b"", timeout=5) == b"\x08\x01"
        except grpc.RpcError:
            return False

    def connect(self):
        """A plain-text channel with a connection of its own, which hides no failure by a retry."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        return grpc.insecure_channel(self.address, options)

    def cli(self, *arguments, **options):
        return cli(self.address, *arguments, **options)

    @functools.cached_property
    def client(self):
        return halfpipe.Client(self.address, token=self._token, timeout=TIMEOUT, retry_for=0)

    @functools.cached_property
    def wire(self):
        from wire import Wire  # Importing it runs protoc.

        return Wire(self.channel, self._token)

    stub = property(lambda self: self.wire.stub)
    run = property(lambda self: self.client.run)
    put = property(lambda self: self.client.put)
    get = property(lambda self: self.client.get)
    info = property(lambda self: self.client.info)

    def names(self, prefix=""):
        return [info.name for info in self.client.list(prefix)]

    def put_weights(self, array):
        """Caches an array under its content name, and returns that."""
        weights = halfpipe.Weights(array)
        self.put(weights.name, array, ttl=weights.ttl)
        return weights.name

    def used_bytes(self):
        return self.info().devices[0].memory_used_bytes


class Certificates:
    """A new authority in `folder`, with certificates for a server on loopback and a client."""

    def __init__(self, folder, server_names="DNS:localhost,IP:127.0.0.1"):
        self._folder = Path(folder)
        self.ca, self._ca_key = self._make("ca")
        self.server_cert, self.server_key = self._issue("server", f"subjectAltName={server_names}")
        self.client_cert, self.client_key = self._issue("client", "extendedKeyUsage=clientAuth")

    def server_flags(self, mutual=False):
        flags = [f"--tls_cert={self.server_cert}", f"--tls_key={self.server_key}"]
        return flags + ([f"--tls_client_ca={self.ca}"] if mutual else [])

    def credentials(self, mutual=False):
        files = [self.ca, self.client_key, self.client_cert] if mutual else [self.ca]
        return grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))

    def _issue(self, name, extension):
        signer = ["-CA", self.ca, "-CAkey", self._ca_key]
        return self._make(
            name, *signer, "-addext", "basicConstraints=CA:FALSE", "-addext", extension
        )

    def _make(self, name, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        subprocess.run(
            [*command.split(), "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *options],
            check=True,
            capture_output=True,
        )
        return cert, key
