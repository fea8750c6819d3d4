"""Runs clang-tidy on the sources that have not already passed as they now stand.

A pass is remembered under a digest of the tool, its settings, the compile command and every file
that the source includes. Paths in the digest are relative, so all clones share their results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = len(os.sched_getaffinity(0))
TIDY = [
    "clang-tidy-22",
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
    # The commands were written for GCC.
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
]

# An entry of compile_commands.json.
Command = dict[str, str]


def without_precompiled_header(command: Command) -> Command:
    """Clang cannot read GCC's precompiled headers, and they would hide a missing #include."""
    return {**command, "command": re.sub(r" -include \S*cmake_pch\.hxx", "", command["command"])}


def generate_headers(build: Path, commands: list[Command]) -> None:
    """Builds what the sources' targets generate, and compiles nothing."""
    names = {re.findall(r"CMakeFiles/([^/]+)\.dir/", c["command"])[-1] for c in commands}
    targets = [f"cmake_object_order_depends_target_{name}" for name in sorted(names)]
    subprocess.run(["ninja", "--quiet", "-C", build, *targets], check=True)


def scan_includes(database: Path) -> dict[str, list[str]]:
    """The files that each source reads. One that cannot be preprocessed is left out."""
    scan = subprocess.run(
        ["clang-scan-deps-22", f"-compilation-database={database}", "-format=experimental-full"],
        capture_output=True,
        check=False,
    )
    units = json.loads(scan.stdout or "{}").get("translation-units", [])
    return {c["input-file"]: c["file-deps"] for unit in units for c in unit["commands"]}


@functools.cache
def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@functools.cache
def tool_digest() -> str:
    # The later lines name the host's CPU.
    version = subprocess.check_output([TIDY[0], "--version"], text=True).splitlines()[0]
    return " ".join([version, *TIDY, file_digest(ROOT / ".clang-tidy")])


def source_digest(command: Command, includes: list[str], build: Path) -> str:
    lines = [tool_digest(), command["command"], *(f"{p} {file_digest(p)}" for p in includes)]
    text = "\n".join(lines).replace(str(build), "<build>").replace(str(ROOT), "<root>")
    return hashlib.sha256(text.encode()).hexdigest()


def check(source: str, database: Path, record: Path | None) -> bool:
    start = time.monotonic()
    result = subprocess.run(
        [*TIDY, "-p", database.parent, source], capture_output=True, text=True, check=False
    )
    passed = result.returncode == 0
    line = f"{os.path.relpath(source, ROOT)} ({time.monotonic() - start:.0f} s)"
    print(line if passed else f"{line} FAILED\n{result.stdout}{result.stderr}", flush=True)
    if passed and record:
        record.touch()
    return passed


def check_all(commands: list[Command], build: Path, cache: Path, database: Path) -> bool:
    database.write_text(json.dumps(commands))
    includes = scan_includes(database)
    pending: dict[str, Path | None] = {}
    for command in commands:
        source = command["file"]
        if source not in includes:
            pending[source] = None
        elif not (record := cache / source_digest(command, includes[source], build)).exists():
            pending[source] = record
    print(f"{len(commands) - len(pending)} of {len(commands)} sources have passed before")
    # Slow ones first, so that no core is left idle at the end.
    order = sorted(pending, key=lambda source: len(includes.get(source, [])), reverse=True)
    with ThreadPoolExecutor(JOBS) as pool:
        results = list(pool.map(lambda source: check(source, database, pending[source]), order))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("files", type=Path, nargs="+", help="headers are checked with their users")
    args = parser.parse_args()

    build = args.build.resolve()
    known = {c["file"]: c for c in json.loads((build / "compile_commands.json").read_text())}
    sources = [str(file.resolve()) for file in args.files if file.suffix == ".cc"]
    for source in sources:
        if source not in known:
            print(f"{os.path.relpath(source, ROOT)} is not part of this build, and is not checked")
    commands = [without_precompiled_header(known[source]) for source in sources if source in known]
    if not commands:
        return 0
    generate_headers(build, commands)
    args.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = check_all(commands, build, args.cache, Path(folder, "compile_commands.json"))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
