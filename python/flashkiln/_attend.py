"""Joins the passes to PyTorch: autocast, autograd, and the operators when a call is being traced."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backward import Outputs, backward
from ._forward import forward
from ._helpers import is_traced
from ._library import DEVICE_TYPE
from ._operators import traced_forward
from ._options import DTYPES, TENSOR_EXTRAS, Extras, Options


def autocast(*inputs: Tensor) -> list[Tensor]:
    """In autocast's dtype, if it is on. Narrow inputs stay as they are."""
    if not torch.is_autocast_enabled(DEVICE_TYPE):
        return [*inputs]
    dtype = torch.get_autocast_dtype(DEVICE_TYPE)
    return [x.to(dtype) if x.dtype in DTYPES else x for x in inputs]


class _Attention(torch.autograd.Function):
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
    ) -> tuple[Tensor, Tensor]:
        if isinstance(options.scale, Tensor):
            options = options._replace(scale=float(options.scale))
        out, lse = forward(q, k, v, options._replace(lse=True), extras, None)
        ctx.save_for_backward(q, k, v, out, lse, *extras._replace(sinks=sinks, bias=bias)[:TENSOR_EXTRAS])
        ctx.other_extras = extras[TENSOR_EXTRAS:]
        ctx.options = options.for_gradients()
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        q, k, v, out, lse, *extras = ctx.saved_tensors
        outputs = Outputs(out, torch.zeros_like(out) if d_out is None else d_out, lse, d_lse)
        of_bias = ctx.needs_input_grad[4]
        return *backward((q, k, v), outputs, ctx.options, Extras(*extras, *ctx.other_extras), None, of_bias), None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, extras: Extras | None = None, out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """Return O, and the LSE as [batch, head, token] if the options ask for it. Both have gradients."""
    learns = q.requires_grad or k.requires_grad or v.requires_grad
    if extras is not None:
        learns = learns or any(x is not None and x.requires_grad for x in (extras.sinks, extras.bias))
    run = traced_forward if is_traced(q) else forward
    if not (learns and torch.is_grad_enabled()):
        return run(q, k, v, options, extras, out)
    if options.precision or k.itemsize == 1 or v.itemsize == 1:
        raise NotImplementedError("flashkiln: low precision has no gradient; call it under torch.no_grad()")
    if out is not None:
        raise ValueError("flashkiln: out cannot be used with inputs that require gradients")
    if is_traced(q):
        return traced_forward(q, k, v, options._replace(lse=True), extras, None)
    extras = extras or Extras()
    results: tuple[Tensor, Any] = _Attention.apply(q, k, v, extras.sinks, extras.bias, options, extras)
    return results
