"""Where kernels come from: bundles, tuning tables and the JIT."""

import ctypes
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from . import _library as c
from ._forward import dtype_code, forget_plans


def forced_variant(variant: str | None, tile: tuple[int, int] | None, warps: int | None) -> str | None:
    """What C takes as a problem's `variant`."""
    if tile is None and warps is None:
        return variant
    if variant and "." in variant:
        raise ValueError(f"flashkiln: the name {variant!r} says the tiling, so tile and warps cannot be given too")
    tags = [variant] if variant else []
    try:
        sizes = {} if tile is None else dict(zip(("q", "kv"), map(operator.index, tile), strict=True))
        sizes |= {} if warps is None else {"w": operator.index(warps)}
    except (TypeError, ValueError):
        sizes = {}
    if not sizes or not all(0 < size <= 65536 for size in sizes.values()):
        wanted = "tile must be (queries, keys) and warps a count, all positive"
        raise ValueError(f"flashkiln: tile is {tile!r} and warps is {warps!r}; {wanted}")
    return "-".join(tags + [f"{tag}{size}" for tag, size in sizes.items()])


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A kind of call, for `precompile`. Its kernels serve every batch, length and count of heads."""

    dtype: torch.dtype
    head_dim: int
    v_head_dim: int | None = None
    causal: bool = False
    device: torch.device | str | int | None = None  # the current one by default
    variant: str | None = None
    tile: tuple[int, int] | None = None
    warps: int | None = None


def _ordinal(device: torch.device | str | int | None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None:
        return index
    return torch.cuda.current_device() if c.DEVICE_TYPE == "cuda" else 0


def _to_c(problem: Problem) -> c.Problem:
    variant = forced_variant(problem.variant, problem.tile, problem.warps)
    head_dim, v_head_dim = (size + -size % 8 for size in (problem.head_dim, problem.v_head_dim or problem.head_dim))
    return c.Problem(
        size=ctypes.sizeof(c.Problem),
        variant=variant.encode() if variant else None,
        device=_ordinal(problem.device),
        dtype=dtype_code(problem.dtype),
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        heads=1,
        mask=c.MASK_CAUSAL if problem.causal else 0,
    )


def precompile(problems: Iterable[Problem]) -> None:
    """Compile the kernels of all the problems at once, so that no later call of those kinds waits for a compiler."""
    given = [_to_c(problem) for problem in problems]
    c.check(c.library.fk_jit_precompile(c.runtime, (c.Problem * len(given))(*given), len(given)))
    forget_plans()


def allow_jit(allowed: bool) -> None:
    """With False, a call whose kernels are not loaded raises NotImplementedError instead of compiling them."""
    c.check(c.library.fk_jit_allow(c.runtime, bool(allowed)))


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Add the variants of a bundle from `flashkiln build`. Problems that they fit need no compiler."""
    c.check(c.library.fk_load_bundle(c.runtime, os.fsencode(path)))
    forget_plans()


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Add the rows of a table from `flashkiln tune`. Kinds that have run already get its winners from `precompile`."""
    c.check(c.library.fk_load_tuning(c.runtime, os.fsencode(path)))
    forget_plans()
