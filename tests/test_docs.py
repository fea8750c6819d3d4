"""Runs the examples in README.md and docs/, each page in order on a server of its own.

A `sh` block is run in an empty folder that has a link to examples/. The default address in it
stands for that server. A `text` block right after it is its output, stderr included, where `...`
matches anything and white space does not count. A block may fail only if its output is given.

A `python` block is a Halfpipe program. After a statement, `# => VALUE`, `# => f16[2] VALUE` or
`# => f16[2]` gives its result, and `# => error: WORDS` its failure. A block with no such comment
may use names that it does not define, but must have no other fault.
"""

import ast
import re
import shutil
import subprocess
import textwrap
from dataclasses import dataclass

import grpc
import halfpipe
import numpy as np
import pytest
from harness import ROOT, TIMEOUT, environment

FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
TYPED = re.compile(r"((?:b?f16|f32|[ui]8|i32|i64|bool)\[[\d, ]*\])?\s*(.*)")


@dataclass
class Example:
    line: int
    language: str
    code: str
    output: str | None = None


def examples_in(text):
    examples, end = [], None
    for block in FENCE.finditer(text):
        language, code = block[2], textwrap.dedent(block[3])
        if language == "text" and end is not None and not text[end : block.start()].strip():
            examples[-1].output = code
        if language in ("sh", "python"):
            examples.append(Example(text.count("\n", 0, block.start()) + 1, language, code))
        end = block.end() if language == "sh" else None
    return examples


def check_shell(server, example, folder):
    code = re.sub(r"(localhost|127\.0\.0\.1):50051", server.address, example.code)
    result = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", code],
        cwd=folder,
        env=environment(server.address),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
    )
    if example.output is None:
        assert result.returncode == 0, result.stdout
        return
    pattern = ".*".join(map(re.escape, "".join(example.output.split()).split("...")))
    assert re.fullmatch(pattern, "".join(result.stdout.split())), result.stdout
    assert result.returncode == 0 or re.search(r"ERROR|halfpipe: [A-Z]", example.output), result


def check_value(got, expected):
    type_name, value = TYPED.fullmatch(expected).groups()
    if type_name:
        assert str(halfpipe.TensorType(got.dtype, got.shape)) == type_name
    if value:
        literal = ast.literal_eval(re.sub(r"-?\b(inf|nan)\b", r"'\g<0>'", value))
        exact = np.array(literal, np.float64 if got.dtype.kind in "fV" else None)
        want = exact.astype(got.dtype) if exact.dtype == np.float64 else exact
        assert got.shape == want.shape
        assert got.dtype.kind in "fV" or exact.dtype != np.float64, "the result is no float"
        np.testing.assert_array_equal(got.astype(exact.dtype), want.astype(exact.dtype))


def check_program(server, example):
    lines = []
    for line in example.code.splitlines():
        code, _, expected = (part.rstrip() for part in line.partition("# => "))
        program = "\n".join([*lines, code])
        if expected.startswith("error:"):
            with pytest.raises(halfpipe.Error) as caught:
                server.run(program)
            assert expected.removeprefix("error:").strip() in caught.value.message
            continue
        lines.append(code)
        if expected:
            (got,) = server.run(program).values()
            check_value(got, expected)
    try:
        if "# => " not in example.code:
            server.run(example.code)
    except halfpipe.Error as error:
        assert error.code == grpc.StatusCode.NOT_FOUND, error.message


def check_page(server, text, folder):
    for example in examples_in(text):
        try:
            if example.language == "python":
                check_program(server, example)
            else:
                check_shell(server, example, folder)
        except Exception as error:
            error.add_note(f"in the example on line {example.line}:\n{example.code}")
            raise


PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]


def page_name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p.read_text())], ids=page_name)
def test_examples(start_server, tmp_path, page):
    text = page.read_text()
    if not shutil.which("grpcurl") and any("grpcurl" in e.code for e in examples_in(text)):
        pytest.skip("grpcurl is not installed")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    check_page(start_server(), text, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


REFERENCE = (ROOT / "docs/functions.md").read_text()
REFERENCE_ROWS = re.findall(r"(?m)^\| `(\w+)\(.*?\)` \| (.*)", REFERENCE)


@pytest.mark.parametrize("name, cells", REFERENCE_ROWS, ids=[name for name, _ in REFERENCE_ROWS])
def test_the_reference_has_a_right_example(server, name, cells):
    """A test of the compiler checks that the page has a row for every function."""
    example, result = re.match(r"`(.+?)` \| `(.+?)` \|", cells).groups()
    assert re.search(rf"\b{name}\(", example)
    check_value(server.run(examples_in(REFERENCE)[0].code + example)["result"], result)


def test_the_sdk_page_quotes_the_program_that_is_built():
    quoted = next(b[3] for b in FENCE.finditer((ROOT / "docs/sdk.md").read_text()) if b[2] == "cpp")
    assert textwrap.indent(quoted, "  ") in (ROOT / "tests/consumer/job.cc").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nhalfpipe run '1 + 1'\n```\n\n```text\nresult: i64[]\n3\n```",
        "```sh\nhalfpipe run '1 +'\n```",
        "```sh\nhalfpipe run '1 +'\n```\n```text\n...\n```",
        "```python\nx = f16([1, 2])\nx + 1  # => [2, 4]\n```",
        "```python\nf16([1, 2])  # => f32[2] [1, 2]\n```",
        "```python\nf16([1, 1])  # => 1\n```",
        "```python\ni32([1])  # => [1.5]\n```",
        "```python\nf16([1])  # => error: anything\n```",
        "```python\ny = (x\n```",
    ],
)
def test_a_wrong_example_is_caught(server, tmp_path, text):
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        check_page(server, text, tmp_path)
