"""Usage: python_client.py ADDRESS. docs/deploy.md says how to generate the stubs."""

import sys

import grpc
import numpy as np
from halfpipe.v1 import compute_pb2, compute_pb2_grpc


def f16(values: list[list[float]]) -> compute_pb2.Tensor:
    array = np.array(values, "<f2")
    return compute_pb2.Tensor(dtype="f16", shape=array.shape, data=array.tobytes())


with grpc.insecure_channel(sys.argv[1]) as channel:
    inputs = {"x": f16([[0.5, 1]]), "w": f16([[1, 2], [3, 4]])}
    request = compute_pb2.RunRequest(program="y = relu(x @ w.T)", inputs=inputs)
    y = compute_pb2_grpc.ComputeServiceStub(channel).Run(request, timeout=60).outputs["y"]
    print(np.frombuffer(y.data, "<f2").reshape(y.shape))
