"""The programs that are timed without a server, and their equivalents in eager PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from agreement import DTYPES, check_close
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass
class Case:
    name: str
    program: str
    shapes: dict[str, list[int]]
    # Takes the inputs in the order of `shapes`, and returns the first output.
    peer: Callable[..., torch.Tensor]
    # As a multiple of PyTorch's speed.
    goal: float | None = None
    # Whether the time should be that of moving the inputs and the output once.
    memory_bound: bool = False
    # As a share of a copy's bandwidth.
    bandwidth_goal: float | None = None
    # Takes Halfpipe's outputs and then the inputs. It adds to the comparison with `peer`.
    check: Callable[..., None] | None = None
    # The inputs that are i8, whatever the type of the others.
    quantized: tuple[str, ...] = ()

    def types(self, dtype: str) -> dict[str, str]:
        return {name: "i8" if name in self.quantized else dtype for name in self.shapes}

    def for_timer(self, dtype: str) -> str:
        inputs = (f"{name}={own}{self.shapes[name]}" for name, own in self.types(dtype).items())
        return f"{self.program} with {'; '.join(inputs)}"

    def inputs(self, dtype: str, device: str) -> list[torch.Tensor]:
        typed = enumerate(self.types(dtype).items())
        return [noise(own, self.shapes[name], i, device) for i, (name, own) in typed]


def noise(dtype: str, shape: list[int], position: int, device: str) -> torch.Tensor:
    """The numbers that timer_case.cc makes for the input in that position."""
    multiplier = pow(6364136223846793005, position + 1, 2**63)
    storage, scale = (torch.int8, 2**-56) if dtype == "i8" else (DTYPES[dtype], 2**-63)
    flat = torch.empty(math.prod(shape), dtype=storage, device=device)
    step = 2**26
    for first in range(0, len(flat), step):
        i = torch.arange(first + 1, min(first + step, len(flat)) + 1, device=device)
        flat[first : first + step] = ((i * i * multiplier).float() * scale).clamp(max=127)
    return flat.view(shape)


def gelu_of_linear(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, w, b))


def flash_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def sums_by_row(r: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    ids = (r.float() * 255).long() % 256
    return torch.zeros(256, 128, device=x.device).index_add_(0, ids, x.float())


def check_top_k(outputs: list[torch.Tensor], q: torch.Tensor, corpus: torch.Tensor) -> None:
    """In f32, since PyTorch's rounded scores are too coarse to show a row that was missed."""
    scores, rows = outputs[0], outputs[1].long().to(corpus.device)
    exact = torch.cat([part.float() @ q[0].float() for part in corpus.split(2**20)])
    best = exact.topk(len(rows)).values
    check_close("the best scores", scores, best, 1e-4)
    check_close("the scores of the best rows", exact[rows.unique()].sort()[0].flip(0), best, 1e-4)


def all_cases(shrink: int) -> list[Case]:
    def size(*sizes: int) -> list[int]:
        return [max(length // shrink, min(length, 8)) for length in sizes]

    def product(name: str, side: int) -> Case:
        shapes = {"a": size(side, side), "b": size(side, side)}
        return Case(name, "a @ b", shapes, torch.matmul, 0.95)

    def gelu(name: str, m: int, n: int, k: int, goal: float) -> Case:
        shapes = {"x": size(m, k), "w": size(n, k), "b": size(n)}
        return Case(name, "gelu(x @ w.T + b)", shapes, gelu_of_linear, goal)

    def few_rows(name: str, rows: int, goal: float | None) -> Case:
        shapes = {"x": size(rows, 4096), "w": size(14336, 4096)}
        return Case(name, "x @ w.T", shapes, functional.linear, None, True, goal)

    return [
        product("product_8192", 8192),
        product("product_4096", 4096),
        gelu("gelu_large", 8192, 4096, 4096, 1.0),
        gelu("gelu_small", 4096, 1536, 384, 1.2),
        Case(
            "elementwise",
            "silu(a) * b + c",
            dict.fromkeys("abc", [2**28 // shrink**2]),
            lambda a, b, c: functional.silu(a) * b + c,
            goal=1.7,
            memory_bound=True,
            bandwidth_goal=0.85,
        ),
        few_rows("one_row", 1, 0.8),
        few_rows("sixteen_rows", 16, None),
        Case(
            "one_row_byte_weights",
            "x @ w.astype(x.dtype).T",
            {"x": size(1, 4096), "w": size(14336, 4096)},
            lambda x, w: functional.linear(x, w.to(x.dtype)),
            memory_bound=True,
            quantized=("w",),
        ),
        Case(
            "top_100",
            "scores, rows = topk(f32(q @ corpus.T), 100)",
            {"q": [1, 384], "corpus": [10_000_000 // shrink**2, 384]},
            lambda q, corpus: functional.linear(q, corpus).topk(100).values,
            memory_bound=True,
            bandwidth_goal=0.8,
            check=check_top_k,
        ),
        Case("sort_rows", "sort(a)", {"a": size(16384, 1000)}, lambda a: a.sort().values),
        Case("sort_long_row", "sort(a)", {"a": [2**24 // shrink**2]}, lambda a: a.sort().values),
        Case(
            "causal_attention",
            "attention(q, k, v, causal=True)",
            dict.fromkeys("qkv", [*size(4, 32, 4096), 128]),
            flash_attention,
            goal=0.8,
        ),
        Case(
            "one_query_attention",
            "attention(q, k, v)",
            {"q": [1, 32, 1, 128], **dict.fromkeys("kv", [1, 8, *size(65536), 128])},
            lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, enable_gqa=True),
            memory_bound=True,
        ),
        Case(
            "convolution",
            "relu(conv(x, w, padding=1))",
            {"x": size(64, 128, 56, 56), "w": size(128, 128, 3, 3)},
            lambda x, w: functional.conv2d(x, w, padding=1).relu(),
        ),
        Case(
            "depthwise_convolution",
            f"conv(x, w, padding=1, groups={size(256)[0]})",
            {"x": size(64, 256, 56, 56), "w": size(256, 1, 3, 3)},
            lambda x, w: functional.conv2d(x, w, padding=1, groups=len(w)),
            memory_bound=True,
        ),
        Case(
            "scatter_add",
            "scatter_add(f32(zeros([256, 128])), i64(f32(r) * 255), x)",
            {"r": size(2**20), "x": [*size(2**20), 128]},
            sums_by_row,
            memory_bound=True,
        ),
        Case(
            "transpose",
            "a.T",
            {"a": size(16384, 8192)},
            lambda a: a.T.contiguous(),
            memory_bound=True,
        ),
        Case(
            "column_sum",
            "sum(a, axis=0)",
            {"a": size(65536, 4096)},
            lambda a: a.sum(0),
            memory_bound=True,
        ),
        Case(
            "cumsum_rows",
            "cumsum(a, axis=1)",
            {"a": size(32768, 4096)},
            lambda a: a.cumsum(1, dtype=torch.float32).to(a.dtype),
            memory_bound=True,
        ),
        Case(
            "cumsum_long",
            "cumsum(a)",
            {"a": [2**27 // shrink**2]},
            lambda a: a.cumsum(0, dtype=torch.float32).to(a.dtype),
            memory_bound=True,
        ),
        Case(
            "max_pool",
            "max_pool(x, 3, stride=2, padding=1)",
            {"x": size(256, 64, 112, 112)},
            lambda x: functional.max_pool2d(x, 3, 2, 1),
            memory_bound=True,
        ),
        Case(
            "layer_norm",
            "layer_norm(x, w, b)",
            {"x": size(32768, 4096), "w": size(4096), "b": size(4096)},
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            memory_bound=True,
        ),
    ]
