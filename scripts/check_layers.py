"""Checks that each folder includes only from those before it, and only the libraries meant for it,
and that no folder has grown too large to take in.

Run it from the repository's root, with the C++ files to check as arguments.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include from those listed before it. A file belongs to the longest that matches.
LAYERS = (
    "kernels/base/",
    "kernels/tensor/",
    "kernels/ops/",
    "kernels/simd/",
    "kernels/simd/lanes/",
    "kernels/simd/matmul/",
    "kernels/simd/conv/",
    "kernels/simd/rank/",
    "kernels/simd/attention/",
    "kernels/simd/pool/",
    "kernels/simd/scan/",
    "kernels/compiler/",
    "kernels/compiler/syntax/",
    "kernels/compiler/sizes/",
    "kernels/compiler/graph/",
    "kernels/compiler/functions/",
    "kernels/compiler/library/",
    "kernels/compiler/expand/",
    "kernels/compiler/testing/",
    "kernels/compiler/plan/",
    "kernels/compiler/planner/",
    "kernels/runtime/",
    "kernels/cpu/common/",
    "kernels/cpu/tape/",
    "kernels/cpu/reduce/",
    "kernels/cpu/scan/",
    "kernels/cpu/pool/",
    "kernels/cpu/matmul/",
    "kernels/cpu/conv/",
    "kernels/cpu/rank/",
    "kernels/cpu/attention/",
    "kernels/cpu/",
    "kernels/cuda/kernel/",
    "kernels/cuda/codegen/",
    "kernels/cuda/driver/",
    "kernels/cuda/steps/",
    "kernels/cuda/",
    "proto/",
    "client/",
    "server/memory/",
    "server/store/",
    "server/programs/",
    "server/durable/",
    "server/schedule/",
    "server/engine/",
    "server/telemetry/",
    "server/net/",
    "server/rpc/",
    "server/",
    "examples/",
    "bench/",
    "tests/",
)

# The SDK is built without the server, so it gets no other folders than these.
SDK_LAYERS = ("kernels/base/", "kernels/tensor/", "proto/", "client/")

# Each library's headers, and the only folders that may include them.
LIBRARIES = {
    "Highway": (r"hwy/", ("kernels/simd/", "bench/")),
    "CUDA": (r"(cuda|cublas|nvrtc|cub/|thrust/)", ("kernels/cuda/",)),
    "libcsv": (r"csv\.h", ("client/",)),
    "SQLite and xxHash": (r"(sqlite3|xxhash)\.h", ("server/durable/",)),
    "gRPC and protobuf": (
        r"(grpc|google/protobuf/|.*\.pb\.h$)",
        (
            "proto/",
            "client/",
            "server/telemetry/",
            "server/net/",
            "server/rpc/",
            "bench/",
            "tests/",
        ),
    ),
}

MOST_SOURCES_PER_FOLDER = 25

TEST = re.compile(r"^(bench|tests)/|/testing[/.]|/fuzzing\.h$|_(test|fuzzer)\.cc$")
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def layer_of(path: str) -> str | None:
    return max((layer for layer in LAYERS if path.startswith(layer)), key=len, default=None)


def resolve(header: str, includer: Path) -> str | None:
    """The path from the root of one of the project's own headers."""
    folders = [includer.parent, Path(), *(Path(layer, "include") for layer in LAYERS)]
    found = (folder / header for folder in folders if (folder / header).is_file())
    return next(map(os.path.normpath, found), None)


def objection(layer: str, header: str, includer: Path) -> str | None:
    path = resolve(header, includer)
    if path is None:
        for library, (pattern, users) in LIBRARIES.items():
            if re.match(pattern, header) and not layer.startswith(users):
                return f"only {', '.join(users)} may use {library}"
        return None
    if TEST.search(path):
        return None if TEST.search(includer.as_posix()) else "only tests may use test code"
    used = layer_of(path)
    if used is None or LAYERS.index(used) > LAYERS.index(layer):
        return f"{layer} may use only the folders before it"
    if layer in SDK_LAYERS and used not in SDK_LAYERS:
        return f"{layer} is part of the SDK, which is built without {used}"
    if used == "proto/" and not layer.startswith(LIBRARIES["gRPC and protobuf"][1]):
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


def crowded_folders(files: list[Path]) -> Iterator[str]:
    for folder in sorted({file.parent for file in files}):
        sources = [path for path in folder.iterdir() if path.suffix in (".cc", ".h")]
        count = sum(not TEST.search(source.as_posix()) for source in sources)
        if count > MOST_SOURCES_PER_FOLDER:
            yield f"{folder}: has {count} source files; split it at {MOST_SOURCES_PER_FOLDER}"


def main(files: list[Path]) -> str:
    lines = [line for file in files for line in violations(file)]
    return "\n".join([*lines, *crowded_folders(files)])


if __name__ == "__main__":
    sys.exit(main([Path(name) for name in sys.argv[1:]]) or 0)
