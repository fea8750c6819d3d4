"""Calls a server through stubs that protoc generates, for the tests of the wire itself."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import halfpipe
import numpy as np
from harness import DTYPES, ROOT, TIMEOUT

_stubs = tempfile.TemporaryDirectory()
STUBS = Path(_stubs.name)
subprocess.run(
    [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", "halfpipe/v1/compute.proto"]
    + [f"--python_out={STUBS}", f"--grpc_python_out={STUBS}"],
    check=True,
)


def _load(name):
    """By its path, since the package's own `halfpipe.v1` would hide it."""
    spec = importlib.util.spec_from_file_location(name, STUBS / f"halfpipe/v1/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# The second imports `halfpipe.v1`, which shares the first's messages. If protobuf finds a duplicate
# file there, the package's copy of the contract is stale: run scripts/python_descriptor.py.
pb, pb_grpc = _load("compute_pb2"), _load("compute_pb2_grpc")


def describe(array):
    return pb.Tensor(dtype=halfpipe.TensorType(array.dtype, array.shape).dtype, shape=array.shape)


def pack(array):
    if isinstance(array, pb.Tensor):
        return array
    message = describe(array)
    message.data = array.tobytes()
    return message


def unpack(info, data):
    return np.frombuffer(data, DTYPES[info.dtype]).reshape(tuple(info.shape))


def request(program, inputs=None, **options):
    packed = {name: pack(array) for name, array in (inputs or {}).items()}
    return pb.RunRequest(program=program, inputs=packed, **options)


def stream_messages(program, inputs, chunk_bytes=1 << 20, **options):
    types = {name: describe(array) for name, array in inputs.items()}
    yield pb.RunStreamRequest(start=request(program, types, **options))
    for name, array in inputs.items():
        flat, step = array.reshape(-1), chunk_bytes // array.itemsize
        for offset in range(0, flat.size, step):
            data = flat[offset : offset + step].tobytes()
            yield pb.RunStreamRequest(chunk=pb.Chunk(name=name, offset=offset, data=data))


class Wire:
    """Each method makes exactly one RPC. Its options are fields of RunRequest."""

    def __init__(self, channel, token):
        self.stub = pb_grpc.ComputeServiceStub(channel)
        metadata = [("authorization", f"Bearer {token}")] if token else []
        self._settings = {"timeout": TIMEOUT, "metadata": metadata}

    def call(self, program, inputs=None, **options):
        return self.stub.Run(request(program, inputs, **options), **self._settings)

    def run(self, program, inputs=None, **options):
        outputs = self.call(program, inputs, **options).outputs
        return {name: unpack(tensor, tensor.data) for name, tensor in outputs.items()}

    def open(self, program, inputs=None, **options):
        messages = stream_messages(program, inputs or {}, **options)
        return self.stub.RunStream(messages, **self._settings)

    def stream(self, program, inputs=None, **options):
        first, *replies, _ = self.open(program, inputs, **options)
        data = {info.name: bytearray() for info in first.header.outputs}
        for reply in replies:
            data[reply.chunk.name] += reply.chunk.data
        return {info.name: unpack(info, data[info.name]) for info in first.header.outputs}
