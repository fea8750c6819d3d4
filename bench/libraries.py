"""The peers, each set up as well as a careful user would."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grpc  # noqa: F401  (before JAX: builds that share one Abseil abort in the other order)
import jax
import numpy as np
import onnx
import onnxruntime
import torch

from bench.measure import THREADS, dtype_name

Call = Callable[[], Any]

jax.config.update("jax_platforms", "cpu")
torch.set_num_threads(THREADS)
torch.set_grad_enabled(False)
# Spares the peers a page fault on every large result.
for trim_or_mmap_threshold in (-1, -3):
    ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 2_000_000_000)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """The copy is aligned as PyTorch's own tensors are."""
    if dtype_name(array) == "bf16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def with_jax(function: Callable[..., Any], *arrays: np.ndarray) -> Call:
    arguments = [jax.numpy.asarray(array) for array in arrays]
    compiled = jax.jit(function)
    compiled(*arguments).block_until_ready()
    return lambda: compiled(*arguments).block_until_ready()


def with_onnxruntime(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, np.ndarray],
    weights: Mapping[str, np.ndarray],
) -> Call:
    """It has no bf16 product on the CPU, so it gets the same values as f16. The result is `y`."""
    make = onnx.helper
    feed = {name: array.astype(np.float16) for name, array in inputs.items()}
    half = onnx.TensorProto.FLOAT16
    graph = make.make_graph(
        nodes,
        "work",
        [make.make_tensor_value_info(name, half, array.shape) for name, array in feed.items()],
        [make.make_tensor_value_info("y", half, None)],
        [onnx.numpy_helper.from_array(w.astype(np.float16), name) for name, w in weights.items()],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, feed)
    return lambda: session.run(None, feed)
