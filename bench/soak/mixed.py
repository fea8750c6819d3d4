"""Calls of many kinds and sizes. Small whole numbers keep every answer exact."""

import contextlib
import queue
import time

import grpc
import numpy as np
from halfpipe.v1 import compute_pb2 as pb

from bench.measure import DTYPES
from bench.server import bare_stub
from bench.soak.caller import Caller, Kind, wait_for


class MixedCaller(Caller):
    def __init__(self, address: str, seed: int, index: int) -> None:
        super().__init__(address, seed, index)
        self.stub = bare_stub(address)

    def kinds(self) -> dict[Kind, float]:
        return {
            self.small: 0.42,
            self.new_program: 0.35,
            self.bad_program: 0.06,
            self.store_and_fetch: 0.08,
            self.streamed: 0.07,
            self.abandon_upload: 0.02,
        }

    def numbers(self, *shape: int) -> np.ndarray:
        dtype = ("f16", "bf16", "f32")[self.rng.integers(3)]
        return np.resize(self.rng.integers(-3, 4, 4093).astype(DTYPES[dtype]), shape)

    def small(self) -> bool:
        x = self.numbers(self.size(1, 50_000))
        got = self.run("x * x + 1", {"x": x})["result"]
        return np.array_equal(got, x.astype(np.float32) ** 2 + 1)

    def new_program(self) -> bool:
        x = self.numbers(self.size(1, 30), self.size(1, 100))
        lines, want = ["y = f32(x)"], x.astype(np.float32)
        for _ in range(self.size(1, 30)):
            c = int(self.rng.integers(-1000, 1000))
            text, want = [
                (f"y + {c}", want + c),
                (f"abs(y - {c})", np.abs(want - c)),
                (f"where(y > {c}, y, -y)", np.where(want > c, want, -want)),
                ("max(y, axis=-1, keepdims=True) - y", want.max(-1, keepdims=True) - want),
                ("y.T", want.T),
            ][self.rng.integers(5)]
            lines.append(f"y = {text}")
        return np.array_equal(self.run("\n".join([*lines, "return y"]), {"x": x})["y"], want)

    def bad_program(self) -> bool:
        name = f"missing{self.rng.integers(1 << 40)}"
        inputs = {"x": self.numbers(8)}
        return name in self.refusal(grpc.StatusCode.NOT_FOUND, f"x + {name}", inputs)

    def store_and_fetch(self) -> bool:
        """Names are never used again. Whatever a call leaves behind expires."""
        x, name = self.numbers(self.size(1, 20_000)), f"{self.name}.t{self.rng.integers(1 << 40)}"
        self.run("x + 1", {"x": x}, store={"result": name}, ttl=30)
        got = self.run(f"{name} - x", {"x": x})["result"]
        return self.delete(name) and bool(np.all(got == 1))

    def streamed(self) -> bool:
        x = self.numbers(self.size(1, 2000), 1024).astype(np.float32)
        want = x - x.max(1, keepdims=True)
        return self.stream("x - max(x, axis=1, keepdims=True)", {"x": x}) == want.tobytes()

    def abandon_upload(self) -> bool:
        """Sends half of a tensor to store, stalls, and leaves, which takes a bare stub."""
        half, name = self.numbers(1 << 18).astype(np.float16), f"{self.name}.half"
        x = pb.Tensor(dtype="f16", shape=[2 * half.size])
        start = pb.RunRequest(program="x", inputs={"x": x}, store={"x": name})
        messages: queue.Queue[object] = queue.Queue()
        messages.put(pb.RunStreamRequest(start=start))
        messages.put(pb.RunStreamRequest(chunk=pb.Chunk(name="x", data=half.tobytes())))
        call = self.stub.RunStream(iter(messages.get, None), timeout=self.timeout)
        time.sleep(self.size(10, 20_000) * 1e-6)
        call.cancel()
        with contextlib.suppress(grpc.RpcError):
            list(call)
        messages.put(None)
        return not wait_for(self.client.list(name))
