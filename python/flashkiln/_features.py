"""Checks the features that a caller asks for, and turns them into options and extras."""

import math

import torch
from torch import Tensor

from ._call import Extras, Options, axes


def refuse(option: str, value: object) -> NotImplementedError:
    shown = "a tensor" if isinstance(value, Tensor) else repr(value)
    return NotImplementedError(f"flashkiln: {option} is {shown}; that option is not supported yet")


def _check(name: str, x: Tensor, q: Tensor, fits: bool, wanted: str) -> None:
    if not fits or x.device != q.device:
        given = f"{tuple(x.shape)}, {x.dtype}, {x.device}"
        raise ValueError(f"flashkiln: {name} is {given}; it must be {wanted}, on {q.device}")


def _starts(name: str, starts: Tensor, like: Tensor, q: Tensor) -> Tensor:
    fits = starts.dtype in (torch.int32, torch.int64) and starts.shape == like.shape and starts.dim() == 1
    _check(name, starts, q, fits and len(starts) > 0, "integers, one more than there are sequences")
    return starts.to(torch.int32).contiguous()


def as_batch(*tensors: Tensor) -> list[Tensor]:
    """A packed batch's [token, head, channel] tensors, as a batch of 1."""
    for x in tensors:
        if x.dim() != 3:
            raise ValueError(f"flashkiln: a tensor of a packed batch has shape {tuple(x.shape)}; it must have 3 axes")
    return [x.unsqueeze(0) for x in tensors]


def with_features(
    q: Tensor,
    options: Options,
    *,
    starts: tuple[Tensor, Tensor] | None = None,
    soft_cap: float = 0.0,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Options, Extras]:
    if q.dim() != 4:
        raise ValueError(f"flashkiln: q has shape {tuple(q.shape)}; it must have 4 axes")
    if not 0 <= dropout < 1:
        raise ValueError(f"flashkiln: the chance of dropout is {dropout}; it must be from 0 to below 1")
    if not 0 <= soft_cap < math.inf:
        raise ValueError(f"flashkiln: the soft cap is {soft_cap}; it must be positive, or 0 for none")
    batch, _, heads, _ = axes(q.shape, options)
    q_starts = kv_starts = None
    if starts is not None:
        q_starts, kv_starts = (
            _starts("the queries' starts", starts[0], starts[0], q),
            _starts("the keys' starts", starts[1], starts[0], q),
        )
        batch = len(q_starts) - 1
    if slopes is not None:
        _check(
            "the ALiBi slopes", slopes, q, slopes.shape in ((heads,), (batch, heads)), f"({heads},) or {batch, heads}"
        )
        if slopes.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("flashkiln: the ALiBi slopes require a gradient; that is not supported")
        slopes = slopes.float().expand(batch, heads)
    if sinks is not None:
        _check("sinks", sinks, q, sinks.shape == (heads,), f"({heads},)")
        sinks = sinks.float().contiguous()
    if not dropout:
        seed = None
    elif seed is None:  # drawn on the device, so that each replay of a graph draws anew
        seed = torch.randint(2**63 - 1, (1,), device=q.device)
    else:
        _check("the dropout seed", seed, q, seed.dtype == torch.int64 and seed.numel() == 1, "one int64")
    options = options._replace(
        soft_cap=float(soft_cap),
        dropout=float(dropout),
        sequences=None if starts is None else batch,
        alibi=slopes is not None,
        sinks=sinks is not None,
    )
    return options, Extras(q_starts, kv_starts, slopes, sinks, seed)
