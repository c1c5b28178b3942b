"""Controls where kernels come from: bundles, tuning tables and the JIT."""

import ctypes
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from . import _library as c
from ._call import forget_plans
from ._layouts import block_sides
from ._narrow import Precision, read_precision
from ._options import Options, channel_steps, problem_for
from ._rows import RowLayout


def window_sides(causal: bool, window: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    """Return how many keys a query sees before its position and after it. None means no limit."""
    if window is None:
        return None, 0 if causal else None
    left, right = (None if side is None else operator.index(side) for side in window)
    return left, min(right or 0, 0) if causal else right


def forced_variant(variant: str | None, tile: tuple[int, int] | None, warps: int | None) -> str | None:
    """Return fk_problem's `variant` string, with `tile` and `warps` written as tags such as "q128-kv64-w8"."""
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
    """Describes a kind of call, for `precompile`. Its kernels serve every batch size, length and number of heads.

    With `batch`, `heads`, `q_len` and `kv_len`, it describes one shape of that kind, for `tune`.
    """

    dtype: torch.dtype
    head_dim: int
    v_head_dim: int | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    packed: bool = False
    soft_cap: bool = False
    alibi: bool = False
    sinks: bool = False
    dropout: bool = False
    mask: bool = False  # a boolean mask that differs from query to query
    block: int | tuple[int, int] | None = None  # the mask is a BlockLayout; only `tune` depends on its block's size
    bias: torch.dtype | None = None
    cached: bool = False
    holes: bool = False
    positions: bool = False
    tree: bool = False
    latent: bool = False  # v is a view of the start of k, or the call has q_v; head_dim counts q_v's channels too
    indices: bool = False
    scaled_rows: bool = False  # the call has a row_layout
    k_dtype: torch.dtype | None = None
    v_dtype: torch.dtype | None = None
    scales: str = ""  # which of "q", "k" and "v" have block scales, such as "qk"
    precision: Precision = None
    merges: bool = False  # its results go to `merge_states`
    out_dtype: torch.dtype | None = None
    backward: bool = False  # the backward pass instead of the forward; training needs a problem for each
    device: torch.device | str | int | None = None  # the current one by default
    variant: str | None = None
    tile: tuple[int, int] | None = None
    warps: int | None = None
    # Only `tune` reads the rest.
    batch: int | None = None  # in a packed batch, the number of sequences
    heads: int | None = None
    kv_heads: int | None = None  # `heads` by default
    q_len: int | None = None  # in a packed batch, the tokens of all its sequences
    kv_len: int | None = None  # likewise; in a cache, the most keys that one sequence has room for
    diagonal: Literal["top_left", "bottom_right"] = "bottom_right"
    deterministic: bool = False


def ordinal_of(device: torch.device | str | int | None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None:
        return index
    return torch.cuda.current_device() if c.DEVICE_TYPE == "cuda" else 0


def _to_c(problem: Problem) -> list[c.Problem]:
    """Return the problem as an fk_problem, followed by one for each helper pass that it needs."""
    left, right = window_sides(problem.causal, problem.window)
    options = Options(
        diagonal="bottom_right",  # the kernels serve both diagonals, and this one causes no warning with a cache
        left=left,
        right=right,
        variant=forced_variant(problem.variant, problem.tile, problem.warps),
        wide=problem.out_dtype == torch.float32,
        soft_cap=problem.soft_cap,
        dropout=problem.dropout,
        sequences=0 if problem.packed else None,
        capacity=0 if problem.cached else None,
        backward=problem.backward,
        precision=read_precision(problem.precision),
        scaled=tuple(role in problem.scales for role in "qkv"),
        row_layout=RowLayout() if problem.scaled_rows else None,  # one kernel serves every layout
        half=torch.float16 if problem.out_dtype == torch.float16 else None,
        layout=None if problem.block is None else block_sides(problem.block),
    ).with_on(
        custom=problem.mask,
        block_sparse=problem.block is not None,
        bias=problem.bias is not None,
        fp32_bias=problem.bias not in (None, problem.dtype),
        **{
            name: getattr(problem, name)
            for name in ("alibi", "sinks", "holes", "positions", "tree", "latent", "indices")
        },
    )
    k_dtype = torch.float8_e4m3fn if problem.scaled_rows else problem.k_dtype or problem.dtype
    dtypes = problem.dtype, k_dtype, problem.v_dtype or k_dtype
    sizes = zip((problem.head_dim, problem.v_head_dim or problem.head_dim), channel_steps(dtypes, options), strict=True)
    head_dim, v_head_dim = (size + -size % step for size, step in sizes)
    fields = {"size": ctypes.sizeof(c.Problem), "device": ordinal_of(problem.device), "heads": 1}
    helpers = {c.APPEND: problem.cached or problem.indices, c.MERGE: problem.merges, c.PREPARE_MASK: problem.mask}
    return [
        problem_for(dtypes, options, head_dim=head_dim, v_head_dim=v_head_dim, **fields),
        *(c.Problem(pass_=pass_, dtype=c.FP16, head_dim=1, **fields) for pass_, needed in helpers.items() if needed),
    ]


def precompile(problems: Iterable[Problem]) -> None:
    """Compile the kernels of all the problems at once, so that no later call of those kinds waits for a compiler."""
    wanted = list(problems)
    # A mask from `prepare_mask` may be a layout of blocks.
    layouts = [replace(problem, mask=False, block=128) for problem in wanted if problem.mask]
    given = [part for problem in (*wanted, *filter(is_supported, layouts)) for part in _to_c(problem)]
    c.check(c.library.fk_jit_precompile(c.runtime, (c.Problem * len(given))(*given), len(given)))
    forget_plans()


def is_supported(problem: Problem) -> bool:
    return not any(c.library.fk_supports(c.runtime, part) for part in _to_c(problem))


def allow_jit(allowed: bool) -> None:
    """With False, a call whose kernels are not loaded raises NotImplementedError instead of compiling them."""
    c.check(c.library.fk_jit_allow(c.runtime, bool(allowed)))


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Load the kernels of a bundle from `flashkiln build`. Calls that they serve need no compiler."""
    c.check(c.library.fk_load_bundle(c.runtime, os.fsencode(path)))
    forget_plans()


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Load a tuning table from `flashkiln tune`.

    A kind of call that has already run gets the table's winning variants only after a `precompile`.
    """
    c.check(c.library.fk_load_tuning(c.runtime, os.fsencode(path)))
    forget_plans()
