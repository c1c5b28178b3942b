"""How much each precision changes attention's output, layer by layer, on a real model's activations.

    python benchmarks/accuracy.py --text story.txt --image photo.jpg

It runs a language model and a vision transformer in FP32, rounds each layer's Q, K and V to BF16, and compares each
precision with FP64 on those. Each cell is the cosine, and the L1 error over the L1 size. Models come from the Hugging
Face hub or a folder, through `transformers`. Under FLASHKILN_EMULATE=sm_120 it shows what an RTX 50 card would compute.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import flashkiln

MODES = "bf16", "int8", "int8/e4m3", "e4m3", "mxfp8", "int4", "int4/e4m3", "mxfp8/nvfp4", "nvfp4"


class Layer(NamedTuple):
    inputs: list[Tensor]
    keywords: dict[str, Any]


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            if kwargs.get("attn_mask") is not None:
                raise SystemExit("this model passes a mask, which this benchmark does not record")
            self.layers.append(Layer([x.to(flashkiln.DEVICE_TYPE, torch.bfloat16) for x in args[:3]], kwargs))
        return func(*args, **kwargs)


def record(name: str, make_input: Callable[[Any], Tensor]) -> list[Layer]:
    model = importlib.import_module("transformers").AutoModel.from_pretrained(name, dtype=torch.float32)
    with Recorder() as recorder:
        model(make_input(model.config))
    return recorder.layers


def tokens_of(model: str, path: Path | None, count: int) -> Tensor:
    text = path.read_text() if path else topics["execmodel"]
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(model)
    return tokenizer(text, return_tensors="pt").input_ids[:, :count]


def pixels_of(path: Path | None, side: int) -> Tensor:
    image = (
        importlib.import_module("skimage.io").imread(path)
        if path
        else importlib.import_module("skimage.data").astronaut()
    )
    pixels = torch.atleast_3d(torch.tensor(image)).permute(2, 0, 1)[:3].expand(1, 3, -1, -1) / 127.5 - 1
    return interpolate(pixels, (side, side), mode="bilinear", antialias=True)


def errors(layer: Layer, mode: str) -> tuple[float, float]:
    precision: Any = tuple(mode.split("/")) if "/" in mode else mode
    q, k, v = layer.inputs
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), **layer.keywords).flatten()
    got = flashkiln.scaled_dot_product_attention(q, k, v, **layer.keywords, precision=precision).flatten()
    return float(torch.cosine_similarity(got.double(), exact, dim=0)), float(
        (got - exact).abs().sum() / exact.abs().sum()
    )


def report(name: str, layers: list[Layer], modes: list[str]) -> None:
    def print_row(title: object, cells: list[tuple[float, float]]) -> None:
        print(f"| {title} | " + " | ".join(f"{cosine:.5f} {l1:.4f}" for cosine, l1 in cells) + " |", flush=True)

    print(f"\n| {name} | " + " | ".join(modes) + " |\n" + "|---" * (1 + len(modes)) + "|")
    rows = []
    for index, layer in enumerate(layers):
        rows.append([errors(layer, mode) for mode in modes])
        print_row(index, rows[-1])
    columns = [list(zip(*column, strict=True)) for column in zip(*rows, strict=True)]
    print_row("mean", [(statistics.mean(cosines), statistics.mean(l1s)) for cosines, l1s in columns])
    print_row("worst", [(min(cosines), max(l1s)) for cosines, l1s in columns])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="'' leaves it out")
    parser.add_argument("--vision-model", default="google/vit-base-patch16-224", help="likewise")
    parser.add_argument("--text", type=Path, help="default: a chapter of Python's language reference")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--image", type=Path, help="default: NASA's portrait of Eileen Collins, from scikit-image")
    parser.add_argument("--modes", nargs="+", default=list(MODES), help="a precision, or one for Q K' / one for P V")
    args = parser.parse_args()
    if name := args.language_model:
        report(name, record(name, lambda _: tokens_of(name, args.text, args.tokens)), args.modes)
    if name := args.vision_model:
        report(name, record(name, lambda config: pixels_of(args.image, config.image_size)), args.modes)


if __name__ == "__main__":
    main()
