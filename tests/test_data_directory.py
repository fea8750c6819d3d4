"""--data_dir, --backup and --restore on real servers. durable_test has the disk's faults."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import numpy as np
from harness import BIN, DTYPES, PYTHON_ENVIRONMENT, ROOT, TIMEOUT, Server, free_address, refused

FORMAT_1 = ROOT / "tests/data/format-1"


def command(*flags):
    line = [BIN / "halfpipe-server", "--listen=127.0.0.1:0", *flags]
    return subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT)


def failure(*flags):
    result = command(*flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


def tensors(server):
    return server.client.get_many(server.names())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_format_version_1_still_opens(tmp_path):
    """Never remake that directory: users have ones like it. A later format gets another.

    A server wrote it, and was killed after a restart. So it has a log, a file, inline and scattered
    pieces, and versions that share them.
    """
    table = np.arange(1100 * 64, dtype=np.int32).reshape(1100, 64) % 251
    table[[1099, 3]] = [[-1], [-2]]
    want = {
        "table": table,
        "table.longer": np.concatenate([table, np.full((2, 64), 7, np.int32)]),
        "../é/ 1": np.array(1.5, np.float32),
        "empty": np.zeros((0, 3), np.float16),
        **{f"types.{name}": np.arange(6).reshape(2, 3).astype(DTYPES[name]) for name in DTYPES},
    }
    shutil.copytree(FORMAT_1, tmp_path / "copied")
    before = files(FORMAT_1)
    assert command(f"--data_dir={tmp_path}/restored", f"--restore={FORMAT_1}").returncode == 0
    assert files(FORMAT_1) == before
    for folder in ("copied", "restored"):
        with Server(f"--data_dir={tmp_path}/{folder}") as server:
            got = tensors(server)
            assert got.keys() == want.keys()
            for name, array in want.items():
                np.testing.assert_array_equal(got[name], array, strict=True)
            server.run("concat([table.longer, table[:1]])", store={"result": "table"})


def test_info_the_log_and_metrics_say_whether_it_is_durable(start_server, tmp_path):
    plain = start_server("--data_dir=")
    assert "no --data_dir" in plain.log() and "durable: no" in plain.cli("info").stdout
    address = free_address()
    server = start_server(f"--data_dir={tmp_path}", f"--metrics_listen={address}")
    assert "durable: yes" in server.cli("info").stdout
    server.put("t", np.zeros(1 << 20, np.uint8))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = direct.open(f"http://{address}/metrics").read().decode().splitlines()
    metrics = dict(line.rsplit(" ", 1) for line in lines if line.startswith("halfpipe_data"))
    assert float(metrics["halfpipe_data_directory_bytes"]) == sum(
        map(len, files(tmp_path).values())
    )
    assert float(metrics["halfpipe_data_sync_seconds_count"]) == 2


def test_a_refused_start_names_its_cause_and_changes_no_file(tmp_path):
    data, flag = tmp_path / "data", f"--data_dir={tmp_path}/data"
    np.save(tmp_path / "w.npy", np.ones(1))
    with Server(flag) as server:
        server.put("w.table", np.zeros(2 << 20, np.uint8))
        assert "in use by another server" in failure(flag)
        server.kill()
    before = files(data)
    assert "--memory_limit" in failure(flag, "--memory_limit=1MiB")
    assert "--load" in failure(flag, f"--load=w={tmp_path}/w.npy")
    assert files(data) == before

    with contextlib.closing(sqlite3.connect(data / "catalogue.db")) as catalogue:
        catalogue.execute("PRAGMA user_version = 2")
    before = files(data)
    assert "format version 2 is newer" in failure(flag)
    assert files(data) == before
    assert "Not a directory" in failure(f"--data_dir={tmp_path}/w.npy")


def test_a_log_that_lost_acknowledged_commits_stops_start_up(tmp_path: Path) -> None:
    flag, log = f"--data_dir={tmp_path}/data", tmp_path / "data/catalogue.db-wal"
    with Server(flag) as server:
        server.put("first", np.ones(1, np.float32))
        server.put("last", np.frombuffer(b"precious", np.uint8))
        server.kill()
    whole = log.read_bytes()
    for damaged in (b"", whole[:-1], b"x" + whole[1:], whole.replace(b"precious", b"specious")):
        log.write_bytes(damaged)
        before = files(tmp_path)
        assert "of its 2 commits" in failure(flag)
        assert "of its 2 commits" in failure(
            f"--data_dir={tmp_path}/new", f"--restore={log.parent}"
        )
        assert files(tmp_path) == before
    last = tmp_path / "data/catalogue.db.last"
    assert np.fromfile(last, "<u8").tolist() == [2, 0x2086C65C91EEE243]  # part of the format
    last.unlink()
    with Server(flag) as server:
        assert server.names() == ["first"]


def test_a_shared_folder_is_left_alone(tmp_path: Path) -> None:
    tmp_path.chmod(0o755)
    (tmp_path / "new.db").write_text("mine")
    assert "other files" in failure(f"--data_dir={tmp_path}")
    assert tmp_path.stat().st_mode & 0o777 == 0o755
    tmp_path.chmod(0o700)
    with Server(f"--data_dir={tmp_path}"):
        assert (tmp_path / "new.db").read_text() == "mine"


def test_rows_of_a_loaded_tensor_fit_the_same_limit_after_a_restart(tmp_path: Path) -> None:
    np.save(tmp_path / "w.npy", np.ones(20 << 20, np.uint8))
    flags = [f"--data_dir={tmp_path}/data", "--memory_limit=32MiB", f"--load=w={tmp_path}/w.npy"]
    with Server(*flags) as server:
        server.run("w", store={"result": "brief"}, ttl=600)
        for program in ("w", "brief", "concat([w, w[:1]])"):
            with refused("RESOURCE_EXHAUSTED", "--load"):
                server.run(program, store={"result": "t"})
        for name in ("t", "same"):
            server.run(f"w[:{8 << 20}]", store={"result": name})
        assert server.used_bytes() >> 20 == 28
        server.client.delete("t", "same", "t")
        assert server.used_bytes() >> 20 == 20
        server.run(f"w[:{10 << 20}]", store={"result": "t"})
    with Server(*flags) as server:
        assert server.names() == ["t", "w"] and server.used_bytes() >> 20 == 30


def test_a_file_size_limit_refuses_only_what_exceeds_it(tmp_path):
    with Server(f"--data_dir={tmp_path}", launcher=["prlimit", "--fsize=600000"]) as server:
        for value in range(40):  # The log reaches the limit several times.
            server.put("t", np.full(50_000, value, np.uint8))
        with refused("RESOURCE_EXHAUSTED", "File too large"):
            server.put("t", np.zeros(1 << 20, np.uint8))
    with Server(f"--data_dir={tmp_path}") as server:
        assert server.get("t").tolist() == [39] * 50_000


def test_a_backup_beside_a_busy_server_holds_one_moment(start_server, tmp_path):
    server, stop = start_server(f"--data_dir={tmp_path}/data"), threading.Event()
    step = "m = n + 1; u = m + i32(zeros([100000])); return m, u"
    server.run("m = i32(0); u = i32(zeros([100000])); return m, u", store={"m": "n", "u": "t"})
    server.put("brief", np.ones(1, np.float32), ttl=600)

    def keep_storing():
        while not stop.is_set():
            server.run(step, store={"m": "n", "u": "t"})

    writer = threading.Thread(target=keep_storing)
    writer.start()
    try:
        least = server.get("n")
        result = command(f"--data_dir={tmp_path}/data", f"--backup={tmp_path}/backup")
    finally:
        stop.set()
        writer.join()
    assert result.returncode == 0, result.stderr

    restore = f"--restore={tmp_path}/backup"
    assert "not empty" in failure(f"--data_dir={tmp_path}/data", restore)
    assert "--data_dir" in failure(restore)
    assert command(f"--data_dir={tmp_path}/restored", restore).returncode == 0
    got = tensors(start_server(f"--data_dir={tmp_path}/restored"))
    assert got.keys() == {"n", "t"} and got["n"] >= least and np.all(got["t"] == got["n"])


def test_kills_at_random_moments_lose_nothing(tmp_path):
    """A short run of the benchmark's 1,000."""
    options = ["--only=Kills", "--effort=0.008", "--seed=1", f"--disk={tmp_path}"]
    line = [sys.executable, "-m", "bench", "durable", *options]
    result = subprocess.run(
        line, cwd=ROOT, env=PYTHON_ENVIRONMENT, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert result.returncode == 0 and "| 8 |" in result.stdout, result.stdout + result.stderr
