"""Has Triton compile matrix products to PTX, which needs no GPU.

Usage: products.py FOLDER. It writes a file of PTX for each product, and products.txt, which has a
line for each with the fields that triton_test.cc reads.
"""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TILE = tl.constexpr(128)


@triton.jit
def product(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    depth: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
    tma: tl.constexpr,
    a_in_registers: tl.constexpr,
) -> None:
    """c[m, n] = a[m, k] @ b[k, n], with one tile of c for each block."""
    top = tl.program_id(0) // (n // TILE) * TILE
    left = tl.program_id(0) % (n // TILE) * TILE
    rows = top + tl.arange(0, TILE)[:, None]
    columns = left + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, depth):
        if tma:
            x = a.load([start, top]).T if a_transposed else a.load([top, start])
            y = b.load([left, start]).T if b_transposed else b.load([start, left])
        else:
            across = start + tl.arange(0, depth)[None, :]
            down = start + tl.arange(0, depth)[:, None]
            in_a = across * m + rows if a_transposed else rows * k + across
            in_b = columns * k + down if b_transposed else down * n + columns
            x = tl.load(a + in_a, across < k, 0.0)
            y = tl.load(b + in_b, down < k, 0.0)
        if a_in_registers:
            # Any arithmetic on x will do. This leaves the test's values as they are.
            x = tl.minimum(x.to(tl.float32), 100.0).to(y.dtype)
        sums = tl.dot(x, y, sums)
    tl.store(c + rows * n + columns, sums)


@dataclass
class Case:
    architecture: int
    tma: bool
    dtype: str
    a_transposed: bool
    b_transposed: bool
    # It decides the width of the swizzle.
    depth: int = 64
    a_in_registers: bool = False


def cases() -> Iterator[Case]:
    both = (False, True)
    for (architecture, tma), dtype, a_transposed, b_transposed in itertools.product(
        ((80, False), (90, False), (90, True)), ("fp16", "bf16"), both, both
    ):
        yield Case(architecture, tma, dtype, a_transposed, b_transposed)
    yield Case(90, True, "fp16", False, True, depth=32)
    yield Case(90, True, "fp16", False, True, depth=16)
    yield Case(90, False, "bf16", False, False, a_in_registers=True)


def compile_case(case: Case, path: Path) -> list[int]:
    """Writes the PTX, and returns the numbers that a launch needs."""

    def operand(depth_first: bool) -> str:
        box = (case.depth, TILE.value) if depth_first else (TILE.value, case.depth)
        return f"tensordesc<{case.dtype}[{box[0]},{box[1]}]>" if case.tma else f"*{case.dtype}"

    types = {"a": operand(case.a_transposed), "b": operand(not case.b_transposed), "c": "*fp32"}
    types |= dict.fromkeys("mnk", "i32")
    constants = {name: getattr(case, name) for name in product.arg_names[len(types) :]}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(2 if case.tma else 0, len(types))}
    source = ASTSource(product, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", case.architecture, 32))
    path.write_text(kernel.asm["ptx"], encoding="utf-8")

    numbers = [32 * kernel.metadata.num_warps, kernel.metadata.shared]
    for tensor_map in kernel.metadata.tensordesc_meta if case.tma else []:
        numbers += [tensor_map["swizzle"], *reversed(tensor_map["block_size"])]
    return numbers


def main(folder: Path) -> None:
    with open(folder / "products.txt", "w", encoding="utf-8") as listing:
        for index, case in enumerate(cases()):
            path = folder / f"{index}.ptx"
            flags = (case.dtype == "bf16", case.a_transposed, case.b_transposed, case.tma)
            print(path.name, *map(int, flags), *compile_case(case, path), file=listing)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
