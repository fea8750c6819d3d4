"""Random programs over the library, with NumPy as the judge.

Every value is a small whole number, so no order of sums or rounding can change a result. Each
program then runs again with other sizes, which the server fills into its first compile.
HALFPIPE_SEED chooses other programs.
"""

import os

import ml_dtypes
import numpy as np
import pytest
from numpy_judge import run_in_numpy

FIRST_SEED = 1000 * int(os.environ.get("HALFPIPE_SEED", "0"))
# bf16 holds every whole number up to here.
LARGEST = 256
MOST_ELEMENTS = 60_000
TYPES = (np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.int32, np.int8)

# {t} is the latest value and {u} any other; {a} and {b} are axes of {t}; {k} is from 1 to 3. {i}
# is a vector of indices that fit axis {a}, and {j} one that fits the first axis.
FORMS = """
{t} + {u}; {t} * {u} % 5; {t} - {t}.max({a}, keepdims=True); square({t}) % 7; sign({t}); {t} // 2
where(logical_and({t} > 0, logical_not({u} > 2)) ^ ({t} == 1), {t}, -{k}); {t}.clip(-{k}, 2)
{t}.sum({a}); {t}.min(axis=({a}, {b})); {t}.argmin({a}); any({t} > 1, {a}) * 1
all({t} < 3, {a}, keepdims=True) * 2; prod(sign({t} + 0.5), axis={a}); count_nonzero({t}, {a})
norm({t}, 1, {a}); median({t} * 2, {a}); cumsum({t}, {a}); cumsum({t})
cumsum(flip({t}, {a}) % 2, {a}) - {t}; cumprod(sign({t} - 0.5), {a}); diff({t}, axis={a})
sort({t}, {a}); argsort({t}, {a}); sort(-{t}, None)
take_along_axis({t}, argsort({t} % 3, {a}), {a}); topk({t}, {k}, axis={a})[1]
topk({t}, {k}, {a}, largest=False)[0]; searchsorted(sort({u}.ravel()), {t})
searchsorted(sort({t}, None), {u}, side='right'); isin({t}, {u}.ravel()[:{k}]) * 3
stack([{t}, {t} * 2], {a}); stack([{t}[i] * i for i in range({k})], -1)
concatenate([{u}, {t}], {a}); array_split({t}, {k}, {a})[-1]; squeeze({t}); expand_dims({t}, {a})
swapaxes({t}, {a}, {b}); moveaxis({t}, {a}, {b}); {t}.reshape(-1, {t}.shape[-1])
broadcast_to({t}, ({k},) + {t}.shape); repeat({t}, {k}, {a}); tile({t}, ({k}, 2)); flip({t}, {a})
roll({t}, {k}, {a}); roll({t}, -{k}); take({t}, {i}, {a}); diagonal({t}, {k} - 2, {a}, {b})
pad({t}, ({k}, 1), constant_values=-{k}); pad({t}, {k}, 'reflect'); tril({t}, {k} - 2)
triu({t}) + ones_like({t}); {t}[{j}]; {t}[{j}, ..., {j} % {t}.shape[-1]]
{t}[:, {j}[:, None] % {t}.shape[1], ::-1]; {t}[0, ..., {j} % {t}.shape[-1]]
{t}[{j}[:, None], {j} % {t}.shape[1]]; scatter({t}, {j}, {k})
scatter({t}, {j}, {t}[flip({j})] // 2); scatter_add({t}, {j}, {t}[{j}])
scatter_add(zeros(5, dtype=int64), {t}.astype(int) % 5, 1); scatter_add({t} * 2, {j}, {t}[0])
dot({t}, eye({t}.shape[-1], {k}, dtype=int)); outer({t}[..., :2], {j})
einsum('...ij,...kj->...ki', {t}, {t} % 2); einsum('i...,i...->...', {t}, sign({t}))
einsum('ij,j,kj->ki', {t} % 2, {t}[0], sign({t})); {t}.astype(float32)
conv({image}, {filters}, {k}, {b} % 2)
conv({image}, {filters}[:, :1], padding=2, dilation=2, groups=2) + 1
max_pool({image}, 3, {k}, 1) - 1; avg_pool({image} * 4, 2, {k} - 1 or None)
"""
FORMS = [form.strip() for line in FORMS.strip().splitlines() for form in line.split(";")]


def widened(inputs):
    return {name: x.astype(int if x.dtype.kind == "i" else float) for name, x in inputs.items()}


def judge(program, inputs):
    """NumPy's value of each statement, or None unless all are small whole numbers."""
    try:
        names = run_in_numpy(program, widened(inputs))
    except (ValueError, IndexError, TypeError):
        return None
    values = {name: np.asarray(names[name]) for name in names if name.startswith("t_")}
    # No scalars: NumPy lets some reductions name axis 0 of one, and the language does not.
    is_fit = all(
        x.size <= MOST_ELEMENTS and 0 < x.ndim <= 6 and np.all((abs(x) <= LARGEST) & (x % 1 == 0))
        for x in values.values()
    )
    return values if is_fit else None


def statement(rng, values):
    *_, (latest, value) = values.items()
    first, second = rng.integers(-value.ndim, value.ndim, 2)
    return rng.choice(FORMS).format(
        t=latest,
        u=rng.choice(list(values)),
        a=first,
        b=second,
        k=rng.integers(1, 4),
        i=f"(ids % {latest}.shape[{first}] - 1)",
        j=f"(ids % len({latest}) - 1)",
        image=f"(stack([{latest}, -{latest}])[None].reshape(1, 2, len({latest}), -1) * 1.0)",
        filters="(filters * 1.0)",
    )


def make_inputs(rng, dtype, shape):
    return {
        "x": rng.integers(-3, 4, shape).astype(dtype),
        "ids": rng.integers(0, 100, rng.integers(1, 9)),
        "filters": rng.integers(-1, 2, (4, 2, 3, 3)).astype(np.float16),
    }


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 150))
def test_a_random_program(server, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = TYPES[seed % len(TYPES)], rng.choice([1, 2, 3, 5, 8, 19, 40], rng.integers(1, 4))
    inputs = make_inputs(rng, dtype, shape)
    program = "unused = ids, filters\nt_0 = x * 1\n"
    values = judge(program, inputs)
    for _ in range(12):
        longer = f"{program}t_{len(values)} = {statement(rng, values)}\n"
        if (more := judge(longer, inputs)) and all(x.size for x in more.values()):
            program, values = longer, more
    outputs = [name for name in values if rng.random() < 0.2 or name == f"t_{len(values) - 1}"]
    for each in (inputs, make_inputs(rng, dtype, shape + 2 * (shape > 1))):
        if want := judge(program, each):
            got = server.run(f"{program}return {', '.join(outputs)}", each)
            for name in outputs:
                assert got[name].shape == want[name].shape, f"{name} of\n{program}"
                assert np.array_equal(got[name].astype(float), want[name]), f"{name} of\n{program}"


@pytest.mark.parametrize("forms", [1, 2, 3, 6])
def test_outputs_that_overflow_their_kernel_are_all_computed(server, forms):
    """Outputs of one shape share a kernel until it is full, which each mix reaches elsewhere."""
    mix = [
        "x * {i} + {i}.5",
        "x - {i}",
        "flip(x) * {i}",
        "(t * {i}).sum(1)",
        "t[:, {i}]",
        "t @ t[{i} % 4]",
    ]
    inputs = {
        "x": np.float32([1, 2, 3, 4]),
        "t": np.arange(800, dtype=np.float32).reshape(4, -1) % 5,
    }
    lines = [f"y{i} = {mix[i % forms].format(i=i)}" for i in range(200)]
    program = "\n".join([*lines, "return " + ", ".join(f"y{i}" for i in range(200))])
    outputs = server.run(program, inputs if forms > 3 else {"x": inputs["x"]})
    for line in lines:
        name, expression = line.split(" = ")
        want = eval(expression, {"flip": np.flip, **inputs})
        np.testing.assert_array_equal(outputs[name], want, name)
