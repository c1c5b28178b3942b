"""Takes over calls that were written for another library, at the precision that the user has chosen for them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._attend import autocast
from ._library import DEVICE_TYPE, logger
from ._narrow import Precision, read_precision
from ._sdpa import scaled_dot_product_attention

SHORT_KEYS = 1024  # up to here, as in cross-attention on a prompt, quantising costs quality and saves no time
_NAME = "scaled_dot_product_attention"
_pytorchs = torch.nn.functional.scaled_dot_product_attention
_reported: set[str] = set()


@dataclass
class Choice:
    """For the whole process, since autograd recomputes checkpoints on threads of its own."""

    routes_sdpa: bool = False
    precision: Precision = None


choice = Choice()


def _report_once(message: str) -> None:
    if not torch.compiler.is_compiling() and message not in _reported:
        _reported.add(message)
        logger.warning("%s", message)


def chosen_precision(q: Tensor, k: Tensor, v: Tensor, kv_len: int, is_plain: bool) -> Precision:
    """For a call with about this many keys in each sequence. A plain one has no mask tensor, cache or dropout."""
    if choice.precision is None or kv_len <= SHORT_KEYS or k.itemsize == 1:
        return None
    learns = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if learns or not is_plain or max(q.size(-1), v.size(-1)) > 256:
        _report_once("calls with gradients, a mask tensor, a cache, dropout or a head size over 256 stay in 16 bits")
        return None
    return choice.precision


def _obstacle(inputs: list[Tensor]) -> str | None:
    """What can be told before the call, and so in a traced one."""
    for x in inputs:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested or x.dim() < 2:
            return "an input is not a plain tensor with 2 axes or more"
        if x.device.type != DEVICE_TYPE:
            return f"an input is on {x.device}"
        if x.dtype not in (torch.float16, torch.bfloat16):
            return f"an input is {x.dtype}"
        if x.size(-1) > 256:
            return "the head size is over 256"
    return None


def _routed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *others: Any,
    **keywords: Any,
) -> Tensor:
    if choice.routes_sdpa:
        q, k, v = autocast(query, key, value)
        obstacle = _obstacle([q, k, v])
        if obstacle is None:
            is_plain = attn_mask is None and not dropout_p
            precision = chosen_precision(q, k, v, k.size(-2), is_plain)
            try:
                return scaled_dot_product_attention(
                    q, k, v, attn_mask, dropout_p, *others, **keywords, precision=precision
                )
            except (NotImplementedError, ValueError) as error:
                obstacle = str(error).removeprefix("flashkiln: ")
        _report_once(f"scaled_dot_product_attention goes on to PyTorch where {obstacle}")
    return _pytorchs(query, key, value, attn_mask, dropout_p, *others, **keywords)


def _rebind(old: object, new: object) -> None:
    """In torch.nn.functional, and in every module that has imported the name from there."""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(_NAME) is old and name != "torch._C._nn":
            names[_NAME] = new


@contextmanager
def route_sdpa(precision: Precision = None) -> Iterator[None]:
    """Run PyTorch's scaled_dot_product_attention with flashkiln, in every thread. It may be nested.

    A call that flashkiln cannot serve goes on to PyTorch, with one log line for each reason.

    Args:
        precision: as `attention` takes it. It also governs the flash_attn stand-in and the transformers backend.
            Calls with at most 1,024 keys stay in 16 bits, as do those that low precision cannot serve.
    """
    read_precision(precision)
    was_routed, outer_precision = choice.routes_sdpa, choice.precision
    if not was_routed:
        _rebind(_pytorchs, _routed)
    choice.routes_sdpa, choice.precision = True, precision
    try:
        yield
    finally:
        choice.routes_sdpa, choice.precision = was_routed, outer_precision
        if not was_routed:
            _rebind(_routed, _pytorchs)
