"""The forward pass, without autograd."""

from typing import Any

import torch
from torch import Tensor

from . import _library as c
from ._call import Call, call_for, check_like, cropped, is_plain, pack_strides, plain_copy
from ._dispatch import mark_written
from ._masks import as_custom_mask
from ._options import Extras, Options


def _on_copies(
    call: Call, inputs: tuple[Tensor, Tensor, Tensor], extras: Extras | None, out: Tensor | None
) -> tuple[Tensor, Any]:
    if call.options.row_layout:
        q, k, v = plain_copy(inputs[0]), inputs[1], inputs[2]
    else:
        q, k, v = map(plain_copy, inputs, (call.steps[0], *call.steps))
    if extras is not None and extras.q_v is not None:
        extras = extras._replace(q_v=plain_copy(extras.q_v))
    result, lse = forward(q, k, v, call.options._replace(scale=call.scale), extras, None)
    result = cropped(result, inputs[0], call.out_shape[3], call.options)
    return (result if out is None else out.copy_(result)), lse


def _copies_may_help(call: Call, inputs: tuple[Tensor, Tensor, Tensor], extras: Extras | None) -> bool:
    """Return whether `_on_copies` would copy any input. It never copies scaled rows."""
    copied = zip(inputs[:1] if call.options.row_layout else inputs, (call.steps[0], *call.steps), strict=False)
    has_plain_q_v = extras is None or extras.q_v is None or is_plain(extras.q_v)
    return not (has_plain_q_v and all(is_plain(x, step) for x, step in copied))


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Extras | None, out: Tensor | None
) -> tuple[Tensor, Any]:
    """Return O, and the LSE as [batch, head, token] if the options ask for it."""
    call = call_for(q, k, v, options)
    if call.must_pack and extras is not None:
        return forward(q, k, v, *as_custom_mask(q, k, options, extras), out)
    if out is not None:
        check_like("out", out, call.out_shape, call.out_dtype, q.device)
    # A kernel may still be reading an input when it writes its first rows, so it cannot write straight into one.
    overlaps = out is not None and out.data_ptr() in (q.data_ptr(), k.data_ptr(), v.data_ptr())
    if call.plan is None or (out is not None and (overlaps or out.stride(3) != 1)):
        return _on_copies(call, (q, k, v), extras, out)

    if out is not None:
        result, o_strides = out, pack_strides(out.stride(), options)
    elif not call.keeps_dtype:
        result, o_strides = q.new_empty_strided(call.out_shape, call.out_strides, dtype=call.out_dtype), call.strides[3]
    else:  # passing a dtype would cost host time
        result, o_strides = q.new_empty_strided(call.out_shape, call.out_strides), call.strides[3]
    lse = q.new_empty(call.lse_shape, dtype=torch.float32) if options.lse else None
    tail = b"" if extras is None else call.pack_tail(k, extras)
    status = call.launch(call.plan, q, k, v, result, o_strides, 0 if lse is None else lse.data_ptr(), tail)
    if status:
        if status == c.UNSUPPORTED and (out is not None or _copies_may_help(call, (q, k, v), extras)):
            return _on_copies(call, (q, k, v), extras, out)
        c.check(status)
    if out is not None:
        mark_written(out)
    return result, lse
