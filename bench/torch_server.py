"""The usual alternative to Halfpipe: PyTorch behind a Python gRPC server. It computes `x + 1`."""

import concurrent.futures
from typing import Any

import grpc
import torch
from halfpipe.v1 import compute_pb2, compute_pb2_grpc

from bench.measure import THREADS


class Service(compute_pb2_grpc.ComputeServiceServicer):
    def Run(self, request: Any, _context: object) -> Any:
        x = request.inputs["x"]
        y = torch.frombuffer(bytearray(x.data), dtype=torch.float16).reshape(tuple(x.shape)) + 1
        result = compute_pb2.Tensor(dtype=x.dtype, shape=y.shape, data=y.numpy().tobytes())
        return compute_pb2.RunResponse(outputs={"result": result})


if __name__ == "__main__":
    torch.set_num_threads(1)
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(THREADS))
    compute_pb2_grpc.add_ComputeServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
