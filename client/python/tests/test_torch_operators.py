"""Each line of a table is a PyTorch expression, whose conversion must give PyTorch's result.

A table is exported as one module, since an export costs far more than an operator.
"""

import math
import re

import pytest
from torch_harness import Function, check, torch

nn, F = torch.nn, torch.nn.functional


def inputs(batch, length):
    torch.manual_seed(length)
    x = torch.randn(batch, length, 6)
    odd = x.clone()
    odd[0, 0], odd[0, 1] = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 2.5]), -math.inf
    return {
        "x": x,
        "y": torch.randn(batch, length, 6),
        "odd": odd,
        "n": torch.randint(-9, 10, (batch, length, 6)),
        "ids": torch.randint(0, 6, (batch, length, 2)),
        "bytes_": torch.randint(0, 256, (batch, length, 6), dtype=torch.uint8),
        "mask": torch.arange(length) < torch.arange(batch)[:, None] * 2,
        "image": torch.randn(batch, 4, length + 4, 9),
    }


def assigned(x, place, value):
    x = x.clone()
    x[place] = value
    return x


def through_view(x):
    x = x * 2
    x.transpose(0, 2)[1].add_(1).relu_()
    return x


def weight(*shape):
    return torch.sin(torch.arange(math.prod(shape)) * 0.7).reshape(shape)


attend = F.scaled_dot_product_attention
TABLES = {
    "floats": """
        x + y; x - 2; 2 - x; torch.add(x, y, alpha=3); torch.sub(x, y, alpha=0.5); -x; -(x - y) ** 2
        x * y; x / y; 1 / x; x - (y - 1); x / (y * 2); (-2) ** n.abs().float(); x.abs() ** y
        odd**0.5; x // 0.3; x % -0.7; x.fmod(0.7); torch.div(x, 0.3, rounding_mode="trunc")
        x.abs() ** -0.5; x.exp(); x.expm1(); x.abs().log(); x.abs().log1p(); x.abs().log2()
        x.abs().rsqrt(); x.erf(); x.sin(); x.cos(); x.atan(); x.sinh(); x.tanh(); x.sigmoid()
        x.reciprocal(); x.square(); (x * 4).floor(); (x * 4).ceil(); odd.round(); (x * 4).trunc()
        odd.sign(); x.atan2(y); odd.isnan(); odd.isinf(); odd.isfinite(); odd.nan_to_num()
        odd.nan_to_num(1, 2, -3); odd.maximum(y); torch.min(x, y); odd.clamp(-1, 1); x.clamp(min=y)
        x.clamp(1, -1)
    """,
    "activations": """
        F.relu(odd); F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.relu6(x * 9)
        F.hardswish(x * 3); F.hardsigmoid(x * 3); F.leaky_relu(x, 0.2); F.elu(x, 2); F.logsigmoid(x)
        F.softplus(x, 2, 1); F.prelu(image, weight(4)); x.addcmul(x, y, value=2); x.logaddexp(y)
        x > y; x <= 0.5; odd != odd; torch.where(x > 0, x, 0); torch.where(x > 0, 1.0, -math.inf)
        x.masked_fill(mask[..., None], -1e30); x.half().float(); x.bfloat16()
        x * x.shape[1] ** -0.5
    """,
    "integers": """
        n + 1; n * 0.5; n / 4; n // -4; n % -4; n.fmod(4); n.fmod(-4); n**3; n.abs(); n.sign()
        torch.div(n, 4, rounding_mode="trunc"); torch.div(n, -4, rounding_mode="trunc"); n.exp()
        n + x; n.int() + 1; n.int() + n; n.int() * torch.tensor(2**31 + 1); n.clamp(-2.5, 3)
        n.floor(); bytes_ + 200; bytes_ * bytes_; -bytes_; ~bytes_; bytes_ / 255
        bytes_.to(torch.int8); n.byte(); bytes_ > 100; bytes_.sum(1); bytes_.amax(-1); bytes_ // 7
        (x * 9).long(); n.bool(); odd.bool(); mask + mask; mask * mask; mask * 2; mask * 0.5; ~mask
        mask & True; mask | ~mask; mask ^ True; n & 5; n | 5; n ^ ids[..., :1]; n << 2; n >> 1
        n.logical_and(x); n.logical_not(); n > 0.5; (n + 2**24 + 10) == 2.0**24
        torch.where(n > 0, n, 0.5); torch.where(n > 0, bytes_, 7); mask.sum(); mask.cumsum(1)
        mask.float().mean(); n.int().cumsum(-1, dtype=torch.int32); F.one_hot(ids, 6)
        bytes_ // -3; bytes_ % -3; bytes_ > torch.tensor(300); bytes_ > torch.full_like(n, 300)
        torch.isin(n, ids[0, 0]); torch.bucketize(x, torch.tensor([-1.0, 0, 1]))
    """,
    "reductions": """
        torch.cdist(x[0, :2], y[1, :3]); torch.cdist(x[:2, :2], y[0, :3], p=1)
        x.sum(); x.sum((0, 2)); x.mean(1, keepdim=True); x.prod(-1); x.amax((1, 2)); odd.amin(-1)
        x.max(); n.max(1); n.min(-1, keepdim=True); n.argmax(); odd.argmin(-1); x.logsumexp(1)
        (x > 1).any(-1); n.all(); x.var(1); x.std(-1, correction=0); torch.var_mean(x, -1)
        x.norm(dim=-1); x.norm(1, dim=1); x.norm(math.inf); x.norm(3, dim=-1)
        F.normalize(x, dim=-1); x.cumsum(1); x.cumprod(-1); odd.sort(stable=True)
        odd.sort(descending=True, stable=True); x.argsort(1); x.topk(2)
        odd.topk(3, largest=False)[0]; x.topk(2).indices[:, 1]; x.softmax(1); odd[:, 1:].softmax(-1)
        x.log_softmax(-1); x.softmax(-1, dtype=torch.float32)
        x[..., 0].masked_fill(~mask, -math.inf).softmax(-1)
        x[..., 0].masked_fill(~mask, -math.inf).log_softmax(-1)
    """,
    "shapes": """
        x.reshape(-1, 3); x.flatten(1); x.unflatten(-1, (2, 3)); x.permute(2, 0, 1).mT; x[0].T
        x[:, None].squeeze(1); x[None, :, 1:, None][0, :, :, 0, ::2]; x[:, -1]; x[:, 1:][:, :-1]
        x[:, :1].expand(-1, 5, -1) + 1; x[:, :1].expand_as(y).sum(1); x.movedim(0, -1)
        x.narrow(2, -3, 2); x.split(4, -1); x.split([1, 5], 2); x.chunk(4, -1); x.unbind(2)
        torch.cat([x, n], 1); torch.cat([torch.tensor([]), x], -1); torch.stack([x, y], -1)
        torch.stack([bytes_, bytes_]); x.repeat(2, 1, 1, 2); x[:, :1].repeat(1, 3, 1)
        x.repeat_interleave(2, 1); x.flip(1, 2); x.roll(2, 1); x.roll((1, -1), (1, 2)); x.tril()
        x.triu(1); bytes_.tril(-1); x.unfold(2, 3, 2); image[:, :, :4, :5].diagonal(1, 2, 3)
        F.pad(x, (1, 2, 2, 0), value=3); F.pad(x, (-1, 2)); F.pad(image, (2, 1, 0, 3), "reflect")
        F.pad(x, (2, 1), "replicate"); F.pad(x, (2, 1), "circular"); torch.zeros_like(n)
        x.new_ones(3); torch.full_like(n, 2.5); torch.full((2,), x.shape[1])
        torch.arange(x.shape[1], 0, -2); torch.arange(0, 1, 0.3); torch.linspace(0, 1, 7)
        torch.eye(3, 4); torch.tensor([[1, 2]]) * x.shape[0]; x.shape[1] // 2; x; x
    """,
    "indexing": """
        x.masked_scatter(y > 0, y); F.embedding_bag(ids[0], weight(6, 3), mode="sum")
        F.embedding_bag(ids[0, :2].flatten(), weight(6, 3), torch.tensor([0, 0, 3]))
        x[0, :2].take_along_dim(ids[0, :1], 1); x[0, :2].take_along_dim(ids[0, :2])
        weight(6, 3)[ids]; F.embedding(ids, weight(6, 3)); x[:, :, ids[0, 0]]; x[..., [0, -1]]
        image[:, ids[0, 0] % 4, :, ids[0, 1]]; x.gather(2, ids); x.gather(2, ids[:1, :2])
        x[torch.arange(x.shape[0]), ids[:, 0, 0] % 2]; x.index_select(2, ids[0, 0]); x.take(ids)
        x[torch.arange(x.shape[0])[:, None], torch.arange(2)]
        x[torch.arange(x.shape[0]), torch.arange(2)[:, None]]; x.scatter(2, ids[..., :1], y)
        x.scatter(2, ids, 7); x.scatter_add(2, ids, y); torch.triu_indices(4, 4, 1)
        torch.tril_indices(5, 3, -1)
    """,
    "assignments": """
        assigned(y, (..., slice(4, 5)), 0) + y[..., 4:].repeat(1, 1, 3)
        assigned(x, (slice(None), 0), 5); assigned(x, (..., slice(1, 3)), y[..., :2])
        through_view(x); assigned(x, (..., slice(None, None, 2)), y[..., :3])
        assigned(n, (slice(None), -1), x[:, 0] * 5); assigned(x, (slice(None), slice(-2, None)), 1)
        assigned(x, mask, 0); assigned(x, x > 0, -1)
        assigned(x, (..., torch.tensor([4, 1])), y[..., :2]); assigned(bytes_, 0, 3)
        x.clone().masked_fill_(y > 0, 2).mul_(3); torch.empty_like(x).copy_(n); n.clone().fill_(2)
        n.int().add_(n); x.clone().zero_(); x.index_put((ids[0, 0] * 0,), y[:1], accumulate=True)
    """,
    "products": """
        x @ y.mT; x @ weight(6); F.linear(x, weight(3, 6), weight(3)); torch.bmm(x.mT, y); n @ n.mT
        torch.addmm(y[0, 0], x[0], weight(6, 6), beta=2, alpha=3); torch.einsum("bij,bkj", x, y)
        torch.baddbmm(odd[..., :1], x, y.mT, beta=0); torch.einsum("b i d, b j d -> b i j", x, y)
        F.layer_norm(x, (6,), weight(6))
        F.layer_norm(image[:, :, :2], (2, 9), weight(2, 9), weight(2, 9)); F.rms_norm(x, (6,))
        F.group_norm(image, 2, weight(4), weight(4)); F.instance_norm(image)
        F.batch_norm(image, weight(4), weight(4) + 2)
        torch._weight_norm(weight(2, 3, 4), weight(1, 3, 1), -2)
        F.batch_norm(image, None, None, training=True)
        weight(6) * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
        x * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        x / (x.square().mean(1, True) + 0.1).sqrt(); attend(x, y, y)
        attend(x, y, x, is_causal=True, scale=0.1); attend(x[0], y[0], y[0])
        attend(x[:, :2], y, y, is_causal=True); attend(x, y, y, mask[:, None])
        attend(x, y, y, x @ y.mT); attend(x, y, y, ~mask[:, None] * torch.finfo().min)
        attend(x, y, y, mask.new_ones(x.shape[1], x.shape[1]).tril() & mask[:, None])
        attend(image, image[:, :2], image[:, 2:], enable_gqa=True)
        attend(image, image[:, :2].repeat_interleave(2, 1), image[:, 2:].repeat_interleave(2, 1))
        attend(image, image[:, :2].repeat_interleave(2, 1), image[:, 2:].repeat(1, 2, 1, 1))
        (x @ y.mT / 3 + x[..., :1].mT + ~mask[:, None] * -1e9).softmax(-1) @ y
        (x @ y.mT).masked_fill(~mask[:, None], -math.inf).softmax(-1) @ y
    """,
    "windows": """
        F.avg_pool3d(image, 2, (1, 2, 3), 1); F.local_response_norm(image * 99, 2)
        F.conv2d(image, weight(6, 2, 3, 2), weight(6), (2, 1), (1, 0), (1, 2), 2)
        F.conv2d(image, weight(3, 4, 2, 3), padding="same")
        F.conv1d(x.mT, weight(2, 6, 3), padding=1)
        F.conv3d(image[:, None], weight(2, 1, 2, 3, 3), weight(2), (2, 1, 2), 1)
        F.conv_transpose2d(image, weight(4, 3, 3, 2), weight(6), (2, 3), (1, 2), (1, 0), 2, (1, 2))
        F.conv_transpose1d(x.mT, weight(6, 2, 4), stride=2, padding=1); F.max_pool1d(x, 2)
        F.conv_transpose3d(image[:, None], weight(1, 2, 2, 3, 2), None, (2, 1, 2), (0, 1, 0))
        F.max_pool1d(x.mT, 3, 1, 1); F.max_pool1d(x.mT, x.shape[1]); F.max_pool2d(image, 3, 2, 1)
        F.max_pool2d(image, 2, 1, 1, dilation=2)
        F.avg_pool1d(x, 3, 1, 1); F.max_pool2d(image[:, :, :8], 3, 2, ceil_mode=True)
        F.avg_pool2d(image, 2, divisor_override=3)
        F.avg_pool2d(image, 3, 2, 1, count_include_pad=False); F.adaptive_avg_pool2d(image, 1)
        F.avg_pool2d(image[:, :, :8], 3, 2, 1, ceil_mode=True); F.adaptive_avg_pool2d(image, (3, 4))
        F.adaptive_max_pool2d(image, 1); F.adaptive_max_pool1d(x, 3)
        F.interpolate(image, scale_factor=2); F.interpolate(image, (5, 14))
        F.interpolate(image, scale_factor=1.7); F.interpolate(image, (5, 14), mode="bilinear")
        F.interpolate(image, scale_factor=2, mode="bicubic")
        F.interpolate(image, (1, 14), mode="bicubic", align_corners=True)
        F.interpolate(x, scale_factor=0.6, mode="linear")
    """,
    "decomposed": """
        F.selu(x); F.celu(x); F.glu(x); F.softsign(x); F.threshold(x, 0.1, 2); x.lerp(y, 0.3)
        x.diff(); F.pixel_shuffle(image, 2); F.unfold(image, 2); F.cosine_similarity(x, y, -1)
        x[0, 0].outer(y[0, 0]); torch.meshgrid(x[0, 0], y[0, 0], indexing="ij"); x.tile(2)
        F.mse_loss(x, y); torch.hstack([x, y]); x.tensor_split(2, -1)
        x.index_add(2, ids[0, 0], y[..., :2])
    """,
}


@pytest.mark.parametrize("table", TABLES)
def test_operators(client, table):
    lines = TABLES[table].strip().splitlines()
    expressions = [each.strip() for line in lines for each in line.split("; ")]

    def evaluate(_, **tensors):
        return {f"y{i}": eval(each, globals(), tensors) for i, each in enumerate(expressions)}

    try:
        check(
            client,
            Function(evaluate),
            inputs(3, 5),
            [inputs(2, 8)],
            dict.fromkeys(inputs(2, 2), (0, 1)) | {"image": (0, 2)},
        )
    except AssertionError as error:
        for i in re.findall(r"(?m)^y(\d+)", str(error)):
            error.add_note(f"y{i} is {expressions[int(i)]}")
        raise


def encoder():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


LAYERS = {
    "attention": (
        lambda: nn.MultiheadAttention(6, 2, batch_first=True),
        lambda layer, x, mask: layer(x, x * 2, x, key_padding_mask=mask),
    ),
    "transformer": (encoder, lambda layer, x, mask: layer(x, src_key_padding_mask=mask)),
    "lstm": (lambda: nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True), None),
    "gru": (lambda: nn.GRU(6, 4, batch_first=True), None),
    "rnn": (lambda: nn.RNN(6, 4, bias=False, batch_first=True), None),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(client, name):
    make, use = LAYERS[name]
    module = Function(lambda m, x, mask: use(m.layer, x, mask) if use else m.layer(x), layer=make())
    example, *others = (
        {"x": torch.randn(rows, n, 6), "mask": torch.arange(n) > torch.arange(rows)[:, None]}
        for rows, n in ((3, 5), (1, 1), (4, 7))
    )
    check(client, module, example, others, axes=[0, 1], dtype="f16", tolerance=0.01)
