"""What the Python examples share: stock gRPC stubs, a model's files, and a server that holds it."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import huggingface_hub
import numpy as np

EXAMPLES = Path(__file__).resolve().parent
BIN = Path(os.environ.get("HALFPIPE_BIN", EXAMPLES.parent / "build/release/bin"))
DTYPES = {"f16": np.float16, "f32": np.float32, "i64": np.int64, "u8": np.uint8}

# grpcio-tools compiles the contract as it is imported.
sys.path.append(str(EXAMPLES.parent / "proto"))
pb, pb_grpc = grpc.protos_and_services("halfpipe/v1/compute.proto")


def argument_parser(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a Hugging Face name or a folder")
    parser.add_argument("--server", help="a server that has the model, in place of a new one")
    return parser


def model_folder(model: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    if not Path(model).is_dir():
        model = huggingface_hub.snapshot_download(model, allow_patterns=files)
    return Path(model)


@contextlib.contextmanager
def serve(address: str | None, *flags: str) -> Iterator[str]:
    """Yields `address`, or if there is none, that of a new server with these flags."""
    if address:
        yield address
        return
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        address = f"unix:{folder}/socket"
        command = [str(BIN / "halfpipe-server"), f"--listen={address}", *flags]
        health = [str(BIN / "halfpipe"), "health", f"--server={address}", "--retry_for=1s"]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while subprocess.run(health, capture_output=True).returncode != 0:
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"The server did not start:\n{log.read()}")
                yield address
            finally:
                process.terminate()


def encode(value: np.ndarray | str) -> Any:
    if isinstance(value, str):
        return pb.Tensor(resident=value)
    (dtype,) = (name for name, storage in DTYPES.items() if value.dtype == storage)
    return pb.Tensor(dtype=dtype, shape=value.shape, data=value.tobytes())


class Connection:
    """Ends the example with the server's message if a call fails."""

    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address)
        self._stub = pb_grpc.ComputeServiceStub(self._channel)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, _type: object, error: Any, _traceback: object) -> None:
        self._channel.close()
        if isinstance(error, grpc.RpcError):
            sys.exit(f"{error.code().name}: {error.details()}")

    def run(
        self, program: str, inputs: dict[str, np.ndarray | str], **options: Any
    ) -> dict[str, np.ndarray]:
        """An input is an array or a resident tensor's name. Options are fields of RunRequest."""
        tensors = {name: encode(value) for name, value in inputs.items()}
        reply = self._stub.Run(pb.RunRequest(program=program, inputs=tensors, **options))
        return {
            name: np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tuple(tensor.shape))
            for name, tensor in reply.outputs.items()
        }

    def delete(self, *names: str) -> None:
        self._stub.DeleteTensors(pb.DeleteTensorsRequest(names=names))
