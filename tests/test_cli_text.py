"""The CLI with text in and out, and saved state. client/cli/text has the parsers' own tests."""

import io
import itertools
import json
import os
import pty
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

TABLE = np.float32([[1, 2.5], [-3, 4000]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_bytes(b'\xef\xbb\xbfa;"b; cm"\r\n1;2.5\r\n-3;4000\r\n;\r\n')
    Path("ids.csv").write_text("1\n2\n")
    np.save("t.npy", TABLE)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "want"),
    [
        (["t.csv"], TABLE),
        (["t.csv", "--dtype=f16"], np.float16(TABLE)),
        (["t.csv:a"], np.int64([1, -3])),
        (["f16:t.csv:2,1"], np.float16(TABLE[:, ::-1])),
        (["f16:t.npy"], np.float16(TABLE)),
        (["ids.csv", "--dtype=f16"], np.int64([1, 2])),
        (["ids.csv", "--header=yes"], np.int64([2])),
        (["u8:ids.csv"], np.uint8([1, 2])),
        (["0.1"], np.float32(0.1)),
        (["0.1", "--dtype=f16"], np.float16(0.1)),
        (["i32:[[3], [5]]"], np.int32([[3], [5]])),
        (["[]"], np.int64([])),
        (["true"], np.True_),
    ],
    ids=str,
)
def test_every_form_of_text(server, arguments, want):
    server.cli("put", "text", *arguments)
    np.testing.assert_array_equal(server.client.get("text"), want, strict=True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["x=t.csv"], "t.csv: skipped the header in row 1: 'a, b; cm'"),
        (["x=ids.csv", "--dtype=f16"], "put f16: before"),
        (["x=f16:1e6"], "overflow"),
        (["x=7"], "write ./7"),
        (["x=bf16:1", "--out=x.npy"], "ml_dtypes"),
    ],
)
def test_a_surprise_gets_a_warning(server, arguments, words):
    Path("7").write_text("8\n")
    assert words in server.cli("run", "x", *arguments).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "x", "x=t.csv", "--header=no"], "t.csv: row 1, column 1: 'a' is not a number"),
        (["run", "x", "x=0,5"], "decimal point"),
        (["run", "x", "x=[3,", "5]"], "in quotes"),
        (["run", "x", "x=[3, null]"], "'[3, null]': row 2: null"),
        (["run", "x", "x=i32:t.npy"], "i32(x)"),
        (["run", "1", "--format=xml"], "--format=xml"),
        (["run", "1", "--format=csv", "--out=y.json"], "--format"),
        (["run", "a = 1; b = 2; return a, b", "--out=y.json"], "holds one tensor"),
        (["run", "a = 1; b = 2; c = 3; return a, b, c", "--store=c", "--format=csv"], "one tensor"),
        (["run", "a = ones([1, 1, 1]); c = 3; return a, c", "--store=c", "--out=y.csv"], "reshape"),
        (["get", "--prefix=c"], "no tensor is named 'c'"),
        (["get", "--prefix=c", "--out=y.npy"], ".safetensors"),
        (["get", "c", "--prefix=c"], "usage"),
    ],
    ids=str,
)
def test_a_failure_names_its_cause_and_changes_nothing(server, arguments, words):
    before = os.listdir()
    result = server.cli(*arguments, check=False)
    assert (result.returncode, result.stdout, os.listdir()) == (1, "", before)
    assert words in result.stderr
    assert "c" not in server.names("c")


@pytest.mark.parametrize(("style", "separator"), [("csv", ","), ("tsv", "\t"), ("json", None)])
def test_other_tools_and_a_pipe_read_every_bit(server, rng, style, separator):
    x = rng.standard_normal((30_000, 7), np.float32)
    server.client.put("text", x)
    printed = server.cli("get", "text", f"--format={style}").stdout
    server.cli("get", "text", f"--out=x.{style}")
    saved = Path(f"x.{style}").read_text()
    if style == "json":
        assert json.loads(printed) == {"text": json.loads(saved)}
        np.testing.assert_array_equal(np.float32(json.loads(saved)), x)
    else:
        assert printed == saved
        np.testing.assert_array_equal(np.loadtxt(io.StringIO(saved), "f4", delimiter=separator), x)
    server.cli("run", "x", "x=-", "--out=back.npy", input=printed)
    np.testing.assert_array_equal(np.load("back.npy"), x, strict=True)


def test_dotted_outputs_go_through_json_files_and_store(server):
    inputs, program = '{"s.w": [0.5], "s.t": 3}', "return s.w, s.t"
    printed = server.cli("run", program, "-", "--format=json", input=inputs).stdout
    assert json.loads(printed) == json.loads(inputs)
    server.cli("run", program, "-", "--store=s.w", "--out=s.npz", input=printed)
    assert (dict(np.load("s.npz")), server.names("s.")) == ({"s.t": 3}, ["s.w"])


def test_an_index_of_shards_is_no_json_tensor(server):
    save_file({"w": TABLE}, "shard.safetensors")
    Path("shards.json").write_text('{"weight_map": {"w": "shard.safetensors"}}')
    assert server.cli("run", "w", "shards.json", "--format=csv").stdout == "1.0,2.5\n-3.0,4000.0\n"


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_only_a_terminal_gets_a_summary(server, rng, scale):
    x = np.float32(rng.integers(1, 9, (2, 30, 20)) * scale)
    server.client.put("text", x)
    with np.printoptions(threshold=x.size):
        assert server.cli("get", "text").stdout == f"text: f32[2, 30, 20]\n{x}\n"
    reader, terminal = pty.openpty()
    try:
        server.cli("get", "text", stdout=terminal)
        shown = b""
        while not shown.endswith(b"]]]\r\n"):
            shown += os.read(reader, 4096)
    finally:
        os.close(reader)
        os.close(terminal)
    assert shown.decode().replace("\r", "") == f"text: f32[2, 30, 20]\n{x}\n"


@pytest.mark.parametrize("path", ["state.npz", "state.safetensors"])
def test_state_comes_back_under_its_own_names(start_server, path):
    names = ["net", "net.net.w", "net..a b/é:", *(f"net.{i}" for i in range(1200))]
    state = {name: np.full(2, i, ml_dtypes.bfloat16) for i, name in enumerate(names)}
    server, aliases = start_server(), {f"t{i}": name for i, name in enumerate(names)}
    server.run("0", {alias: state[name] for alias, name in aliases.items()}, store=aliases)
    server.client.put("network", TABLE)
    server.cli("get", "--prefix=net", f"--out={path}")
    server.cli("rm", "--prefix=net")
    server.cli("put", "net", path)
    assert server.names() == sorted([*names, "network"])
    for restored in (server, start_server(f"--load=net={path}")):
        printed = json.loads(restored.cli("get", "--prefix=net", "--format=json").stdout)
        assert np.array_equal(
            np.array([printed[name] for name in names], ml_dtypes.bfloat16),
            list(state.values()),
        )


def test_a_prefix_is_saved_at_one_moment_while_names_come_and_go(server):
    """Each step adds a name and overwrites rows in place, and then deletes the name before it."""
    client, stop = server.client, threading.Event()
    client.put_many({"log": np.zeros(50_000, np.int64), "log.0": np.int64([0])})

    def keep_writing():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(1)):
            # A new shape makes some of the reads wait for a compile.
            inputs = {"step": np.full(2, step), "new": np.full(1 + step // 8, step)}
            program = "y = scatter(log, i64([0, 49999]), step)"
            client.run(program, inputs, store={"y": "log", "new": f"log.{step}"})
            client.delete(f"log.{step - 1}")

    steps = set()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(keep_writing)
        try:
            while len(steps) < 25 and not writer.done():
                server.cli("get", "--prefix=log", "--out=log.safetensors")
                saved = load_file("log.safetensors")
                step, last = saved.pop("")[[0, -1]]
                assert step == last == saved.pop(str(step))[0]
                assert set(saved) <= {str(step - 1)}
                steps.add(step)
        finally:
            stop.set()
        writer.result()
