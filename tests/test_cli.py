"""The CLI against a real server."""

import os
import pty
import re
import socket
from pathlib import Path

import numpy as np
import pytest
from harness import DTYPES, Certificates, cli, eventually, free_address
from safetensors.numpy import load_file, save_file

X = np.array([[1, 2, 3], [4, 5, 6]], np.float16)
W = np.array([[1, 0, -1], [0.5, 0.5, 0.5]], np.float16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    save_file({"x": X, "w": W}, "both.safetensors")
    return tmp_path


def fails(result, *words):
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    for word in words:
        assert word in result.stderr


def test_run_prints_each_output_with_its_type(server):
    result = server.cli("run", "a = x * 2; b = x > 2; return a, b", "x=x.npy")
    assert result.stdout == f"a: f16[2, 3]\n{X * 2}\nb: bool[2, 3]\n{X > 2}\n"
    assert result.stderr == ""


@pytest.mark.parametrize(
    "inputs",
    [["both.safetensors"], ["x=x.npy", "w=both.safetensors:w"], ["x=x.npy", "w=@a name/with:all"]],
)
def test_every_form_of_input(server, inputs):
    server.put("a name/with:all", W)
    server.cli("run", "x @ w.T", *inputs, "--out=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), X @ W.T, strict=True)


def test_a_program_from_a_file_or_stdin(server, folder):
    (folder / "p.hp").write_bytes("\ufeff# é\r\ny = x + 1\r\n".encode())
    expected = f"y: f16[2, 3]\n{X + 1}\n"
    assert server.cli("run", "--file=p.hp", "x=x.npy").stdout == expected
    assert server.cli("run", "--file=-", "x=x.npy", input="y = x + 1").stdout == expected
    fails(server.cli("run", "p.hp", "x=x.npy", check=False), "--file=p.hp")


def test_a_program_that_starts_with_a_dash(server):
    assert server.cli("run", "--", "-x", "x=x.npy").stdout == f"result: f16[2, 3]\n{-X}\n"


def test_a_named_program(start_server, folder):
    (folder / "double.hp").write_text("x: f16[B, 3]\ny = x * 2\n")
    server = start_server(f"--programs={folder}")
    assert server.cli("run", "--name=double", "x=x.npy").stdout == f"y: f16[2, 3]\n{X * 2}\n"
    assert "y: f16[7, 3]" in server.cli("explain", "--name=double", "x=f16[7, 3]").stdout
    fails(server.cli("run", "--name=triple", "x=x.npy", check=False), "NOT_FOUND", "triple")


def test_several_outputs_go_to_a_checkpoint(server):
    result = server.cli(
        "run", "a = x + 1; b = i32(x); return a, b", "x=x.npy", "--out=y.safetensors"
    )
    assert result.stdout == ""
    saved = load_file("y.safetensors")
    assert sorted(saved) == ["a", "b"]
    np.testing.assert_array_equal(saved["a"], X + 1, strict=True)
    np.testing.assert_array_equal(saved["b"], X.astype(np.int32), strict=True)


def test_dtype_rounds_floats_once_and_warns_of_overflow(server):
    np.save("wide.npy", np.array([1 + 2.0**-11 + 2.0**-40, 1e6]))
    result = server.cli("run", "x", "x=wide.npy", "--dtype=f16", "--out=y.npy")
    assert "warning" in result.stderr
    np.testing.assert_array_equal(np.load("y.npy"), np.float16([1 + 2.0**-10, np.inf]), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_put_and_get_keep_every_bit(server, rng, dtype):
    size = np.dtype(DTYPES[dtype]).itemsize
    array = rng.integers(0, 2 if dtype == "bool" else 256, (3001, 96 * 8), np.uint8)
    array = array.view(DTYPES[dtype])
    np.save("in.npy", array)
    server.cli("put", "bits", "in.npy")
    assert server.cli("ls", "bits").stdout == f"bits: {dtype}[3001, {96 * 8 // size}]  2.2 MiB\n"
    server.cli("get", "bits", "--out=out.npy")
    saved = np.load("out.npy")
    assert (saved.shape, saved.tobytes()) == (array.shape, array.tobytes())


def test_a_checkpoint_goes_under_a_prefix_and_rm_says_what_it_missed(server):
    server.cli("put", "model", "both.safetensors")
    assert server.names("model.") == ["model.w", "model.x"]
    server.cli("get", "model.w", "model.x", "--out=back.safetensors")
    np.testing.assert_array_equal(load_file("back.safetensors")["model.w"], W, strict=True)
    server.cli("rm", "model.w", "model.w")
    fails(server.cli("rm", "model.w", "model.x", check=False), "deleted 1 of 2")
    assert server.names("model.") == []


def test_ls_shows_sizes_and_times_to_live_and_rm_takes_a_prefix(server):
    server.put("old.café", np.zeros(512, np.float32))
    server.put("old", W, ttl=5400)
    server.put("older", W)
    listing = server.cli("ls", "old")
    assert re.sub(r"1h\d\dm(\d+s)?", "1h..", listing.stdout).splitlines() == [
        "old: f16[2, 3]         12 B  expires in 1h..",
        "old.café: f32[512]  2.0 KiB",
        "older: f16[2, 3]       12 B",
    ]
    assert listing.stderr == "total: 3 tensors, 2.0 KiB\n"
    fails(server.cli("rm", "--prefix=old.", check=False), "NOT_FOUND", "leave out the dot")
    assert server.cli("rm", "--prefix=old").stderr == "deleted 2\n"
    assert server.names("old") == ["older"]


def test_a_checkpoint_is_stored_whole_or_not_at_all(start_server, folder):
    server = start_server(f"--load=model.x={folder / 'x.npy'}")
    fails(server.cli("put", "model", "both.safetensors", check=False), "FAILED_PRECONDITION")
    assert server.names() == ["model.x"]


def test_store_keeps_outputs_and_inputs_for_their_ttl(server):
    result = server.cli("run", "kept = x * 2", "both.safetensors", "--store=kept,w=kept.w")
    assert result.stdout == ""
    np.testing.assert_array_equal(server.get("kept"), X * 2)
    np.testing.assert_array_equal(server.get("kept.w"), W)
    server.cli("put", "kept", "x.npy", "--ttl=50ms")
    eventually(lambda: server.names("kept") == ["kept.w"])


def test_explain_takes_types_and_files(server):
    lines = server.cli("explain", "y = gelu(x @ w.T)", "x=f16[1000, 3]", "w=x.npy").stdout.split(
        "\n"
    )
    assert lines[0] == "y: f16[1000, 2]"
    assert [line.split(":")[0] for line in lines[1:]] == ["kernel 1", "flops", "peak memory", ""]


def test_info_stats_and_health(server):
    assert f"instance: {server.info().instance_id}\n" in server.cli("info").stdout
    assert "device cpu, kernels 1" in server.cli("run", "x + x", "x=x.npy", "--stats").stderr
    assert server.cli("health").stdout == "SERVING\n"
    assert server.cli("health", "liveness").stdout == "SERVING\n"
    fails(server.cli("health", "other", check=False), "NOT_FOUND")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "y = gelo(x)", "x=x.npy"], ["INVALID_ARGUMENT", "1:5", "gelu", "^"]),
        (["run", "nowhere"], ["NOT_FOUND", "nowhere"]),
        (["run", b"x + \xff"], ["UTF-8"]),
        (["run", "x", "+", "1"], ["quotes"]),
        (["run", "x", "x.npy"], ["NAME=x.npy"]),
        (["run", "x", "x=missing.npy"], ["missing.npy"]),
        (["run", "x", "x=cut.npy"], ["cut.npy"]),
        (["run", "x", "x="], ["NAME=FILE"]),
        (["run", "x", "x=x.npy", "x=x.npy"], ["twice"]),
        (["run", "x", "x=both.safetensors"], ["2 tensors", ":NAME"]),
        (["run", "x", "x=both.safetensors:z"], ["'z'"]),
        (["run", "x", "x=f16[2]"], ["no elements"]),
        (["run", "x", "x=x.npy", "--dtype=i32"], ["--dtype"]),
        (["run", "1", "--device=cuda:63"], ["FAILED_PRECONDITION", "cuda:63"]),
        (["run", "1", "--ttl=1s"], ["--store"]),
        (["run", "1", "--store=result=bad.a", "--store=result=bad.b"], ["twice"]),
        (["run", "1", "--store=result=bad.a", "--ttl=0"], ["ttl"]),
        (["run", "1", "--store=result=bad.a", "--out=old.npy"], ["stored"]),
        (["run", "a = 1; b = 2; return a, b", "--out=old.npy"], [".safetensors"]),
        (
            ["run", "a = 1; b = 2; return a, b", "w=x.npy", "--store=w=bad.w", "--out=old.npy"],
            ["2"],
        ),
        (["run", "x", "x=x.npy", "--store=x=bad.x", "--out=no/folder.npy"], ["no/folder.npy"]),
        (["run", "x[i64([9])]", "x=x.npy", "--out=old.npy"], ["OUT_OF_RANGE"]),
        (["run", "1", "--out=y.txt"], ["y.txt"]),
        (["run", "--file=missing.hp"], ["missing.hp"]),
        (["run"], ["program"]),
        (["explain", "x", "x=f16[two]"], ["f16[two]"]),
        (["get", "nowhere", "--out=old.npy"], ["NOT_FOUND", "nowhere"]),
        (["put", "bad.x"], ["usage", "NAME FILE"]),
        (["put", "bad.x", "cut.npy"], ["cut.npy"]),
        (["ls", "--out=old.npy"], ["ls takes no --out"]),
        (["rm", "--prefix="], ["usage", "--prefix"]),
        (["rm", "w", "--prefix=w"], ["usage", "--prefix"]),
        (["list"], ["list", "--help"]),
        ([], ["Usage"]),
    ],
    ids=lambda value: repr(value),
)
def test_a_failure_names_its_cause_and_changes_nothing(server, folder, arguments, words):
    (folder / "cut.npy").write_bytes((folder / "x.npy").read_bytes()[:-1])
    (folder / "old.npy").write_bytes(b"old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    fails(server.cli(*arguments, check=False), *words)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert server.names("bad.") == []


@pytest.mark.parametrize("unread", ["a", "z"])
def test_out_is_checked_first_when_a_stored_input_hides_a_resident_one(server, folder, unread):
    server.run("ones([7])", store={"result": "hidden"})
    result = server.cli(
        "run",
        "p = x + hidden; q = 2; return p, q",
        *(f"{name}=x.npy" for name in ("x", "hidden", unread)),
        f"--store=hidden=bad.hidden,{unread}=bad.unread",
        "--out=one.npy",
        check=False,
    )
    fails(result, ".safetensors")
    assert server.names("bad.") == []


def test_a_full_stdout_is_a_failure(server):
    with open("/dev/full", "w") as full:
        result = server.cli("run", "1", stdout=full, check=False)
    assert (result.returncode, "stdout" in result.stderr) == (1, True)


def test_timeout_stops_the_work(server):
    program = "sum(sin(f32(arange(2 ** 39))))"
    fails(server.cli("run", program, "--timeout=300ms", check=False), "DEADLINE_EXCEEDED")
    eventually(lambda: server.info().active_runs == 0)


def test_progress_shows_only_on_a_terminal(server):
    np.save("big.npy", np.zeros(20 << 20, np.float16))
    assert server.cli("put", "big", "big.npy").stderr == ""
    reader, terminal = pty.openpty()
    try:
        server.cli("get", "big", "--out=big.npy", stderr=terminal)
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(reader, 4096)
    finally:
        os.close(reader)
        os.close(terminal)
    assert b"of 40.0 MiB" in shown
    assert shown.endswith(b"\r\x1b[Kend")


def test_help_and_version_need_no_server():
    address = free_address()
    assert "--tls_server_name" in cli(address, "run", "--help").stdout
    assert cli(address, "--version").stdout.startswith("halfpipe 0.")
    for command in ("info", "health"):
        fails(cli(address, command, check=False), "UNAVAILABLE", address)


def test_a_unix_socket(start_server, folder):
    server = start_server(address=f"unix:{folder}/s")
    assert server.cli("run", "1 + 1").stdout == "result: i64[]\n2\n"


def test_tokens(start_server, folder):
    (folder / "tokens").write_text("\n  s3cret\r\nother\n")
    server = start_server(f"--token_file={folder / 'tokens'}")
    server.cli("ls", "--token_file=tokens")
    server.cli("ls", env={"HALFPIPE_TOKEN": "other"})
    server.cli("health")
    for token, cause in (("", "UNAUTHENTICATED"), ("wr0ng", "UNAUTHENTICATED"), ("a\nb", "ASCII")):
        result = server.cli("ls", env={"HALFPIPE_TOKEN": token}, check=False)
        fails(result, cause)
        assert "wr0ng" not in result.stderr
    fails(server.cli("ls", check=False), "--token_file=PATH", "$HALFPIPE_TOKEN")


def test_comments_in_a_token_file_are_no_tokens(start_server, folder):
    (folder / "tokens").write_text("current\n")
    server = start_server(f"--token_file={folder / 'tokens'}")
    (folder / "mine").write_bytes("\ufeff# für staging\r\n\r\n  #old\r\ncurrent\r\n".encode())
    server.cli("ls", "--token_file=mine")
    (folder / "mine").write_text("#current\n")
    fails(server.cli("ls", "--token_file=mine", check=False), "mine holds no token")


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_local_addresses_bypass_a_proxy(server, start_server, folder, variable):
    port = server.address.split(":")[1]
    hosts = ["127.0.0.1", "localhost", "LocalHost", "[::ffff:127.0.0.1]"]
    unix = start_server(address=f"unix:{folder}/s")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {variable: url, "no_proxy": "", "no_grpc_proxy": ""}
        for address in [unix.address, *(f"{host}:{port}" for host in hosts)]:
            cli(address, "ls", env=env)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_tls_checks_the_authority_and_the_name(start_server, certificates, folder):
    server = start_server(*certificates.server_flags(), credentials=certificates.credentials())
    trusted = f"--tls_ca={certificates.ca}"
    for command in ("info", "health"):
        server.cli(command, trusted)
        server.cli(command, trusted, "--tls_server_name=localhost")
    server.cli("health", "--tryfromenv=tls_ca", env={"FLAGS_tls_ca": str(certificates.ca)})
    stranger = f"--tls_ca={Certificates(folder).ca}"
    for flags in ([], ["--tls"], [stranger], [trusted, "--tls_server_name=other.test"]):
        fails(server.cli("health", *flags, check=False), "UNAVAILABLE")
    fails(server.cli("info", "--tls_ca=x.npy", check=False), "x.npy", "PEM")


def test_mutual_tls(start_server, certificates):
    server = start_server(
        *certificates.server_flags(mutual=True), credentials=certificates.credentials(mutual=True)
    )
    trusted, cert = f"--tls_ca={certificates.ca}", f"--tls_cert={certificates.client_cert}"
    server.cli("health", trusted, cert, f"--tls_key={certificates.client_key}")
    fails(server.cli("health", trusted, check=False), "UNAVAILABLE")
    fails(server.cli("health", trusted, cert, check=False), "key")
    Path("empty.key").touch()
    fails(server.cli("health", trusted, cert, "--tls_key=empty.key", check=False), "empty.key")
