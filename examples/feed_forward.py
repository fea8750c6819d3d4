"""Runs a MiniLM feed-forward block in f16 through the CLI, and compares it with PyTorch in f32."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from service import BIN, EXAMPLES, argument_parser, connect, model_folder

ROWS = 4096
TOLERANCE = 0.002


def with_cli(address: str, x: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), x)
        arguments = [f"--file={EXAMPLES / 'feed_forward.hp'}", "x=x.npy", "--out=y.npy", "--stats"]
        command = [str(BIN / "halfpipe"), "run", f"--server={address}", *arguments]
        subprocess.run(command, cwd=folder, check=True)
        return np.load(Path(folder, "y.npy"))


def with_torch(checkpoint: Path, x: np.ndarray) -> np.ndarray:
    weights = load_file(checkpoint)

    def linear(rows: torch.Tensor, name: str) -> torch.Tensor:
        prefix = f"encoder.layer.0.{name}.dense"
        return rows @ weights[f"{prefix}.weight"].T + weights[f"{prefix}.bias"]

    hidden = torch.nn.functional.gelu(linear(torch.from_numpy(x).float(), "intermediate"))
    return linear(hidden, "output").numpy()


def main() -> None:
    options = argument_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2").parse_args()
    checkpoint = model_folder(options.model) / "model.safetensors"
    x = np.random.default_rng(0).standard_normal((ROWS, 384)).astype(np.float16)
    with connect(options.server, f"--load=minilm={checkpoint}", "--load_dtype=f16") as client:
        got = with_cli(client.address, x)
    want = with_torch(checkpoint, x)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    print(f"{ROWS} rows differ from PyTorch by {error:.4%} in norm")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.1%}.")


if __name__ == "__main__":
    main()
