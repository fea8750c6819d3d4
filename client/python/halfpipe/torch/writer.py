"""Lays terms out as statements: which get a variable, what it is called, and where it stands."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from halfpipe.torch.declarations import Declarations
from halfpipe.torch.loops import Loop, Step
from halfpipe.torch.names import Names, is_index
from halfpipe.torch.syntax import Code, dotted, expression
from halfpipe.torch.terms import Path, Term
from halfpipe.torch.views import VIEWS

# An expression that is longer than this has its longest operand moved to a variable.
_WIDTH = 80
# A prefix of several weights' names that is longer than this gets an alias.
_LONG_PREFIX = 24
_ROLES = {"arange": "positions", "cos": "cosines", "sin": "sines", "attention": "attended"}


def _wish(term: Term, inputs: Mapping[Term, str]) -> str:
    """A name for the variable that holds `term`, mostly from the module that computed it."""
    if term.dtype == "bool" or (term.op == "where" and len(term.operands()) == 1):
        return "mask"
    while (term.op in VIEWS or term.op == term.dtype) and term.operands():
        term = term.operands()[0]
    if term.op == "input":
        return inputs[term]
    if term.op == "weight":
        return next((part for part in term.args[0][::-1] if part != "weight"), "weight")
    if term.op in _ROLES:
        return _ROLES[term.op]
    words = [part.lower() for part in term.scope if part != "self"]
    if words and not is_index(words[-1]):
        return words[-1]
    return term.op if term.op.isidentifier() else "x"


def _reads(step: Step) -> Iterable[Term]:
    if isinstance(step, Term):
        return step.operands()
    inside = (x for term in step.body for x in term.operands())
    return [*inside, *(initial for initial, _ in step.carried.values())]


class Writer:
    """Writes a term that is read once into its reader, for as long as the line stays short."""

    def __init__(
        self, prefix: str, inputs: Mapping[str, Term], sizes: Declarations, names: Names
    ) -> None:
        self._prefix, self._sizes, self._names = prefix, sizes, names
        self._variables = {term: name for name, term in inputs.items()}
        self._inputs = set(inputs)
        self._functions: set[str] = set()
        self._pending: dict[Term, Code] = {}
        self._lines: list[str] = []
        self._loop: Loop | None = None
        self._counter = names.new("i")
        self._aliases: dict[Path, str] = {}
        self._worth_alias: set[Path] = set()
        # How often each term has yet to be read, by statements that are not yet written.
        self._reads: collections.Counter[Term] = collections.Counter()
        # The terms that this block has assigned, by the name that each wished for.
        self._assigned: dict[str, list[Term]] = collections.defaultdict(list)

    def write(self, steps: list[Step], outputs: Mapping[str, Term]) -> list[str]:
        self._reads.update(x for step in steps for x in _reads(step))
        self._reads.update(outputs.values())
        bodies = (step.body if isinstance(step, Loop) else [step] for step in steps)
        self._functions = {term.op for body in bodies for term in body}
        self._plan_aliases(step for step in steps if isinstance(step, Term))
        # An output with an input's name is assigned last, when the input is no longer needed.
        results = {term: name for name, term in outputs.items() if name not in self._inputs}
        for step in steps:
            if isinstance(step, Loop):
                self._write_loop(step)
            else:
                self._write_term(step, results.get(step))
        rest = {n: self._show(t).text for n, t in outputs.items() if self._variables.get(t) != n}
        if rest:
            self._emit(f"{', '.join(rest)} = {', '.join(rest.values())}")
        return [*self._lines, f"return {', '.join(outputs)}"]

    def _emit(self, line: str) -> None:
        self._lines.append("    " * bool(self._loop) + line)

    def _path(self, weight: Term) -> Path:
        path = weight.args[0]
        place = self._loop.numbered.get(weight) if self._loop else None
        return path if place is None else (*path[:place], f"[{self._counter}]", *path[place + 1 :])

    def _plan_aliases(self, terms: Iterable[Term]) -> None:
        """Counts how often the parent of each module that has weights would be written."""
        parents = collections.Counter(
            self._path(x)[: -1 if x.op == "module" else -2]
            for term in terms
            for x in term.operands()
            if x.op in ("weight", "module")
        )
        self._worth_alias = {path for path, count in parents.items() if count > 2}

    def _spell(self, path: Path) -> str:
        start, spelled = self._prefix, 0
        for end in range(1, len(path) + 1):
            prefix = path[:end]
            if prefix not in self._aliases and prefix in self._worth_alias:
                text = dotted(start, path[spelled:end])
                if len(text) > _LONG_PREFIX:
                    words = [part for part in prefix if part.isidentifier() and part != "self"]
                    self._alias(prefix, f"{words[-1].lower()}_weights" if words else "block", text)
            if prefix in self._aliases:
                start, spelled = self._aliases[prefix], end
        return dotted(start, path[spelled:])

    def _alias(self, path: Path, wish: str, text: str) -> None:
        self._aliases[path] = self._names.new(wish)
        self._emit(f"{self._aliases[path]} = {text}")

    def _show(self, x: Any) -> Code:
        if not isinstance(x, Term):
            return self._sizes.show(x)
        if x in self._variables:
            return Code(self._variables[x])
        return self._pending[x] if x in self._pending else Code(self._spell(self._path(x)))

    def _consume(self, term: Term) -> None:
        """Notes that a statement now holds the code of `term`, and so reads its operands."""
        del self._pending[term]
        for operand in term.operands():
            self._reads[operand] -= 1
            if operand in self._pending:
                self._consume(operand)

    def _variable(self, term: Term, wish: str) -> str:
        """Reuses a variable whose value is no longer needed, as in `x = relu(x)`."""
        wish += "_out" * (wish in self._functions)
        earlier = self._assigned[wish]
        dead = next((each for each in earlier if not self._reads[each]), None)
        earlier[:] = [each for each in earlier if each is not dead] + [term]
        return self._variables[dead] if dead else self._names.new(wish)

    def _assign(self, term: Term, name: str | None = None, wish: str | None = None) -> None:
        code = self._pending[term]
        self._consume(term)
        self._variables[term] = name or self._variable(term, wish or _wish(term, self._variables))
        self._emit(f"{self._variables[term]} = {code.text}")

    def _write_term(self, term: Term, name: str | None = None) -> None:
        if term.op == "attention":
            for operand, wish in zip(term.args, ("query", "key", "value"), strict=True):
                if operand in self._pending:
                    self._assign(operand, wish=wish)
        while len((code := expression(term, self._show)).text) > _WIDTH:
            inline = [x for x in term.operands() if x in self._pending]
            longest = max(inline, key=lambda x: len(self._pending[x].text), default=None)
            if longest is None or len(self._pending[longest].text) < _WIDTH // 4:
                break
            self._assign(longest)
        self._pending[term] = code
        if name or self._reads[term] > 1:
            self._assign(term, name)

    def _write_loop(self, loop: Loop) -> None:
        for term in loop.body:
            for x in term.operands():
                if x in self._pending:
                    self._assign(x)
        for read, (initial, _) in loop.carried.items():
            self._variables[read] = self._names.new("hidden")
            self._emit(f"{self._variables[read]} = {self._show(initial).text}")
            if initial in self._pending:
                self._consume(initial)
        start, stop = loop.numbers.start, loop.numbers.stop
        self._lines.append("")
        self._emit(f"for {self._counter} in range({f'{start}, ' if start else ''}{stop}):")
        outer = dict(self._aliases), self._worth_alias, self._assigned
        self._loop, self._assigned = loop, collections.defaultdict(list)
        self._plan_aliases(loop.body)
        layer = (*loop.path, f"[{self._counter}]")
        if sum(self._path(x)[: len(layer)] == layer for x in loop.numbered) > 1:
            self._worth_alias.discard(layer)
            self._alias(layer, "layer", self._spell(layer))
        updates = {result: self._variables[read] for read, (_, result) in loop.carried.items()}
        self._reads.update(updates.keys())
        inside = collections.Counter(x for term in loop.body for x in term.operands())
        for term in loop.body:
            # The last term can replace its old value at once, since nothing reads that again.
            self._write_term(term, updates.pop(term, None) if term is loop.body[-1] else None)
            if term in self._pending and not inside[term]:
                self._assign(term)
        for result, name in updates.items():
            self._emit(f"{name} = {self._variables[result]}")
        self._loop = None
        self._aliases, self._worth_alias, self._assigned = outer
        self._lines.append("")
