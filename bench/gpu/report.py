#!/usr/bin/env python3
"""Proves Halfpipe on this machine's GPUs and writes report.md. Exits with 0 if all checks pass."""

import argparse
import contextlib
import importlib
import os
import platform
import sys
import tempfile
import threading
import time
from pathlib import Path

from bundle import FOLDER, Bundle
from findings import Findings

# Each part's title, module and function. A module is imported only for its own part, so that a
# missing Python package fails no other.
PARTS = {
    "suites": ("Device and kernel suites", "suites", "run_suites"),
    "service": ("Server and client", "service_check", "check_service"),
    "programs": ("Single programs", "benchmark", "run_benchmark"),
    "models": ("Models", "models", "run_models"),
    "cohorts": ("Cohorts", "cohorts", "run_cohorts"),
    "first_call": ("The first call", "first_call", "run_first_calls"),
}
BENCHMARKS = ["programs", "models", "cohorts", "first_call"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--out", type=Path, default=Path("gpu-report"), help="a folder to write")
    add("--parts", nargs="+", choices=PARTS, help="by default all, or with --cases the benchmarks")
    add("--cases", nargs="+", help="rows of the benchmarks, such as minilm, one_row.f16 or 'gelu*'")
    add("--tests", default="*", help="a --gtest_filter for the suites")
    add("--off", default="none", help="what the single programs go without, as for gpu-timer")
    options = parser.parse_args()
    options.parts = options.parts or (BENCHMARKS if options.cases else list(PARTS))
    return options


def preload(modules: list[str]) -> None:
    """Importing PyTorch and transformers takes seconds, which can pass while the suites run."""
    for module in modules:
        with contextlib.suppress(Exception):  # Its own part will report that.
            importlib.import_module(module)


def describe_machine(bundle: Bundle) -> str:
    facts = [platform.platform(), f"{len(os.sched_getaffinity(0))} cores"]
    if torch := sys.modules.get("torch"):
        facts.append(f"PyTorch {torch.__version__}")
        if not bundle.on_cpu and torch.cuda.is_initialized():
            facts.append(torch.cuda.get_device_name())
    if transformers := sys.modules.get("transformers"):
        facts.append(f"transformers {transformers.__version__}")
    return ", ".join(facts) + "."


def write_report(bundle: Bundle, options: argparse.Namespace) -> bool:
    """Returns whether every check passed."""
    version = (FOLDER / "version").read_text().strip()
    report = options.out / "report.md"
    sections: list[str] = []
    failed = []

    def write(verdict: str) -> None:
        heading = f"# Halfpipe {version} with --device={bundle.device}"
        report.write_text("\n\n".join([heading, describe_machine(bundle), *sections, verdict, ""]))

    parts = [part for part in PARTS if part in options.parts]
    loader = threading.Thread(target=preload, args=[[PARTS[part][1] for part in parts]])
    loader.start()
    begin = time.monotonic()
    for part in parts:
        title, module, function = PARTS[part]
        print(f"\n## {title}", flush=True)
        start = time.monotonic()
        if part != "suites":
            loader.join()
        findings = Findings(bundle)
        arguments = {"suites": [options.tests], "programs": [options.off]}.get(part, [])
        with findings.attempt(title):
            getattr(importlib.import_module(module), function)(bundle, findings, *arguments)
        loader.join()
        if findings.failures:
            failed.append(title)
        if text := findings.text():
            outcome = "FAILED" if findings.failures else "passed"
            sections += [f"## {title}: {outcome} in {time.monotonic() - start:.0f} s", text]
            print(f"\n{sections[-2]}", flush=True)
        # A run that is cut short still leaves what it found.
        write("Not finished.")
    if not sections:
        failed.append("no case matches --cases")
    if lines := bundle.kernels_switched_off():
        failed.append("the servers' self-check")
        sections += ["## Kernels that a server switched off", "\n".join(f"- {x}" for x in lines)]
    verdict = f"FAILED: {', '.join(failed)}." if failed else "Every check passed."
    write(verdict)
    print(f"\n{verdict} It took {time.monotonic() - begin:.0f} s. See {report}.")
    return not failed


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(options.device, options.out, Path(scratch), options.cases or ["*"])
        return 0 if write_report(bundle, options) else 1


if __name__ == "__main__":
    sys.exit(main())
