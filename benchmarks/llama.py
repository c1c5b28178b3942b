"""Whole steps of a 16-layer Llama in transformers, eager and in BF16, with the `kiln` backend and with `sdpa`.

The model has the layers of Llama 3.2 1B, a vocabulary of 32,000, and random weights. The backends take turns on the
same model and cache, and a step is timed on the host's clock until the GPU has ended it. A ratio is the median over
such pairs of steps.

A token is one forward on a cache of random keys, and its argmax. Each pair has a new length. SDPA gets one untimed step
at that length first, since cuDNN plans again for each; flashkiln's planning is timed.

The exit status is 1 if a row takes over 1.01x SDPA's time, or if anything warns during flashkiln's steps.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import flashkiln
import flashkiln.transformers

DEVICE, BAR = flashkiln.DEVICE_TYPE, 1.01
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES |= {"num_hidden_layers": 16, "vocab_size": 32000}
SMALL_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_SIZES |= {"num_hidden_layers": 2, "vocab_size": 50}


class Row(NamedTuple):
    name: str
    batch: int
    length: int
    is_padded: bool = False
    is_static: bool = False
    trains: bool = False


ROWS = [
    Row("token: 1 x 512", 1, 512),
    Row("token: 1 x 100,000", 1, 100_000),
    Row("token: 8 x 30,000, padded", 8, 30_000, is_padded=True),
    Row("token: 8 x 2,048, padded, static cache", 8, 2048, is_padded=True, is_static=True),
    Row("training: 2 x 8,192", 2, 8192, trains=True),
    Row("training: 8 x 2,048, padded", 8, 2048, is_padded=True, trains=True),
]


class Warnings(logging.Handler):
    """Collects what is logged or warned."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        logging.captureWarnings(True)
        warnings.simplefilter("always")
        for name in ("flashkiln", "transformers", "py.warnings"):
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def padding_mask(row: Row, length: int) -> Tensor:
    """In a padded batch, the sequences fill from all of the row's length down to about half of it."""
    pads = torch.arange(row.batch, device=DEVICE) * (row.length // (2 * row.batch)) * row.is_padded
    return (torch.arange(length, device=DEVICE) >= pads[:, None]).long()


def milliseconds(model: Any, backend: str, step: Callable[[], Tensor]) -> float:
    model.config._attn_implementation = backend
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    step().item()  # which waits for the GPU
    return (time.perf_counter() - start) * 1e3


class Generation:
    """A cache that has the row's length, and grows by a token for each pair of steps."""

    def __init__(self, model: Any, row: Row, pairs: int) -> None:
        self.model, self.row, self.length, config = model.eval(), row, row.length, model.config
        room = {"max_cache_len": row.length + pairs + 1} if row.is_static else {}
        self.cache = (transformers.StaticCache if row.is_static else transformers.DynamicCache)(config=config, **room)
        shape = row.batch, config.num_key_value_heads, row.length, config.head_dim
        for layer in range(config.num_hidden_layers):
            self.cache.update(*torch.randn(2, *shape, device=DEVICE, dtype=torch.bfloat16), layer)
        self.tokens = torch.ones(row.batch, 1, dtype=torch.long, device=DEVICE)

    def advance(self) -> None:
        self.length += 1
        self.mask = padding_mask(self.row, self.length)
        self.positions = self.mask.sum(1, keepdim=True) - 1
        milliseconds(self.model, "sdpa", self.step)

    def rewind(self) -> None:
        self.cache.crop(-1)

    @torch.no_grad()
    def step(self) -> Tensor:
        return self.model(self.tokens, self.mask, self.positions, self.cache).logits.argmax(2).sum()


class Training:
    """The forward and the backward, without an optimiser."""

    def __init__(self, model: Any, row: Row, _pairs: int) -> None:
        self.model, self.mask = model.train(), padding_mask(row, row.length).flip(1)
        self.tokens = torch.randint(model.config.vocab_size, self.mask.shape, device=DEVICE)

    def advance(self) -> None:
        pass

    def rewind(self) -> None:
        self.model.zero_grad()

    def step(self) -> Tensor:
        loss = self.model(self.tokens, self.mask, labels=self.tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()


def compare(model: Any, row: Row, pairs: int, log: Warnings) -> bool:
    """Print the row, and return whether it passes."""
    work = (Training if row.trains else Generation)(model, row, pairs)
    times: dict[str, list[float]] = {"sdpa": [], "kiln": []}
    warned = set()
    for pair in range(pairs + 1):  # the first pair compiles, and is dropped
        work.advance()
        for backend in sorted(times, reverse=pair % 2 == 0):
            work.rewind()
            log.messages.clear()
            times[backend].append(milliseconds(model, backend, work.step))
            warned |= set(log.messages if backend == "kiln" else ())
    theirs, ours = times["sdpa"][1:], times["kiln"][1:]
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"| {row.name} | {statistics.median(theirs):.2f} | {statistics.median(ours):.2f} | {ratio:.3f}x |", flush=True
    )
    for message in warned:
        print(f"warning: {message}")
    return not warned and ratio <= BAR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the rows whose names hold this")
    parser.add_argument("--pairs", type=int, default=30, help="for a token; a training row takes a tenth")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, to try the benchmark in the emulator")
    given, log = parser.parse_args(), Warnings()
    sizes = SMALL_SIZES if given.small else SIZES
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, max_position_embeddings=2**17)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the emulator"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("| Step | `sdpa`, ms | `kiln`, ms | Ratio |\n|---|---|---|---|")
    rows = [row._replace(length=32) if given.small else row for row in ROWS if given.only in row.name]
    passed = [compare(model, row, -(given.pairs // -10) if row.trains else given.pairs, log) for row in rows]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
