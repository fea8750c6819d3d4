"""Fails if a stage of CI ran no test, or skipped one for a reason that is not expected.

Usage: check_skips.py STAGE FOLDER, where FOLDER holds the JUnit reports of GoogleTest and pytest.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

EXPECTED = Path(__file__).resolve().parent.parent / "tests/expected_skips.toml"


def skip_reason(case: ElementTree.Element) -> str | None:
    if case.get("status") == "notrun":
        return "it is disabled"
    skipped = case.find("skipped")
    if skipped is None:
        return None
    # GoogleTest puts the file and line first.
    return skipped.get("message", "").strip().rpartition("\n")[2]


def complaints(stage: str, folder: Path, expected: dict[str, list[str]]) -> Iterator[str]:
    reports = sorted(folder.glob("*.xml"))
    if not reports:
        yield f"{folder} holds no test report"
    for report in reports:
        cases = list(ElementTree.parse(report).iter("testcase"))
        if not cases:
            yield f"{report.stem} ran no test"
        for case in cases:
            reason = skip_reason(case)
            if reason is not None and stage not in expected.get(reason, []):
                name = f"{case.get('classname')}.{case.get('name')}"
                yield f"{name} was skipped, which {EXPECTED.name} does not allow: {reason}"


if __name__ == "__main__":
    allowed = tomllib.loads(EXPECTED.read_text(encoding="utf-8"))
    sys.exit("\n".join(complaints(sys.argv[1], Path(sys.argv[2]), allowed)) or 0)
