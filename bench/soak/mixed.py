"""Calls of many kinds and sizes. Small whole numbers keep every answer exact."""

import contextlib
import queue
from collections.abc import Iterator

import grpc
import numpy as np

from bench.measure import DTYPES
from bench.server import chunks, pb, request, stream_messages
from bench.soak.client import Client, Kind


class MixedClient(Client):
    def kinds(self) -> dict[Kind, float]:
        return {
            self.small: 0.42,
            self.new_program: 0.35,
            self.bad_program: 0.06,
            self.store_and_fetch: 0.08,
            self.stream: 0.07,
            self.abandon_upload: 0.02,
        }

    def numbers(self, *shape: int) -> np.ndarray:
        dtype = ("f16", "bf16", "f32")[self.rng.integers(3)]
        return np.resize(self.rng.integers(-3, 4, 4093).astype(DTYPES[dtype]), shape)

    def small(self) -> bool:
        x = self.numbers(self.size(1, 50_000))
        return np.array_equal(self.run("x * x + 1", x)["result"], x.astype(np.float32) ** 2 + 1)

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
        return np.array_equal(self.run("\n".join([*lines, "return y"]), x)["y"], want)

    def bad_program(self) -> bool:
        name = f"missing{self.rng.integers(1 << 40)}"
        call = request(f"x + {name}", {"x": self.numbers(8)})
        return name in self.refusal(call, grpc.StatusCode.NOT_FOUND)

    def store_and_fetch(self) -> bool:
        """Names are never used again. Whatever a call leaves behind expires."""
        x, name = self.numbers(self.size(1, 20_000)), f"{self.name}.t{self.rng.integers(1 << 40)}"
        self.run("x + 1", x, store={"result": name}, ttl={"seconds": 30})
        got = self.run(f"{name} - x", x)["result"]
        return self.delete(name) and bool(np.all(got == 1))

    def stream(self) -> bool:
        x = self.numbers(self.size(1, 2000), 1024).astype(np.float32)
        call = self.open(stream_messages("x - max(x, axis=1, keepdims=True)", x.shape, "f32", [x]))
        want = x - x.max(1, keepdims=True)
        return b"".join(chunk.data for chunk in chunks(call)) == want.tobytes()

    def abandon_upload(self) -> bool:
        """Sends half of a tensor to store, stalls, and leaves."""
        x, name, self.cancels = self.numbers(1 << 18).astype(np.float16), f"{self.name}.half", True
        rest: queue.Queue[None] = queue.Queue()

        def blocks() -> Iterator[np.ndarray]:
            yield x
            rest.get()

        with contextlib.suppress(grpc.RpcError):
            list(self.open(stream_messages("x", (2 * x.size,), "f16", blocks(), store={"x": name})))
        rest.put(None)
        return not self.stub.ListTensors(pb.ListTensorsRequest(prefix=name)).tensors
