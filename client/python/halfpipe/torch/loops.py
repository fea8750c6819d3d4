"""Finds the numbered layers that do the same work on their own weights, to write them as a loop."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator

from halfpipe.torch.names import is_index
from halfpipe.torch.terms import Path, Term


@dataclasses.dataclass(eq=False)
class Loop:
    # The path of the list of layers, and the numbers of those that the loop runs.
    path: Path
    numbers: range
    # The terms of the last layer, which stand for those of every layer.
    body: list[Term]
    # For each result of the layer before that the body reads: what the first layer reads in its
    # place, and the term of the body that replaces it for the next layer.
    carried: dict[Term, tuple[Term, Term]]
    # For each weight that differs between the layers, which part of its path is the number.
    numbered: dict[Term, int]


Step = Term | Loop


def _numbered_part(earlier: Term, later: Term, number: int) -> int | None:
    """The place where the paths of two weights have `number - 1` and `number`, and only differ."""
    if earlier.op != later.op or later.op not in ("weight", "module"):
        return None
    before, after = earlier.args[0], later.args[0]
    for place, part in enumerate(after):
        if part == str(number) and before == (*after[:place], str(number - 1), *after[place + 1 :]):
            return place
    return None


def _compare(earlier: list[Term], later: list[Term], path: Path, number: int) -> Loop | None:
    """A loop of two rounds, if `later` repeats `earlier` for the layer of that number."""
    if len(earlier) != len(later):
        return None
    twin, own = dict(zip(earlier, later, strict=True)), set(later)
    loop = Loop(path, range(number - 1, number + 1), later, {}, {})
    shared = set()
    for a, b in twin.items():
        if a.outline() != b.outline():
            return None
        for x, y in zip(a.operands(), b.operands(), strict=True):
            if x in twin or y in own:
                if twin.get(x) is not y:
                    return None
            elif x is y:
                shared.add(y)
            elif y in twin:
                if loop.carried.setdefault(y, (x, twin[y]))[0] is not x:
                    return None
            elif (place := _numbered_part(x, y, number)) is not None:
                loop.numbered[y] = place
            else:
                return None
    return None if shared & loop.numbered.keys() else loop


def _pattern(loop: Loop) -> list[Hashable]:
    """How the body's operands change from round to round. Equal for pairs of one loop."""
    place = {term: i for i, term in enumerate(loop.body)}
    return [
        ("carried", place[loop.carried[x][1]]) if x in loop.carried else loop.numbered.get(x)
        for term in loop.body
        for x in term.operands()
    ]


def _extend(loop: Loop, pair: Loop) -> Loop:
    """Adds the round of `pair`, whose first layer is the last of `loop`."""
    first = {result: initial for initial, result in loop.carried.values()}
    carried = {read: (first[read], result) for read, (_, result) in pair.carried.items()}
    numbers = range(loop.numbers.start, pair.numbers.stop)
    return dataclasses.replace(pair, numbers=numbers, carried=carried)


class _Roller:
    def __init__(self, terms: list[Term], outputs: Iterable[Term]) -> None:
        self.steps: list[Step] = [term for term in terms if not term.is_leaf]
        self._readers: dict[Term, set[Term | None]] = collections.defaultdict(set)
        for term in terms:
            for operand in term.operands():
                self._readers[operand].add(term)
        for output in outputs:
            self._readers[output].add(None)

    def _layers(self, path: Path) -> Iterator[tuple[int, int, int]]:
        """The number of each layer under `path`, and the range of its steps."""
        spans: dict[int, list[int]] = {}
        for i, step in enumerate(self.steps):
            scope = step.scope if isinstance(step, Term) else ()
            if scope[: len(path)] == path and is_index(number := "".join(scope[len(path) :][:1])):
                spans.setdefault(int(number), [i, i])[1] = i + 1
        return ((number, start, stop) for number, (start, stop) in spans.items())

    def _hoist(self, path: Path) -> None:
        """Moves what the first layer computes for all of them, such as a mask, in front of it."""
        _, start, stop = next(self._layers(path))
        layer = [step for step in self.steps[start:stop] if isinstance(step, Term)]
        own = set(layer)
        weighted: set[Term] = set()
        for term in layer:
            if any(x in weighted or x.op in ("weight", "module") for x in term.operands()):
                weighted.add(term)
        shared: set[Term] = set()
        for term in reversed(layer):
            readers = self._readers[term]
            if term not in weighted and (not readers <= own or readers & shared):
                shared.add(term)
        if len(layer) == stop - start:
            self.steps[start:stop] = sorted(layer, key=lambda term: term not in shared)
        for term in shared:
            term.scope = path[:-1]

    def _pairs(self, path: Path) -> Iterator[tuple[int, Loop | None]]:
        """Each layer compared with the one before it, and the step where that one starts.

        A round runs up to the next layer, to include what their parent does between them.
        """
        for (before, start, _), (number, middle, _) in itertools.pairwise(self._layers(path)):
            steps = self.steps[start : 2 * middle - start]
            terms = [step for step in steps if isinstance(step, Term)]
            within: set[Term | None] = set(terms)
            earlier, later = terms[: middle - start], terms[middle - start :]
            usable = number == before + 1 and len(terms) == len(steps)
            if usable and all(self._readers[term] <= within for term in earlier):
                yield start, _compare(earlier, later, path, number)
            else:
                yield start, None

    def roll(self, path: Path) -> None:
        if len(list(self._layers(path))) < 2:
            return
        self._hoist(path)
        found: list[tuple[int, Loop]] = []
        for start, pair in self._pairs(path):
            if pair is None:
                continue
            first, loop = found[-1] if found else (0, None)
            end = first + len(loop.body) * len(loop.numbers) if loop else 0
            if start >= end:
                found.append((start, pair))
            elif loop and start == end - len(loop.body) and _pattern(loop) == _pattern(pair):
                found[-1] = first, _extend(loop, pair)
        for start, loop in reversed(found):
            self.steps[start : start + len(loop.body) * len(loop.numbers)] = [loop]


def roll(terms: list[Term], outputs: Iterable[Term]) -> list[Step]:
    """The steps that compute `terms`, in order. Inputs and weights need none."""
    roller = _Roller(terms, outputs)
    lists = {t.scope[:i]: None for t in terms for i, part in enumerate(t.scope) if is_index(part)}
    for path in sorted(lists, key=len):
        roller.roll(path)
    return roller.steps
