"""Checks that each folder includes only from those before it, and only the libraries meant for it.

Run it from the repository's root, with the C++ files to check as arguments.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include from those listed before it.
LAYERS = (
    "kernels/tensor/",
    "kernels/ops/",
    "kernels/simd/",
    "kernels/program/",
    "kernels/plan/",
    "kernels/device/",
    "kernels/cpu/",
    "kernels/cuda/",
    "proto/",
    "client/",
    "server/store/",
    "server/schedule/",
    "server/rpc/",
    "server/",
    "examples/",
    "bench/",
    "tests/",
)

# The SDK is built without the server, so it gets no other folders than these.
SDK_LAYERS = ("kernels/tensor/", "proto/", "client/")

# Each library's headers, and the only folders that may include them.
LIBRARIES = {
    "Highway": (r"hwy/", ("kernels/simd/", "kernels/cpu/", "bench/")),
    "CUDA": (r"(cuda|cublas|nvrtc|cub/|thrust/)", ("kernels/cuda/",)),
    "gRPC and protobuf": (
        r"(grpc|google/protobuf/|.*\.pb\.h$)",
        ("proto/", "client/", "server/rpc/", "server/", "bench/", "tests/"),
    ),
}

INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def layer_of(path: str) -> str | None:
    return next((layer for layer in LAYERS if path.startswith(layer)), None)


def resolve(header: str, includer: Path) -> str | None:
    """The path from the root of one of the project's own headers."""
    folders = [includer.parent, Path(), *(Path(layer, "include") for layer in LAYERS)]
    found = (folder / header for folder in folders if (folder / header).is_file())
    return next(map(os.path.normpath, found), None)


def objection(layer: str, header: str, includer: Path) -> str | None:
    path = resolve(header, includer)
    if path is None:
        for library, (pattern, users) in LIBRARIES.items():
            if re.match(pattern, header) and layer not in users:
                return f"only {', '.join(users)} may use {library}"
        return None
    used = layer_of(path)
    if used is None or LAYERS.index(used) > LAYERS.index(layer):
        return f"{layer} may use only the folders before it"
    if layer in SDK_LAYERS and used not in SDK_LAYERS:
        return f"{layer} is part of the SDK, which is built without {used}"
    if used == "proto/" and layer not in LIBRARIES["gRPC and protobuf"][1]:
        return f"{layer} is built without gRPC and protobuf"
    return None


def violations(file: Path) -> Iterator[str]:
    layer = layer_of(file.as_posix())
    if layer is None:
        yield f"{file}: its folder is not among the layers in scripts/check_layers.py"
        return
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        include = INCLUDE.match(line)
        if include and (reason := objection(layer, include[1], file)):
            yield f"{file}:{number}: includes {include[1]}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(line for name in sys.argv[1:] for line in violations(Path(name))) or 0)
