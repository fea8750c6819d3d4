"""The files that the CLI reads and writes, as NumPy and safetensors really save them."""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, TIMEOUT, environment
from safetensors.numpy import load_file, save_file

PAIR = np.array([1, 2], np.float16)
SAVERS = {
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "compressed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "m.safetensors": lambda path, arrays: save_file(arrays, path),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=SAVERS)
def save(request):
    """Saves arrays as a checkpoint of each format, and returns its path."""

    def write(arrays, folder="."):
        path = f"{folder}/{request.param}"
        SAVERS[request.param](path, arrays)
        return path

    return write


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def error_of(server, *arguments, **options):
    result = server.cli(*arguments, check=False, **options)
    assert result.returncode == 1
    return result.stderr


def test_a_checkpoint_goes_in_and_comes_out_as_npz(server, rng, save):
    arrays = {
        "w": rng.standard_normal((700, 500), np.float32),
        "layer.0/é": np.array([True, False]),
        "none": np.zeros((0, 3), np.int32),
        "step": np.array(2**62 + 1),
    }
    server.cli("put", "net", save(arrays))
    server.cli("get", *(f"net.{name}" for name in arrays), "--out=back.npz")
    assert_same(np.load("back.npz"), {f"net.{name}": array for name, array in arrays.items()})


def test_an_npz_keeps_any_layout_and_warns_of_what_is_no_tensor(server, rng):
    matrix = rng.standard_normal((300, 200), np.float32)
    np.savez_compressed("m.npz", matrix.T, big=matrix.astype(">f4"), labels=["a"], config={"a": 1})
    result = server.cli("run", "return arr_0, big", "m.npz", "--out=y.safetensors")
    assert_same(load_file("y.safetensors"), {"arr_0": matrix.T, "big": matrix})
    assert "'labels': skipped" in result.stderr
    assert "'config': skipped" in result.stderr


def test_unsigned_integers_become_i64_or_an_error(server, save):
    arrays = {"a": np.uint32([2**32 - 1]), "b": np.uint64([2**63 - 1])}
    server.cli("run", "return a, b", save(arrays), "--out=y.npz")
    assert_same(np.load("y.npz"), {name: x.astype(np.int64) for name, x in arrays.items()})
    error = error_of(server, "put", "wide", save({"a": PAIR, "seed": np.uint64([1, 2**63])}))
    assert f"'seed': the u64 value {2**63}" in error
    assert server.names("wide") == []


def test_a_checkpoint_with_no_tensor_is_an_error(server, save):
    path = save({})
    assert f"{path}: the checkpoint holds no tensor" in error_of(server, "put", "empty", path)


def test_a_folders_one_checkpoint_is_taken_among_hidden_files(server, start_server, folder, save):
    (folder / "model").mkdir()
    name = Path(save({"w": PAIR}, "model")).name
    (folder / "model" / f"._{name}").write_bytes(b"\0\5\x16\7")
    (folder / "model" / f".#{name}").symlink_to("user@host.1234")
    assert server.cli("run", "w", "model").stdout.endswith(f"\n{PAIR}\n")
    loaded = start_server(f"--load=m={folder / 'model'}")
    np.testing.assert_array_equal(loaded.get("m.w"), PAIR, strict=True)


def test_dotted_names_are_inputs(server, save):
    path = save({"fc.weight": PAIR, "layers.0.bias": PAIR * 2})
    server.cli("run", "fc.weight + layers.0.bias", path, "--out=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), PAIR * 3, strict=True)


@pytest.mark.parametrize(
    "inputs",
    [
        "<(cat $0)",
        "- <$0",
        "- < <(cat $0)",
        "a=-:a b=-:b < <(cat $0)",
        "a=/dev/stdin:a b=<(cat b.npy) < <(cat $0)",
        "a=$0:a b=- < <(cat b.npy)",
    ],
)
def test_a_pipe_is_an_input(server, rng, save, inputs):
    a, b = rng.integers(0, 1 << 20, (2, 100_000), np.int32)
    np.save("b.npy", b)
    command = ["bash", "-c", f"halfpipe run 'a - b' --out=y.npy {inputs}", save({"a": a, "b": b})]
    subprocess.run(command, env=environment(server.address), check=True, timeout=TIMEOUT)
    np.testing.assert_array_equal(np.load("y.npy"), a - b, strict=True)


def test_an_empty_pipe_is_an_error(server):
    assert "/dev/stdin: the file is empty" in error_of(server, "put", "x", "-", input="")


def test_extensions_in_capitals(server):
    server.cli("run", "x = f16([1, 2])", "--out=X.NPY")
    server.cli("run", "y = x * 2", "x=X.NPY", "--out=Y.Npz")
    server.cli("run", "z = y * 2", "Y.Npz", "--out=Z.SAFETENSORS")
    np.testing.assert_array_equal(np.load("X.NPY"), PAIR, strict=True)
    assert_same(np.load("Y.Npz"), {"y": PAIR * 2})
    assert_same(load_file("Z.SAFETENSORS"), {"z": PAIR * 4})
    assert server.cli("run", "z", "Z.SAFETENSORS").stdout.endswith(f"\n{PAIR * 4}\n")


def test_tensors_that_were_stored_together_are_saved_together(server):
    def store(step):
        inputs = {"a": np.array(step), "b": np.array(step)}
        server.run("0", inputs, store={"a": "pair.a", "b": "pair.b"})

    def keep_storing():
        for step in range(1, 10**9):
            store(step)
            if stop.is_set():
                return

    store(0)
    stop, writer = threading.Event(), threading.Thread(target=keep_storing)
    writer.start()
    try:
        for _ in range(10):
            server.cli("get", "pair.a", "pair.b", "--out=pair.safetensors")
            saved = load_file("pair.safetensors")
            assert saved["pair.a"] == saved["pair.b"]
    finally:
        stop.set()
        writer.join()


def is_writing(process, folder):
    """Whether it has a file open in `folder`, named or not, that has some bytes."""
    with contextlib.suppress(OSError):
        descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(fd.readlink().parent == folder and fd.stat().st_size for fd in descriptors)
    return False


@pytest.mark.parametrize(
    ("number", "name"),
    [(signal.SIGINT, "y.npy"), (signal.SIGTERM, "y.npz"), (signal.SIGHUP, "y.safetensors")],
)
def test_an_interrupted_output_leaves_one_whole_file(server, folder, number, name):
    size = 64 << 20
    # The signal may be ignored here, as under nohup, and a child would inherit that.
    command = ["env", "--default-signal", BIN / "halfpipe", "run", f"f32(ones([{size // 4}]))"]
    command.append(f"--out={name}")
    # The signal may come too late, which must then leave the whole new file.
    for _ in range(20):
        (folder / name).write_bytes(b"old")
        with subprocess.Popen(command, env=environment(server.address)) as process:
            while process.poll() is None and not is_writing(process, folder.resolve()):
                pass
            process.send_signal(number)
        assert os.listdir(folder) == [name]
        if (folder / name).stat().st_size < size:
            break
    assert process.returncode == -number
    assert (folder / name).read_bytes() == b"old"
