"""Runs each example as its user would, and checks what it prints against transformers or NumPy.

Those on real weights run only with HALFPIPE_TEST_MODELS=1. They download four models, and need
examples/requirements.txt and examples/requirements-torch.txt.
"""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, PYTHON_ENVIRONMENT, ROOT, TIMEOUT, Server, eventually
from safetensors.numpy import load_file

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

real_weights = pytest.mark.skipif(
    os.environ.get("HALFPIPE_TEST_MODELS") != "1", reason="HALFPIPE_TEST_MODELS=1 is not set"
)


def output_of(*command, status=0):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=5 * TIMEOUT, env=PYTHON_ENVIRONMENT
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


def example(name, *arguments, **options):
    return output_of(sys.executable, ROOT / f"examples/{name}.py", *arguments, **options)


def percent_in(text):
    return float(re.search(r"by ([\d.]+)% in norm", text)[1])


def model_folder(name):
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return snapshot_download(name, allow_patterns=files)


def test_every_worker_gets_the_mean_rounded_once(server, tmp_path):
    flags = [f"--server={server.address}", "--workers=5", "--elements=100003", f"--out={tmp_path}"]
    *overflows, last = output_of(BIN / "gradients", *flags).splitlines()
    assert len(overflows) == 3 and all("overflow" in line for line in overflows)
    assert last.startswith("scale 8192: averaged f16[100003]")

    workers = [load_file(tmp_path / f"{rank}.safetensors") for rank in range(5)]
    total = sum(worker["gradient"].astype(np.float32) for worker in workers)
    assert np.abs(total).max() > 65504, "a sum in f16 would have overflowed"
    for worker in workers:
        np.testing.assert_array_equal(worker["average"], (total / 5).astype(np.float16))


@real_weights
def test_feed_forward_matches_pytorch():
    assert 0 < percent_in(example("feed_forward")) < 0.2


@real_weights
@pytest.mark.parametrize("dtype, limit", [("f32", 0.01), ("f16", 0.2)])
def test_t5_encoder_matches_transformers(dtype, limit):
    assert percent_in(example("t5_encoder", f"--dtype={dtype}")) < limit


@real_weights
def test_resnet_names_the_sample_pictures_as_transformers_does():
    output = example("resnet", "--top=1")
    cat, cup = re.findall(r"%  (.*)", output)
    assert "cat" in cat and cup == "espresso"
    assert percent_in(output) < 0.01


@real_weights
def test_resnet_takes_a_grey_picture_of_any_size_in_f16(tmp_path):
    import skimage.data
    from PIL import Image

    Image.fromarray(skimage.data.chelsea()).convert("L").resize((180, 121)).save(tmp_path / "a.png")
    output = example("resnet", tmp_path / "a.png", "--dtype=f16")
    assert "a.png" in output and "cat" in output.splitlines()[1]
    assert 0 < percent_in(output) < 1


@real_weights
def test_search_ranks_as_transformers_does(tmp_path):
    import torch
    import transformers

    who = ["The ferry", "A tired old baker", "My cat", "The storm", "Her compiler"]
    what = ["left", "burnt the bread", "slept", "broke every window", "found a type error"]
    when = ["", " at dawn", " just before the harbour froze over"]
    lines = [f"{a} {b}{c}." for a, b, c in itertools.product(who, what, when)]
    query = "a boat departing in winter"
    (tmp_path / "lines.txt").write_text("\n\n".join(lines))
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    added = ["A ship set sail in December.", "Soup is served at noon."]
    flags = [f"--lines={tmp_path}/lines.txt", "--top=99", f"--model={folder}"]
    output = example("search", query, *flags, *(f"--add={line}" for line in [*added, lines[0]]))
    before, ranked = (
        re.findall(r"^  (\S+)  (.*)$", text, re.MULTILINE) for text in output.split(query)[1:]
    )
    assert before == [(score, line) for score, line in ranked if line not in added]
    lines += added

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer([query, *lines], padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(folder)(**batch).last_hidden_state
    vectors = torch.nn.functional.normalize((hidden * batch.attention_mask[..., None]).sum(1))
    want = dict(zip(lines, (vectors[1:] @ vectors[0]).tolist(), strict=True))

    scores = [float(score) for score, _ in ranked]
    assert sorted(line for _, line in ranked) == sorted(lines)
    assert scores == sorted(scores, reverse=True)
    np.testing.assert_allclose(scores, [want[line] for _, line in ranked], atol=0.002)


def test_a_k_means_step_matches_numpy(server: Server) -> None:
    rng = np.random.default_rng(0)
    points = rng.integers(-8, 9, (5000, 64)).astype(np.float16)
    centres = points[:70].astype(np.float32)
    centres[5] = 100  # It gets no point, and so stays where it is.
    program = (ROOT / "examples/kmeans.hp").read_text()
    got = server.run(program, {"points": points, "centres": centres})
    nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    for cluster in np.unique(nearest):
        centres[cluster] = points[nearest == cluster].mean(axis=0, dtype=np.float64)
    np.testing.assert_array_equal(got["nearest"], nearest)
    np.testing.assert_array_equal(got["sizes"], np.bincount(nearest, minlength=70))
    np.testing.assert_allclose(got["moved"], centres, rtol=1e-6)


@real_weights
def test_k_means_separates_topics(tmp_path: Path) -> None:
    food = [f"The cook baked {x} for dinner." for x in ("bread", "a pie", "fish", "potatoes")]
    code = [f"The compiler reported {x} error." for x in ("a type", "a syntax", "a linker")]
    (tmp_path / "lines.txt").write_text("\n".join(food + code))
    output = example("kmeans", f"--lines={tmp_path}/lines.txt", "--clusters=2", "--show=9")
    verdict, *clusters = re.split(r"(?m)^\d+ lines$", output)
    assert "agrees with NumPy" in verdict
    assert [set(text.split("\n  ")[1:]) for text in map(str.rstrip, clusters)] == [{*food}, {*code}]


@real_weights
def test_a_chat_matches_transformers_and_outlives_its_cache(start_server):
    import torch
    import transformers

    torch.set_num_threads(1)  # On a busy machine, its threads wait for each other at every step.
    # The first reply ends by itself, and --tokens cuts the second, which needs the first turn.
    prompts = ["What is the capital of France?", "Describe it.", "Which river runs through it?"]
    folder = model_folder(CHAT_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    messages, ended = [], []
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        batch = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        (ids,) = model.generate(**batch, max_new_tokens=16, do_sample=False)
        reply = tokenizer.decode(ids[batch.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        ended.append(bool(ids[-1] == tokenizer.eos_token_id))
    want = [message["content"] + "\n" for message in messages[1::2]]
    assert ended[:2] == [True, False] and "Paris" in want[1]

    server = start_server(f"--load=lm={folder}", "--load_dtype=f16")
    flags = [f"--server={server.address}", f"--model={folder}", "--tokens=16"]
    assert example("generate", *prompts, *flags) == "".join(want)
    (kept,) = server.names("generate.")

    command = [sys.executable, ROOT / "examples/generate.py", *flags, "--ttl=1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=PYTHON_ENVIRONMENT, **pipes) as chat:
        print(prompts[0], file=chat.stdin, flush=True)
        assert chat.stdout.readline() == want[0]
        eventually(lambda: server.names("generate.") == [kept])
        output, rates = chat.communicate("\n".join(prompts[1:]), timeout=5 * TIMEOUT)
    assert (chat.returncode, output) == (0, "".join(want[1:])), rates
    assert len(re.findall(r"then \d+ at [\d.]+ tokens/s", rates)) == 3


def nucleus(logits: np.ndarray, temperature: float, top_p: float) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that top-p sampling may draw, and where each one's part of [0, 1] ends."""
    order = np.argsort(-logits, stable=True)
    totals = np.cumsum(np.exp((logits[order].astype(np.float64) - logits.max()) / temperature))
    count = np.searchsorted(totals, top_p * totals[-1]) + 1
    return order[:count], totals[:count] / totals[count - 1]


@pytest.mark.parametrize("temperature, top_p", [(0.7, 0.9), (1.0, 0.5), (0.5, 1.0), (1.0, 0.0)])
def test_top_p_draws_as_numpy_does(
    server: Server, rng: np.random.Generator, temperature: float, top_p: float
) -> None:
    logits = rng.normal(0, 2, 49152).astype(np.float16).astype(np.float32)  # with many ties
    tokens, ends = nucleus(logits, temperature, top_p)
    program = (
        f"temperature = {temperature}; top_p = {top_p}; P = 6; S = 1\n"
        + (ROOT / "examples/top_p.hp").read_text()
        + "draws = uniform([7], seed)\nreturn token, draws"
    )
    drawn = set()
    for seed in range(30):
        got = server.run(program, {"logits": logits, "seed": np.array(seed)})
        low, high = np.searchsorted(ends, got["draws"][6] + np.array([-1e-5, 1e-5]))
        assert got["token"] in tokens[low : high + 1]
        drawn.add(int(got["token"]))
    assert len(drawn) >= min(len(tokens), 3)


@real_weights
def test_a_sampled_chat_matches_transformers(start_server: Callable[..., Server]) -> None:
    import torch
    import transformers

    torch.set_num_threads(1)
    prompt, temperature, top_p, seed, length = "Tell me a story.", 0.8, 0.7, 1, 8
    folder = model_folder(CHAT_MODEL)
    server = start_server(f"--load=lm={folder}", "--load_dtype=f16")
    (draws,) = server.run(f"uniform([100], {seed})").values()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True
    )["input_ids"]
    choices = []
    for _ in range(length):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1].numpy()
        tokens, ends = nucleus(logits, temperature, top_p)
        draw = draws[len(ids) - 1]
        assert np.all(np.abs(ends[:-1] - draw) > 0.01), "f16 could tip this draw: change the seed"
        choices.append(np.searchsorted(ends, draw))
        ids.append(int(tokens[choices[-1]]))
    assert any(choices), "greedy decoding would pass"

    flags = [f"--server={server.address}", f"--model={folder}", f"--tokens={length}"]
    sampling = [f"--temperature={temperature}", f"--top_p={top_p}", f"--seed={seed}"]
    assert example("generate", prompt, *flags, *sampling) == tokenizer.decode(ids[-length:]) + "\n"


@real_weights
def test_a_server_without_the_model_says_so(server):
    message = example("generate", "Hello", f"--server={server.address}", status=1)
    assert "NOT_FOUND" in message and "lm.model" in message and "Traceback" not in message
