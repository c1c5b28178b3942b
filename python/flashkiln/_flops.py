"""Tells torch.utils.flop_counter what the operators cost.

As for PyTorch's own attention, every query is counted against every key of its sequence, whatever the mask. A cache
counts as full. Where a varlen batch's starts cannot be read (fake or meta tensors), its sequences count as equally
long.
"""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ._call import per_item, v_head_dim_of
from ._operators import gather
from ._options import Extras, Options, axes


def _scores(q: Tensor, k: Tensor, options: Options, extras: Extras) -> int:
    """Return the number of scores that one head computes."""
    batch, q_len, _, _ = axes(q.shape, options)
    if options.capacity is not None:
        return batch * q_len * options.capacity
    q_starts, kv_starts = extras.q_starts, extras.kv_starts
    if type(q_starts) is Tensor and type(kv_starts) is Tensor and not q_starts.is_meta:
        lengths = ((end - start for start, end in pairwise(x.tolist())) for x in (q_starts, kv_starts))
        return sum(map(operator.mul, *lengths))
    return batch * q_len * axes(k.shape, options)[1] // (options.sequences or 1)


def _product_flops(q: Tensor, k: Tensor, v: Tensor, fields: Sequence[Any]) -> tuple[int, int]:
    """Return the FLOPs of the Q K^T GEMM and of the P V GEMM."""
    options, extras = gather(fields)
    scores = axes(q.shape, options)[2] * _scores(q, k, options, extras)
    head_dim = q.size(3) * per_item(q) + (0 if extras.q_v is None else extras.q_v.size(3))
    return 2 * scores * head_dim, 2 * scores * v_head_dim_of(v, options)


def _forward_flops(q: Tensor, k: Tensor, v: Tensor, *fields: Any, **_: Any) -> int:
    return sum(_product_flops(q, k, v, fields))


def _backward_flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    """The recomputed S, dQ and dK each cost as much as Q K^T, and dP and dV each as much as P V."""
    of_scores, of_values = _product_flops(q, k, v, rest[5:])
    return 3 * of_scores + 2 * of_values


register_flop_formula(torch.ops.flashkiln.attention, get_raw=True)(_forward_flops)
register_flop_formula(torch.ops.flashkiln.attention_backward, get_raw=True)(_backward_flops)
