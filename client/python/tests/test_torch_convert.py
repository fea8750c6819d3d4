"""What `convert` writes, and what it refuses."""

import collections
import dataclasses
import io
import math
import re

import halfpipe
import numpy as np
import pytest
from harness import BIN, ROOT
from torch_harness import AUTO, Function, check, convert, serve, torch

nn, F = torch.nn, torch.nn.functional


class Block(nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.norm, self.dense, self.activation = nn.LayerNorm(4), nn.Linear(4, 4), activation

    def forward(self, x, scale):
        return x + self.activation(self.dense(self.norm(x))) * scale[:, None]


def stack(module, x, scale):
    for block in module.blocks:
        x = block(x, scale)
    return {"y": x}


def rows(count):
    return {"x": torch.randn(count, 4), "scale": torch.randn(count)}


def test_the_program_reads_like_one_written_by_hand(client):
    module = Function(stack, blocks=nn.ModuleList(Block() for _ in range(3)), unused=Block())
    converted = check(client, module, rows(2), [rows(1), rows(5)], [0], "f16", tolerance=0.01)
    assert converted.program().endswith("""\
scale_2 = scale[:, None]
hidden = x

for i in range(3):
    layer = net.blocks[i]
    x_2 = gelu(linear(normalize(hidden, layer.norm, eps=1e-05), layer.dense)) * scale_2
    hidden = hidden + x_2

y = hidden
return y
""")
    assert "x: f16[B, 4]\nscale: f16[B]\n" in converted.program()
    assert set(converted.weights) == {name for name in module.state_dict() if "unused" not in name}


def every_state(module, x, scale):
    states = [x]
    for block in module.blocks:
        states.append(block(states[-1], scale))
    return states


def two_states(module, x, scale):
    y = x
    for block in module.blocks:
        x, y = block(x + y, scale).tanh(), x * 2
    return x, y


def first_input_again(module, x, scale):
    y = x
    for block in module.blocks:
        y = block(y, scale) - x
    return y


@pytest.mark.parametrize(
    ("forward", "activations", "loops"),
    [
        (stack, [F.relu, F.gelu, F.gelu, F.silu, F.silu], ["range(1, 3)", "range(3, 5)"]),
        (stack, [F.relu, F.gelu] * 2, []),
        (stack, [lambda x, n=n: x * n for n in (2, 3, 4)], []),
        (every_state, [F.gelu] * 3, []),
        (first_input_again, [F.gelu] * 3, ["range(3)"]),
        (two_states, [F.gelu] * 5, None),
    ],
)
def test_only_layers_that_are_alike_become_a_loop(client, forward, activations, loops):
    module = Function(forward, blocks=nn.ModuleList(map(Block, activations)))
    found = re.findall(r"for i in (.*):", check(client, module, rows(3)).program())
    assert found if loops is None else found == loops


def test_saved_files_are_served_by_name(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
            self.head.weight = self.table.weight
            self.register_buffer("shift", torch.randn(12)[:9], persistent=False)
            self.register_buffer("tail", self.shift[:4])
            self.gain = torch.randn(9)

        def forward(self, ids, twice=False):
            return self.head(self.table(ids) + self.tail) * self.gain * (1 + twice) + self.shift

    module, ids = Tied().eval(), torch.tensor([1, 8, 3])
    sizes = {"ids": {0: torch.export.Dim("tokens", max=4)}, "twice": None}
    converted = convert(module, (ids, True), dynamic_shapes=sizes, dtype=torch.bfloat16)
    dtypes = {name: str(weight.dtype)[6:] for name, weight in converted.weights.items()}
    assert dtypes == {"table.weight": "bfloat16"} | dict.fromkeys(
        ["shift", "tail", "gain"], "float32"
    )
    folder = tmp_path / "new folder"
    converted.save(folder, "tied")
    assert sorted(file.name for file in folder.iterdir()) == ["tied.hp", "tied.safetensors"]
    flags = f"--programs={folder}", f"--load=tied={folder}/tied.safetensors"
    with (
        halfpipe.LocalServer(*flags, command=BIN / "halfpipe-server") as server,
        halfpipe.Client(server.address) as client,
    ):
        got = client.run(halfpipe.Named("tied"), {"ids": ids[:1]})["output"].astype(np.float32)
        np.testing.assert_allclose(got, module(ids[:1], True).detach(), atol=0.2, rtol=0.02)
        with pytest.raises(halfpipe.Error, match="tokens <= 4"):
            client.run(halfpipe.Named("tied"), {"ids": ids.repeat(2)})


@dataclasses.dataclass
class Result:
    absent: torch.Tensor | None
    score: torch.Tensor


torch.export.register_dataclass(Result)
Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    ("result", "names"),
    [
        (lambda x: (x, None, [x + 1]), ["output_0", "output_2_0"]),
        (lambda x: {"x": x + 1, "y": x * 2, "z": {"a": x}}, ["x", "y", "z_a"]),
        (lambda x: Pair(x - 1, x + 1), ["low", "high"]),
        (lambda x: Result(None, -x), ["score"]),
    ],
)
def test_outputs_keep_their_names(client, result, names):
    module = Function(lambda _, x: result(x))
    assert check(client, module, {"x": torch.randn(3)}).outputs == names


def test_one_tensor_may_be_the_example_of_two_inputs(client):
    x = torch.ones(2, 3)
    other = {"a": torch.randn(4, 3), "b": torch.randn(4, 3)}
    check(client, Function(lambda _, a, b: a - 2 * b), {"a": x, "b": x}, [other], [0])


@pytest.mark.parametrize("module", [nn.Linear(1, 2), nn.Tanh()])
def test_a_bare_layer_is_served(tmp_path, start_server, module):
    convert(module, (torch.ones(1),)).save(tmp_path, "linear")
    flags = f"--programs={tmp_path}", f"--load=linear={tmp_path}/linear.safetensors"
    with halfpipe.Client(start_server(*flags).address) as client:
        got = client.run(halfpipe.Named("linear"), {"input": torch.ones(1)})["output"]
    np.testing.assert_allclose(got, module(torch.ones(1)).detach(), atol=1e-6)


def test_names_never_become_code(client):
    keys = ["lambda", "a-b", "a_b", "01", "0", "T", "size", "é", "w]\nreturn x #"]
    table = nn.ModuleDict({key: nn.Linear(2, 2) for key in keys})

    def forward(module, **inputs):
        total = sum(layer(sum(inputs.values())) for layer in module.table.values())
        return {"if": total, "y\nz = 1": total.clamp(max=math.inf) * 2, "max": total.max()}

    example = {name: torch.randn(2) for name in ("inf", "sum", "linear", "B", "i")}
    with pytest.warns(UserWarning, match="is named"):
        converted = check(client, Function(forward, table=table), example)
    assert converted.inputs == ["inf_", "sum", "linear", "B", "i"]
    assert converted.outputs == ["if_", "y_z_1", "max"]
    assert converted.weights["table.a_b.bias"].equal(table["a_b"].bias)
    for name in "my-net", "../net", "", "for", "sum", "f16":
        with pytest.raises(ValueError, match="cannot name the model"):
            converted.program(name)


def test_f16_keeps_in_f32_what_it_would_spoil(client):
    def forward(module, x):
        angles = torch.arange(3000)[:, None] * module.frequencies
        masked = x.masked_fill(x < 9, torch.finfo(torch.float32).min)
        return angles.sin(), masked.softmax(-1), module.norm(x * 1000), x * module.tiny * 1e9

    norm = nn.BatchNorm1d(4)
    norm.running_var.fill_(1e6)
    frequencies, tiny = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4) * 1e-9)
    module = Function(forward, norm=norm, frequencies=frequencies, tiny=tiny)
    check(client, module, {"x": torch.randn(2, 4)}, dtype="f16", tolerance=0.002)
    tiny.data[0] = 7e4
    with pytest.raises(ValueError, match="'tiny' holds 70000, too large for f16"):
        convert(module, kwargs={"x": torch.randn(2, 4)}, dtype="f16")


@pytest.mark.parametrize("dtype", [None, "f16", "f32"])
def test_a_model_in_bf16(client, dtype):
    def forward(module, x):
        lowest = torch.full_like(x, torch.finfo(x.dtype).min)
        return module.dense((x + lowest).float().softmax(-1).to(x.dtype) + x)

    module = Function(forward, dense=nn.Linear(4, 4).bfloat16())
    converted = check(client, module, {"x": torch.randn(2, 4).bfloat16()}, (), (), dtype, 0.02)
    assert f"x: {dtype or 'bf16'}[2, 4]" in converted.program()


@pytest.mark.parametrize(
    ("forward", "refused", "accepted"),
    [
        (lambda _, x: x + 1 if x.shape[0] < 7 else x, [7], [1, 6]),
        (lambda _, x: x + 1 if x.shape[0] % 2 == 0 else x, [1, 5], [2, 8]),
        (lambda _, x: x + 1 if x.shape[0] > 1 else x, [1], [2, 9]),
        (lambda _, x: x.squeeze() * 2, [1], [3]),
    ],
)
def test_sizes_at_which_the_module_takes_another_branch(client, forward, refused, accepted):
    class Branching(nn.Module):
        def forward(self, x):
            return forward(self, x)

    example, *others = ({"x": torch.randn(n, 2)} for n in (4, *accepted))
    run = serve(client, check(client, Branching(), example, others, [0]))
    for n in refused:
        with pytest.raises(halfpipe.Error, match="assert"):
            run(x=torch.ones(n, 2))


@pytest.mark.parametrize(
    ("branches", "example", "refused", "accepted"),
    [
        (lambda b, s: b == 1 and s == 1, (2, 5), (1, 1), [(1, 4), (4, 1)]),
        (lambda b, s: b == 1 and s > 1, (3, 3), (1, 4), [(1, 1), (4, 1)]),
    ],
)
def test_branches_on_two_sizes_of_one(client, branches, example, refused, accepted):
    module = Function(lambda _, x: x * 2 if branches(*x.shape) else x * 3)
    others = [{"x": torch.randn(shape)} for shape in accepted]
    # On zeros, both branches give the same.
    converted = check(client, module, {"x": torch.zeros(example)}, others, [0, 1])
    with pytest.raises(halfpipe.Error, match="assert"):
        serve(client, converted)(x=torch.ones(refused))


def test_a_size_that_export_fixes_is_reported():
    module, example = nn.Linear(4, 2), (torch.ones(1, 4),)
    with pytest.warns(UserWarning, match="is fixed") as caught:
        convert(module, example, dynamic_shapes=[(AUTO, AUTO)])
    assert [str(each.message) for each in caught if each.category is UserWarning] == [
        "axis 0 of 'input' is fixed at 1: give it at least 2 in the example",
        "axis 1 of 'input' is fixed at 4: the model depends on it",
    ]
    with pytest.raises(RuntimeError, match="at least 2 in the example"):
        convert(module, example, dynamic_shapes=[{0: torch.export.Dim("batch")}])


def test_a_guard_that_only_size_one_breaks_is_waived(client):
    def forward(_, x):
        return x + 1 if x.shape[0] * x.shape[1] >= 6 else 1 + x

    run = serve(client, check(client, Function(forward), {"x": torch.ones(3, 4)}, axes=[0, 1]))
    assert run(x=torch.ones(1, 2))["output"].tolist() == [[2, 2]]
    with pytest.raises(halfpipe.Error, match="assert"):
        run(x=torch.ones(2, 2))


def test_a_slice_may_be_the_whole_table(client):
    def forward(module, x):
        length = x.shape[0]
        return x.masked_fill(module.table[:length, :length] == 0, 0)

    module = Function(forward, table=torch.ones(8, 8).tril())
    check(client, module, {"x": torch.randn(4, 1)}, [{"x": torch.randn(8, 1)}], [0])


def test_a_saved_export_keeps_its_guards(client):
    class Halves(nn.Module):
        def forward(self, x, y):
            return x[::2] + y if y.shape[0] % 3 else y

    n = torch.export.Dim("n")
    example = torch.ones(8), torch.ones(4)
    file = io.BytesIO()
    sizes = {"x": {0: AUTO}, "y": {0: AUTO}}
    torch.export.save(torch.export.export(Halves(), example, dynamic_shapes=sizes), file)
    run = serve(client, convert(torch.export.load(file)))
    assert run(x=torch.arange(4.0), y=torch.ones(2))["output"].tolist() == [1, 3]
    with pytest.raises(halfpipe.Error, match="assert"):
        run(x=torch.ones(6), y=torch.ones(3))

    run = serve(client, convert(nn.Unflatten(0, (-1, 2)), example[:1], dynamic_shapes=[{0: 2 * n}]))
    assert run(input=torch.ones(6))["output"].shape == (3, 2)
    with pytest.raises(halfpipe.Error, match="assert"):
        run(input=torch.ones(7))


class Unconvertible(nn.Module):
    def forward(self, x):
        spectrum = torch.fft.rfft(x).abs()
        chosen = x[x > 0].sum() + F.selu(x)
        return spectrum, chosen, x.erfc(), torch.rand_like(x), x.double().sum()


def test_every_missing_operator_is_named_with_its_line():
    with pytest.raises(NotImplementedError) as caught:
        convert(Unconvertible(), (torch.ones(8),))
    uses = dict(
        re.findall(r"aten\.(\w+).*\n +at .*test_torch_convert.py:\d+: (.*)", str(caught.value))
    )
    assert uses.keys() == {"fft_rfft", "index", "erfc", "rand_like", "to"}, caught.value
    assert uses["fft_rfft"] == "spectrum = torch.fft.rfft(x).abs()"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (nn.Dropout(), r"\.eval\(\)"),
        (nn.BatchNorm1d(4), r"\.eval\(\)"),
        (nn.ReLU(inplace=True), "changes 'input' in place"),
        (nn.Unflatten(1, [1] * 7 + [4]), "more than 8 axes"),
        (Counter(), "changes 'calls' in place"),
        (nn.LSTM(4, 4, proj_size=2).double(), "float64"),
    ],
)
def test_what_would_give_other_results_is_refused(module, words):
    x = torch.ones(2, 4, dtype=next(module.parameters(), torch.ones(())).dtype)
    with pytest.raises(NotImplementedError, match=words):
        convert(module, (x,))


def test_the_example_in_the_docs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/pytorch.md").read_text()
    ((code, printed),) = re.findall(r"(?ms)^```py\n(.*?)^```\n\n```text\n(.*?)^```", page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFPIPE_SERVER", str(BIN / "halfpipe-server"))
    exec(code, {"__name__": __name__})
    assert capsys.readouterr().out == printed
