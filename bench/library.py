"""The library's own kernels beside NumPy and PyTorch, on long and short rows."""

import argparse
import math
from collections.abc import Iterator

from bench.everyday import compare, mean_of
from bench.everyday.case import Case, Input, M, f16, f32, i32, i64
from bench.measure import Row

MEAN = 1.3
# A name for each shape, and the axis to work along.
ROWS = {
    "one row": ((4 * M,), -1),
    "rows of 1,000": ((4000, 1000), -1),
    "rows of 8": ((500_000, 8), -1),
    "columns": ((2000, 2000), 0),
}


def along_rows(function: str, in_torch: str, in_numpy: str, dtype: str = "f32") -> list[Case]:
    """The peers' spellings have {} for the axis."""
    return [
        Case(
            f"{function} {dtype}, {name}",
            f"{function}(x, axis={axis})",
            in_torch.format(axis),
            x=Input(dtype, shape, below=M),
        ).beside_numpy(in_numpy.format(axis))
        for name, (shape, axis) in ROWS.items()
    ]


def sorts(dtype: str) -> list[Case]:
    """The peers may use their unstable sorts, which are faster."""
    positions = along_rows("argsort", "x.argsort({})", "np.argsort(x, {})", dtype)
    for case, (_, axis) in zip(positions, ROWS.values(), strict=True):
        case.checked_by(f"x.argsort(dim={axis}, stable=True)")
    return along_rows("sort", "x.sort({})[0]", "np.sort(x, {})", dtype) + positions


def histogram(bins: int) -> Case:
    return Case(
        f"scatter_add, {bins:,} bins",
        f"scatter_add(zeros({bins}, dtype=i64), ids, 1)",
        f"torch.bincount(ids, minlength={bins})",
        ids=i64(4 * M, below=bins),
    ).beside_numpy(f"np.bincount(ids, minlength={bins})")


def added_rows(count: int, height: int, width: int) -> Case:
    return Case(
        f"scatter_add, {count:,} rows of {width} into {height:,}",
        "scatter_add(table, ids, x)",
        "table.index_add(0, ids, x)",
        table=f32(height, width),
        ids=i64(count, below=height),
        x=f32(count, width),
    ).beside_numpy("np.add.at(table.copy(), ids, x)")


def einsum(subscripts: str, **inputs: Input) -> Case:
    call = f"einsum('{subscripts}', {', '.join(inputs)}"
    case = Case(f"einsum {subscripts}", f"{call})", f"torch.{call})", **inputs)
    return case.beside_numpy(f"np.{call}, optimize=True)")


def pool(kind: str, x: Input, size: int, stride: int, padding: int = 0) -> Case:
    arguments = f"(x, {size}, {stride}, {padding})"
    name = f"{kind}_pool {x.dtype}{list(x.shape)} by {size}, stride {stride}"
    in_torch = f"F.{kind}_pool{len(x.shape) - 2}d{arguments}"
    return Case(name, f"{kind}_pool{arguments}", in_torch, x=x)


def normal(count: int) -> Case:
    case = Case(f"normal, {count:,}", f"normal([{count}], 1)", f"torch.randn({count})")
    return case.beside_numpy(f"rng.standard_normal({count}, np.float32)").checked_as_normal()


CASES = [
    *along_rows("cumsum", "x.cumsum({})", "np.cumsum(x, {})"),
    Case("cumsum i32, one row", "cumsum(x)", "x.cumsum(0)", x=i32(4 * M)).beside_numpy(
        "np.cumsum(x)"
    ),
    *sorts("f32"),
    *sorts("i64")[::4],
    Case("sort f16, a vocabulary", "sort(x)", "x.sort()[0]", x=f16(50_000)).beside_numpy(
        "np.sort(x)"
    ),
    histogram(256),
    histogram(M),
    added_rows(200_000, 256, 128),
    added_rows(8192, 30_000, 384),
    added_rows(M, 10_000, 4),
    *along_rows("var", "x.var({}, correction=0)", "np.var(x, {})"),
    normal(4 * M),
    normal(50_000),
    einsum("bhqd,bhkd->bhqk", q=f32(8, 12, 128, 64), k=f32(8, 12, 128, 64)),
    einsum("bsd,dhk->bhsk", x=f32(8, 128, 512), w=f32(512, 8, 64)),
    einsum("ij,ij->i", a=f32(20_000, 256), b=f32(20_000, 256)),
    einsum("bij,bj->bi", a=f32(100_000, 4, 4), b=f32(100_000, 4)),
    einsum("bi,ij,bj->b", a=f32(8192, 256), w=f32(256, 256), b=f32(8192, 256)),
    pool("max", f32(8, 64, 112, 112), 3, 2, 1),
    pool("max", f16(32, 256, 14, 14), 2, 2),
    pool("avg", f32(8, 128, 56, 56), 2, 2),
    pool("avg", f32(32, 512, 7, 7), 7, 1),
    pool("avg", f32(8, 64, 4096), 5, 1, 2),
]


def rows(options: argparse.Namespace) -> Iterator[Row]:
    results = []
    for case in CASES:
        if options.only.search(case.name):
            results.append(compare(case.name, case, math.ceil(3 * options.effort)))
            yield results[-1]
    if results:
        yield mean_of("Geometric mean", results, MEAN)
