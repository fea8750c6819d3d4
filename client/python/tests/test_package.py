"""The package beside other code, its server, and its page."""

import importlib.util
import os
import re
import subprocess
import sys

import halfpipe
import pytest
from halfpipe import _wire
from harness import BIN, ROOT

PACKAGE = ROOT / "client/python"


def python(*arguments, path=(), **options):
    variables = {"PYTHONPATH": os.pathsep.join(map(str, [*path, PACKAGE]))}
    variables["HALFPIPE_SERVER"] = str(BIN / "halfpipe-server")
    command = [sys.executable, "-W", "error", *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True, **options)


def test_the_descriptor_is_that_of_the_contract():
    spec = importlib.util.spec_from_file_location("script", ROOT / "scripts/python_descriptor.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    assert script.serialized_contract() == _wire.SERIALIZED_FILE, "run scripts/python_descriptor.py"


def test_importing_loads_no_pytorch_and_registers_no_message(tmp_path):
    (tmp_path / "torch.py").write_text("raise AssertionError")
    code = """
import sys, halfpipe
from google.protobuf import descriptor_pool
try:
    descriptor_pool.Default().FindMessageTypeByName("halfpipe.v1.Tensor")
except KeyError:
    print([name for name in sys.modules if name.startswith("halfpipe.v1")])
"""
    assert python("-c", code, path=[tmp_path]) == "[]\n"


def test_it_works_beside_other_stubs_and_tritonclient(server, tmp_path):
    protoc = ["-m", "grpc_tools.protoc", f"-I{ROOT}/proto/halfpipe/v1", "compute.proto"]
    python(*protoc, f"--python_out={tmp_path}")
    code = f"""
import compute_pb2, halfpipe, tritonclient.grpc
print(halfpipe.Client({server.address!r}).run("1 + 1")["result"], compute_pb2.Tensor(dtype="f16"))
"""
    assert python("-W", "default", "-c", code, path=[tmp_path]).split() == ["2", "dtype:", '"f16"']


@pytest.mark.parametrize("package", [True, False], ids=["with the package", "without"])
def test_a_client_of_generated_stubs_runs(server, tmp_path, package):
    protoc = ["-m", "grpc_tools.protoc", f"-I{ROOT}/proto", "halfpipe/v1/compute.proto"]
    python(*protoc, f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    path = os.pathsep.join(map(str, [tmp_path, PACKAGE] if package else [tmp_path]))
    command = [sys.executable, ROOT / "deploy/python_client.py", server.address]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert output == "[[2.5 5.5]]\n"


def test_the_servicer_serves_a_mock():
    code = """
import concurrent.futures, grpc
from halfpipe.v1 import compute_pb2 as pb, compute_pb2_grpc as pb_grpc
class Mock(pb_grpc.ComputeServiceServicer):
    def RunStream(self, requests, context):
        yield pb.RunStreamResponse(stats={"device": next(requests).start.device})
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
pb_grpc.add_ComputeServiceServicer_to_server(Mock(), server)
address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
server.start()
stub = pb_grpc.ComputeServiceStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
(reply,) = stub.RunStream(iter([pb.RunStreamRequest(start={"device": "mock"})]))
print(reply.stats.device, stub.Run.future(pb.RunRequest()).code().name)
server.stop(0).wait()
"""
    assert python("-c", code) == "mock UNIMPLEMENTED\n"


def test_python_exits_while_a_thread_of_grpc_holds_an_open_streams_lock(server):
    # After Ctrl-C in a large call this happens by chance.
    code = f"""
import halfpipe, threading
stream = halfpipe.Client({server.address!r}).stream("arange(2**33) + 1")
print(next(stream).elements[0])
holder = threading.Thread(target=stream._exchange._replies._call._state.condition.acquire)
holder.start()
holder.join()
"""
    assert python("-c", code, timeout=30) == "1\n"


def test_a_local_server_ends_with_its_block():
    with halfpipe.LocalServer("--log_level=error", command=BIN / "halfpipe-server") as server:
        assert server.address.startswith("127.0.0.1:") and server.process.poll() is None
    assert server.process.returncode == 0 and server.address in server.log()


def test_a_local_server_that_cannot_start_says_why(tmp_path):
    with pytest.raises(RuntimeError, match="absent.npy"):
        halfpipe.LocalServer(f"--load=w={tmp_path}/absent.npy", command=BIN / "halfpipe-server")
    with pytest.raises(FileNotFoundError, match="HALFPIPE_SERVER"):
        halfpipe.LocalServer(command=tmp_path / "absent")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_examples(start_server, tmp_path, page):
    """A page's `py` blocks are one script, and its `text` blocks after them all that it prints."""
    text = (ROOT / page).read_text()
    blocks = re.findall(r"(?ms)^```py\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text)
    code, expected = ("".join(parts) for parts in zip(*blocks, strict=True))
    printed = python("-c", code.replace("localhost:50051", start_server().address), cwd=tmp_path)
    pattern = ".*".join(map(re.escape, "".join(expected.split()).split("...")))
    assert re.fullmatch(pattern, "".join(printed.split())), printed
