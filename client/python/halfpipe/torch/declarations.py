"""The head of a program: its inputs, the names of their sizes, and the assertions on those."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from halfpipe.torch.names import Names
from halfpipe.torch.syntax import Code, formula
from halfpipe.torch.terms import Term, Unsupported

# A size whose formula is longer than this gets a name.
_SHORT = 14


def _usual_name(term: Term, axis: int) -> str:
    letters = {2: "BS", 3: "BSN", 4: "BCHW"}.get(term.rank, "B")
    return letters[axis] if axis < len(letters) else "N"


class Declarations:
    def __init__(
        self, inputs: Mapping[str, Term], chosen: Mapping[sympy.Symbol, str], names: Names
    ) -> None:
        self._names = names
        self._sizes: dict[Any, str] = {}
        self._declarations: list[str] = []
        self._definitions: list[str] = []
        self._assertions: list[str] = []
        for name, term in inputs.items():
            for axis, size in enumerate(term.shape):
                if not isinstance(size, int) and size not in self._sizes:
                    self._sizes[size] = names.new(chosen.get(size) or _usual_name(term, axis))
            shape = ", ".join(self._sizes.get(size, str(size)) for size in term.shape)
            self._declarations.append(f"{name}: {term.dtype}[{shape}]")
        for size in [size for size in self._sizes if not size.is_Symbol]:
            self._relate(size, chosen)

    def _relate(self, size: Any, chosen: Mapping[sympy.Symbol, str]) -> None:
        """Handles an input whose size is a formula, such as `2 * n`."""
        name = self._sizes[size]
        for symbol in size.free_symbols - self._sizes.keys():
            offset, slope = size.subs(symbol, 0), size.coeff(symbol)
            if not (offset.is_Integer and slope.is_Integer and size == slope * symbol + offset):
                raise Unsupported(f"an input has the size {size}, from which {symbol} is not found")
            self._sizes[symbol] = self._names.new(chosen.get(symbol, "N"))
            self._sizes[bound := sympy.Dummy(integer=True)] = name
            root = self.show((bound - offset) / slope, short=False).text
            self._assertions.append(f"{self._sizes[symbol]} = {root}")
        self._assertions.append(f"assert {name} == {formula(size, self._inline).text}")

    def _inline(self, size: Any) -> Code:
        return self.show(size, short=False)

    def show(self, size: Any, *, short: bool = True) -> Code:
        if size in self._sizes:
            return Code(self._sizes[size])
        code = formula(size, self.show if short else self._inline)
        if not short or len(code.text) <= _SHORT:
            return code
        self._sizes[size] = self._names.new("N")
        self._definitions.append(f"{self._sizes[size]} = {code.text}")
        return Code(self._sizes[size])

    def require(self, conditions: Iterable[Any]) -> None:
        for condition in conditions:
            self._assertions.append(f"assert {self._inline(condition).text}")

    def lines(self) -> list[str]:
        return [*self._declarations, *dict.fromkeys(self._assertions), *self._definitions]
