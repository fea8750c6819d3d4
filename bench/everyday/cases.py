"""The programs of the `everyday` table, by family. To add one, add a Case to its family."""

from bench.everyday.case import Case, Input, M, bf16, f16, f32, flags, i32, i64
from bench.everyday.recipes import RECIPES


def pieces(name: str, x: Input, axis: int, in_torch: str) -> Case:
    parts = ", ".join(f"x[{i}]" for i in range(x.shape[0]))
    return Case(name, f"concat([{parts}], axis={axis})", in_torch, x=x)


def top(name: str, k: int, x: Input) -> Case:
    """PyTorch's topk breaks ties in no set order, so a stable sort gives the answer."""
    answer = f"[each[..., :{k}] for each in x.sort(descending=True, stable=True)]"
    return Case(name, f"v, i = topk(x, {k}); return v, i", f"x.topk({k})", x=x).checked_by(answer)


def attention(name: str, *shape: int, program: str = "", causal: bool = False) -> Case:
    in_torch = f"F.scaled_dot_product_attention(q, k, v, is_causal={causal})"
    return Case(name, program or BY_HAND, in_torch, **dict.fromkeys("qkv", f16(*shape)))


BY_HAND = "softmax(q @ k.mT * 0.125) @ v"
BUILT_IN = "attention(q, k, v, causal=True)"
MASKED = "softmax(where(arange(512)[:, None] >= arange(512), q @ k.mT * 0.125, -inf)) @ v"
STANDARDISE = (
    "(x - mean(x, axis=0)) / sqrt(mean((x - mean(x, axis=0)) ** 2, axis=0))",
    "(x - x.mean(0)) / ((x - x.mean(0)) ** 2).mean(0).sqrt()",
)

FAMILIES = {
    "Elementwise": [
        Case("f32_add", "a + b", a=f32(4 * M), b=f32(4 * M)),
        Case("cube", "a ** 3", a=f32(4 * M)),
        Case("power_minus_half", "(abs(a) + 1) ** -0.5", "(a.abs() + 1) ** -0.5", a=f32(4 * M)),
        Case("power_of_two", "2 ** a", a=f32(4 * M)),
        Case("f32_sin", "sin(a)", "a.sin()", a=f32(4 * M)),
        Case("f32_log", "log(abs(a))", "a.abs().log()", a=f32(4 * M)),
        Case("f32_tanh", "tanh(a)", "a.tanh()", a=f32(4 * M)),
        Case("atan2", "atan2(a, b)", "torch.atan2(a, b)", a=f32(4 * M), b=f32(4 * M)),
        Case("denormal_f32", "a * b", a=f32(4 * M, scale=1e-39), b=f32(4 * M)),
        Case("denormal_f16", "a * b", a=f16(8 * M, scale=1e-6), b=f16(8 * M)),
        Case("scale_tiny_rows", "x * s", x=f16(M, 8), s=f16(M, 1)),
        Case("bias_tiny_rows", "x + b", x=f16(2 * M, 3), b=f16(3)),
        Case(
            "stencil", "x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1]", x=f32(2048, 2048)
        ),
        Case(
            "rope",
            "x * c + concat([-x[..., 32:], x[..., :32]], axis=-1) * s",
            "x * c + torch.cat([-x[..., 32:], x[..., :32]], -1) * s",
            x=f16(32, 2048, 64),
            c=f16(2048, 64),
            s=f16(2048, 64),
        ),
    ],
    "Integers and bools": [
        Case("i32_add", "a + b", a=i32(4 * M), b=i32(4 * M)),
        Case("i32_arithmetic", "a * b + a", a=i32(4 * M), b=i32(4 * M)),
        Case("bool_logic", "a & ~b", a=flags(16 * M), b=flags(16 * M)),
        Case("compare", "a > b", a=f16(8 * M), b=f16(8 * M)),
        Case("f32_to_i32", "i32(a)", "a.int()", a=f32(4 * M)),
        Case("i64_to_f16", "f16(a)", "a.half()", a=i64(4 * M)),
        Case("i64_sum", "sum(a)", "a.sum()", a=i64(4 * M)),
        Case("i32_max_rows", "max(a, axis=1)", "a.amax(1)", a=i32(4096, 2048)),
        Case(
            "histogram",
            "sum(ids[:, None] == arange(64), axis=0)",
            "(ids[:, None] == torch.arange(64)).sum(0)",
            ids=i64(200_000, below=64),
        ),
    ],
    "Gathers": [
        Case(
            "gather_of_cast",
            "f32(t)[ids]",
            "t[ids].float()",
            t=f16(200_000, 256),
            ids=i64(16, below=200_000),
        ),
        Case(
            "embedding",
            "t[ids]",
            "F.embedding(ids, t)",
            t=f16(50_000, 768),
            ids=i64(8192, below=50_000),
        ),
        Case(
            "embedding_bag",
            "sum(t[ids], axis=1)",
            "F.embedding_bag(ids, t, mode='sum')",
            t=f16(100_000, 128),
            ids=i64(4096, 32, below=100_000),
        ),
        Case(
            "gather_narrow",
            "t[ids]",
            "t.index_select(0, ids)",
            t=f16(100_000, 16),
            ids=i64(500_000, below=100_000),
        ),
        Case(
            "take_rows",
            "take_along_axis(x, ids, axis=1)",
            "x.gather(1, ids)",
            x=f16(2048, 2048),
            ids=i64(2048, 2048, below=2048),
        ),
        Case(
            "take_columns",
            "take_along_axis(x, ids, axis=0)",
            "x.gather(0, ids)",
            x=f16(2048, 2048),
            ids=i64(2048, 2048, below=2048),
        ),
        Case(
            "rerank_gathered",
            "t[ids] @ q[:, :, None]",
            "F.embedding(ids, t) @ q[:, :, None]",
            t=f16(100_000, 128),
            ids=i64(256, 256, below=100_000),
            q=f16(256, 128),
        ),
    ],
    "Transposes and concats": [
        Case("transpose_f32", "x.T", "x.T.contiguous()", x=f32(2048, 2048)),
        Case("transpose_odd", "x.T", "x.T.contiguous()", x=f16(3001, 2003)),
        Case("transpose_thin", "x.T", "x.T.contiguous()", x=f16(2 * M, 3)),
        Case("transpose_wide", "x.T", "x.T.contiguous()", x=f16(3, 2 * M)),
        Case(
            "nchw_to_nhwc",
            "transpose(x, [0, 2, 3, 1])",
            "x.permute(0, 2, 3, 1).contiguous()",
            x=f16(32, 3, 224, 224),
        ),
        Case(
            "kv_append",
            "concat([k, n], axis=1)",
            "torch.cat([k, n], 1)",
            k=f16(32, 2047, 128),
            n=f16(32, 1, 128),
        ),
        pieces("concat_rows_200", f16(200, 64, 512), 0, "torch.cat([x[i] for i in range(200)])"),
        pieces("concat_rows_1000", f16(1000, 64, 64), 0, "torch.cat(x.unbind())"),
        pieces(
            "concat_columns_64", f16(64, 100_000, 1), 1, "torch.cat([x[i] for i in range(64)], 1)"
        ),
    ],
    "Reductions": [
        Case("sum_all", "sum(x)", "x.sum()", x=f32(16 * M)),
        Case("sum_rows_16", "sum(x, axis=-1)", "x.sum(-1)", x=f32(500_000, 16)),
        Case("column_sum", "sum(x, axis=0)", "x.sum(0)", x=f16(4096, 2048)),
        Case("column_sum_short", "sum(x, axis=0)", "x.sum(0)", x=f16(8, M)),
        Case("column_sum_thin", "sum(x, axis=0)", "x.sum(0)", x=f16(M, 8)),
        Case("mean_pool", "mean(x, axis=1)", "x.mean(1)", x=f16(64, 256, 384)),
        Case("channel_mean", "mean(x, axis=[0, 2, 3])", "x.mean((0, 2, 3))", x=f16(32, 64, 56, 56)),
        Case(
            "max_pool",
            "max(reshape(x, [512, 56, 2, 56, 2]), axis=[2, 4])",
            "F.max_pool2d(x, 2)",
            x=f16(8, 64, 112, 112),
        ),
        Case("centre_columns", "x - mean(x, axis=0)", "x - x.mean(0)", x=f32(200_000, 128)),
        Case("standardise_columns", *STANDARDISE, x=f32(50_000, 128)),
        Case("standardise_tall", *STANDARDISE, x=f32(200_000, 128)),
        Case(
            "distances_3",
            "sqrt(sum((a[:, None] - b[None]) ** 2, axis=-1))",
            "((a[:, None] - b[None]) ** 2).sum(-1).sqrt()",
            a=f32(1500, 3),
            b=f32(1500, 3),
        ),
        Case(
            "distances_64",
            "sum((a[:, None] - b[None]) ** 2, axis=-1)",
            "((a[:, None] - b[None]) ** 2).sum(-1)",
            a=f16(512, 64),
            b=f16(512, 64),
        ),
    ],
    "Softmax": [
        Case("softmax_rows", "softmax(x)", "x.softmax(-1)", x=f16(8192, 1024)),
        Case("softmax_vocab", "softmax(x)", "x.softmax(-1)", x=f32(64, 128_256)),
        Case("softmax_tiny_rows", "softmax(x)", "x.softmax(-1)", x=f16(M, 4)),
        Case("softmax_huge_row", "softmax(x)", "x.softmax(-1)", x=f16(8 * M)),
        Case("softmax_axis0", "softmax(x, axis=0)", "x.softmax(0)", x=f16(2048, 2048)),
        Case(
            "softmax_down_tall_columns", "softmax(x, axis=0)", "x.softmax(0)", x=f32(200_000, 128)
        ),
        Case("log_softmax", "log_softmax(x)", "x.log_softmax(-1)", x=bf16(128, 50_257)),
        Case(
            "cross_entropy",
            "-mean(take_along_axis(log_softmax(x), ids[:, None]))",
            "F.cross_entropy(x, ids)",
            x=f16(256, 32_000),
            ids=i64(256, below=32_000),
        ),
    ],
    "Products": [
        Case("matmul_f32", "a @ b", a=f32(1024, 1024), b=f32(1024, 1024)),
        Case("matvec", "x @ v", x=f32(4096, 4096), v=f32(4096)),
        Case("vecmat", "v @ x", x=f32(4096, 4096), v=f32(4096)),
        Case("dot_f16", "a @ b", a=f16(8 * M), b=f16(8 * M)),
        Case("points_3x3", "x @ m", x=f32(2 * M, 3), m=f32(3, 3)),
        Case("batched_4x4", "a @ b", a=f32(200_000, 4, 4), b=f32(200_000, 4, 4)),
        Case("batched_32", "a @ b", a=f32(2000, 32, 32), b=f32(2000, 32, 32)),
        Case("gram", "x.T @ x", x=f16(4096, 768)),
        Case("gram_tall", "x.T @ x", x=f16(100_000, 64)),
        Case("gram_very_tall", "x.T @ x", x=f32(M, 8)),
        Case("denormal_product", "a @ b", a=bf16(512, 1024, scale=1e-39), b=bf16(1024, 1024)),
    ],
    "Ranking": [
        top("sort_rows", 1024, f32(1024, 1024)),
        top("topk_1000", 1000, f16(64, 50_257)),
        top("topk_ascending", 100, f32(16, 200_000, ascending=True)),
        Case("argmax_of_two", "argmax(x, axis=-1)", "x.argmax(-1)", x=f16(2_097_152, 2)),
        Case("column_argmax", "argmax(x, axis=0)", "x.argmax(0)", x=f16(4096, 2048)),
        Case(
            "kmeans_assign",
            "argmax(x @ c.T - 0.5 * sum(c * c, axis=1), axis=1)",
            "(x @ c.T - 0.5 * (c * c).sum(1)).argmax(1)",
            x=f16(200_000, 32),
            c=f16(16, 32),
        ).allowing(1e-4),
    ],
    "Attention": [
        attention("attention_128", 1, 12, 128, 64),
        attention("attention_512", 1, 12, 512, 64),
        attention("attention_1024", 1, 8, 1024, 64),
        attention("attention_2048", 1, 4, 2048, 64),
        attention("causal_attention_512", 1, 12, 512, 64, program=MASKED, causal=True),
        attention("causal_attention_4096", 1, 2, 4096, 64, program=BUILT_IN, causal=True),
        Case(
            "attention_decode",
            BY_HAND,
            "F.scaled_dot_product_attention(q, k, v, scale=0.125)",
            q=f16(1, 32, 1, 128),
            k=f16(1, 32, 2048, 128),
            v=f16(1, 32, 2048, 128),
        ),
        Case(
            "grouped_attention",
            BY_HAND,
            "F.scaled_dot_product_attention(q.transpose(1, 2), k, v, scale=0.125)",
            q=f16(8, 4, 1, 128),
            k=f16(8, 1, 4096, 128),
            v=f16(8, 1, 4096, 128),
        ),
    ],
    "Recipes": RECIPES,
}
