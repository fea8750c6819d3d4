"""Programs of the `everyday` table that mix several kinds of work, as real jobs do."""

from bench.everyday.case import Case, M, bf16, f16, f32, flags, i64

RECIPES = [
    Case(
        "rms_norm_residual",
        "rms_norm(x + r, g)",
        "F.rms_norm(x + r, (4096,), g, 1e-5)",
        x=bf16(2048, 4096),
        r=bf16(2048, 4096),
        g=bf16(4096),
    ),
    Case(
        "masked_mean_pool",
        "sum(x * m[..., None], axis=1) / sum(m, axis=1, keepdims=True)",
        "(x * m[..., None]).sum(1) / m.sum(1, keepdim=True)",
        x=f16(64, 256, 384),
        m=flags(64, 256),
    ),
    Case(
        "cosine_rows",
        "sum(a * b, axis=1) / sqrt(sum(a * a, axis=1) * sum(b * b, axis=1))",
        "F.cosine_similarity(a, b)",
        a=f32(20_000, 256),
        b=f32(20_000, 256),
    ),
    Case("mse", "mean((a - b) ** 2)", "F.mse_loss(a, b)", a=f32(4 * M), b=f32(4 * M)),
    Case(
        "adam_step",
        "w - 0.001 * m / (sqrt(abs(v)) + 1e-8)",
        "w - 0.001 * m / (v.abs().sqrt() + 1e-8)",
        w=f32(4 * M),
        m=f32(4 * M),
        v=f32(4 * M),
    ),
    Case("leaky_relu", "where(a > 0, a, 0.01 * a)", "F.leaky_relu(a)", a=f16(8 * M)),
    Case(
        "swiglu_halves",
        "silu(x[:, :2048]) * x[:, 2048:]",
        "F.silu(x[:, :2048]) * x[:, 2048:]",
        x=f16(2048, 4096),
    ),
    Case(
        "quantize_rows",
        "i32(round(x * 127 / max(abs(x), axis=1, keepdims=True)))",
        "(x * 127 / x.abs().amax(1, keepdim=True)).round().int()",
        x=f32(4096, 1024),
    ).allowing(1e-4),
    Case(
        "one_hot",
        "f16(ids[:, None] == arange(100))",
        "F.one_hot(ids, 100).half()",
        ids=i64(50_000, below=100),
    ),
    Case(
        "accuracy",
        "mean(f32(argmax(x, axis=1) == ids))",
        "(x.argmax(1) == ids).float().mean()",
        x=f32(200_000, 10),
        ids=i64(200_000, below=10),
    ),
    Case(
        "logsumexp_rows",
        "log(sum(exp(x - max(x, axis=1, keepdims=True)), axis=1)) + max(x, axis=1)",
        "x.logsumexp(1)",
        x=f32(8192, 1000),
    ),
    Case("differences", "x[1:] - x[:-1]", "x.diff()", x=f32(4 * M)),
    Case("rgb_to_grey", "x @ w", x=f32(8, 512, 512, 3), w=f32(3)),
    Case(
        "image_normalise",
        "(x - m[:, None, None]) / s[:, None, None]",
        x=f32(32, 3, 224, 224),
        m=f32(3),
        s=f32(3),
    ),
    Case(
        "patchify",
        "reshape(transpose(reshape(x, [32, 3, 14, 16, 14, 16]), [0, 2, 4, 1, 3, 5]), [32, "
        "196, 768])",
        "x.view(32, 3, 14, 16, 14, 16).permute(0, 2, 4, 1, 3, 5).reshape(32, 196, 768)",
        x=f16(32, 3, 224, 224),
    ),
    Case(
        "batch_norm_training",
        "c = x - mean(x, axis=[0, 2, 3], keepdims=True); y = c / sqrt(mean(c * c, axis=[0, "
        "2, 3], keepdims=True) + 1e-5); return y",
        "F.batch_norm(x, None, None, training=True)",
        x=f32(32, 64, 56, 56),
    ),
    Case("global_average_pool", "mean(x, axis=[2, 3])", "x.mean((2, 3))", x=f32(64, 2048, 7, 7)),
    Case(
        "pad_image",
        "concat([zeros([256, 130, 1]), concat([zeros([256, 1, 128]), x, zeros([256, 1, "
        "128])], axis=1), zeros([256, 130, 1])], axis=2)",
        "F.pad(x, (1, 1, 1, 1))",
        x=f32(256, 128, 128),
    ),
    Case(
        "roll_columns", "concat([x[:, -7:], x[:, :-7]], axis=1)", "x.roll(7, 1)", x=f16(4096, 2048)
    ),
    Case(
        "interleave_pairs",
        "concat([a[:, None], b[:, None]], axis=1)",
        "torch.stack([a, b], 1)",
        a=f32(2 * M),
        b=f32(2 * M),
    ),
    Case(
        "upper_triangle",
        "where(arange(2048)[:, None] <= arange(2048), x, 0)",
        "x.triu()",
        x=f32(2048, 2048),
    ),
    Case("symmetrise", "(x + x.T) / 2", x=f32(2048, 2048)),
    Case(
        "embedding_plus_position",
        "t[ids] + p",
        "F.embedding(ids, t) + p",
        t=f16(30_000, 384),
        ids=i64(32, 512, below=30_000),
        p=f16(512, 384),
    ),
    Case("select_columns", "x.T[ids].T", "x[:, ids]", x=f32(8192, 1024), ids=i64(256, below=1_024)),
    Case("count_in_range", "sum((a > -1) & (a < 1))", "((a > -1) & (a < 1)).sum()", a=f32(8 * M)),
    Case("hash_buckets", "(ids * 2654435761 + 12345) % 1024", ids=i64(2 * M, below=1_000_000_000)),
    Case(
        "covariance",
        "c = x - mean(x, axis=0); y = c.T @ c / 49999; return y",
        "torch.cov(x.T)",
        x=f32(50_000, 96),
    ),
    Case("low_rank_update", "x @ a @ b + x", x=f16(4096, 1024), a=f16(1024, 8), b=f16(8, 1024)),
    Case(
        "late_interaction",
        "sum(max(q @ d.mT, axis=2), axis=1)",
        "(q @ d.mT).amax(2).sum(1)",
        q=f16(32, 128),
        d=f16(500, 100, 128),
    ),
    Case(
        "router_top_2",
        "v, i = topk(softmax(x), 2); return v",
        "x.softmax(-1).topk(2).values",
        x=f16(100_000, 64),
    ),
]
