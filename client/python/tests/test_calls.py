"""Each method, through both clients."""

import contextlib
import datetime
import gc
import pickle
import sys
import weakref

import halfpipe
import numpy as np
import pytest
from grpc import StatusCode
from harness import eventually

LARGE = np.arange(3 << 20, dtype=np.int32)
ENDLESS = "arange(2**33) + 1"


@pytest.fixture
def client(connect, server):
    return connect(server.address)


def test_resident_tensors(client):
    client.put_many({"a.w": np.float16([1, 2]), "a.dense/kernel:0": LARGE, "ab": 7})
    client.put("a.t", [1.5], ttl=datetime.timedelta(minutes=1))
    stored = client.run("y = w * 2", {"w": halfpipe.Resident("a.w")}, store={"y": "a"}, ttl=0.5e3)
    assert stored == {}
    listed = {info.name: info for info in client.list("a.")}
    assert list(listed) == ["a.dense/kernel:0", "a.t", "a.w"]
    assert listed["a.w"] == halfpipe.TensorInfo("a.w", "f16", (2,), None)
    assert 0 < listed["a.t"].ttl <= 60
    tensors = client.get_many(["a.dense/kernel:0", "a", "a"])
    assert tensors["a"].tolist() == [2, 4] and np.array_equal(tensors["a.dense/kernel:0"], LARGE)
    assert client.delete(prefix="a") == 4
    assert client.get("ab") == 7
    assert client.delete("ab", "absent") == 1


def test_a_listing_has_all_its_pages(client):
    arrays = {f"many.{i:04}": i for i in range(2100)}
    client.put_many(arrays)
    assert [info.name for info in client.list("many")] == list(arrays)
    assert client.get_many(arrays) == arrays
    assert client.delete(*arrays) == len(arrays)


def test_explain_info_and_profile(client):
    inputs = {"x": halfpipe.TensorType(np.float16, (9, 4)), "w": np.ones((3, 4), np.float16)}
    plan = client.explain("y = gelu(x @ w.T)", inputs)
    assert str(plan.outputs["y"]) == "f16[9, 3]" and "gelu" in plan.kernels[0] and plan.flops > 0
    info = client.info()
    assert (info.version, info.durable) == (halfpipe.__version__, False)
    for size in (2, LARGE.size):
        stats = client.run("a = -x\nlog(a)", {"x": np.ones(size)}, profile=True, device="cpu").stats
        assert [(kernel.line, kernel.nan_count) for kernel in stats.kernels] == [(2, size)]
        assert stats.device == "cpu" and stats.compute_time > 0


def test_a_named_program(connect, start_server, tmp_path):
    (tmp_path / "double.hp").write_text("x: f32[N]\ny = x * 2")
    client = connect(start_server(f"--programs={tmp_path}").address)
    assert client.run(halfpipe.Named("double"), {"x": [1.0]})["y"] == 2
    assert client.explain(halfpipe.Named("double"), {"x": [1.0]}).outputs["y"].shape == (1,)


def test_a_reply_too_large_for_one_message_is_streamed_and_stores_once(connect, start_server):
    client = connect(start_server("--max_message_size=1MiB").address)
    client.put("count", 0)
    outputs = client.run("n = count + 1; y = ones([2**20]) * n; return n, y", store={"n": "count"})
    assert outputs["y"].sum() == 2**20 and client.get("count") == 1


def test_a_reply_above_grpcs_default_limit_can_come_with_an_update(client):
    client.put("steps", 0)
    outputs = client.run("n = steps + 1; y = ones([2**21]); return n, y", store={"n": "steps"})
    assert outputs["y"].size == 2**21 and client.get("steps") == 1


@pytest.mark.parametrize("x", [LARGE[:2], LARGE], ids=["unary", "stream"])
def test_an_error_keeps_its_caret_and_status(client, x):
    for _ in range(10):  # The refusal races with the upload.
        with pytest.raises(halfpipe.Error) as caught:
            client.run("y = gleu(x)", {"x": x})
        error = pickle.loads(pickle.dumps(caught.value))
        assert error.code is StatusCode.INVALID_ARGUMENT and error.request_id
        assert str(error).startswith("INVALID_ARGUMENT: 1:5: ")
        assert error.message.splitlines()[1:3] == ["  y = gleu(x)", "      ^"]


def test_an_error_in_the_middle_of_an_upload_keeps_its_status(client):
    for _ in range(10):
        with pytest.raises(halfpipe.Error) as caught:
            client.run("ones([2**18])[x]", {"x": LARGE})
        assert caught.value.code is StatusCode.OUT_OF_RANGE


def test_chunks_come_in_order(client):
    stream = client.stream("y = x + 1; e = x[:0]; return y, e", {"x": LARGE})
    chunks = list(stream)
    assert len(chunks) > 1 and {(c.name, c.type.shape) for c in chunks} == {("y", LARGE.shape)}
    assert all(np.array_equal(c.elements, LARGE[c.offset :][: c.elements.size] + 1) for c in chunks)
    assert sum(chunk.elements.size for chunk in chunks) == LARGE.size
    assert stream.outputs["e"].shape == (0,) and stream.stats.kernel_count > 0


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_that_is_left_is_cancelled(client, how):
    stream = client.stream(ENDLESS)
    assert next(stream).elements[0] == 1 and client.info().active_runs == 1
    if how == "closed":
        stream.close()
        assert list(stream) == [] and stream.stats is None
    else:
        del stream
    eventually(lambda: client.info().active_runs == 0, 10)


def test_a_deadline_ends_a_call(connect, server):
    client = connect(server.address, timeout=0.3)
    with pytest.raises(halfpipe.Error, match=f"DEADLINE_EXCEEDED: {server.address}"):
        for _ in client.stream(ENDLESS):
            pass
    with pytest.raises(halfpipe.Error, match="DEADLINE_EXCEEDED"):
        client.run("1", timeout=0)
    for timeout in (np.float16(60), np.float32(30), sys.maxsize, datetime.timedelta.max):
        assert client.run("1", timeout=timeout)["result"] == 1
    eventually(lambda: client.info().active_runs == 0, 10)


def test_progress(client, capsys):
    seen = []
    client.run("f16(x)", {"x": LARGE}, progress=seen.append)
    size = LARGE.nbytes
    assert len(seen) > 10 and seen[-1] == halfpipe.Progress(size, size, size // 2, size // 2)
    assert capsys.readouterr().err == ""
    client.put("shown", LARGE, ttl=1, progress=True)
    assert "100% 12.0 of 12.0 MiB" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize("kind", [KeyError, BaseException])
def test_a_failing_progress_function_stores_nothing(client, kind):
    def stop_at_the_end(progress):
        if progress.sent == LARGE.nbytes:
            raise kind("enough")

    with pytest.raises(kind, match="enough"):
        client.put("stopped", LARGE, progress=stop_at_the_end, timeout=20)
    assert client.list("stopped") == []


@pytest.mark.parametrize(
    "program, progress", [("gleu(x)", False), ("x", lambda now: now.sent < LARGE.nbytes or 1 / 0)]
)
def test_a_failed_call_frees_its_inputs_without_the_collector(server, program, progress):
    x = LARGE.copy()
    alive = weakref.ref(x)
    gc.disable()
    try:
        with halfpipe.Client(server.address) as client:
            with contextlib.suppress(halfpipe.Error, ZeroDivisionError):
                client.run(program, {"x": x}, progress=progress)
                pytest.fail("the call succeeded")
            del x
            eventually(lambda: alive() is None, 10)
    finally:
        gc.enable()


def test_weights_are_uploaded_when_the_server_lacks_them(client):
    weights = halfpipe.Weights(LARGE.reshape(3, -1).T, ttl=100)
    for _ in range(2):
        assert client.run("w[1]", {"w": weights})["result"].tolist() == [1, 2**20 + 1, 2**21 + 1]
        (cached,) = client.list(weights.name)
        assert cached.ttl <= 100 and client.delete(weights.name) == 1
    with pytest.raises(halfpipe.Error, match="NOT_FOUND.*absent"):
        client.run("w + absent", {"w": weights})
    client.delete(weights.name)


def test_weights_that_do_not_fit_together_say_so(connect, start_server):
    client = connect(start_server("--memory_limit=32MiB").address)
    inputs = {name: halfpipe.Weights(LARGE + i) for i, name in enumerate("abc")}
    with pytest.raises(halfpipe.Error, match="RESOURCE_EXHAUSTED.*Weights together"):
        client.run("a[0] + b[0] + c[0] + sum(a + b[::-1] + c)", inputs)


@pytest.mark.parametrize(
    "call, kind, cause",
    [
        (lambda c: c.put("x", 1, ttl=0), ValueError, "ttl"),
        (lambda c: c.put("x", 1, ttl=float("nan")), ValueError, "ttl"),
        (lambda c: halfpipe.Weights(1, ttl=-1), ValueError, "ttl"),
        (lambda c: c.run("1", timeout=float("nan")), ValueError, "timeout.*NaN"),
        (lambda c: c.put(LARGE, "x"), TypeError, "name is text, not ndarray"),
        (lambda c: c.put_many({1: 1}), TypeError, "name is text, not int"),
        (lambda c: c.get(["x"]), TypeError, "name is text, not list"),
        (lambda c: c.run("x", LARGE), TypeError, "inputs are a dict"),
        (lambda c: c.explain("x", [1]), TypeError, "inputs are a dict"),
        (lambda c: c.run("a = 1", store=["ab"]), TypeError, "store is a dict"),
        (lambda c: c.get(""), ValueError, "empty"),
        (lambda c: c.get_many("abc"), TypeError, "list of names"),
        (lambda c: c.delete(["a"]), TypeError, r"\*names"),
        (lambda c: c.delete(prefix=""), ValueError, "empty"),
        (lambda c: c.run("x", {"x": halfpipe.TensorType("f16", [2])}), TypeError, "only explain"),
        (lambda c: c.run("x", {0: 1}), TypeError, "name is text"),
        (lambda c: c.run(b"1"), TypeError, "bytes"),
        (lambda c: c.close() or c.run("1"), ValueError, "closed"),
    ],
)
def test_a_wrong_argument_is_named(client, call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(client)
