"""What `isin` adds to a search: the top 10 of a million items, without 2,000 that were seen."""

import argparse
import functools
from collections.abc import Iterator

import numpy as np

from bench.measure import Row, normal, race, require, timed, times
from bench.server import Server

ITEMS, WIDTH, SEEN, K = 1_000_000, 64, 2_000, 10
# For each row: the scores, the items' ids, and the shape of `q`.
CASES = {
    "by position": ("items @ q", "arange(len(items))", (WIDTH,)),
    "by i64 ids": ("items @ q", "ids", (WIDTH,)),
    "by i64 ids, for 3 queries": ("q @ items.T", "ids", (3, WIDTH)),
    "by i64 ids, for 8 queries": ("q @ items.T", "ids", (8, WIDTH)),
}


def check(name: str, best: np.ndarray, scores: np.ndarray, is_seen: np.ndarray) -> None:
    """Compares scores, since rounding to f16 may reorder items that nearly tie."""
    require(not is_seen[best].any(), f"{name}: a seen item was returned")
    want = np.sort(scores[..., ~is_seen])[..., : -K - 1 : -1]
    got = np.take_along_axis(scores, best, -1)
    require(np.allclose(got, want, rtol=2e-3), f"{name}: wrong result")


def rows(options: argparse.Namespace) -> Iterator[Row]:
    named = {f"The top 10 without 2,000 seen items, {how}": case for how, case in CASES.items()}
    chosen = {name: case for name, case in named.items() if options.only.search(name)}
    if not chosen:
        return
    rng = np.random.default_rng(options.seed)
    items, ids = normal(rng, (ITEMS, WIDTH), "f16"), rng.integers(0, 2**63, ITEMS)
    with Server() as server:
        client = server.client
        client.put_many({"items": items, "ids": ids})
        for name, (product, keys, shape) in chosen.items():
            q = normal(rng, shape, "f16")
            scores = q.astype(np.float32) @ items.astype(np.float32).T
            own_ids = ids if keys == "ids" else np.arange(ITEMS)
            # Half are the best items, so that a filter which does nothing fails the check.
            favourites = np.argsort(np.atleast_2d(scores).max(axis=0))[-SEEN // 2 :]
            seen = rng.permutation(np.r_[own_ids[favourites], rng.choice(own_ids, SEEN // 2)])
            filtered = functools.partial(
                client.run,
                f"_, best = topk(where(isin({keys}, seen), -inf, {product}), {K})",
                {"q": q, "seen": seen},
            )
            plain = functools.partial(client.run, f"_, best = topk({product}, {K})", {"q": q})
            check(name, filtered()["best"], scores, np.isin(own_ids, seen))
            contenders = {"filtered": timed(filtered), "unfiltered": timed(plain)}
            seconds = race(contenders, max(round(6 * options.effort), 1), 0.15)
            ratio = seconds["filtered"] / seconds["unfiltered"]
            yield Row(name, ratio, times(seconds), at_most=1.5)
