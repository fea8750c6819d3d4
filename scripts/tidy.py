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
    # Checks the annotations of kernels/base/mutex.h, which GCC ignores.
    "--extra-arg=-Wthread-safety",
    # The commands were written for GCC.
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
]

# Parsing these is half of the work. A source gets the first set that it includes anyway, so a
# precompiled header cannot hide a missing #include.
STATUS = "absl/status/statusor.h"
HEADER_SETS = [
    (STATUS, "gmock/gmock.h"),
    (STATUS, "gtest/gtest.h"),
    (STATUS, "google/protobuf/message.h"),
    (STATUS,),
]

# An entry of compile_commands.json.
Command = dict[str, str]


def for_clang(command: Command) -> Command:
    """Drops what only GCC can read, its precompiled header included."""
    gcc_only = r" -include \S*cmake_pch\.hxx| -fno-ipa-icf"
    return {**command, "command": re.sub(gcc_only, "", command["command"])}


def generate_headers(build: Path) -> None:
    """Runs protoc and the other generators, and compiles nothing."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "targets", "all"], text=True)
    headers = re.findall(r"^([^/].*\.(?:h|inc)): CUSTOM_COMMAND$", listing, re.MULTILINE)
    subprocess.run(["ninja", "--quiet", "-C", build, *headers], check=True)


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


@functools.cache
def precompile(headers: tuple[str, ...], flags: tuple[str, ...], folder: Path) -> str:
    header = Path(tempfile.mkdtemp(dir=folder), "headers.h")
    header.write_text("".join(f"#include <{name}>\n" for name in headers))
    options = ["-x", "c++-header", "-fpch-instantiate-templates", *flags]
    subprocess.run(["clang++-22", *options, header, "-o", f"{header}.pch"], check=True)
    return f"{header}.pch"


def header_arguments(command: Command, includes: list[str], folder: Path) -> list[str]:
    """Makes clang-tidy use a precompiled header, if one suits the source."""
    flags = tuple(re.findall(r" (-(?:std=|O|f|m|pthread|DNDEBUG|DGTEST)\S*)", command["command"]))
    for headers in HEADER_SETS:
        if all(any(path.endswith(f"/{name}") for path in includes) for name in headers):
            return ["--extra-arg=-include-pch", f"--extra-arg={precompile(headers, flags, folder)}"]
    return []


def check(source: str, arguments: list[str], record: Path | None) -> bool:
    start = time.monotonic()
    result = subprocess.run(
        [*TIDY, *arguments, source], capture_output=True, text=True, check=False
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
    pending: list[tuple[str, list[str], Path | None]] = []
    for command in commands:
        source = command["file"]
        read = includes.get(source, [])
        record = cache / source_digest(command, read, build) if read else None
        if not (record and record.exists()):
            arguments = [f"-p={database.parent}", *header_arguments(command, read, database.parent)]
            pending.append((source, arguments, record))
    print(f"{len(commands) - len(pending)} of {len(commands)} sources have passed before")
    # Slow ones first, so that no core is left idle at the end.
    pending.sort(key=lambda job: len(includes.get(job[0], [])), reverse=True)
    with ThreadPoolExecutor(JOBS) as pool:
        results = list(pool.map(lambda job: check(*job), pending))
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
    commands = [for_clang(known[source]) for source in sources if source in known]
    if not commands:
        return 0
    generate_headers(build)
    args.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = check_all(commands, build, args.cache, Path(folder, "compile_commands.json"))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
