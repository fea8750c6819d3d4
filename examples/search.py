"""Semantic search: embeds lines of text, keeps them resident, and finds those nearest a query."""

import ast
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from service import EXAMPLES, Connection, argument_parser, model_folder, serve
from tokenizers import Tokenizer

EMBED = (EXAMPLES / "minilm.hp").read_text()
BATCH = 64
MAX_TOKENS = 256
QUERIES = ["remove a folder with everything in it", "is this year 366 days long?"]


def python_summaries() -> Iterator[str]:
    """The first line of each public function's and method's docstring in Python's own library."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
                continue
            if text := ast.get_docstring(node):
                yield f"{path.stem} {node.name}: {text.splitlines()[0]}"


class Index:
    """Lines of text, with their embeddings resident for an hour at most."""

    def __init__(self, connection: Connection, tokenizer: Tokenizer, lines: list[str]) -> None:
        self._connection, self._tokenizer = connection, tokenizer
        self.name = f"search.run{uuid.uuid4().hex}"
        # Neighbours of like length need little padding.
        self._lines = sorted(lines, key=len)
        parts: list[str] = []
        for start in range(0, len(lines), BATCH):
            parts.append(f"{self.name}.{len(parts)}")
            tokens = self._tokenize(self._lines[start : start + BATCH])
            connection.run(EMBED, tokens, store={"embedding": parts[-1]}, ttl={"seconds": 3600})
        join = f"corpus = f16(concat([{', '.join(parts)}]))"
        connection.run(join, {}, store={"corpus": self.name}, ttl={"seconds": 3600})
        connection.delete(*parts)

    def search(self, query: str, count: int) -> list[tuple[float, str]]:
        """One call embeds the query, scores every line and keeps the best."""
        program = f"{EMBED}scores, rows = topk(embedding[0] @ corpus.T, {count})"
        best = self._connection.run(program, {**self._tokenize([query]), "corpus": self.name})
        return [(s, self._lines[row]) for s, row in zip(best["scores"], best["rows"], strict=True)]

    def _tokenize(self, texts: list[str]) -> dict[str, np.ndarray]:
        batch = self._tokenizer.encode_batch(texts)
        return {
            "ids": np.array([text.ids for text in batch], np.int64),
            "mask": np.array([text.attention_mask for text in batch], np.int64),
        }


def main() -> None:
    parser = argument_parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--lines", type=Path, help="a text file; by default Python's docstrings")
    parser.add_argument("--top", type=int, default=5, help="how many lines to show")
    options = parser.parse_args()

    given = options.lines.read_text("utf-8").splitlines() if options.lines else python_summaries()
    lines = [line for line in dict.fromkeys(given) if line.strip()]
    if not lines:
        parser.error("there is no line to search")
    folder = model_folder(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    with (
        serve(options.server, f"--load=minilm={folder}", "--load_dtype=f16") as address,
        Connection(address) as connection,
    ):
        start = time.monotonic()
        index = Index(connection, tokenizer, lines)
        print(f"Embedded {len(lines)} lines in {time.monotonic() - start:.1f} s", file=sys.stderr)
        for query in options.queries:
            print(query)
            for score, line in index.search(query, min(options.top, len(lines))):
                print(f"  {score:.4f}  {line}")
        connection.delete(index.name)


if __name__ == "__main__":
    main()
