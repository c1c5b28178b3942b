"""Connects the forward and backward passes to autocast and autograd, and sends watched calls to the operators.

A call is "watched" when PyTorch traces, transforms or intercepts it; see `_dispatch.is_watched`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._backward import Outputs, backward
from ._dispatch import (
    is_batched,
    is_jit_tracing,
    is_transforming,
    is_watched,
    refuse_derivative,
    refuse_tangents,
    wants_gradient,
)
from ._forward import forward
from ._library import DEVICE_TYPE
from ._operators import dispatched_backward, dispatched_forward
from ._options import DTYPES, TENSOR_EXTRAS, Extras, Options


def is_autocasting() -> bool:
    # Without an argument, is_autocast_enabled asks about CUDA and takes half the time.
    return torch.is_autocast_enabled() if DEVICE_TYPE == "cuda" else torch.is_autocast_enabled(DEVICE_TYPE)


def autocast(*inputs: Tensor) -> list[Tensor]:
    """Cast the inputs to autocast's dtype, if autocast is on. Inputs of 8 bits or fewer stay as they are."""
    if not is_autocasting():
        return [*inputs]
    dtype = torch.get_autocast_dtype(DEVICE_TYPE)
    return [x.to(dtype) if x.dtype in DTYPES else x for x in inputs]


def forward_alone(q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Extras) -> tuple[Tensor, Any]:
    """Run the forward without `_Attention`, for callers that need no gradients or supply their own."""
    run = dispatched_forward if is_watched(q, k, v, *extras.tensors()) else forward
    return run(q, k, v, options, extras, None)


class _Attention(torch.autograd.Function):
    """Attention's autograd function for eager calls.

    It is also used under a dispatch or function mode, so that activation checkpointing saves the same tensors in both
    runs when only the recomputation is watched.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        bias: Tensor | None,
        options: Options,
        extras: Extras,
        *captured: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if isinstance(options.scale, Tensor):
            options = options._replace(scale=float(options.scale))
        out, lse = forward_alone(q, k, v, options._replace(lse=True), extras)
        ctx.save_for_backward(q, k, v, out, lse, *extras._replace(sinks=sinks, bias=bias)[:TENSOR_EXTRAS], *captured)
        ctx.other_extras = extras[TENSOR_EXTRAS:]
        ctx.options = options.for_gradients()
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        if d_out is None and d_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        q, k, v, out, lse, *saved = ctx.saved_tensors
        outputs = Outputs(out, torch.zeros_like(out) if d_out is None else d_out, lse, d_lse)
        extras = Extras(*saved[:TENSOR_EXTRAS], *ctx.other_extras)
        if extras.captured is not None:
            extras = extras._replace(captured=extras.captured._replace(tensors=tuple(saved[TENSOR_EXTRAS:])))
        # Under create_graph the backward goes through its operator, whose own derivative refuses double backward.
        is_plain = not (torch.is_grad_enabled() or is_batched(d_out) or is_batched(d_lse))
        is_plain &= extras.cells is None or not extras.cells.block  # a watched forward left the mask as booleans
        run = backward if is_plain and not is_watched(q, k, v, d_out, d_lse, *extras.tensors()) else dispatched_backward
        found = run((q, k, v), outputs, ctx.options, extras, None, ctx.needs_input_grad[4])
        return *found.own, None, None, *found.captured


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Extras | None = None, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Return O, and the LSE as [batch, head, token] if the options ask for it. Both have gradients."""
    if options.scale is not None:
        refuse_derivative("scale", options.scale)
    learns = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    if extras is None and out is None:
        watched = is_watched(q, k, v)
    else:
        refuse_derivative("out", out)
        if extras is not None:
            learns = learns or wants_gradient(extras.sinks, extras.bias, extras.q_v, *extras.captured_tensors())
        watched = is_watched(q, k, v, out, *(() if extras is None else extras.tensors()))
    if not (learns or watched):
        return forward(q, k, v, options, extras, out)

    if learns and (options.precision or k.itemsize == 1 or v.itemsize == 1):
        raise NotImplementedError("flashkiln: low precision has no gradient; call it under torch.no_grad()")
    if learns and options.features & {"latent", "indices"}:
        raise NotImplementedError("flashkiln: q_v and indices have no gradient; call it under torch.no_grad()")
    if learns and out is not None:
        raise ValueError("flashkiln: out cannot be used with inputs that require gradients")
    if learns and not (is_compiling() or is_jit_tracing() or is_transforming()):
        extras = extras or Extras()
        refuse_tangents(q, k, v, *extras.tensors())
        results: tuple[Tensor, Any] = _Attention.apply(
            q, k, v, extras.sinks, extras.bias, options, extras, *extras.captured_tensors()
        )
        return results
    # The backward needs the LSE, and only under torch.compile is it certain that no gradient will be asked for later.
    keeps_lse = options.lse or learns or not is_compiling()
    return dispatched_forward(q, k, v, options._replace(lse=keeps_lse), extras, out)
