"""Semantic search: finds the lines nearest a query, in a resident corpus that can grow."""

import ast
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import halfpipe
import numpy as np
from service import EXAMPLES, argument_parser, connect, model_folder
from tokenizers import Tokenizer

EMBED = (EXAMPLES / "minilm.hp").read_text()
BATCH = 64
MAX_TOKENS = 256
EMPTY_CORPUS = np.zeros((0, 384), np.float16)
QUERIES = ["remove a folder with everything in it", "is this year 366 days long?"]
ADDED = ["A leap year has one more day, the 29th of February.", "rm -r deletes a whole directory."]


def python_summaries() -> Iterator[str]:
    """The first line of each public function's and method's docstring in Python's own library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            if text := ast.get_docstring(node):
                yield f"{path.stem} {node.name}: {text.splitlines()[0]}"


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


class Index:
    """Lines of text, whose embeddings stay resident for an hour after the last is added."""

    def __init__(self, client: halfpipe.Client, tokenizer: Tokenizer) -> None:
        self._client, self._tokenizer = client, tokenizer
        self.name = f"search.run{uuid.uuid4().hex}"
        self.lines: list[str] = []

    def add(self, lines: list[str]) -> None:
        """Each call embeds a batch and appends it, which costs the same however large the corpus.

        A search that runs meanwhile sees the corpus as it was when that search began.
        """
        start, known = time.monotonic(), set(self.lines)
        # Neighbours of like length need little padding.
        new = sorted((x for x in dict.fromkeys(lines) if x.strip() and x not in known), key=len)
        for first in range(0, len(new), BATCH):
            batch = new[first : first + BATCH]
            corpus = halfpipe.Resident(self.name) if self.lines else EMPTY_CORPUS
            self._client.run(
                f"{EMBED}grown = concat([corpus, f16(embedding)])",
                {**self._tokenize(batch), "corpus": corpus},
                store={"grown": self.name},
                ttl=3600,
            )
            self.lines += batch
        seconds = time.monotonic() - start
        print(
            f"Added {len(new)} lines in {seconds:.2f} s: {len(self.lines)} in all", file=sys.stderr
        )

    def search(self, query: str, count: int) -> list[tuple[float, str]]:
        """One call embeds the query, scores every line and keeps the best."""
        count = min(count, len(self.lines))
        program = f"{EMBED}scores, rows = topk(embedding[0] @ corpus.T, {count})"
        corpus = halfpipe.Resident(self.name)
        best = self._client.run(program, {**self._tokenize([query]), "corpus": corpus})
        return [(s, self.lines[row]) for s, row in zip(best["scores"], best["rows"], strict=True)]

    def _tokenize(self, texts: list[str]) -> dict[str, np.ndarray]:
        batch = self._tokenizer.encode_batch(texts)
        return {
            "ids": np.array([text.ids for text in batch], np.int64),
            "mask": np.array([text.attention_mask for text in batch], np.int64),
        }


def main() -> None:
    parser = argument_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    add = parser.add_argument
    add("queries", nargs="*")
    add("--lines", type=Path, help="a text file; by default Python's docstrings")
    add("--add", action="append", metavar="LINE", help="then add this line, and search again")
    add("--top", type=int, default=5, help="how many lines to show")
    options = parser.parse_args()
    is_demo = not options.queries and not options.lines
    added = options.add or (ADDED if is_demo else [])

    text = options.lines.read_text("utf-8").splitlines() if options.lines else python_summaries()
    lines = [line for line in text if line.strip()]
    if not lines:
        parser.error("there is no line to search")
    folder = model_folder(options.model)

    with connect(options.server, f"--load=minilm={folder}", "--load_dtype=f16") as client:
        index = Index(client, load_tokenizer(folder))
        for documents in filter(None, (lines, added)):
            index.add(documents)
            for query in options.queries or QUERIES:
                print(query)
                for score, line in index.search(query, options.top):
                    print(f"  {score:.4f}  {line}")
        client.delete(index.name)


if __name__ == "__main__":
    main()
