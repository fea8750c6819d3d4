"""Compares Halfpipe's results with PyTorch's."""

import torch
from bundle import CheckFailed

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def tolerance(dtype: str) -> float:
    """Four of the type's steps at 1. Each rounding, on either side, costs up to half of one."""
    return 4 * float(torch.finfo(DTYPES[dtype]).eps)


def check_close(what: str, got: torch.Tensor, want: torch.Tensor, allowed: float) -> None:
    """The relative error, by both norms, so that a small bias and one wrong element both show."""
    if got.shape != want.shape:
        raise CheckFailed(f"{what} has shape {list(got.shape)}, and should have {list(want.shape)}")
    got, want = got.cpu().double().flatten(), want.cpu().double().flatten()
    for order in 2, torch.inf:
        error = float((got - want).norm(order) / want.norm(order))
        if not error <= allowed:
            worst = int((got - want).abs().nan_to_num(torch.inf).argmax())
            raise CheckFailed(
                f"{what} is off by {error:.3g} in the {order}-norm, and may be by {allowed:.3g}: "
                f"value {worst} of {len(got)} is {got[worst]:.6g}, and should be {want[worst]:.6g}"
            )
