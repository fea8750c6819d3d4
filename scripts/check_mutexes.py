"""Checks that every mutex is one that Clang can analyze, and says what it guards.

Clang checks accesses to annotated members, but not that anything is annotated. Run this with the
C++ files to check as arguments.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

WRAPPER = "kernels/base/mutex.h"
UNANNOTATED = re.compile(r"\bstd::(\w*mutex|condition_variable\w*)\b")
DECLARATION = re.compile(r"^\s*(?:mutable |static )?Mutex (\w+)\b")


def violations(file: Path) -> Iterator[str]:
    if file.as_posix() == WRAPPER:
        return
    text = file.read_text(encoding="utf-8")
    for number, line in enumerate(text.splitlines(), 1):
        code = line.partition("//")[0]
        if found := UNANNOTATED.search(code):
            yield f"{file}:{number}: has {found[0]}; use {WRAPPER}"
        mutex = DECLARATION.match(code)
        if mutex and not re.search(rf"GUARDED_BY\(\s*{mutex[1]}\s*\)", text):
            yield f"{file}:{number}: nothing is ABSL_GUARDED_BY({mutex[1]})"


if __name__ == "__main__":
    sys.exit("\n".join(line for name in sys.argv[1:] for line in violations(Path(name))) or 0)
