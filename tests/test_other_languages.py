"""Runs the Go and Java of docs/other-languages.md, and the Go example, on stubs from stock protoc.

Those run only with HALFPIPE_TEST_LANGUAGES=1, and then install Debian's Go and Java if need be.
"""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, environment

PAGE = (ROOT / "docs/other-languages.md").read_text()
TOKEN = "a-token-for-the-other-languages"


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGE)


GO_STUBS, JAVA_STUBS, JAVA_RUN = blocks("bash")


@pytest.fixture
def shell(start_server, tmp_path):
    """Runs a script with scripts/common.sh, for a server that wants a token."""
    if os.environ.get("HALFPIPE_TEST_LANGUAGES") != "1":
        pytest.skip("HALFPIPE_TEST_LANGUAGES=1 is not set")
    (tmp_path / "tokens").write_text(TOKEN)
    server = start_server(f"--token_file={tmp_path / 'tokens'}", token=TOKEN)

    def run(script, folder, status=0):
        result = subprocess.run(
            ["bash", "-e", "-c", f'source "$HALFPIPE/scripts/common.sh"\n{script}'],
            cwd=folder,
            env=environment(server.address, HALFPIPE=str(ROOT), HALFPIPE_TOKEN=TOKEN),
            capture_output=True,
            text=True,
            timeout=5 * TIMEOUT,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stderr if status else result.stdout

    run.address = server.address
    return run


def write_program(language, path, address):
    """Saves the page's program, and returns what its comment says that it prints."""
    (code,) = blocks(language)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code.replace("localhost:50051", address))
    return re.search(r"// (\[.*\]\n)", code)[1]


def test_the_go_job(shell, tmp_path):
    module = tmp_path / "src/myservice"
    expected = write_program("go", module / "main.go", shell.address)
    assert shell(f'use_go\n{GO_STUBS}GOPATH="$PWD/../..:$GOPATH" go run .', module) == expected


def test_the_java_job(shell, tmp_path):
    expected = write_program("java", tmp_path / "Main.java", shell.address)
    no_optimizer = "export JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1"  # It only slows javac down.
    script = f"need_packages java\n{no_optimizer}\n{JAVA_STUBS}{JAVA_RUN}"
    assert shell(script, tmp_path) == expected


def test_the_shifts_for_bf16_are_the_servers_casts(server, rng):
    u = rng.integers(2**32, size=10_000, dtype=np.uint32)
    u[::2] = u[::2] & 0xFFFF0000 | 0x8000  # Ties.
    u = u[~np.isnan(u.view(np.float32))]
    rounded = eval(re.search(r"in `u`, send `(.*?)`", PAGE)[1], {"u": u})
    outputs = server.run("b = bf16(x); y = f32(b); return b, y", {"x": u.view(np.float32)})
    np.testing.assert_array_equal(outputs["b"].view(np.uint16), rounded)
    np.testing.assert_array_equal(outputs["y"].view(np.uint32), rounded << 16)


def recommender(shell, flags, folder=ROOT / "examples/recommender", **options):
    program = '"$root/build/go/recommender"'  # Unlike `go run`, this links only after a change.
    script = f"use_go\ngo build -o {program}\n{program} --server={shell.address} {flags}"
    return shell(script, folder, **options)


@pytest.mark.parametrize(
    "flags, items, edits",
    [
        ("--users=2 --edits=3", 1_000_000, 3),
        ("--items=5000 --users=8 --edits=30", 5000, 30),
        ("--items=7 --edits=0", 7, 0),
        ("--items=0", 0, 9),
    ],
)
def test_the_recommender_is_right(shell, flags, items, edits):
    output = recommender(shell, flags)
    assert f"Stored {items} items" in output and f"during {edits} edits" in output
    assert int(re.search(r"All (\d+) answers match", output)[1]) > edits


@pytest.mark.parametrize(
    "right, wrong, complaint",
    [
        ("isin(arange(len(items)), seen)", "isin(arange(len(items)), seen[:0])", "seen, removed"),
        ("ids, True)", "ids, False)", "at version 3"),
        ("ids, f16(rows))", "ids, -f16(rows))", "at version 2"),
        ("zeros(len(rows), dtype=bool)])", "ones(len(rows), dtype=bool)])", "at version 1"),
        ("recommender.version + 1", "recommender.version + 0", "got version 0"),
    ],
    ids=["seen", "remove", "change", "add", "version"],
)
def test_the_recommender_notices_a_wrong_program(shell, tmp_path, right, wrong, complaint):
    assert complaint in complaint_after_edit(shell, tmp_path, "catalog.go", right, wrong)


@pytest.mark.parametrize(
    "right, wrong, complaint",
    [
        ("Remove(ctx, ids)", "Remove(ctx, append(ids, -1))", "no item has the id -1"),
        ("Change(ctx, ids, vectors)", "Change(ctx, ids, u.taste)", "64 values for 5 items"),
    ],
    ids=["negative id", "one vector"],
)
def test_the_catalog_refuses_a_wrong_edit(shell, tmp_path, right, wrong, complaint):
    assert complaint in complaint_after_edit(shell, tmp_path, "traffic.go", right, wrong)


def complaint_after_edit(shell, tmp_path, file, right, wrong):
    folder = shutil.copytree(ROOT / "examples/recommender", tmp_path / "copy")
    code = (folder / file).read_text()
    assert right in code
    (folder / file).write_text(code.replace(right, wrong))
    return recommender(shell, "--items=5000 --edits=3", folder, status=1)
