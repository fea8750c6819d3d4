"""A real server under the command-line client, compared with PyTorch on the CPU."""

import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
from bundle import Bundle, CheckFailed
from findings import Findings
from torch.nn import functional


def check_service(bundle: Bundle, findings: Findings) -> None:
    torch.manual_seed(1)
    # More rows than one band or one message holds.
    x, w, b = (torch.randn(shape).half().float() for shape in [(9000, 512), (1024, 512), (1024,)])
    w = w / 16
    y = functional.gelu(x @ w.T + b)
    ids = torch.tensor([3, -1, 700])
    cases = {
        "gelu(x @ w.T + b)": y,
        "y[ids] * 2": y[ids] * 2,
        "softmax(layer_norm(y, b, 0) / 4)": (functional.layer_norm(y, [1024], b) / 4).softmax(-1),
        "scores, places = topk(f32(w[:4] @ x.T), 10); return scores": (w[:4] @ x.T).topk(10)[0],
    }

    with tempfile.TemporaryDirectory() as name, bundle.server() as address:
        cli = functools.partial(bundle.cli, address)
        folder = Path(name)
        np.save(folder / "ids.npy", ids.numpy())
        for key, tensor in {"x": x, "w": w, "b": b}.items():
            np.save(folder / f"{key}.npy", tensor.half().numpy())
        for key in "wb":
            cli("put", key, f"{folder}/{key}.npy")
        cli("run", "y = gelu(x @ w.T + b)", f"x={folder}/x.npy", "--store=y=y")

        def expect(what: str, want: torch.Tensor) -> None:
            got = np.load(folder / "out.npy").astype(np.float32)
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-2, atol=2e-5, err_msg=what)
            (folder / "out.npy").unlink()

        out = f"--out={folder}/out.npy"
        for program, want in cases.items():
            used = [key for key in ["x", "ids"] if key in re.findall(r"\w+", program)]
            inputs = [f"{key}={folder}/{key}.npy" for key in used]
            with findings.attempt(program):
                stats = cli("run", program, *inputs, out, "--stats")
                if bundle.device not in stats:
                    raise CheckFailed(f"it did not run on {bundle.device}: {stats}")
                expect(program, want)
        cli("get", "y", out)
        expect("the stored result", y)
        findings.say(f"Compared {len(cases)} programs and a stored result with PyTorch.")
        findings.say(f"```\n{cli('info').strip()}\n```")
