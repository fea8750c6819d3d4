"""Times calls as one cohort, beside the same calls in turn. The suites check cohorts' results."""

import re

from bundle import Bundle, CheckFailed
from findings import Findings

CALLS = 8
METHOD = f"""Medians by the host's clock, of {CALLS} calls with resident inputs and outputs and no \
server. They run in turn on one stream, and then as one cohort."""

LAYER = """\
h = f16(rms_norm(x, 1, eps=1e-6))
mixed = attention(reshape(h @ q.T, [32, 1, -1]), keys, values)
y = x + reshape(mixed, [1, -1]) @ o.T
h = f16(rms_norm(y, 1, eps=1e-6))
out = f32(y + f16(silu(h @ gate.T) * (h @ up.T) / 1024) @ down.T)
return out"""


def all_cases(shrink: int) -> dict[str, str]:
    width, wide = 4096 // shrink, 14336 // shrink
    cache = [8, 2048 // shrink, width // 32]
    layer = {
        "x": [1, width],
        **dict.fromkeys(["q", "o"], [width, width]),
        **dict.fromkeys(["keys", "values"], cache),
        **dict.fromkeys(["gate", "up"], [wide, width]),
        "down": [width, wide],
    }
    search = {"q": [1, 384], "corpus": [10_000_000 // shrink**3, 384]}
    cases = {
        "cohort_one_row": ("x @ w.T", {"x": [1, width], "w": [wide, width]}),
        "cohort_llama_layer": (LAYER, layer),
        "cohort_top_100": ("scores, rows = topk(f32(q @ corpus.T), 100)", search),
    }
    return {
        name: f"{program} with {'; '.join(f'{x}=f16{shape}' for x, shape in shapes.items())}"
        for name, (program, shapes) in cases.items()
    }


def run_cohorts(bundle: Bundle, findings: Findings) -> None:
    cases = all_cases(shrink=16 if bundle.on_cpu else 1)
    chosen = {name: case for name, case in cases.items() if bundle.wants(name)}
    if not chosen:
        return
    findings.say("These small CPU runs only prove the benchmark." if bundle.on_cpu else METHOD)
    findings.table("Case", "In turn, ms", "As a cohort, ms", "Gain")
    flags = [f"--cpu={bundle.on_cpu}", f"--kernel_cache={bundle.kernel_cache}", f"--cohort={CALLS}"]
    for name, case in chosen.items():
        with findings.row(name) as cells:
            output, failure = bundle.run("gpu-timer", *flags, case, seconds=60)
            times = re.search(r"in turn +(\S+) ms +as a cohort +(\S+) ms", output)
            if failure or not times:
                raise CheckFailed(f"gpu-timer {failure}:\n{output[-1500:]}")
            cells += [*times.groups(), f"{float(times[1]) / float(times[2]):.2f}"]
