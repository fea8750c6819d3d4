"""Measures Halfpipe, checks every answer, and prints a Markdown table for each part.

The exit status is 1 if a goal is missed. docs/performance.md describes the method.
"""

import argparse
import importlib
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterator

from bench.measure import ROOT, THREADS, Row, cpu_info, require

# Each is a module with rows(), imported only if it is asked for, since the peers load slowly.
PARTS = {
    "generation": "a Llama's prompts and tokens beside llama.cpp, and against the memory's speed",
    "batching": "many callers at once, beside llama.cpp's and ONNX Runtime's batches",
    "peers": "products, fused work, search and MiniLM beside PyTorch, JAX and ONNX Runtime",
    "everyday": "ordinary one-line programs beside PyTorch",
    "library": "scans, sorts, scatters, einsum and pooling beside NumPy and PyTorch",
    "jobs": "ResNet-18 and k-means beside their peers; byte weights; changing rows in place",
    "filters": "a search that leaves out seen items with isin, over the plain search",
    "shapes": "200 random products beside the same peers",
    "hardware": "against the machine's FMA peak and memory bandwidth; scaling",
    "wire": "small calls and streams against bare gRPC",
    "python_client": "the Python client beside bare stubs",
    "converted": "MiniLM converted from PyTorch, beside the hand-written program",
    "sizes": "a call at a length not seen before, over a repeated one; appends",
    "text": "the CLI reading 100 MB of CSV, beside numpy.loadtxt",
    "durable": "the data directory beside plain file operations; 1,000 kills",
    "service": "fairness, overload, memory and the loss of a replica",
    "soak": "64 clients with mixed calls, conversations, changing weights, cancels and deadlines",
}
GROUPS = {
    "speed": list(PARTS)[: list(PARTS).index("durable")],
    "service": ["service", "soak"],
}
# The packages that a part's figures are compared with.
PEERS = {
    "generation": ["llama-cpp-python"],
    "batching": ["llama-cpp-python", "onnxruntime"],
    "peers": ["torch", "jax", "onnxruntime"],
    "everyday": ["torch"],
    "library": ["numpy", "torch"],
    "jobs": ["torch", "onnxruntime"],
    "shapes": ["torch", "jax", "onnxruntime"],
    "wire": ["torch"],
    "text": ["numpy"],
}
PAGE = ROOT / "docs/performance.md"


def parse_options() -> argparse.Namespace:
    parts = "\n".join(f"  {name:15}{text}" for name, text in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description=__doc__,
        epilog=f"parts:\n{parts}\n\n`speed` is all before `durable`; `service` takes `soak` along.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=["speed"], help="default: speed")
    add("--only", type=re.compile, default="", metavar="REGEX", help="just the rows so named")
    add("--effort", type=float, default=1, help="multiplies the number of rounds")
    add("--seed", type=int, default=0, help="of the random shapes, the kills and the soak")
    add("--soak_seconds", type=float, default=600, help="default: 600; 0 leaves the soak out")
    add("--llama", metavar="MODEL", help="a folder or a Hugging Face name; default: SmolLM2-135M")
    add("--llama_width", type=int, metavar="N", help="random weights this wide; default: 576")
    add("--llama_depth", type=int, metavar="N", help="random weights this deep; default: 30")
    add("--callers", type=int, metavar="N", help="in every row of `batching`; default: 8, 32, 16")
    add("--disk", metavar="FOLDER", help="where `durable` writes up to 9 GiB; default: build/")
    add("--verbose", action="store_true", help="show every random shape")
    add("--record", action="store_true", help="put the tables and the chart in docs/")
    options = parser.parse_args()
    named = (part for name in options.parts for part in GROUPS.get(name, [name]))
    options.parts = list(dict.fromkeys(named))
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part '{part}'")
    if options.record and options.only.pattern:
        parser.error("--record needs whole tables, so it does not go with --only")
    sizes = {name: getattr(options, name) for name in ("llama_width", "llama_depth", "callers")}
    for name, size in sizes.items():
        if size is not None and size < 1:
            parser.error(f"--{name} must be at least 1")
    if (options.llama_width or 0) % 64:
        parser.error("--llama_width must be a multiple of 64, the size of a head")
    if options.llama and (options.llama_width or options.llama_depth):
        parser.error("--llama does not go with --llama_width or --llama_depth")
    if options.record and (options.llama or any(sizes.values())):
        parser.error("--record needs the Llama and the callers that the page describes")
    if options.effort <= 0:
        parser.error("--effort must be above 0")
    return options


def markdown(row: Row, *, for_docs: bool) -> str:
    digits = 0 if isinstance(row.figure, int) or abs(row.figure) >= 100 else 2
    figure = f"{row.figure:.{digits}f}" if row.met else f"**{row.figure:.{digits}f}** (missed)"
    bounds = ("≥", row.at_least), ("≤", row.at_most)
    goal = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
    detail = row.detail if for_docs else "; ".join(filter(None, (row.detail, row.unrecorded)))
    return f"| {row.name} | {figure} | {goal} | {detail} |"


def print_table(rows: Iterator[Row]) -> tuple[list[Row], str]:
    seen, lines = [], ["| Test | Figure | Goal | Measured |\n| --- | ---: | --- | --- |"]
    print(lines[0], flush=True)
    for row in rows:
        if row.recorded:
            seen.append(row)
            lines.append(markdown(row, for_docs=True))
        print(markdown(row, for_docs=False), flush=True)
    return seen, "\n".join(lines)


def caption(part: str) -> str:
    """Each table names its machine, since each can be recorded on its own."""
    cpu = cpu_info("model name") or platform.machine()
    peers = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PEERS.get(part, []))
    return f"Measured on {THREADS} cores of {cpu}{', with ' * bool(peers)}{peers}."


def record(part: str, table: str) -> None:
    between_marks = rf"(?s)(?<=<!-- {part} -->\n).*?(?=<!-- end -->)"
    text, found = re.subn(between_marks, lambda _: f"{table}\n", PAGE.read_text(), count=1)
    require(found == 1, f"{PAGE} has no marks for the table '{part}'")
    PAGE.write_text(text)


def main() -> int:
    options = parse_options()
    every_row = []
    for part in options.parts:
        print(f"\n## {part}: {PARTS[part]}\n")
        rows, table = print_table(importlib.import_module(f"bench.{part}").rows(options))
        every_row += rows
        print(f"\n{caption(part)}")
        if options.record and rows:
            record(part, f"{table}\n\n{caption(part)}")
        if part == "peers" and rows:
            chart = ROOT / ("docs" if options.record else "build") / "performance.svg"
            importlib.import_module("bench.chart").draw(rows, chart)
            print(f"\nThe chart is {chart}")
    missed = sum(not row.met for row in every_row)
    print(f"\n{missed} of {len(every_row)} rows miss their goal.")
    return 1 if missed or not every_row else 0


if __name__ == "__main__":
    sys.exit(main())
