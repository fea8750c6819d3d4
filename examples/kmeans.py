"""k-means over resident embeddings: sorts lines into topics, and checks each step with NumPy."""

import sys
import time
from pathlib import Path

import halfpipe
import numpy as np
from search import Index, load_tokenizer, python_summaries
from service import EXAMPLES, argument_parser, connect, model_folder

STEP = (EXAMPLES / "kmeans.hp").read_text()
TOLERANCE = 1e-5


def check_step(
    points: np.ndarray, before: np.ndarray, nearest: np.ndarray, after: np.ndarray
) -> None:
    """Two centres may be so nearly as close to a point that either is right."""
    distances = (before**2).sum(axis=1) - 2 * points @ before.T
    excess = distances[np.arange(len(points)), nearest] - distances.min(axis=1)
    means = before.copy()
    for cluster in np.unique(nearest):
        means[cluster] = points[nearest == cluster].mean(axis=0)
    if not max(excess.max(), np.abs(after - means).max()) <= TOLERANCE:
        sys.exit(f"A step differs from NumPy's by more than {TOLERANCE}.")


def cluster(client: halfpipe.Client, index: Index, count: int, most_steps: int) -> np.ndarray:
    """Returns each line's cluster. The centres stay on the server too, and each step moves them."""
    name, rows = f"{index.name}_centres", len(index.lines)
    inputs = {"points": halfpipe.Resident(index.name), "centres": halfpipe.Resident(name)}
    seeds = np.random.default_rng(0).choice(rows, count, replace=False)
    client.run(f"f32({index.name}[seeds])", {"seeds": seeds}, store={"result": name}, ttl=3600)
    points, centres = (client.get(each).astype(np.float64) for each in (index.name, name))
    nearest, steps, seconds, has_settled = np.full(rows, -1), 0, 0.0, False
    while steps < most_steps and not has_settled:
        start = time.monotonic()
        step = client.run(STEP, inputs, store={"moved": name}, ttl=3600)
        steps, seconds = steps + 1, seconds + time.monotonic() - start
        has_settled, nearest = np.array_equal(step["nearest"], nearest), step["nearest"]
        before, centres = centres, client.get(name).astype(np.float64)
        check_step(points, before, nearest, centres)
    client.delete(name)
    print(f"{steps} steps took {seconds * 1000:.0f} ms, and each agrees with NumPy")
    return nearest


def main() -> None:
    parser = argument_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    add = parser.add_argument
    add("--lines", type=Path, help="a text file; by default Python's docstrings")
    add("--clusters", type=int, default=20, help="default: 20")
    add("--steps", type=int, default=100, help="at most; default: 100")
    add("--show", type=int, default=3, help="how many lines of each cluster; default: 3")
    options = parser.parse_args()
    text = options.lines.read_text("utf-8").splitlines() if options.lines else python_summaries()
    lines = list(dict.fromkeys(line for line in text if line.strip()))
    if not 1 <= options.clusters <= len(lines):
        parser.error(f"--clusters must be from 1 to the number of distinct lines, {len(lines)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    folder = model_folder(options.model)
    with connect(options.server, f"--load=minilm={folder}", "--load_dtype=f16") as client:
        index = Index(client, load_tokenizer(folder))
        index.add(lines)
        nearest = cluster(client, index, options.clusters, options.steps)
        client.delete(index.name)
    for number in np.argsort(-np.bincount(nearest), kind="stable"):
        members = np.random.default_rng(0).permutation(np.flatnonzero(nearest == number))
        print(f"{len(members)} lines")
        for row in members[: options.show]:
            print(f"  {index.lines[row]}")


if __name__ == "__main__":
    main()
