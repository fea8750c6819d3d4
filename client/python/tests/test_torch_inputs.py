"""PyTorch's tensors as a call's inputs."""

import halfpipe
import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

SENT_AS = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f32",
    torch.int16: "i32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.bool: "bool",
}
VIEWS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1::3],
    "expanded": lambda x: x[:, :1].expand(2, -1, 3, -1),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
}


def assert_arrives(client, tensor, progress=False):
    y = client.run("y = x", {"x": tensor}, progress=progress)["y"]
    assert (y.dtype, y.shape) == (halfpipe.DTYPES[SENT_AS[tensor.dtype]], tensor.shape)
    assert y.astype(float).tolist() == tensor.tolist()


@pytest.mark.parametrize("dtype", SENT_AS, ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_any_type_and_layout_arrives(client, dtype, view):
    tensor = VIEWS[view](torch.arange(60).reshape(3, 4, 5).to(dtype))
    assert_arrives(client, tensor)
    assert_arrives(client, tensor, progress=lambda _: None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_and_lazy_signs_make_no_difference(client, dtype):
    weight = torch.nn.Parameter(torch.tensor([1.5, -2], dtype=dtype))
    with torch.inference_mode():
        inferred = weight * 2
    for tensor in (weight, weight * 2, inferred, weight._neg_view()):
        assert_arrives(client, tensor)


def test_a_state_dict_is_stored_and_bf16_goes_back(client):
    state = torch.nn.Linear(3, 2, dtype=torch.bfloat16).state_dict(prefix="linear.")
    client.put_many(state, ttl=60)
    for name, y in client.get_many(state).items():
        assert torch.from_numpy(y.view(np.int16)).view(torch.bfloat16).equal(state[name])


def test_weights_share_the_tensors_memory(client):
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    weights = halfpipe.Weights(tensor, ttl=60)
    assert weights.array.ctypes.data == tensor.data_ptr()
    assert client.run("f32(w)", {"w": weights})["result"].tolist() == tensor.tolist()
    assert str(client.explain("w", {"w": tensor}).outputs["result"]) == "bf16[3, 2]"


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: torch.ones(2, device="meta"), "meta device has no elements"),
        (lambda: torch.ones(2).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.ones(2, dtype=torch.bfloat16).to_sparse(), "sparse_coo.*to_dense"),
        (lambda: torch.nested.nested_tensor([[1.0], [2.0, 3.0]]), "to_padded_tensor"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "no type for complex64"),
        (lambda: torch.ones(2).to(torch.float8_e4m3fn), "no type for torch.float8_e4m3fn"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_cannot_be_sent_is_refused_by_name(client, make, cause):
    with pytest.raises(TypeError, match=f"'odd'.*{cause}"):
        client.run("odd", {"odd": make()})
