"""Turns PyTorch's names, which may be any text, into identifiers."""

import itertools
import keyword
import re
from collections.abc import Iterable

from halfpipe.torch.terms import DTYPES

# A variable of one of these names would hide a value that programs use.
RESERVED = frozenset((*keyword.kwlist, *DTYPES.values(), "inf", "nan", "pi", "np"))


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)[:200]
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"


def is_index(part: str) -> bool:
    """Whether a part of a dotted name can be written as `[part]`."""
    return re.fullmatch(r"0|[1-9][0-9]{0,8}", part) is not None


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = RESERVED) -> None:
        self._taken = set(taken)

    def new(self, wish: str) -> str:
        stem = identifier(wish)
        if stem in RESERVED and stem in self._taken:
            stem += "_"
        numbered = (f"{stem.rstrip('_')}_{n}" for n in itertools.count(2))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self._taken)
        self._taken.add(name)
        return name

    def new_for_each(self, wishes: list[str]) -> list[str]:
        """Wishes that can be granted as they are go first, so a repaired name displaces none."""
        order = sorted(range(len(wishes)), key=lambda i: identifier(wishes[i]) != wishes[i])
        granted = {i: self.new(wishes[i]) for i in order}
        return [granted[i] for i in range(len(wishes))]
