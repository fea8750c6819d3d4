"""The library beside NumPy, which runs the very same text."""

import numpy as np
import pytest
from numpy_judge import assert_as_numpy, run_in_numpy

RNG = np.random.default_rng(0)
INPUTS = {
    "x": RNG.standard_normal((3, 4, 5), np.float32),
    "w": RNG.standard_normal((5, 2), np.float32),
    "v": RNG.standard_normal(5, np.float32),
    "odd": np.float32([1, np.nan, -np.inf, 0, np.inf, -0.0, 1, np.nan]),
    "n": RNG.integers(-4, 5, (4, 5)),
    "m": RNG.integers(-4, 5, (5, 5)).astype(np.int32),
    "ids": np.array([2, 0, -1, 2]),
    "times": np.arange(1700000001, 1700000004),
    "ends": np.array([-(2**63), 2**63 - 1, 2**63 - 1]),
    "none": np.zeros((0, 3), np.float32),
}

REDUCTIONS = """
any(n > 3); all(n > -4, axis=0); (n > 0).any(1, keepdims=True); any(none); all(none, axis=0)
any(odd[1:2]); count_nonzero(n, axis=1); n.argmin(); argmin(a=n, axis=0, keepdims=True); prod(n[:2])
n.prod(axis=0); prod(x, axis=(0, 2), keepdims=True); prod(none, axis=0); prod(m[0])
prod(n > 0, axis=1); prod(x.shape); prod(x[0, 0, 0]); sum(m, dtype=int32); sum(n, dtype=float32)
var(x); x.var(axis=(0, 1), keepdims=True); std(n, axis=0, ddof=1); var(x, axis=0, correction=1)
std(v[:1], ddof=1); var(n > 0); std(x * 0.01 + 10, axis=-1) > 0; linalg.norm(v); np.linalg.norm(x)
norm(x, axis=1); norm(n, axis=(0, 1)); norm(w, 'fro'); norm(v, 1); norm(v, inf); norm(v, -inf)
norm(n, 0, axis=1); norm(x, 3, -1, True); norm(v, ord=2); logsumexp(x * 200)
logsumexp(x, axis=(0, 2), keepdims=True); logsumexp(odd[2:3]); logsumexp(n, 1); logsumexp(odd[2:])
logsumexp(odd[2:5]); logsumexp(v, b=abs(v)); trace(m); trace(x, 1, 1, 2); median(x)
median(n, axis=1); median(x, (0, 2), keepdims=True); median(odd); cumsum(n); n.cumsum(0)
cumsum(n > 0, axis=1); cumprod(x, axis=1); cumsum(m, dtype=int32); cumsum(none, axis=0); diff(n)
diff(x, 2, axis=1); diff(n > 0); amax(n, 0); amin(n); var(times); std(times.astype(int32))
std(ends); var(n[:0], axis=1); var(n[:0], axis=0); prod(n, axis=()); mean([v, v * 3], axis=0)
sum([n, n], 0); max([v, -v], axis=0); min([v.sum(), 1]); argmin([v, -v], 0); sum([v[0], v[1]])
cumsum([v[1], v[0]]); sort([v[1], v[0]]); array_equal(n, n); array_equal(n, m)
"""
ORDER = """
sort(odd); argsort(odd); sort(n, axis=None); n.argsort(axis=0); sort(n > 0)
argsort(x, kind='stable'); searchsorted(sort(odd), odd); searchsorted(sort(odd), odd, side='right')
searchsorted(v[:0], n); searchsorted(sort(n[0]), n); searchsorted([1, 3, 5], 3)
sort(v).searchsorted(n, 'right'); searchsorted(v, x, sorter=argsort(v)); searchsorted(arange(1), n)
searchsorted(arange(-3, 3), x); isin(n, ids); isin(n, [1, 2], invert=True); isin(odd, odd)
isin(n, []); isin(2, n); isin(n, 3); isin(n > 0, [True]); isin(n, [0.5, 1.0])
isin(times, 1700000001.0); isin(1700000002.0, times); isin(2.5, [])
searchsorted(times, 1700000001.5); searchsorted(times, 1700000002.0, 'right')
searchsorted(times, nan); isin(n, ids, kind='sort'); isin(n, [], invert=True)
isin(n, range(-9, 2)); isin([[1, 7]], ids); isin(2, [1, 2]); isin(odd, [nan, 0])
isin(ends, ends[:1]); isin(n, [ids[0], ids[1]])
"""
SHAPES = """
stack([n, m[:4]], 1); stack((v, v), axis=-1); stack([x.sum(), x.max()]); stack(x, 1); array([v, -v])
array([[1, 2], [3, 4.5]]); array([[v[0], 1], [2, v[1]]]); array([True]); asarray(n, dtype=float32)
concatenate([n, n], axis=None); concatenate((ids, [7])); hstack([v, v]); hstack([n, n])
vstack([v, n[0] * 1.5]); split(n, 2)[1]; split(x, [1, -1], axis=2)[1]; array_split(v, 3)[1]
split(v, [9])[1]; squeeze(x[:1, :, :1]); x[:1, :1].squeeze(1); expand_dims(n, (0, -1))
expand_dims(3, 0); ravel(x.mT); x.flatten(); x.swapaxes(0, -1); moveaxis(x, (0, 1), (2, 0))
moveaxis(x, -1, 1); x.transpose(); x.transpose((1, 0, 2)); x.reshape(-1, 5); x.reshape((60,))
x.reshape(*x.shape[:-1], 5, 1); x.copy(); broadcast_to(v, (2, 5)); broadcast_to(1, 3); repeat(n, 2)
n.repeat(0, axis=1); repeat(v, [0, 1, 2, 0, 3]); repeat(3, 2); tile(v, 2); tile(n, (2, 1, 3))
tile(x, (2, 0)); flip(x); flip(x, (0, -1)); roll(n, 7); roll(x, (1, -2), (0, 2)); roll(x, 1, (1, 1))
roll(v, ids[2]); roll(none, 1, 0); take(n, ids); n.take(1, axis=1); take(x, [[0, 1]], axis=-1)
take(v, ids[0]); take(v, [9, -2], mode='clip'); take(x, n, 1, mode='wrap'); append(n, 7)
append(n, m, axis=0); pad(n, 1); pad(v, (2, 0), constant_values=(7, 8))
pad(n, ((1, 0), (0, 2)), constant_values=((1, 2), (3, 4))); pad(n > 0, [[1, 2]])
pad(n, 6, 'reflect'); pad(v, (7, 2), mode='wrap'); pad(n, (1, 2), 'edge'); pad(none, 1)
diagonal(n, 2); n.diagonal(-1); diagonal(x, 0, 2, 0); diagonal(n, 9); diag(v, -2); diag(m, 1)
diag(ids > 0, 1)
"""
MAKING = """
zeros(3); zeros((2, 0), int32); ones([2], dtype=bool); ones(2, 'float16'); full(2, 1.5)
full((2, 5), v); full([2], True); zeros_like(m); ones_like(n, dtype=x.dtype); full_like(n, 2.7)
zeros_like(x, shape=2); eye(3); eye(2, 4, 1, dtype=int); identity(2); tri(2, 3); tril(n, 1)
triu(n > 0); triu(x, -1); tril(v); tri(2, k=2**63 - 1); tril(n, 2**63 - 1); arange(3, dtype=float32)
arange(0, 1, 0.25); arange(2.5); arange(5, 0, -2); arange(stop=2); arange(1.0, 0); linspace(0, 1, 5)
linspace(-1, 1, 4, endpoint=False); linspace(2, 3, 1); linspace(0, v, 3)
linspace(-3, 3, 5, dtype=int); meshgrid(v, ids)[1]; meshgrid(v, ids, [1, 2])[2]
"""
ELEMENTWISE = """
square(n); square(3); sign(odd); logical_and(n, v); logical_or(n > 0, 0); logical_xor(n, m[0])
logical_not(odd); (n > 0) ^ (n < 2); n ^ m[0]; n & 6; m | -3; ~m; 6 & 3 ^ 9 | 16; ~5; True ^ True
n ^ True; logaddexp(odd[:, None], odd); logaddexp(n, 1); logaddexp(0, 0); nan_to_num(odd)
nan_to_num(n); nan_to_num(odd, nan=1, posinf=2, neginf=-3); nan_to_num(odd.astype(float16))
x.round(1); round(x * 99, -1); round(n * 5, -1); rint(x); add([1, 2], [3, 4]); subtract(n, 1)
multiply(x, v); divide(n, 2); mod(n, 3); power(n, 2); floor_divide(n, 3); negative(v); reciprocal(v)
equal(n, 1); greater(n, 0); less_equal(n, 0); absolute(n); isclose(odd, odd)
isclose(odd, odd[::-1], equal_nan=True); x.clip(0); clip(n, a_min=-1, a_max=1); x.clip(max=0)
v - [1, 2, 3, 4, 5.5]; [1, 0, 1, 0] * ids; where([True, False], 1, [2, 3]); exp([0.0, 1])
x + np.pi * np.e; v[:, np.newaxis]; np.minimum(v, np.inf); x.astype(int); np.float16(x)
n.astype('float32'); round(1250, -2); round(7, 1); allclose(v, v); allclose(v, 1)
np.sqrt(2).astype(float16)
"""
PRODUCTS = """
dot(v, v); x.dot(w); dot(2, v); dot(n, x.mT); matmul(x, w); n @ m; m @ m; ids @ n; n @ v
(n > 0) @ (m > 0); x @ m; n[:, :0] @ m[:0]; outer(n, v); outer(ids > 0, v > 0); tensordot(x, n)
tensordot(x, n, ([1], [0])); einsum('ij->ji', n); einsum('ii->i', m); einsum('ii->', m)
einsum('ijk->', x); einsum('ij,jk->ik', n, m); einsum('i,j->ij', v, ids); einsum('i,i->', v, v)
einsum('...j,jk->...k', x, w); einsum('a...,...->...a', x, v); einsum('bij,bkj->bik', x, x)
einsum('bij,bij->b', x, x); einsum('bij,ij->jb', x, n); einsum('ab,cd,bc->ad', n, w, m)
einsum('ij,ij->ij', n, n[:1]); einsum('ij,jk->ik', n[:, :1], m)
einsum('bij,cij->cb', x, x, optimize=True); einsum('i,i,i->i', v, v, v); einsum('ij,kl->', w, w)
einsum(' iij , j -> i ', x[:, :3], v); einsum(',i->i', 2.0, v); einsum('ij,jk->ik', none.T, none)
einsum('ij,kj->ik', n > 0, n > 2); einsum('ij,jk->ik', m, m)
"""
INDEXING = """
x[:, ids]; x[..., ids]; x[ids, ids]; x[ids, :, ids]; x[:, ids, ids]; x[0, :, ids]; x[:, 0, ids]
x[ids, 1]; x[ids[:, None], ids]; x[ids, None, ids]; x[ids, ..., ids]; x[::-1, ids, 1::2]; x[[0, 2]]
x[:, [[1], [0]], [4, 0]]; x[ids[0], ids[1]]; x[None, ids]; x[[]]; n[range(4), ids]; x[ids, ids, ids]
x.mT[:, ids, ids]; (x * 2)[ids, ids][1]; x[:1, :1][[0, -1], [0, 0]]; x[ids, ..., ids, :]
none[:, ids]; x[slice(1, None), slice(2)]; x[(0, 1)]; scatter(n, ([0, 1], [1, 2]), 9)
scatter(n, (0, 1), 9); scatter_add(n, (ids, ids), 1); scatter(x, (ids, 1), v)
scatter_add(x, (slice(None), ids), v)
"""
PYTHON = """
len(x) + x.ndim + x.size + size(n, 1) + ndim(3) + shape(w)[1]; x.dtype == float32
m.dtype in (int64, bool); 1 if x.shape == (3, 4, 5) else 2; x.shape == [3, 4, 5]; 0 or 2 and 3
not []; None is not None; 2 not in [1]; [i * j for i in range(3) for j in [1, 2] if i != j]
[a - b for a, b in zip([1, 2, 3], (5, 7))]; [0] * 3
[i + k for i, (k, _) in enumerate([(1, 2), (3, 4)], 1)]; stack([row.sum() for row in n])
[*x.shape, 1]; [v for v in range(2)][1] + v; list(reversed(range(3))); int(2.7) + float(1)
zeros(int(sqrt(17))); zeros(prod(x.shape[1:])); zeros(sum([1, 2])); zeros(max(x.shape))
1 if all([1, 2]) and not any([0]) else 0; x.sum().item(); 1 if 0 else 2 if 0 else 3
x.dtype == 'float32'; 'int64' != n.dtype; zeros(np.prod(x.shape).item())
"""
EXPRESSIONS = [
    expression.strip()
    for table in (REDUCTIONS, ORDER, SHAPES, MAKING, ELEMENTWISE, PRODUCTS, INDEXING, PYTHON)
    for line in table.strip().splitlines()
    for expression in line.split(";")
]


@pytest.fixture(scope="module", autouse=True)
def _residents(server):
    for name, array in INPUTS.items():
        server.put(name, array)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_numpy(server, expression):
    want = run_in_numpy(f"y = {expression}", INPUTS)["y"]
    assert_as_numpy(server.run(expression)["result"], want, tolerance=2e-5)


def test_statements_run_as_they_do_in_python(server):
    program = """
import numpy as np
def scaled(t, *factors):
    for factor in factors:
        if factor is None:
            continue
        elif factor < 0:
            break
        else:
            pass
        t = t * factor
    return t
parts, queue = [], [1]
for depth in queue:
    if depth < 3: queue.append(depth + 1)
    parts.extend([scaled(v, depth, None, 2, -1, 9)])
assert len(parts) == 3, 'three turns'
for i, row in enumerate(n):
    parts.append(row * 0.5 + i)
y = np.stack(parts)
"""
    assert_as_numpy(server.run(program)["y"], run_in_numpy(program, INPUTS)["y"], tolerance=1e-6)


def test_halves_are_rounded_once(server, rng):
    x = (rng.standard_normal((8, 3000)) * 20 + 300).astype(np.float16)
    for expression in ("var(x, 1)", "norm(x, axis=1)", "logsumexp(x, 1)", "cumsum(x - 300, 1)"):
        got = server.run(expression, {"x": x})["result"]
        want = run_in_numpy(f"y = {expression}", {"x": x.astype(np.float64)})["y"]
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, want, rtol=2**-11 + 1e-5, err_msg=expression)


def test_normal_numbers_depend_on_the_seed_and_the_index_alone(server):
    z = server.run("normal([100000], 3)")["result"]
    assert abs(z.mean()) < 0.02 and abs(z.std() - 1) < 0.02 and abs(np.mean(z**4) - 3) < 0.15
    again = server.run("normal([5, 7], seed)", {"seed": np.array(3, np.int32)})["result"]
    np.testing.assert_array_equal(again.ravel(), z[:35])
    for other in ("normal([100000], 4)", "uniform([100000], 3)"):
        values = server.run(other)["result"]
        assert np.abs(np.corrcoef([z, z * z, values])[2, :2]).max() < 0.02
