"""The messages of compute.proto. Like generated ones, they are in the default descriptor pool."""

from typing import TYPE_CHECKING, Any

from google.protobuf import descriptor_pool, duration_pb2  # noqa: F401 (it registers Duration)
from google.protobuf.internal import builder
from halfpipe._wire import SERIALIZED_FILE

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(SERIALIZED_FILE)
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
