"""ResNet-18 for examples/resnet.hp, and the same network for its peers, with batch norms folded."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.numpy import load_file

from bench.measure import ROOT, THREADS

PROGRAM = (ROOT / "examples/resnet.hp").read_text()
F = torch.nn.functional
HEAD = "classifier.1.weight", "classifier.1.bias"

# layer(name, x, stride, residual, relu): a convolution, plus the residual unless that is None.
Layer = Callable[[str, Any, int, Any, bool], Any]


@functools.cache
def folder() -> Path:
    files = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download("microsoft/resnet-18", allow_patterns=files))


def server_flags() -> tuple[str, ...]:
    return (f"--load=net={folder()}",)


def normalized(pixels: np.ndarray) -> np.ndarray:
    """The peers' input. They are not timed for this, and Halfpipe is."""
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def folded(tensors: dict[str, np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray]:
    """A layer's weights and bias."""
    norm = f"{name}.normalization"
    scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
    bias = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
    return tensors[f"{name}.convolution.weight"] * scale[:, None, None, None], bias


def features(x: Any, layer: Layer, max_pool: Callable[[Any], Any]) -> Any:
    x = max_pool(layer("resnet.embedder.embedder", x, 2, None, True))
    for stage, block in np.ndindex(4, 2):
        name = f"resnet.encoder.stages.{stage}.layers.{block}"
        stride = 2 if stage > 0 and block == 0 else 1
        y = layer(f"{name}.layer.0", x, stride, None, True)
        residual = layer(f"{name}.shortcut", x, stride, None, False) if stride > 1 else x
        x = layer(f"{name}.layer.1", y, 1, residual, True)
    return x


def in_onnxruntime(images: np.ndarray) -> Callable[[], Any]:
    make, tensors = onnx.helper, load_file(folder() / "model.safetensors")
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def apply(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(make.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(array: np.ndarray) -> str:
        weights.append(onnx.numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def layer(name: str, x: str, stride: int, residual: str | None, relu: bool) -> str:
        w, bias = folded(tensors, name)
        pads = [w.shape[-1] // 2] * 4
        y = apply("Conv", x, constant(w), constant(bias), strides=[stride] * 2, pads=pads)
        y = apply("Add", y, residual) if residual else y
        return apply("Relu", y) if relu else y

    pool = functools.partial(apply, "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    means = apply("Flatten", apply("GlobalAveragePool", features("x", layer, pool)))
    logits = apply("Gemm", means, *(constant(tensors[name]) for name in HEAD), transB=1)
    f32 = onnx.TensorProto.FLOAT
    inputs = [make.make_tensor_value_info("x", f32, images.shape)]
    outputs = [make.make_tensor_value_info(logits, f32, None)]
    graph = make.make_graph(nodes, "resnet", inputs, outputs, weights)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": images})


def in_pytorch(images: np.ndarray) -> Callable[[], torch.Tensor]:
    """The calls that torch.compile() makes of a frozen model, without its minute of compiling.

    They are oneDNN's convolutions with fused epilogues, on channels-last images and packed weights.
    """
    onednn, tensors = torch.ops.mkldnn, load_file(folder() / "model.safetensors")
    head = [torch.from_numpy(tensors[name]).clone() for name in HEAD]
    x = torch.from_numpy(images).clone(memory_format=torch.channels_last)

    @functools.cache
    def arguments(name: str, stride: int, shape: torch.Size) -> tuple[Any, ...]:
        w, bias = map(torch.from_numpy, folded(tensors, name))
        geometry = [w.shape[-1] // 2] * 2, [stride] * 2, [1, 1], 1
        w = w.contiguous(memory_format=torch.channels_last)
        return onednn._reorder_convolution_weight(w, *geometry, shape), bias, *geometry

    def layer(name: str, x: Any, stride: int, residual: Any, relu: bool) -> torch.Tensor:
        rest = arguments(name, stride, x.shape)
        last: tuple[Any, ...] = "relu" if relu else "none", [], ""
        if residual is None:
            return onednn._convolution_pointwise(x, *rest, *last)
        return onednn._convolution_pointwise_.binary(residual, x, *rest, "add", None, *last)

    pool = functools.partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)
    return lambda: F.linear(features(x, layer, pool).mean((2, 3)), *head)
