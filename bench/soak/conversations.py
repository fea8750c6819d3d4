"""Conversations with a small Llama. Every answer must have the bits that it had alone."""

import concurrent.futures
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import grpc
import halfpipe
import numpy as np

from bench.llama import Llama, random_llama
from bench.measure import require
from bench.server import Server
from bench.soak.caller import PATIENCE, Caller, Kind, wait_for

SCRIPTS = 48
# No multiple of a vector's lanes, so the last product has a ragged edge.
VOCABULARY = 1001
# A token alone would hide a wrong bit.
RETURN = "return token, present"

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass
class Script:
    """The inputs of one conversation, and what it gave on an idle server."""

    steps: list[np.ndarray]
    answers: list[bytes]
    cache: bytes


def digest(arrays: Arrays) -> bytes:
    return hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).digest()


def small_llama(folder: Path) -> Llama:
    """7 MB of weights."""
    llama = random_llama(folder, width=384, depth=2, vocabulary=VOCABULARY)
    require(RETURN in llama.program, f"llama.hp has no `{RETURN}`")
    llama.program = llama.program.replace(RETURN, f"{RETURN}, logits")
    return llama


def rehearse(llama: Llama, seed: int) -> list[Script]:
    """Uses a server of its own, so that the soak's server first meets the weights under load."""
    rng, scripts = np.random.default_rng(seed), []
    with Server(*llama.flags) as server:
        for prompt in np.geomspace(1, 400, SCRIPTS).astype(int):
            later = rng.choice([1, 2, 5], rng.integers(4, 40), p=[0.9, 0.05, 0.05])
            steps = [llama.random_ids(rng, length) for length in (prompt, *later)]
            answers = []
            for index, ids in enumerate(steps):
                outputs = server.client.run(**llama.step(ids, "alone", first=index == 0))
                answers.append(digest(outputs))
            scripts.append(Script(steps, answers, digest(server.client.run("alone"))))
    return scripts


class Talker(Caller):
    """Follows one script after another. Its KV cache is resident, and grows under one name."""

    def __init__(
        self, address: str, seed: int, index: int, llama: Llama, scripts: list[Script]
    ) -> None:
        super().__init__(address, seed, index)
        self.llama, self.scripts = llama, scripts
        self.begin()

    def kinds(self) -> dict[Kind, float]:
        return {self.talk: 0.97, self.unknown_token: 0.03}

    def begin(self) -> None:
        self.script = self.scripts[self.rng.integers(len(self.scripts))]
        self.done = 0  # steps
        self.cache = self.new_name()

    def new_name(self) -> str:
        return f"{self.name}.cache{self.rng.integers(1 << 40)}"

    def step(self, ids: np.ndarray) -> dict[str, Any]:
        return self.llama.step(ids, self.cache, first=self.done == 0)

    def talk(self) -> bool:
        if self.done == len(self.script.steps):
            right = digest(self.run("x", {"x": halfpipe.Resident(self.cache)})) == self.script.cache
            self.delete(self.cache)
            self.begin()
            return right
        try:
            answer = self.run(**self.step(self.script.steps[self.done]))
        except (halfpipe.Error, concurrent.futures.CancelledError):
            self.roll_back()
            raise
        self.done += 1
        return digest(answer) == self.script.answers[self.done - 1]

    def roll_back(self) -> None:
        """A call that was given up may have appended, or may yet. So its name is given up too."""
        old, self.cache = self.cache, self.new_name()
        if length := sum(map(len, self.script.steps[: self.done])):
            inputs, store = {"x": halfpipe.Resident(old)}, {"result": self.cache}
            wait_for(self.client.run(f"x[:{length}]", inputs, store=store, ttl=PATIENCE))
        self.delete(old)

    def unknown_token(self) -> bool:
        """Fails while it runs, and must harm neither its own cache nor the calls beside it."""
        return bool(self.refusal(grpc.StatusCode.OUT_OF_RANGE, **self.step(np.array([VOCABULARY]))))
