"""The messages and methods of the wire contract.

They live in a descriptor pool of their own, so they cannot clash with stubs that the application
generated from any version of the contract.
"""

import importlib.resources
from typing import Any

from google.protobuf import descriptor_pool, duration_pb2, message_factory

# The FileDescriptorProto of compute.proto, which scripts/python_descriptor.py writes.
SERIALIZED_FILE = (importlib.resources.files("halfpipe") / "compute.binpb").read_bytes()

INSTANCE_ID_KEY = "halfpipe-instance-id"
REQUEST_ID_KEY = "halfpipe-request-id"
TRY_STREAM_KEY = "halfpipe-try-stream"
# The most that gRPC can receive. A lower limit here could fail a call that has already stored,
# whereas the server refuses an oversized reply before it stores.
MAX_REPLY_BYTES = 2**31 - 1

_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(duration_pb2.DESCRIPTOR.serialized_pb)
_pool.AddSerializedFile(SERIALIZED_FILE)
SERVICE = _pool.FindServiceByName("halfpipe.v1.ComputeService")


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"halfpipe.v1.{name}"))


RunRequest = _message("RunRequest")
RunResponse = _message("RunResponse")
Tensor = _message("Tensor")
Chunk = _message("Chunk")
RunStats = _message("RunStats")
RunStreamRequest = _message("RunStreamRequest")
RunStreamResponse = _message("RunStreamResponse")
ExplainRequest = _message("ExplainRequest")
ExplainResponse = _message("ExplainResponse")
ListTensorsRequest = _message("ListTensorsRequest")
ListTensorsResponse = _message("ListTensorsResponse")
DeleteTensorsRequest = _message("DeleteTensorsRequest")
DeleteTensorsResponse = _message("DeleteTensorsResponse")
GetServerInfoResponse = _message("GetServerInfoResponse")


def seconds(duration: Any) -> float:
    return float(duration.seconds + duration.nanos * 1e-9)


def _heading(number: int, length: int) -> bytes:
    """What stands before the bytes of a length-delimited field: its tag, and a varint."""
    heading = bytearray([number << 3 | 2])
    while length > 0x7F:
        heading.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*heading, length])


def enclosed(number: int, start: bytes, rest: int = 0) -> bytes:
    """The beginning of a field that holds `start`, and `rest` more bytes that the caller adds.

    Elements are framed this way because a message object would copy them twice more.
    """
    return _heading(number, len(start) + rest) + start
