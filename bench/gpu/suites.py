"""The device and kernel suites, as shards that share the GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from bundle import Bundle
from findings import Findings

# Most of a shard's time goes to compiling kernels. Each also holds a context on the GPU.
MOST_SHARDS = 12


def run_suites(bundle: Bundle, findings: Findings, tests: str) -> None:
    shards = min(len(os.sched_getaffinity(0)), MOST_SHARDS)

    def run_shard(index: int) -> tuple[str, str]:
        env = {
            "HALFPIPE_DEVICE": bundle.device,
            "HALFPIPE_KERNEL_CACHE": str(bundle.kernel_cache),
            "GTEST_TOTAL_SHARDS": str(shards),
            "GTEST_SHARD_INDEX": str(index),
        }
        return bundle.run("gpu-suite", f"--gtest_filter={tests}", seconds=200, env=env)

    with ThreadPoolExecutor(shards) as pool:
        results = list(pool.map(run_shard, range(shards)))

    passed: list[tuple[int, str]] = []
    for index, (output, failure) in enumerate(results):
        passed += [(int(ms), name) for name, ms in re.findall(r"OK \] (\S+) \((\d+) ms", output)]
        # Each is a test's name and then its output, up to the start of the next.
        runs = [run.partition("\n") for run in output.split("[ RUN      ] ")[1:]]
        failed = [run for run in runs if f"[  FAILED  ] {run[0]}" in run[2]]
        for name, _, text in failed:
            findings.fail(name, text[:1500])
        if failure and not (failed and " ran. (" in output):
            findings.fail(f"shard {index} {failure}, and may have left tests unrun", output[-1500:])
    if not passed and not findings.failures:
        findings.fail("the filter", f"no test matches {tests}")
    findings.say(f"{len(passed)} tests passed, in {shards} shards.")
    if slowest := sorted(passed, reverse=True)[:3]:
        findings.say("Slowest: " + ", ".join(f"{name} {ms / 1e3:.1f} s" for ms, name in slowest))
