"""What calls return, and how it is read from the server's messages. Times are in seconds."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from halfpipe import _wire
from halfpipe._arrays import Array
from halfpipe._inputs import TensorType


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # The time left to a resident tensor that expires.
    ttl: float | None = None

    @classmethod
    def _read(cls, info: Any) -> Self:
        ttl = _wire.seconds(info.ttl) if info.HasField("ttl") else None
        return cls(info.name, info.dtype, tuple(info.shape), ttl)


@dataclass(frozen=True)
class KernelProfile:
    description: str
    # The line of the program that holds the kernel's costliest operation.
    line: int
    # Summed over workers.
    time: float
    flops: float
    bytes: int
    nan_count: int
    infinity_count: int

    @classmethod
    def _read(cls, kernel: Any) -> Self:
        return cls(
            kernel.description,
            kernel.line,
            _wire.seconds(kernel.time),
            kernel.flops,
            kernel.bytes,
            kernel.nan_count,
            kernel.infinity_count,
        )


@dataclass(frozen=True)
class RunStats:
    device: str
    kernel_count: int
    queue_time: float
    compute_time: float
    # Empty unless the call was profiled.
    kernels: list[KernelProfile]

    @classmethod
    def _read(cls, serialized: bytes) -> Self:
        stats = _wire.RunStats.FromString(serialized)
        return cls(
            stats.device,
            stats.kernel_count,
            _wire.seconds(stats.queue_time),
            _wire.seconds(stats.compute_time),
            [KernelProfile._read(kernel) for kernel in stats.kernels],
        )


class Outputs(dict[str, Array]):
    """A run's outputs by name, in name order, without those that it stored."""

    # Most callers never look at the stats, so they stay serialized until one does.
    _serialized_stats: bytes

    @functools.cached_property
    def stats(self) -> RunStats:
        return RunStats._read(self._serialized_stats)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive elements of one output, as a vector. `offset` is the first one's flat index."""

    name: str
    type: TensorType
    offset: int
    elements: Array


@dataclass(frozen=True)
class Explanation:
    outputs: dict[str, TensorType]
    # One line for each kernel after fusion.
    kernels: list[str]
    flops: float
    peak_memory_bytes: int

    @classmethod
    def _read(cls, reply: Any) -> Self:
        outputs = {info.name: TensorType(info.dtype, info.shape) for info in reply.outputs}
        return cls(outputs, list(reply.kernels), reply.flops, reply.peak_memory_bytes)


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    description: str
    parallelism: int
    memory_limit_bytes: int
    memory_used_bytes: int

    @classmethod
    def _read(cls, device: Any) -> Self:
        return cls(
            device.name,
            device.description,
            device.parallelism,
            device.memory_limit_bytes,
            device.memory_used_bytes,
        )


@dataclass(frozen=True)
class ServerInfo:
    version: str
    instance_id: str
    active_runs: int
    max_message_bytes: int
    # Whether tensors with no ttl survive a restart.
    durable: bool
    devices: list[DeviceInfo]

    @classmethod
    def _read(cls, info: Any) -> Self:
        return cls(
            info.version,
            info.instance_id,
            info.active_runs,
            info.max_message_bytes,
            info.durable,
            [DeviceInfo._read(device) for device in info.devices],
        )
