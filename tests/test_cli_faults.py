"""The SDK, through the CLI, against a mock server that fails on demand."""

import collections
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from harness import cli
from wire import pack, pb, pb_grpc


class Mock(pb_grpc.ComputeServiceServicer):
    """Fails each method `failures` times, and then answers with `outputs` or `replies`."""

    def __init__(self):
        self.calls = collections.Counter()
        self.failures = 0
        self.code = grpc.StatusCode.UNAVAILABLE
        self.outputs = {}
        self.replies = []
        self.requests = []

    def cli(self, *arguments):
        return cli(self.address, *arguments, check=False)

    def count(self, method, context):
        self.calls[method] += 1
        if self.calls[method] <= self.failures:
            context.abort(self.code, "as planned")

    def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(instance_id="mock")

    def Run(self, request, context):
        self.requests.append(request)
        self.count("Run", context)
        return pb.RunResponse(outputs=self.outputs)

    def RunStream(self, requests, context):
        first, *_ = requests
        self.requests.append(first.start)
        yield from self.replies
        self.count("RunStream", context)

    def ListTensors(self, request, context):
        self.count("ListTensors", context)
        return pb.ListTensorsResponse()

    def DeleteTensors(self, request, context):
        self.count("DeleteTensors", context)
        return pb.DeleteTensorsResponse(deleted_count=1)


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float16([1]))
    mock = Mock()
    server = grpc.server(ThreadPoolExecutor(2))
    pb_grpc.add_ComputeServiceServicer_to_server(mock, server)
    mock.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield mock
    server.stop(0).wait()


def header(*shape):
    info = pb.TensorInfo(name="result", dtype="f16", shape=shape)
    return pb.RunStreamResponse(header=pb.OutputHeader(outputs=[info]))


def chunk(offset, data, name="result"):
    return pb.RunStreamResponse(chunk=pb.Chunk(name=name, offset=offset, data=data))


@pytest.mark.parametrize("arguments", [["run", "1"], ["ls"], ["put", "w", "x.npy"]])
def test_reads_and_plain_uploads_are_repeated(mock, arguments):
    mock.failures = 2
    assert mock.cli(*arguments, "--retry_for=60s").returncode == 0
    assert mock.calls.total() == 3


@pytest.mark.parametrize("arguments", [["run", "w + 1", "--store=result=w"], ["rm", "w"]])
def test_other_changes_are_never_repeated(mock, arguments):
    mock.failures = 1
    assert "may or may not have taken effect" in mock.cli(*arguments, "--retry_for=60s").stderr
    assert mock.calls.total() == 1


def test_a_streamed_update_is_never_repeated(mock):
    np.save("large.npy", np.zeros(1 << 20, np.float16))
    mock.failures = 1
    result = mock.cli("run", "w + g", "g=large.npy", "--store=result=w", "--retry_for=60s")
    assert "may or may not have taken effect" in result.stderr
    assert mock.calls == {"RunStream": 1}


def test_a_call_says_how_large_a_reply_it_can_take(mock):
    mock.outputs = {"y": pack(np.ones(8 << 20, np.float16))}
    assert mock.cli("run", "1").stdout.startswith(f"y: f16[{8 << 20}]")
    assert [request.max_reply_bytes for request in mock.requests] == [2**31 - 1]


def test_get_takes_one_snapshot(mock):
    mock.cli("get", "a", "b", "a")
    (request,) = mock.requests
    assert sorted(tensor.resident for tensor in request.inputs.values()) == ["a", "b"]


@pytest.mark.parametrize("arguments", [["get", "w"], ["run", "w + 1", "--store=result=w"]])
def test_a_read_only_output_is_refused_before_the_call(mock, tmp_path, arguments):
    (tmp_path / "kept.npz").write_bytes(b"kept")
    (tmp_path / "kept.npz").chmod(0o444)
    (tmp_path / "link.npy").symlink_to("kept.npz")
    for path in ("kept.npz", "link.npy"):
        assert f"{path}: the file is read-only" in mock.cli(*arguments, f"--out={path}").stderr
    assert (tmp_path / "kept.npz").read_bytes() == b"kept"
    assert mock.calls.total() == 0


@pytest.mark.parametrize("code", ["RESOURCE_EXHAUSTED", "ABORTED", "INTERNAL", "UNAUTHENTICATED"])
def test_other_errors_are_not_repeated(mock, code):
    mock.failures, mock.code = 1, grpc.StatusCode[code]
    assert f"{code}: as planned" in mock.cli("run", "1", "--retry_for=60s").stderr
    assert mock.calls.total() == 1


def test_retries_back_off_and_end(mock):
    mock.failures = 10**6
    assert "UNAVAILABLE" in mock.cli("ls", "--retry_for=500ms").stderr
    assert 2 <= mock.calls.total() <= 8


def test_a_broken_download_starts_again_from_nothing(mock):
    mock.failures, mock.replies = 1, [header(2), chunk(0, np.float16([1, 2]).tobytes())]
    assert mock.cli("get", "w", "--retry_for=60s").stdout == "w: f16[2]\n[1. 2.]\n"


@pytest.mark.parametrize(
    ("replies", "failures", "cause"),
    [
        ([header(1), chunk(0, b"ab")], 1, "UNAVAILABLE"),
        ([header(2), chunk(0, b"ab")], 0, "malformed"),
        ([header(2), chunk(1, b"ab"), chunk(0, b"ab")], 0, "malformed"),
        ([header(1), chunk(0, b"abcd")], 0, "malformed"),
        ([header(1), chunk(0, b"ab", name="other")], 0, "malformed"),
        ([header(-1)], 0, "malformed"),
        ([], 0, "no tensor"),
    ],
)
def test_a_bad_stream_leaves_no_file(mock, tmp_path, replies, failures, cause):
    mock.replies, mock.failures = replies, failures
    result = mock.cli("get", "w", "--out=y.npy")
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def samples(rng):
    specials = [0, -0.0, np.inf, -np.inf, np.nan, 1e-4, 999.5, 1000, 1e-7, 65504, 0.1, 3]
    for dtype in (np.float16, np.float32):
        yield from (np.array(value, dtype) for value in specials)
        yield from (np.array([a, b], dtype) for a in specials for b in specials)
    shapes = [(), (0,), (2, 0), (5,), (40,), (3, 20), (2, 3, 4), (1001,), (40, 40), (7, 2, 9, 8)]
    for shape in shapes:
        for scale in (1e-6, 1e-3, 1, 100, 1e4):
            for dtype in (np.float16, np.float32):
                yield np.array(rng.standard_normal(shape) * scale, dtype)
                yield np.array(rng.uniform(1, 6, shape) * scale, dtype)
        yield np.array(rng.integers(0, 256, shape), np.uint8)
        yield np.array(rng.integers(-128, 128, shape), np.int8)
        yield np.array(rng.integers(-2000, 2000, shape), np.int32)
        yield np.array(rng.integers(-(2**63), 2**63, shape), np.int64)
        yield np.array(rng.integers(0, 9, shape), np.bool_)
    yield from np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 256)
    yield from rng.integers(0, 1 << 32, (200, 4), np.uint32).view(np.float32)


def test_results_print_as_in_numpy(mock, rng):
    arrays = list(samples(rng))
    mock.outputs = {f"out{i:05}": pack(array) for i, array in enumerate(arrays)}
    printed = [text.split("\n", 1)[1] for text in mock.cli("run", "1").stdout.split("out")[1:]]
    for text, array in zip(printed, arrays, strict=True):
        with np.printoptions(threshold=array.size):
            assert text == f"{array!s}\n"
