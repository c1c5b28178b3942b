"""Holds the precision that the user has chosen for calls that were written for another library."""

import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._dispatch import wants_gradient
from ._library import logger
from ._narrow import Precision

SHORT_KEYS = 1024  # up to this many keys, as in cross-attention on a prompt, quantising loses quality and saves no time
_reported: set[str] = set()


@dataclass(eq=False)
class Block:
    """One `with route_sdpa()` that has not ended."""

    precision: Precision


@dataclass
class Choice:
    """The process-wide choice. It is global because worker threads and autograd's threads run inside a block too."""

    blocks: list[Block] = field(default_factory=list)  # in the order that they began; they may end in any order
    precision: Precision = None  # the precision outside all blocks, set by the stand-in's `install`


class ThreadsChoice(threading.local):
    """The blocks that this thread began. They take precedence over those of other threads."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []


choice, threads_choice = Choice(), ThreadsChoice()


def report_once(message: str) -> None:
    if not torch.compiler.is_compiling() and message not in _reported:
        _reported.add(message)
        logger.warning("%s", message)


def mask_obstacle(mask: Tensor | None, dropout: float) -> str | None:
    """Name what keeps a call with these out of low precision. The quantiser cannot tell which keys a bias hides."""
    return "an additive mask" if mask is not None and mask.dtype != torch.bool else "dropout" if dropout else None


def chosen_precision(
    q: Tensor, k: Tensor, v: Tensor, kv_len: int, obstacle: str | None, usual: Precision = None
) -> Precision:
    """Apply `usable_precision` to the user's choice, or to `usual` if the user has made none."""
    blocks = threads_choice.blocks or choice.blocks
    precision = blocks[-1].precision if blocks else choice.precision
    return usable_precision(usual if precision is None else precision, q, k, v, kv_len, obstacle)


def usable_precision(
    precision: Precision, q: Tensor, k: Tensor, v: Tensor, kv_len: int, obstacle: str | None
) -> Precision:
    """Return `precision` for a call with about `kv_len` keys in each sequence, or None to stay in 16 bits.

    `obstacle` names what the call has that low precision cannot serve, such as "dropout".
    """
    if precision is None or kv_len <= SHORT_KEYS or k.itemsize == 1:
        return None
    if wants_gradient(q, k, v):
        obstacle = "gradients"
    elif obstacle is None and max(q.size(-1), v.size(-1)) > 256:
        obstacle = "a head size over 256"
    if obstacle is None:
        return precision
    report_once(f"calls with {obstacle} stay in 16 bits")
    return None
