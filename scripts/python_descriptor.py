"""Rewrites the Python package's copy of the wire contract. Run it after changing compute.proto.

The copy is checked in so that installing the package needs no protoc. This needs grpcio-tools.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "client/python/halfpipe/compute.binpb"


def serialized_contract() -> bytes:
    """The same bytes as generated code holds, so that both may enter one descriptor pool."""
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
        subprocess.run([*protoc, f"-o{output.name}", "halfpipe/v1/compute.proto"], check=True)
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    messages = list(file.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")
    return bytes(file.SerializeToString())


if __name__ == "__main__":
    COPY.write_bytes(serialized_contract())
