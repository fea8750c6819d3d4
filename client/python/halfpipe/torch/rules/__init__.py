"""Translations of ATen's operators. Importing a module registers its rules."""

from halfpipe.torch.rules import (  # noqa: F401
    attention,
    indexing,
    layers,
    making,
    pointwise,
    recurrent,
    reductions,
    shapes,
    windows,
)
