"""TLS, mutual TLS and bearer tokens, and their files changing under a running server."""

import shutil
import subprocess

import grpc
import pytest
from harness import BIN, TIMEOUT, Certificates, eventually, refused
from wire import pb, pb_grpc, request

METHODS = [
    *(
        f"halfpipe.v1.ComputeService/{m.name}"
        for m in pb.DESCRIPTOR.services_by_name["ComputeService"].methods
    ),
    "inference.GRPCInferenceService/ModelInfer",
    "inference.GRPCInferenceService/ModelStreamInfer",
    "inference.GRPCInferenceService/ModelReady",
    "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


def answers(server, credentials=None, token=None):
    """Whether a new connection gets a program run."""
    options = [("grpc.use_local_subchannel_pool", 1)]
    if credentials:
        channel = grpc.secure_channel(server.address, credentials, options)
    else:
        channel = grpc.insecure_channel(server.address, options)
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with channel:
        run = pb_grpc.ComputeServiceStub(channel).Run
        code = run.future(request("f32(1)"), metadata=metadata, timeout=TIMEOUT).code()
    assert code.name in ("OK", "UNAVAILABLE", "UNAUTHENTICATED")
    return code == grpc.StatusCode.OK


def test_only_health_checks_need_no_token(start_server, tmp_path):
    (tmp_path / "tokens").write_text("\ufeff open-sesame \r\n")
    server = start_server(f"--token_file={tmp_path}/tokens", "--log_level=debug")
    for method in METHODS:
        for header in ("open-sesame", "Bearer open-sesam", "Bearer open-sesame2", "Bearer "):
            with refused("UNAUTHENTICATED"):
                server.channel.unary_unary(f"/{method}")(b"", metadata=[("authorization", header)])
    assert server.serving()
    assert server.channel.unary_unary("/inference.GRPCInferenceService/ServerReady")(b"")
    assert answers(server, token="open-sesame")
    server.stop()
    assert "UNAUTHENTICATED" in server.log() and "sesam" not in server.log()


def test_tokens_follow_their_file(start_server, tmp_path):
    path = tmp_path / "tokens"
    path.write_text("old\n")
    server = start_server(f"--token_file={path}")
    (tmp_path / "next").write_text("new\n")
    (tmp_path / "next").replace(path)
    eventually(lambda: answers(server, token="new"))
    assert not answers(server, token="old")

    path.unlink()
    eventually(lambda: "cannot read" in server.log())
    assert answers(server, token="new") and not answers(server)
    path.write_text("")
    eventually(lambda: not answers(server, token="new"))
    assert not answers(server)


def test_a_comment_is_no_token(start_server, tmp_path):
    (tmp_path / "tokens").write_text("\ufeff#first\n  # retired\ncurrent#1\n")
    server = start_server(f"--token_file={tmp_path}/tokens")
    assert answers(server, token="current#1")
    for line in ("#first", "first", "# retired", "retired", "current"):
        assert not answers(server, token=line)


def in_an_empty_network():
    launcher = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine gives no network namespace")
    return launcher


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "[::ffff:192.0.2.1]"])
def test_no_anonymous_access_beyond_loopback(host):
    command = [*in_an_empty_network(), BIN / "halfpipe-server", f"--listen={host}:50051"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    for flag in ("--token_file", "--tls_client_ca", "--allow_anonymous"):
        assert flag in result.stderr


@pytest.mark.parametrize("guard", ["tokens", "mutual TLS", "none"])
def test_what_lets_a_server_go_beyond_loopback(start_server, certificates, tmp_path, guard):
    (tmp_path / "tokens").write_text("secret\n")
    flags = {
        "tokens": [f"--token_file={tmp_path}/tokens"],
        "mutual TLS": certificates.server_flags(mutual=True),
        "none": ["--allow_anonymous"],
    }[guard]
    server = start_server(*flags, "--listen=0.0.0.0:0", launcher=in_an_empty_network(), wait=False)
    eventually(lambda: "listening on 0.0.0.0:" in server.log() or server.process.poll())
    assert server.process.poll() is None
    assert ("anyone who can reach" in server.log()) == (guard == "none")


@pytest.mark.parametrize("level", ["info", "debug"])
def test_only_debug_lines_quote_a_callers_program(start_server, level):
    server = start_server(f"--log_level={level}")
    programs = ["gleu(f32([31337.5]))", "x31337", "f32([1])[arange(1) + 31337]", "31337 +"]
    for program in programs:
        with pytest.raises(grpc.RpcError, match="31337"):
            server.wire.run(program)
    server.stop()
    lines = [
        line
        for line in server.log().splitlines()
        if "31337" in line.partition("status=")[2] + line.partition("message=")[2]
    ]
    assert [line.split()[1] for line in lines] == ["debug"] * (4 if level == "debug" else 0)
    assert "status=INVALID_ARGUMENT position=1:1\n" in server.log()


@pytest.mark.parametrize("name", ["server_cert", "server_key", "ca"])
@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_broken_tls_file_leaves_the_last_good_one(start_server, tmp_path, name, kept_bytes):
    served = Certificates(tmp_path)
    trusted, path = served.credentials(mutual=True), getattr(served, name)
    server = start_server(*served.server_flags(mutual=True), credentials=trusted)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    eventually(lambda: f"warning {path}" in server.log())
    assert answers(server, trusted)


def test_tls_refuses_plain_text(start_server, certificates):
    server = start_server(*certificates.server_flags(), credentials=certificates.credentials())
    assert answers(server, certificates.credentials())
    assert not answers(server)


def test_mutual_tls_needs_a_certificate_of_its_authority(start_server, certificates, tmp_path):
    trusted, other = certificates.credentials(mutual=True), Certificates(tmp_path)
    server = start_server(*certificates.server_flags(mutual=True), credentials=trusted)
    assert answers(server, trusted)
    assert not answers(server, certificates.credentials())
    files = (certificates.ca, other.client_key, other.client_cert)
    assert not answers(server, grpc.ssl_channel_credentials(*(f.read_bytes() for f in files)))


def test_certificates_follow_their_files(start_server, certificates, tmp_path):
    served = Certificates(tmp_path)
    old = served.credentials(mutual=True)
    server = start_server(*served.server_flags(mutual=True), credentials=old)

    # Halfway through, the certificate and the key do not match.
    shutil.copy(certificates.server_cert, served.server_cert)
    eventually(lambda: "is not the key" in server.log())
    assert answers(server, old)
    shutil.copy(certificates.server_key, served.server_key)
    shutil.copy(certificates.ca, served.ca)
    eventually(lambda: answers(server, certificates.credentials(mutual=True)))
    assert not answers(server, old)
    assert server.wire.run("f32(1)")["result"] == 1  # on the connection from before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tls_cert={c.server_cert}", "--tls_key"),
        ("--tls_client_ca={c.ca}", "--tls_cert"),
        ("--tls_cert={empty} --tls_key={c.server_key}", "empty is empty"),
        ("--tls_cert={c.server_cert} --tls_key={c.client_key}", "is not the key"),
        (
            "--tls_cert={c.server_cert} --tls_key={c.server_key} --tls_client_ca={empty}",
            "empty is empty",
        ),
        ("--token_file={empty}", "no token"),
        ("--token_file={empty}.absent", "No such file"),
    ],
)
def test_unusable_credentials_stop_start_up(start_server, certificates, tmp_path, flags, words):
    (tmp_path / "empty").touch()
    server = start_server(
        *flags.format(c=certificates, empty=tmp_path / "empty").split(), wait=False
    )
    assert server.process.wait(TIMEOUT) == 1
    assert words in server.log()
