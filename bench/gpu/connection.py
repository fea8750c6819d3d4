"""Calls a server over gRPC. The messages come from a descriptor set, so no stubs are compiled."""

from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
from bundle import FOLDER, Bundle, CheckFailed
from google.protobuf import descriptor_pb2, message_factory

MESSAGES = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString((FOLDER / "compute.binpb").read_bytes()).file
)
Tensor, RunRequest, RunResponse = (
    MESSAGES[f"halfpipe.v1.{name}"] for name in ("Tensor", "RunRequest", "RunResponse")
)
# NumPy has no bf16, so such a tensor is held as its bits.
STORAGE = {"f16": np.float16, "bf16": np.uint16, "f32": np.float32, "i64": np.int64}


def encode(value: np.ndarray | str) -> Any:
    if isinstance(value, str):
        return Tensor(resident=value)
    (dtype,) = (name for name, storage in STORAGE.items() if value.dtype == storage)
    return Tensor(dtype=dtype, shape=value.shape, data=value.tobytes())


class Connection:
    def __init__(self, bundle: Bundle, address: str) -> None:
        self._bundle = bundle
        self._channel = grpc.insecure_channel(address)
        self._run = self._channel.unary_unary(
            "/halfpipe.v1.ComputeService/Run", RunRequest.SerializeToString, RunResponse.FromString
        )
        # So that the first timed call does not connect.
        grpc.channel_ready_future(self._channel).result(bundle.seconds(10))

    def close(self) -> None:
        self._channel.close()

    def run(
        self, program: str, inputs: Mapping[str, np.ndarray | str], **options: Any
    ) -> dict[str, np.ndarray]:
        """An input is an array or a resident tensor's name. Options are fields of RunRequest."""
        tensors = {name: encode(value) for name, value in inputs.items()}
        request = RunRequest(program=program, inputs=tensors, **options)
        try:
            reply = self._run(request, timeout=self._bundle.seconds(60))
        except grpc.RpcError as error:
            raise CheckFailed(f"{error.code().name}: {error.details()}") from error
        if not reply.stats.device.startswith(self._bundle.device):
            raise CheckFailed(f"the call ran on {reply.stats.device}")
        return {
            name: np.frombuffer(tensor.data, STORAGE[tensor.dtype]).reshape(tuple(tensor.shape))
            for name, tensor in reply.outputs.items()
        }
