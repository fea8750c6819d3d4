"""The client of Halfpipe, a gRPC server for fp16 and bf16 tensor programs.

    with halfpipe.Client("localhost:50051") as client:
        y = client.run("y = gelu(x @ w.T)", {"x": x, "w": w})["y"]

`halfpipe.torch` converts PyTorch models. It is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from halfpipe._arrays import DTYPES
from halfpipe._client import AsyncClient, Client
from halfpipe._credentials import Tls
from halfpipe._errors import Error, RestartError
from halfpipe._inputs import Input, Named, Resident, TensorType, Weights
from halfpipe._local_server import LocalServer
from halfpipe._progress import Progress
from halfpipe._results import (
    Chunk,
    DeviceInfo,
    Explanation,
    KernelProfile,
    Outputs,
    RunStats,
    ServerInfo,
    TensorInfo,
)
from halfpipe._stream import AsyncStream, Stream

__version__ = "0.1.0"
__all__ = [
    "DTYPES",
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "DeviceInfo",
    "Error",
    "Explanation",
    "Input",
    "KernelProfile",
    "LocalServer",
    "Named",
    "Outputs",
    "Progress",
    "Resident",
    "RestartError",
    "RunStats",
    "ServerInfo",
    "Stream",
    "TensorInfo",
    "TensorType",
    "Tls",
    "Weights",
]

# Hidden from type checkers, which would take any misspelt name for valid.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module("halfpipe.torch")
        raise AttributeError(f"module 'halfpipe' has no attribute {name!r}")
