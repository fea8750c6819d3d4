#!/usr/bin/env python3
"""Proves Halfpipe on this machine's GPUs and writes report.md. Exits with 0 if all checks pass."""

import argparse
import platform
import sys
import time
import traceback
from pathlib import Path

import torch
from benchmark import run_benchmark
from bundle import FOLDER, Bundle, CheckFailed
from service_check import check_service


def run_suite(bundle: Bundle, tests: str, seconds: int) -> str:
    output = bundle.run("gpu-suite", f"--gtest_filter={tests}", seconds=seconds)
    passed = output.count("[       OK ]")
    if passed == 0:
        raise CheckFailed(f"no test matches {tests}")
    return f"{passed} tests passed."


CHECKS = {
    "Device and kernel suites": lambda bundle: run_suite(bundle, "-*.Functions*", 240),
    "Functions": lambda bundle: run_suite(bundle, "*.Functions*", 90),
    "Server and client": check_service,
    "Benchmark": run_benchmark,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="a folder to write")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    bundle = Bundle(options.device, options.out)

    sees_gpu = options.device == "cuda" and torch.cuda.is_available()
    hardware = torch.cuda.get_device_name() if sees_gpu else "no GPU"
    version = (FOLDER / "version").read_text().strip()
    parts = [
        f"# Halfpipe {version} with --device={options.device}",
        f"{platform.platform()}, {hardware}, PyTorch {torch.__version__}.",
    ]
    report = options.out / "report.md"
    failed = []
    for title, check in CHECKS.items():
        start = time.monotonic()
        try:
            text = check(bundle)
        except Exception as error:  # One failure must not cost the other checks their turn.
            failed.append(title)
            cause = str(error) if isinstance(error, CheckFailed) else traceback.format_exc()
            text = f"```\n{cause.strip()}\n```"
        outcome = "FAILED" if title in failed else "passed"
        parts += [f"## {title}: {outcome} in {time.monotonic() - start:.0f} s", text]
        print(*parts[-2:], sep="\n\n", end="\n\n", flush=True)
        # A run that is cut short still leaves what it found.
        report.write_text("\n\n".join([*parts, "Not finished.\n"]))
    verdict = f"FAILED: {', '.join(failed)}." if failed else "Every check passed."
    report.write_text("\n\n".join([*parts, verdict + "\n"]))
    print(f"{verdict} See {report}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
