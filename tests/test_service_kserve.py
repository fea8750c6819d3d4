"""Named programs, through the stock Triton client and through ComputeService."""

import queue
import signal
import time

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import TIMEOUT, Server, refused
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from wire import describe, pb

W = np.arange(12, dtype=np.float16).reshape(3, 4) - 5
X = np.arange(8, dtype=np.float16).reshape(2, 4) - 2
PROGRAMS = {
    "linear": "x: f16[B, K]\nw: f16[N, K]\ny = relu(x @ w.T)\ntop = max(y, axis=0)\nreturn y, top",
    "brain": "x: bf16[N]\ny = x * 2",
    "pick": "a: f32[N]\nb: i32[N]\nc: i64[N]\nm: bool[N]\ny = where(m, a, f32(b + c))",
    "bytes": "p: u8[N]\ns: i8[N]\ny = p[::-1]\nz = s[::-1]\ntotal = p + s\nreturn y, z, total",
    "state": "x: f16[N]\ny = x + s.w[0, 0]\nreturn y, s.w",
    "outer": "x: f16[N]\ny = x[:, None] * x",
}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name, text in PROGRAMS.items():
        (folder / f"{name}.hp").write_text(text)
    np.save(folder / "w.npy", W)
    return f"--programs={folder}", f"--load=w={folder}/w.npy,s.w={folder}/w.npy"


@pytest.fixture(scope="module")
def server(flags):
    with Server(*flags) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


def inputs(**arrays):
    tensors = []
    for name, array in arrays.items():
        tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        tensors.append(tensor.set_data_from_numpy(array))
    return tensors


def open_stream(client):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    return lambda: replies.get(timeout=TIMEOUT)


def test_live_and_ready(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("linear") and client.is_model_ready("linear", "1")
    assert not client.is_model_ready("linear", "2") and not client.is_model_ready("absent")
    assert client.get_server_metadata().name == "halfpipe"


def test_metadata_and_config(client):
    metadata = client.get_model_metadata("linear")
    assert [(t.name, t.datatype, list(t.shape)) for t in (*metadata.inputs, *metadata.outputs)] == [
        ("x", "FP16", [-1, 4]),
        ("y", "FP16", [-1, 3]),
        ("top", "FP16", [3]),
    ]
    config = client.get_model_config("brain", as_json=True)["config"]
    assert config["input"] == [{"name": "x", "data_type": "TYPE_BF16", "dims": ["-1"]}]
    assert config["output"] == [{"name": "y", "data_type": "TYPE_BF16", "dims": ["-1"]}]
    types = [
        tensor["data_type"]
        for tensor in client.get_model_config("pick", as_json=True)["config"]["input"]
    ]
    assert types == ["TYPE_FP32", "TYPE_INT32", "TYPE_INT64", "TYPE_BOOL"]


@pytest.mark.parametrize("rows", [2, 200_000])
def test_infer_f16(client, rows):
    x = np.resize(X, (rows, 4))
    result = client.infer("linear", inputs(x=x), request_id="r1", priority=3, parameters={"a": 1})
    assert (result.as_numpy("y") == np.maximum(x @ W.T, 0)).all()
    assert (result.as_numpy("top") == np.maximum(X @ W.T, 0).max(axis=0)).all()
    assert result.get_response().id == "r1"


def test_infer_empty(client):
    assert client.infer("outer", inputs(x=np.ones(0, np.float16))).as_numpy("y").shape == (0, 0)


def test_infer_bf16(client):
    x = np.array([1.5, -(2.0**100)], ml_dtypes.bfloat16)
    assert client.infer("brain", inputs(x=x)).as_numpy("y").tolist() == [3, -(2.0**101)]


def test_only_the_requested_outputs_come_back(client):
    result = client.infer("linear", inputs(x=X), outputs=[triton.InferRequestedOutput("top")])
    assert result.as_numpy("y") is None
    assert result.as_numpy("top").tolist() == np.maximum(X @ W.T, 0).max(axis=0).tolist()


def test_an_output_may_have_a_dotted_name(client):
    assert [output.name for output in client.get_model_metadata("state").outputs] == ["y", "s.w"]
    result = client.infer("state", inputs(x=X[0]), outputs=[triton.InferRequestedOutput("s.w")])
    assert result.as_numpy("s.w").tolist() == W.tolist()


def test_bytes(server, client):
    p, s = np.array([255, 0, 7], np.uint8), np.array([127, -128, -9], np.int8)
    result = client.infer("bytes", inputs(p=p, s=s))
    for name, want in ("y", p[::-1]), ("z", s[::-1]), ("total", p.astype(np.int32) + s):
        np.testing.assert_array_equal(result.as_numpy(name), want, strict=True)

    message = service_pb2.ModelInferRequest(model_name="bytes")
    message.inputs.add(name="p", datatype="UINT8", shape=[2], contents={"uint_contents": [1, 255]})
    message.inputs.add(name="s", datatype="INT8", shape=[2], contents={"int_contents": [-128, 5]})
    infer = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer
    assert infer(message).raw_output_contents[:2] == [b"\xff\x01", b"\x05\x80"]
    message.inputs[1].contents.int_contents[1] = 128
    with refused("INVALID_ARGUMENT", "'s'", "INT8", "128"):
        infer(message)


def test_typed_contents(server):
    message = service_pb2.ModelInferRequest(model_name="pick")
    for name, datatype, contents in [
        ("a", "FP32", {"fp32_contents": [0.5, 1.5]}),
        ("b", "INT32", {"int_contents": [1, -2]}),
        ("c", "INT64", {"int64_contents": [10, 20]}),
        ("m", "BOOL", {"bool_contents": [True, False]}),
    ]:
        message.inputs.add(name=name, datatype=datatype, shape=[2], contents=contents)
    infer = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer
    assert np.frombuffer(infer(message).raw_output_contents[0], np.float32).tolist() == [0.5, 18]

    message.inputs[0].shape[0] = 3
    with refused("INVALID_ARGUMENT", "'a'", "12", "8"):
        infer(message)
    message.raw_input_contents.append(bytes(12))
    with refused("INVALID_ARGUMENT", "4 inputs"):
        infer(message)


@pytest.mark.parametrize(
    ("model", "given", "options", "code", "words"),
    [
        ("lineer", inputs(x=X), {}, "NOT_FOUND", "'linear'"),
        ("linear", inputs(x=X), {"model_version": "2"}, "NOT_FOUND", "version"),
        ("linear", inputs(x=X), {"request_id": "x" * 2000}, "INVALID_ARGUMENT", "`id`"),
        ("linear", [], {}, "INVALID_ARGUMENT", "lacks the input 'x'"),
        ("linear", inputs(x=X) * 2, {}, "INVALID_ARGUMENT", "twice"),
        ("linear", inputs(x=X, w=W), {}, "INVALID_ARGUMENT", "no input 'w'"),
        ("linear", inputs(x=X.astype(np.float32)), {}, "INVALID_ARGUMENT", "FP16"),
        ("linear", inputs(x=X.T), {}, "INVALID_ARGUMENT", "K"),
        (
            "linear",
            inputs(x=X),
            {"outputs": [triton.InferRequestedOutput("z")]},
            "INVALID_ARGUMENT",
            "y, top",
        ),
        (
            "linear",
            inputs(x=X),
            {"outputs": [triton.InferRequestedOutput("y", 2)]},
            "INVALID_ARGUMENT",
            "classif",
        ),
        (
            "outer",
            inputs(x=np.ones(10_000, np.float16)),
            {},
            "RESOURCE_EXHAUSTED",
            "--max_message_size",
        ),
    ],
)
def test_errors(client, model, given, options, code, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        client.infer(model, given, **options)
    assert caught.value.status() == str(grpc.StatusCode[code])


def test_a_stream_answers_in_order_and_outlives_a_failure(client):
    next_reply = open_stream(client)
    for index in range(20):
        client.async_stream_infer(
            "linear", inputs(x=X.T if index == 7 else X + index), request_id=str(index)
        )
    for index in range(20):
        reply = next_reply()
        if index == 7:
            assert "K" in reply.message()
        else:
            assert reply.get_response().id == str(index)
            assert (reply.as_numpy("y") == np.maximum((X + index) @ W.T, 0)).all()
    client.stop_stream()


def test_each_streamed_reply_says_that_it_is_final(server):
    good = service_pb2.ModelInferRequest(model_name="outer", raw_input_contents=[bytes(2)])
    good.inputs.add(name="x", datatype="FP16", shape=[1])
    stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    replies = list(stub.ModelStreamInfer(iter([good, service_pb2.ModelInferRequest()])))
    assert [bool(reply.error_message) for reply in replies] == [False, True]
    for reply in replies:
        assert reply.infer_response.parameters["triton_final_response"].bool_param


def test_max_run_time_ends_a_stream_only_when_it_idles(start_server, flags):
    server = start_server(*flags, "--max_run_time=2s")
    watch = server.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    with triton.InferenceServerClient(server.address) as client:
        next_reply, end = open_stream(client), time.monotonic() + 3
        while time.monotonic() < end:
            client.async_stream_infer("linear", inputs(x=X))
            assert next_reply().as_numpy("y").shape == (2, 3)
        assert "--max_run_time" in next_reply().message()
    assert not watch.done()


def test_an_idle_stream_does_not_hold_up_the_drain(start_server, flags):
    server = start_server(*flags, "--drain_time=10m")
    with triton.InferenceServerClient(server.address) as client:
        next_reply = open_stream(client)
        client.async_stream_infer("linear", inputs(x=X))
        assert next_reply().as_numpy("y").shape == (2, 3)
        server.process.send_signal(signal.SIGTERM)
        assert "draining" in next_reply().message()
        assert server.process.wait(TIMEOUT) == 0


def test_compute_service_runs_a_program_by_name(server):
    for route in (server.wire.run, server.wire.stream):
        assert (route("", {"x": X}, program_name="linear")["y"] == np.maximum(X @ W.T, 0)).all()
    plan = server.stub.Explain(pb.ExplainRequest(program_name="linear", inputs={"x": describe(X)}))
    assert [output.name for output in plan.outputs] == ["y", "top"]
    with refused("INVALID_ARGUMENT", "not both"):
        server.wire.run("x", {"x": X}, program_name="linear")
    with refused("NOT_FOUND", "../linear"):
        server.wire.run("", {"x": X}, program_name="../linear")


def test_a_named_program_takes_exactly_its_inputs_by_every_route(server):
    def explain(program, arrays, **options):
        types = {name: describe(array) for name, array in arrays.items()}
        server.stub.Explain(pb.ExplainRequest(program=program, inputs=types, **options))

    server.put("x", X)
    for route in (server.wire.run, server.wire.stream, explain):
        with refused("INVALID_ARGUMENT", "lacks the input 'x'"):
            route("", {}, program_name="linear")
        with refused("INVALID_ARGUMENT", "no input 'w'"):
            route("", {"x": X, "w": W}, program_name="linear")
    by_name = server.wire.run("", {"x": pb.Tensor(resident="x")}, program_name="linear")
    assert (by_name["y"] == np.maximum(X @ W.T, 0)).all()


def test_a_broken_program_stops_start_up(start_server, tmp_path):
    (tmp_path / "broken.hp").write_text("x: f16[B, 4]\ny = gleu(x)\n")
    server = start_server(f"--programs={tmp_path}", wait=False)
    assert server.process.wait(TIMEOUT) == 1
    assert "broken.hp" in server.log() and "2:5" in server.log()
