"""`isin` beside NumPy: integers, which go through a key set, and the types that do not."""

import itertools

import numpy as np
import pytest
from numpy_judge import assert_as_numpy, run_in_numpy

INTEGERS = (np.bool_, np.uint8, np.int8, np.int32, np.int64)
# The prelude's hash multiplies by this, modulo 2^64.
HASH_FACTOR = 0x9E3779B97F4A7C15


def with_hashes(hashes):
    """The integers that have these hashes, as a client who knows the factor would choose them."""
    inverse = pow(HASH_FACTOR, -1, 2**64)
    return np.array([each * inverse % 2**64 for each in hashes], np.uint64).view(np.int64)


def assert_isin(server, x, tests):
    got = server.run("isin(x, tests)", {"x": x, "tests": tests})["result"]
    # Python compares integers with floats exactly, where NumPy would round both to float64.
    members = set(tests.ravel().tolist())
    want = np.array([each in members for each in x.ravel().tolist()], bool).reshape(x.shape)
    assert_as_numpy(got, want)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 63, 64, 65, 2000, 5000, 70000])
def test_any_number_of_keys_with_repeats(server, rng, count):
    for bound in (10, 3 * count + 1, 2**63):
        tests = rng.integers(-bound, bound, count)
        others = rng.integers(-bound, bound, 9000)
        assert_isin(server, rng.permutation(np.r_[tests[:3000], tests[:99] ^ 1, others]), tests)


def test_every_pair_of_types(server, rng):
    values = np.r_[rng.integers(-300, 300, 400), 2**31 - 1, -(2**31), 2**32 + 5, 2**53 + 1, 2**53]
    for own, other in itertools.product((*INTEGERS, np.float32), repeat=2):
        assert_isin(server, values.astype(own), values[::2].astype(other))


def test_nan_matches_nothing_and_zeros_match(server):
    odd = np.float32([np.nan, -0.0, np.inf, 0.5, 2**63])
    for x in (odd, np.float16([0, np.nan, -np.inf]), np.array([0, 1, 2**63 - 1])):
        assert_isin(server, x, odd)
        assert_isin(server, odd, x)


def test_keys_whose_hashes_collide_or_lie_at_the_ends(server):
    for start in (0, 2**63 - 500, 2**64 - 500):
        keys = with_hashes(range(start, start + 1000))
        assert_isin(server, keys, keys[::3])
    ends = np.array([-(2**63), -1, 0, 2**63 - 1])
    assert_isin(server, np.r_[ends, ends ^ 1], ends)


@pytest.mark.parametrize(
    "scores",
    [
        "where(isin(arange(len(items)), seen), -inf, items @ q[0])",
        "where(~np.isin(ids, seen), q[:2] @ items.T, -np.inf)",
        "where(isin(ids, seen, invert=True), q @ items.T, -inf)",
        "where(isin(ids, seen)[:, None], -inf, items @ q.T).T",
        "where(isin(ids, seen) | isin(ids % 7, [1, 2]), -inf, items @ q[0])",
    ],
)
def test_a_search_leaves_out_what_was_seen(server, rng, scores):
    program = f"values, best = topk({scores}, 10)"
    residents = {
        "items": rng.integers(-9, 10, (20000, 16)).astype(np.float32),
        "q": rng.integers(-9, 10, (5, 16)).astype(np.float32),
        "ids": rng.integers(0, 30000, 20000).astype(np.int32),
    }
    server.client.put_many(residents)
    for count in (0, 1, 700, 20000):
        inputs = {"seen": rng.integers(-5000, 35000, count)}
        got, want = server.run(program, inputs), run_in_numpy(program, residents | inputs)
        assert_as_numpy(got["values"], want["values"])
        assert_as_numpy(got["best"], want["best"])
