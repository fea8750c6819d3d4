"""Encodes text with t5-small, and compares the result with that of transformers in f32."""

import sys

import numpy as np
import torch
from service import EXAMPLES, argument_parser, connect, model_folder
from tokenizers import Tokenizer
from transformers import T5EncoderModel

# The longer one reaches every bucket of relative positions.
TEXTS = [
    "translate English to German: The house is wonderful.",
    "summarize: " + " ".join(f"Ferry {n} left the harbour before it froze." for n in range(12)),
]
TOLERANCES = {"f32": 0.0001, "f16": 0.002, "bf16": 0.02}


def main() -> None:
    parser = argument_parser(__doc__, "google-t5/t5-small")
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument("--dtype", choices=TOLERANCES, default="f32")
    options = parser.parse_args()

    folder = model_folder(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(options.texts)
    ids = np.array([text.ids for text in batch], np.int64)
    mask = np.array([text.attention_mask for text in batch], np.int64)
    narrowing = [] if options.dtype == "f32" else [f"--load_dtype={options.dtype}"]

    with connect(options.server, f"--load=t5={folder}", *narrowing) as client:
        program = (EXAMPLES / "t5_encoder.hp").read_text() + "hidden = f32(hidden)"
        got = client.run(program, {"ids": ids, "mask": mask})["hidden"]
    with torch.no_grad():
        model = T5EncoderModel.from_pretrained(folder)
        want = model(torch.from_numpy(ids), torch.from_numpy(mask)).last_hidden_state.numpy()

    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    print(f"{mask.sum()} tokens differ from transformers by {error:.5%} in norm")
    if not error <= TOLERANCES[options.dtype]:
        sys.exit(f"That is more than {TOLERANCES[options.dtype]:.2%}.")


if __name__ == "__main__":
    main()
