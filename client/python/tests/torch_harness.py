"""Runs converted models on a server, and compares them with PyTorch."""

import itertools
import logging

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from halfpipe.torch import convert  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

# Otherwise pytest adds a handler, which turns on the costly tracing log of torch.export.
logging.getLogger("torch.__trace").propagate = True

AUTO = torch.export.Dim.AUTO
_prefixes = (f"converted{n}" for n in itertools.count())


class Function(torch.nn.Module):
    """Calls `function(self, **inputs)`. `members` are its layers and parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, **inputs):
        return self.function(self, **inputs)


def serve(client, converted):
    """Stores the weights, and returns a function that runs the program."""
    name = next(_prefixes)
    for key, weight in converted.weights.items():
        client.put(f"{name}.{key}", weight)
    program = converted.program(name)
    return lambda **inputs: client.run(program, inputs)


def assert_matches(got, want, name, tolerance):
    assert got.shape == tuple(want.shape), name
    if want.is_floating_point():
        want = want.float().numpy()
        typical = np.sqrt(np.mean(np.square(want, where=abs(want) < 1e9, out=np.zeros_like(want))))
        got = got.astype(np.float32)
        np.testing.assert_allclose(got, want, tolerance, tolerance * typical, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want.numpy(), name, strict=True)


def check(client, module, example, others=(), axes=(), dtype=None, tolerance=1e-4):
    """Converts on `example`, with `axes` of each input dynamic, and compares on `others` too."""
    shapes = torch.export.ShapesCollection()
    for name, x in example.items():
        own = axes.get(name, ()) if isinstance(axes, dict) else axes
        shapes[x] = {axis: AUTO for axis in own if axis < x.ndim}
    converted = convert(module, kwargs=example, dynamic_shapes=shapes, dtype=dtype)
    run = serve(client, converted)
    sent = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}.get(dtype)
    for inputs in example, *others:
        rounded = {
            n: x.to(sent) if sent and x.is_floating_point() else x for n, x in inputs.items()
        }
        got = run(**dict(zip(converted.inputs, rounded.values(), strict=True)))
        with torch.no_grad():
            results = module(**{n: x.to(inputs[n].dtype) for n, x in rounded.items()})
        wanted = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor | int)]
        wrong = []
        for name, want in zip(converted.outputs, wanted, strict=True):
            try:
                assert_matches(got[name], torch.as_tensor(want), name, tolerance)
            except AssertionError as error:
                wrong.append(str(error))
        assert not wrong, "\n".join(wrong)
    return converted
