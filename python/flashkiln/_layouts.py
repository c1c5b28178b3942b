"""Block-sparse layouts, which the kernels read as the caller made them."""

import operator
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ._helpers import adjacent, check_devices, narrowed
from ._options import Extras, Options, axes

_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """The blocks of queries x keys that attention keeps. Pass it as the `mask`.

    Each call reads the tensors on the GPU, so they may change from call to call and between replays of a CUDA graph.
    Their batch and head axes may be 1 or left out, and the number of heads must divide that of q.

    Args:
        blocks: booleans [batch, head, block of queries, block of keys], true where a block is kept. Or integers
            [batch, head, block of queries, entry], which list the kept blocks of keys in any order. An entry that
            repeats another or is out of range, such as -1, adds nothing.
        block: the queries and the keys of a block, or one number for both. Each is a multiple of 64.
        counts: integers [batch, head, block of queries]. Only this many of each list's first entries count.
        key_lengths: integers [batch, block of keys], each block's true length. The keys past it are hidden, and may
            hold NaN.
    """

    blocks: Tensor
    _: KW_ONLY
    block: int | tuple[int, int]
    counts: Tensor | None = None
    key_lengths: Tensor | None = None


def block_sides(block: int | tuple[int, int]) -> tuple[int, int]:
    sides = tuple(block) if isinstance(block, tuple | list) else (block, block)
    if len(sides) != 2 or not all(hasattr(side, "__index__") and side > 0 for side in sides):
        raise ValueError(f"flashkiln: block is {block!r}; it must be a positive whole number, or a pair of them")
    if sides[0] % 64 or sides[1] % 64:
        raise NotImplementedError(f"flashkiln: block is {block}; it must be a multiple of 64, or go to prepare_mask")
    return min(operator.index(sides[0]), 2**31), min(operator.index(sides[1]), 2**31)


def _with_axes(name: str, x: Tensor, shape: tuple[int, ...], takes_booleans: bool = False) -> Tensor:
    """Check that x broadcasts to `shape` by its first two axes at most, and give it all the axes."""
    full = x[(None,) * (len(shape) - x.dim())]
    free = min(2, len(shape) - 1)
    fits = full.shape[free:] == shape[free:] and all(n in (1, shape[i]) for i, n in enumerate(full.shape[:free]))
    if not fits or not (x.dtype in _INTEGERS or (takes_booleans and x.dtype == torch.bool)):
        wanted = f"{'booleans or ' if takes_booleans else ''}int32 or int64 of shape {shape}"
        raise ValueError(f"flashkiln: the layout's {name} are {tuple(x.shape)}, {x.dtype}; they must be {wanted}")
    return full


def with_layout(
    q: Tensor, kv_len: int, options: Options, extras: Extras, layout: BlockLayout
) -> tuple[Options, Extras]:
    blocks, counts, lengths = layout.blocks, layout.counts, layout.key_lengths
    check_devices(q=q, blocks=blocks, counts=counts, key_lengths=lengths)
    (batch, q_len, heads, _), sides = axes(q.shape, options), block_sides(layout.block)
    rows, columns = -(-q_len // sides[0]), -(-kv_len // sides[1])
    is_listed = blocks.dtype != torch.bool and blocks.dim() > 0
    own_heads = blocks.size(-3) if blocks.dim() > 2 and blocks.size(-3) and heads % blocks.size(-3) == 0 else heads
    blocks = _with_axes("blocks", blocks, (batch, own_heads, rows, blocks.size(-1) if is_listed else columns), True)
    if counts is not None and not is_listed:
        raise ValueError("flashkiln: the layout has counts, but its blocks are booleans and not lists")
    if counts is not None:
        counts = narrowed(_with_axes("counts", counts, (batch, blocks.size(1), rows)))
    if lengths is not None:
        lengths = adjacent(narrowed(_with_axes("key_lengths", lengths, (batch, columns))))
    if counts is None and not blocks.stride(1):  # heads that share a layout share its lists
        blocks = blocks[:, :1]
    if is_listed:
        blocks = narrowed(blocks if blocks.size(3) else blocks.new_full((*blocks.shape[:3], 1), -1))
    extras = extras._replace(layout=adjacent(blocks), layout_counts=counts, block_lengths=lengths)
    return sized_for_layout(q, options._replace(layout=sides).with_on(block_sparse=True), extras), extras


def sized_for_layout(q: Tensor, options: Options, extras: Extras) -> Options:
    """Give the options the numbers that follow from the layout's shape."""
    if options.layout is None or extras.layout is None:
        return options
    heads = extras.layout.size(1) if axes(q.shape, options)[2] else 1
    list_length = 0 if extras.layout.dtype == torch.bool else extras.layout.size(3)
    return options._replace(layout=(*options.layout[:2], heads, list_length))
