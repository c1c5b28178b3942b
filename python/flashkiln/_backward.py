"""The backward pass, without autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _library as c
from ._call import (
    NO_STRIDES,
    Call,
    address,
    call_for,
    check_like,
    cropped,
    is_plain,
    pack_strides,
    plain_copy,
    strides_like,
)
from ._dispatch import mark_written
from ._masks import as_custom_mask
from ._options import Extras, Options


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    bias: Tensor | None = None


class Found(NamedTuple):
    """What a backward returns. `captured` has a gradient, or None, for each tensor that the user's functions read."""

    own: Gradients
    captured: Sequence[Tensor | None] = ()


def is_learned(options: Options, captured: int) -> bool:
    return f"learn t{captured}" in (options.functions or "")


def zeros_for_learned(options: Options, extras: Extras) -> list[Tensor | None]:
    """Return a zeroed gradient for each captured tensor that is learned, and None for the others."""
    return [
        x.new_zeros(x.shape, dtype=torch.float32) if is_learned(options, i) else None
        for i, x in enumerate(extras.captured_tensors())
    ]


class Outputs(NamedTuple):
    """The forward's outputs, and the gradients that flow back into them."""

    out: Tensor
    d_out: Tensor
    lse: Tensor
    d_lse: Tensor | None


def _checked(call: Call, q: Tensor, outputs: Outputs) -> Outputs:
    """Check the outputs, and return O and dO in the inputs' dtype, with the LSE and dLSE contiguous.

    The kernels compute delta = dO . O - dLSE from a 16-bit O. When O is FP32, the error that rounding it would put into
    delta is cancelled by adding it to dLSE.
    """
    out, d_out = (x.to(q.dtype) if x.dtype == torch.float32 else x for x in outputs[:2])
    for name, x in (("out", out), ("d_out", d_out)):
        check_like(name, x, call.out_shape, q.dtype, q.device)
    for name, row_values in (("lse", outputs.lse), ("d_lse", outputs.d_lse)):
        if row_values is not None:
            check_like(name, row_values, call.lse_shape, torch.float32, q.device)
    out, d_out = (x if x.stride(3) == 1 else x.contiguous() for x in (out, d_out))
    d_lse = outputs.d_lse
    if outputs.out.dtype == torch.float32:
        excess = (out - outputs.out).mul_(d_out).sum(3).transpose(1, 2)
        d_lse = excess if d_lse is None else d_lse + excess
    return Outputs(out, d_out, outputs.lse.contiguous(), None if d_lse is None else d_lse.contiguous())


def add_gradients(found: Gradients, into: Gradients | None) -> Gradients:
    if into is None:
        return found
    for total, part in zip(into, found, strict=True):
        if total is not None and part is not None:
            total.add_(part)
    return into


def _on_copies(
    call: Call, inputs: Sequence[Tensor], outputs: Outputs, extras: Extras, into: Gradients | None, of_bias: bool
) -> Found:
    options = call.options._replace(scale=call.scale, accumulate=False)
    outputs = outputs._replace(out=plain_copy(outputs.out), d_out=plain_copy(outputs.d_out))
    found, d_captured = backward([plain_copy(x) for x in inputs], outputs, options, extras, None, of_bias)
    d_q, d_k, d_v = (cropped(gradient, x, x.size(3), options) for gradient, x in zip(found[:3], inputs, strict=True))
    return Found(add_gradients(found._replace(q=d_q, k=d_k, v=d_v), into), d_captured)


def backward(
    inputs: Sequence[Tensor], outputs: Outputs, options: Options, extras: Extras, into: Gradients | None, of_bias: bool
) -> Found:
    """Return the gradients, or add them to the FP32 tensors `into`. The bias gets one, in FP32, only if `of_bias`."""
    q, k, v = inputs
    options = options._replace(
        backward=True, lse=False, accumulate=into is not None, wide=options.wide or into is not None
    )
    if torch.are_deterministic_algorithms_enabled():
        options = options.with_on(deterministic=True)
    call = call_for(q, k, v, options)
    if call.must_pack:
        return backward(inputs, outputs, *as_custom_mask(q, k, options, extras), into, of_bias)
    outputs = _checked(call, q, outputs)
    for name, total, like in zip(Gradients._fields, into or (), (q, k, v, extras.sinks, extras.bias), strict=False):
        if total is not None:
            check_like(f"the sum for {name}", total, () if like is None else like.shape, torch.float32, q.device)
    if call.plan is None or any(total is not None and total.stride(-1) != 1 for total in into or ()):
        return _on_copies(call, inputs, outputs, extras, into, of_bias)

    gradients = into
    if gradients is None:
        d_q, d_k, d_v = (
            x.new_empty_strided(x.shape, strides_like(x, x.size(3), options), dtype=call.out_dtype) for x in inputs
        )
        gradients = Gradients(d_q, d_k, d_v, None if extras.sinks is None else torch.empty_like(extras.sinks))
        if of_bias and extras.bias is not None:
            gradients = gradients._replace(bias=q.new_zeros(extras.bias.shape, dtype=torch.float32))
    out, d_out, lse, d_lse = outputs
    tensors: list[int | bytes] = [d_out.data_ptr(), pack_strides(d_out.stride(), options)]
    tensors += [address(d_lse), NO_STRIDES if d_lse is None else call.strides[4]]
    for gradient in gradients[:3]:
        tensors += [gradient.data_ptr(), pack_strides(gradient.stride(), options)]
    d_captured = zeros_for_learned(options, extras)
    tail = call.pack_tail(k, extras, c.GRADIENTS.pack(*tensors, address(gradients.sinks)), gradients.bias, d_captured)
    status = call.launch(call.plan, q, k, v, out, pack_strides(out.stride(), options), lse.data_ptr(), tail)
    if status == c.UNSUPPORTED and not (into is None and all(map(is_plain, (q, k, v, out, d_out)))):
        return _on_copies(call, inputs, outputs, extras, into, of_bias)
    c.check(status)
    mark_written(*into or ())
    return Found(gradients, d_captured)
