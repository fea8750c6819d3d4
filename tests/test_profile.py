"""Profiles, through both RPCs and the CLI."""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, Server, eventually, refused
from wire import describe, pb

PROGRAM = "a = x @ x\nb = log(a - 3)\nc = b @ wide\nsum(isnan(c))"
# a - 3 is -1 in three columns, and 0 in one.
X = np.zeros((8, 8), np.float16)
X[:, 0], X[0] = 1, [1, 2, 2, 2, 3, 4, 4, 4]
INPUTS = {"x": X, "wide": np.ones((8, 300), np.float16)}
CHAIN = "y = x\nfor i in range({}):\n  y = y @ x\n  y = softmax(y) @ x\ny"
SQUARE = {"x": np.eye(4, dtype=np.float32)}


def test_both_calls_report_what_explain_lists(server: Server) -> None:
    types = {name: describe(array) for name, array in INPUTS.items()}
    plan = server.stub.Explain(pb.ExplainRequest(program=PROGRAM, inputs=types))
    plain = server.wire.call(PROGRAM, INPUTS, device="cpu")
    assert not plain.stats.kernels
    whole = server.wire.call(PROGRAM, INPUTS, device="cpu", profile=True)
    assert whole.outputs == plain.outputs
    *_, last = server.wire.open(PROGRAM, INPUTS, device="cpu", profile=True)
    shifted = X.astype(float) @ X - 3
    for kernels in (whole.stats.kernels, last.stats.kernels):
        assert [kernel.description for kernel in kernels] == list(plan.kernels)
        assert sum(kernel.flops for kernel in kernels) == plan.flops
        assert all(kernel.time.ToNanoseconds() > 0 for kernel in kernels)
        first = kernels[0]
        assert (first.line, first.bytes) == (1, 2 * X.nbytes)
        assert first.nan_count == (shifted < 0).sum() > 0
        assert first.infinity_count == (shifted == 0).sum() > 0


def test_descriptions_give_way_to_the_callers_limit(server: Server) -> None:
    program, limit = CHAIN.format(200), 50_000
    whole = server.wire.call(program, SQUARE, profile=True, max_reply_bytes=limit)
    *_, last = server.wire.open(program, SQUARE, profile=True, max_reply_bytes=limit)
    for reply in (whole, last):
        assert reply.ByteSize() <= limit
        assert len(reply.stats.kernels) == reply.stats.kernel_count >= 400
        assert all(kernel.description.endswith("...") for kernel in reply.stats.kernels)


def test_a_profile_that_cannot_be_sent_stores_nothing(server: Server) -> None:
    options = {"profile": True, "max_reply_bytes": 2000, "store": {"result": "unsent"}}
    with refused("RESOURCE_EXHAUSTED", "nothing was stored"):
        server.wire.call(CHAIN.format(200), SQUARE, **options)
    with refused("RESOURCE_EXHAUSTED", "the profile would take"):
        list(server.wire.open(CHAIN.format(200), SQUARE, **options))
    assert server.names("unsent") == []
    eventually(lambda: server.used_bytes() == 0)


def test_the_sdk_page_quotes_a_test() -> None:
    section = (ROOT / "docs/sdk.md").read_text().split("## Profiling")[1]
    quoted = section.split("```cpp\n")[1].split("```")[0]
    assert textwrap.indent(quoted, "  ") in (ROOT / "tests/sdk_test.cc").read_text()


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", SQUARE["x"])
    return tmp_path


@pytest.mark.usefixtures("folder")
def test_the_table_leaves_stdout_alone_and_names_the_first_nan(server: Server) -> None:
    program = "a = 1 / (x @ x)\r\nb = a @ x # \x1b[2J\nb @ x"
    result = server.cli("run", program, "x=x.npy", "--profile")
    assert result.stdout == server.cli("run", program, "x=x.npy").stdout
    header, *rows, total, infinity, nan = result.stderr.splitlines()
    assert " ".join(header.split()) == "ms share GFLOP/s GB/s NaN inf kernel line source"
    times = [float(row.split()[0]) for row in rows]
    assert times == sorted(times, reverse=True)
    assert re.search(r"100% #{10} .* 32 +12 +\(all 3 kernels\)", total)
    assert infinity == "first infinity: kernel 1, line 1: a = 1 / (x @ x)"
    assert nan == "first NaN: kernel 2, line 2: b = a @ x #  [2J"


@pytest.mark.usefixtures("folder")
def test_the_table_tells_of_a_nan_in_an_input(server: Server) -> None:
    np.save("bad.npy", np.array([1, np.nan, np.nan], np.float16))
    report = server.cli("run", "y + 1", "y=bad.npy", "--profile").stderr
    assert report.endswith("first NaN: kernel 1, line 1: y + 1\n  the input y already held 2\n")
    assert server.cli("run", "y", "y=bad.npy", "--profile").stderr == "no kernel ran\n"


@pytest.mark.usefixtures("folder")
def test_the_table_of_a_large_program_is_short(server: Server) -> None:
    layers = server.cli("run", CHAIN.format(350), "x=x.npy", "--profile").stderr
    assert len(layers.splitlines()) <= 6
    assert re.search(r"\(x350\) +3  y = y @ x\n", layers)
    unrolled = server.cli("run", "y = x\n" + "y = y @ x\n" * 700 + "y", "x=x.npy", "--profile")
    *rows, rest, total = unrolled.stderr.splitlines()
    assert len(rows) == 21
    assert rest.endswith("(680 other kernels)")
    assert total.endswith("(all 700 kernels)")


def test_the_table_of_a_named_program_has_descriptions(
    start_server: Callable[..., Server], folder: Path
) -> None:
    (folder / "square.hp").write_text("x: f32[N, N]\ny = x @ x")
    server = start_server(f"--programs={folder}")
    report = server.cli("run", "--name=square", "x=x.npy", "--profile").stderr
    description = server.run("y = x @ x", SQUARE, profile=True).stats.kernels[0].description
    assert f" 2  {description[:20]}" in report
