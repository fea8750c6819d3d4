"""Converts a text encoder or an image classifier, and checks it against PyTorch on a server."""

import argparse
import math
import os
import shlex
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

import halfpipe
import numpy as np
import torch
import transformers
from halfpipe.torch import pretrained
from halfpipe.torch.conversion import Converted, convert
from halfpipe.torch.names import Names
from halfpipe.torch.terms import FLOATS, TORCH_DTYPES

# Rows and tokens: of the example, and of each call that is checked.
_EXAMPLE = (2, 9)
_CHECKS = ((1, 5), (3, 77), (4, 16))
# The largest error that passes, as a share of the output's norm.
_TOLERANCES = {"f16": 0.02, "bf16": 0.1, "f32": 0.001}


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="halfpipe-convert", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on Hugging Face, or a folder")
    add("--out", type=Path, default="models", metavar="FOLDER", help="default: models")
    add("--name", help="of the served model; by default, made from the last part of MODEL")
    add("--dtype", choices=FLOATS, default="f16", help="default: f16")
    add("--server", metavar="PATH", help="default: $HALFPIPE_SERVER, or halfpipe-server on PATH")
    options = parser.parse_args(arguments)
    if options.name is None:
        options.name = Names().new(Path(os.path.abspath(options.model)).name.lower())
    if "," in str(options.out):
        parser.error("--out may not have a comma, since the server's --load separates files by it")
    return options


def _flags(folder: Path, name: str) -> list[str]:
    return [f"--programs={folder}", f"--load={name}={folder / name}.safetensors"]


def _measure(
    model: pretrained.Pretrained, converted: Converted, options: argparse.Namespace
) -> float:
    """The largest relative error of an output, when the saved files are served."""
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in converted.outputs}
    with tempfile.TemporaryDirectory() as folder:
        converted.save(folder, options.name)
        with (
            halfpipe.LocalServer(
                *_flags(Path(folder), options.name), command=options.server
            ) as server,
            halfpipe.Client(server.address) as client,
            torch.no_grad(),
        ):
            for size in _CHECKS:
                inputs = model.sample(*size)
                sent = {
                    name: x.to(TORCH_DTYPES[options.dtype]) if x.is_floating_point() else x
                    for name, x in inputs.items()
                }
                got = client.run(halfpipe.Named(options.name), sent)
                results = model.module(**inputs)
                for name in converted.outputs:
                    want = results[name]
                    if got[name].shape != want.shape:
                        return math.inf
                    pairs[name].append((got[name].astype(np.float32).ravel(), want.numpy().ravel()))
    joined = (np.concatenate(each, axis=1) for each in pairs.values())
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in joined]))


def _usage(model: pretrained.Pretrained, converted: Converted, options: argparse.Namespace) -> str:
    is_image = "pixel_values" in converted.inputs
    cast = f".to({TORCH_DTYPES[options.dtype]})" if is_image else ""
    code = f"""import halfpipe, {"torch, " * is_image}transformers
{model.preparation}
inputs = {{name: batch[name]{cast} for name in {converted.inputs}}}
outputs = halfpipe.Client("localhost:50051").run(halfpipe.Named("{options.name}"), inputs)
{", ".join(f'outputs["{name}"]' for name in converted.outputs)}"""
    start = shlex.join(["halfpipe-server", *_flags(options.out, options.name)])
    return f"Serve it:\n\n  {start}\n\nThen, in Python:\n\n{textwrap.indent(code, '  ')}"


def _run(options: argparse.Namespace) -> None:
    halfpipe.LocalServer(command=options.server).close()  # Fails now, and not after a download.
    model = pretrained.load(options.model)
    print(f"Converting {options.model}, {model.description}, to {options.dtype}.", flush=True)
    torch.manual_seed(0)
    example = model.sample(*_EXAMPLE)
    sizes = dict.fromkeys(example, dict.fromkeys(model.dynamic_axes, torch.export.Dim.AUTO))
    converted = convert(model.module, kwargs=example, dynamic_shapes=sizes, dtype=options.dtype)
    if made_up := sorted(model.missing & converted.weights.keys()):
        raise ValueError(f"its files lack weights that it needs, such as '{made_up[0]}'")
    error, allowed = _measure(model, converted, options), _TOLERANCES[options.dtype]
    if not error <= allowed:
        advice = "" if options.dtype == "f32" else "; try --dtype=f32"
        raise ValueError(
            f"its results differ from PyTorch's by {error:.2%}, and {allowed:.1%} is allowed, so "
            f"nothing was saved{advice}"
        )
    converted.save(options.out, options.name)
    print(f"Its results are within {max(error, 1e-4):.2%} of PyTorch's.")
    print(f"Wrote {options.out / options.name}.hp and {options.name}.safetensors.")
    print(_usage(model, converted, options))


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    transformers.logging.set_verbosity_error()
    try:
        _run(options)
    # PyTorch's failures to export are RuntimeErrors, as is NotImplementedError.
    except (OSError, ValueError, ImportError, RuntimeError, halfpipe.Error) as error:
        print(f"halfpipe-convert: {options.model}: {str(error).strip()}", file=sys.stderr)
        return 1
    return 0
