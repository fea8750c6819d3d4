"""What one part of the report found. A failure is noted, and the part goes on."""

import contextlib
import traceback
from collections.abc import Iterator

from bundle import Bundle, CheckFailed


class Findings:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._lines: list[str] = []
        self.failures: list[str] = []

    def say(self, paragraph: str) -> None:
        self._add(f"\n{paragraph}")

    def fail(self, subject: str, cause: str) -> None:
        self.failures.append(f"FAILED: {subject}\n\n```\n{cause.strip()}\n```")
        print(self.failures[-1], flush=True)

    @contextlib.contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        try:
            yield
        except CheckFailed as error:
            self.fail(subject, str(error))
        except Exception:
            self.fail(subject, traceback.format_exc())

    def table(self, *heading: str) -> None:
        self.say(f"| {' | '.join(heading)} |\n|{' --- |' * len(heading)}")

    @contextlib.contextmanager
    def row(self, case: str) -> Iterator[list[str]]:
        """Yields the cells after the case's name. Those added before a failure are kept."""
        cells: list[str] = []
        failures = len(self.failures)
        with self.attempt(case):
            yield cells
        name = case if len(self.failures) == failures else f"{case} **FAILED**"
        self._add(f"| {' | '.join([name, *cells])} |")

    def judged(self, value: float, goal: float | None) -> str:
        """A ratio that should be at least `goal`, on a GPU."""
        if goal is None or self._bundle.on_cpu:
            return f"{value:.2f}"
        return f"{value:.2f} (goal {goal}: {'met' if value >= goal else 'missed'})"

    def text(self) -> str:
        """Empty if the part had nothing to do."""
        return "\n\n".join(["\n".join(self._lines), *self.failures]).strip()

    def _add(self, line: str) -> None:
        self._lines.append(line)
        print(line, flush=True)
