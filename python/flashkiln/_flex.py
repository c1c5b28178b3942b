"""`flex_attention`, with the arguments and layout of PyTorch's, and the reading of a BlockMask."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._attend import attend, autocast
from ._dispatch import is_watched
from ._features import with_masks
from ._functions import Function, trace_functions, with_functions
from ._helpers import check_tensors
from ._masks import PreparedMask, prepare_mask
from ._options import Extras, Options
from ._repeat import RepeatedForward, attention_signature, may_repeat, recall, remember

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class _Blocks(NamedTuple):
    """A BlockMask as the kernels take it."""

    listed: PreparedMask  # the blocks that are in either of its lists
    is_full: Tensor  # [batch, head, row of blocks, column of blocks], true where its mask_mod does not apply


# For each BlockMask that was read: its tensors, their version counters at that time, and the result.
_known: WeakKeyDictionary[Any, tuple[list[Tensor], list[int], _Blocks]] = WeakKeyDictionary()


def _scattered(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Turn lists of columns into booleans [batch, head, row, column]."""
    is_used = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_used, indices, columns).clamp(0, columns).long()
    flags = is_used.new_zeros(*indices.shape[:-1], columns + 1).scatter(-1, places, True)[..., :columns]
    return flags[(None,) * (4 - flags.dim())]


def _read_lists(block_mask: Any) -> _Blocks:
    (q_len, kv_len), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    columns = -(-kv_len // width)
    listed = _scattered(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    is_full = torch.zeros_like(listed)
    if block_mask.full_kv_num_blocks is not None:
        is_full = _scattered(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
    side = math.gcd(height, width)
    rows, keys = (torch.arange(0, n, side, device=listed.device) for n in (q_len, kv_len))
    squares = (listed | is_full)[:, :, rows // height][..., keys // width]
    return _Blocks(prepare_mask(squares, block=side, lengths=(q_len, kv_len)), is_full)


def _blocks_of(block_mask: Any) -> _Blocks:
    """Read a BlockMask. An earlier result is reused where version counters show that its tensors are unchanged."""
    lists = [x for x in (getattr(block_mask, name) for name in _LISTS) if x is not None]
    if is_watched(*lists) or any(x.is_inference() for x in lists):
        return _read_lists(block_mask)
    if lists[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return _read_lists(block_mask)
    versions, known = [x._version for x in lists], _known.get(block_mask)
    if known is None or known[1] != versions or any(a is not b for a, b in zip(known[0], lists, strict=True)):
        known = _known[block_mask] = lists, versions, _read_lists(block_mask)
    return known[2]


def _with_block_mask(block_mask: Any, q: Tensor, k: Tensor, mask_mod: Function | None) -> tuple[PreparedMask, Function]:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"flashkiln: block_mask is a {type(block_mask).__name__}; it must be a BlockMask")
    if tuple(block_mask.seq_lengths) != (q.size(2), k.size(2)):
        made, given = tuple(block_mask.seq_lengths), (q.size(2), k.size(2))
        raise ValueError(f"flashkiln: block_mask was made for the lengths {made}, but the call has {given}")
    blocks, (height, width) = _blocks_of(block_mask), block_mask.BLOCK_SIZE
    if blocks.is_full.size(1) not in (1, q.size(1)):
        raise ValueError(f"flashkiln: block_mask has {blocks.is_full.size(1)} heads; it must have 1 or {q.size(1)}")

    is_full, of_blocks = blocks.is_full, block_mask.mask_mod

    def shows(b: Any, h: Any, query: Any, key: Any) -> Any:  # an axis of 1 broadcasts, since indices are clamped
        shown = is_full[b, h, query // height, key // width] | of_blocks(b, h, query, key)
        return shown if mask_mod is None else shown & mask_mod(b, h, query, key)

    return blocks.listed, shows


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    mask_mod: Function | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute PyTorch's flex_attention on [batch, head, token, channel] tensors, without torch.compile.

    Args:
        score_mod: a function of (score, b, h, q_idx, kv_idx) that returns a new score.
        block_mask: a BlockMask. Its mask_mod applies to the blocks that it lists as partial.
        kernel_options: these tune Triton's kernels, so they have no effect here.
        mask_mod: a function of (b, h, q_idx, kv_idx) that is true where the key is visible. It takes the place of a
            block_mask, and needs nothing to be built beforehand. With both, a key must be visible under each.
    """
    check_tensors(query=query, key=key, value=value)
    q, k, v = autocast(query, key, value)
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    if not len(of_q) == len(of_k) == len(of_v) == 4:
        raise ValueError(f"flashkiln: query, key and value have {q.dim()}, {k.dim()} and {v.dim()} axes; each needs 4")
    if of_q[1] != of_k[1] and not enable_gqa:
        raise ValueError(f"flashkiln: query has {of_q[1]} heads and key {of_k[1]}; that needs enable_gqa=True")
    if of_k[0] == of_v[0] == 1 < of_q[0]:
        k, v = (x.expand(of_q[0], -1, -1, -1) for x in (k, v))
    given: dict[str, Any] = {"heads_first": True, "scale": scale, "mask_mod": mask_mod, "score_mod": score_mod}
    listed = None
    if block_mask is not None:
        listed, given["mask_mod"] = _with_block_mask(block_mask, q, k, mask_mod)
        given |= {"layout": listed._packed.data, "block": math.gcd(*block_mask.BLOCK_SIZE)}
    traced = trace_functions(q, given)
    signature = attention_signature(q, k, v, given, None, return_lse, traced)
    if (repeat := recall(signature)) and (results := repeat(q, k, v, None, given, traced)) is not None:
        return results
    options, extras = with_functions(Options(heads_first=True, scale=scale, lse=return_lse), Extras(), traced)
    if listed is not None:
        options, extras = with_masks(q, k, options, extras, mask=listed)
    out, lse = attend(q, k, v, options, extras)
    if signature is not None and repeat is None and may_repeat(options, extras, given, None):
        remember(signature, RepeatedForward([q, k, v], options, extras, given, (out, lse)))
    return (out, lse) if return_lse else out
