"""What may go in, and what comes out."""

import tracemalloc

import halfpipe
import ml_dtypes
import numpy as np
import pytest
from harness import BIN

TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.int32, np.int64, np.uint8, np.int8, bool]
CONVERTED = {"f8": "f4", "i2": "i4", "u2": "i4", "u4": "i8", "u8": "i8", "q": "i8"}


@pytest.fixture(scope="module")
def narrow():
    """A client whose chunks hold 2 KiB, so that small arrays are streamed."""

    with (
        halfpipe.LocalServer("--max_message_size=4KiB", command=BIN / "halfpipe-server") as server,
        halfpipe.Client(server.address) as client,
    ):
        yield client


def assert_same(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("seed", range(60))
def test_any_type_layout_and_byte_order_comes_back(narrow, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype([*TYPES, *CONVERTED][seed % (len(TYPES) + len(CONVERTED))])
    expected = next((new for old, new in CONVERTED.items() if dtype == old), dtype)
    if dtype.kind != "V" and rng.integers(2):
        dtype = dtype.newbyteorder()
    shape = rng.permutation([1, 2, 5, 1500])[: rng.integers(5)]
    x = np.asarray(rng.integers(0, 100, shape)).astype(dtype)
    x = x[(*(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in shape), ...)]
    x = x.transpose(rng.permutation(x.ndim))
    if rng.integers(3) == 0:
        x = np.broadcast_to(x, (3, *x.shape))
    got = narrow.run("y = x", {"x": x})["y"]
    assert_same(got, x.astype(expected))
    assert got.flags.writeable and got.flags.aligned


def test_a_long_program_leaves_its_inputs_no_room_in_one_message(narrow):
    x = np.arange(500, dtype=np.float32)
    narrow.run(f"x + 1  # {'long' * 600}", {"x": x}, store={"result": "kept"})
    assert_same(narrow.get("kept"), x + 1)


def test_inputs_of_several_sizes_share_a_stream(narrow):
    rng = np.random.default_rng(0)
    x, r, w = (np.float32(rng.integers(-4, 5, s)) for s in [(300, 40), (300, 9), (9, 40)])
    inputs = {"x": x, "r": r, "w": w, "none": np.ones((0, 2), np.int32), "k": 2}
    outputs = narrow.run("y = x @ w.T * k + r; e = none; return y, e", inputs)
    assert list(outputs) == ["e", "y"]
    assert_same(outputs["y"] + 0, x @ w.T * 2 + r + 0)
    assert_same(outputs["e"], inputs["none"])


@pytest.mark.parametrize(
    "value, want",
    [
        (0.1, np.float32(0.1)),
        (True, np.True_),
        ([[1, 2**62]], np.int64([[1, 2**62]])),
        (np.float16(3), np.float16(3)),
        (np.ma.array([1, 2]), np.int64([1, 2])),
        (memoryview(b"ab"), np.uint8([97, 98])),
        (np.frombuffer(b"\0" + np.int32([7, 8]).tobytes(), np.int32, offset=1), np.int32([7, 8])),
    ],
)
def test_other_values_are_read_as_numpy_reads_them(client, value, want):
    assert_same(client.run("x", {"x": value})["result"], want)


@pytest.mark.parametrize(
    "value, kind, cause",
    [
        (np.complex64([1]), TypeError, "complex64"),
        (None, TypeError, "object"),
        ("net.w", TypeError, "halfpipe.Resident"),
        (np.uint64([1, 2**63]), ValueError, "9223372036854775808 does not fit i64"),
        ([1, 2**63 + 1], ValueError, "9223372036854775809 does not fit i64"),
        (2**64, ValueError, "18446744073709551616 does not fit i64"),
        ([[2**63 - 1], [-(2**63) - 1]], ValueError, "-9223372036854775809 does not fit i64"),
        ([[1], [2, 3]], ValueError, "inhomogeneous"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
    ],
)
def test_what_is_no_tensor_is_refused_by_name(client, value, kind, cause):
    with pytest.raises(kind, match=f"'odd'.*{cause}"):
        client.run("odd", {"odd": value})
    with pytest.raises(kind, match=f"'net.odd'.*{cause}"):
        client.put("net.odd", value)


def test_any_byte_but_zero_is_true(client):
    x = np.uint8([0, 1, 2, 255]).view(bool)
    for value in (x, halfpipe.Weights(x, ttl=1)):
        assert client.run("sum(x)", {"x": value})["result"] == 3


@pytest.mark.parametrize("layout", ["dense", "transposed", "wider"])
def test_a_large_array_is_not_copied(client, layout):
    x = np.ones((4096, 4096), np.float64 if layout == "wider" else np.float32)
    tracemalloc.start()
    try:
        y = client.run("x + 1", {"x": x.T if layout == "transposed" else x})["result"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y.min() == y.max() == 2
    assert peak < y.nbytes * 1.2
