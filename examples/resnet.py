"""Names what pictures show with ResNet-18, and compares its scores with those of transformers."""

import json
import sys
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from service import EXAMPLES, argument_parser, connect, model_folder
from transformers import ResNetForImageClassification

CLASSIFY = (EXAMPLES / "resnet.hp").read_text()
SIDE, MARGIN = 224, 16
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TOLERANCES = {"f32": 0.0001, "f16": 0.01, "bf16": 0.05}


def open_picture(path: Path) -> Image.Image:
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error}")


def middle_of(picture: Image.Image) -> np.ndarray:
    """The square of u8 pixels that the model was evaluated on."""
    square = ImageOps.fit(picture, (SIDE + 2 * MARGIN,) * 2, Image.Resampling.BICUBIC)
    return np.asarray(square)[MARGIN:-MARGIN, MARGIN:-MARGIN]


def main() -> None:
    parser = argument_parser(__doc__, "microsoft/resnet-18")
    add = parser.add_argument
    add("pictures", nargs="*", type=Path, help="by default, two from scikit-image")
    add("--top", type=int, default=3, help="how many labels to show")
    add("--dtype", choices=TOLERANCES, default="f32")
    options = parser.parse_args()

    pictures = {str(path): open_picture(path) for path in options.pictures} or {
        f"skimage.data.{name}": Image.fromarray(getattr(skimage.data, name)())
        for name in ("chelsea", "coffee")
    }
    pixels = np.stack([middle_of(picture) for picture in pictures.values()])
    folder = model_folder(options.model)
    labels = json.loads((folder / "config.json").read_text())["id2label"]
    narrowing = [] if options.dtype == "f32" else [f"--load_dtype={options.dtype}"]

    with connect(options.server, f"--load=net={folder}", *narrowing) as client:
        best = f"odds, classes = topk(softmax(f32(logits)), {options.top})"
        program = f"{CLASSIFY}{best}\nscores = f32(logits)\nreturn odds, classes, scores"
        got = client.run(program, {"pixels": pixels})
    for name, odds, classes in zip(pictures, got["odds"], got["classes"], strict=True):
        print(name)
        for probability, index in zip(odds, classes, strict=True):
            print(f"  {probability:6.1%}  {labels[str(index)]}")

    images = torch.from_numpy((pixels / 255 - MEAN) / DEVIATION).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        want = ResNetForImageClassification.from_pretrained(folder)(images).logits.numpy()
    error = np.linalg.norm(got["scores"] - want) / np.linalg.norm(want)
    print(f"The scores differ from transformers by {error:.5%} in norm")
    if not error <= TOLERANCES[options.dtype]:
        sys.exit(f"That is more than {TOLERANCES[options.dtype]:.2%}.")


if __name__ == "__main__":
    main()
