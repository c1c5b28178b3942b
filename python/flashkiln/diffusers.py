"""An attention backend for Hugging Face diffusers: `flashkiln.diffusers.switch(pipe, precision=("int8", "e4m3"))`.

diffusers' dispatcher tells a backend nothing but the tensors, so each precision is a backend with a name of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from ._attend import autocast
from ._narrow import Precision, precision_names
from ._routing import mask_obstacle, report_once, usable_precision
from ._sdpa import scaled_dot_product_attention
from ._takeover import input_obstacle

NAME = "kiln"


def _attention_in(precision: Precision) -> Callable[..., Tensor]:
    """Return a backend's function, which takes [batch, token, head, channel] tensors."""

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Tensor:
        if return_lse or _parallel_config is not None:
            feature = "return_lse" if return_lse else "context parallelism"
            raise NotImplementedError(f"flashkiln: the diffusers backend does not take {feature}")
        q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
        if attn_mask is not None and attn_mask.shape == key.shape[:2]:  # which diffusers reads as [batch, key]
            attn_mask = attn_mask[:, None, None]
        given: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        if obstacle := input_obstacle(q, k, v, attn_mask, dropout_p):
            report_once(f"diffusers' attention goes on to PyTorch where {obstacle}")
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, **given)
        else:
            usable = usable_precision(precision, q, k, v, k.size(2), mask_obstacle(attn_mask, dropout_p))
            out = scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, **given, precision=usable)
        return out.transpose(1, 2)

    return attend


def _admit(name: str) -> Any:
    """Add a member to diffusers' enumeration of backends. It has no call for that, and refuses all other names."""
    member: Any = str.__new__(AttentionBackendName, name)
    member._name_, member._value_ = name.upper(), name
    type.__setattr__(AttentionBackendName, member._name_, member)
    AttentionBackendName._member_map_[member._name_] = AttentionBackendName._value2member_map_[name] = member
    return member


@functools.cache
def _register(pair: tuple[str, str] | None) -> str:
    name = "_".join((NAME, *(pair or ())))
    _AttentionBackendRegistry.register(_admit(name))(_attention_in(pair))
    return name


def backend(precision: Precision = None) -> str:
    """Register the backend for a precision, and return its name, for `set_attention_backend` or `attention_backend`."""
    return _register(precision_names(precision))


def _dispatches(model: Any) -> bool:
    modules = model.modules() if hasattr(model, "set_attention_backend") else ()
    return any(hasattr(getattr(module, "processor", None), "_attention_backend") for module in modules)


def switch(pipeline: Any, precision: Precision = None) -> None:
    """Make a pipeline's models, or one model, use flashkiln. A pipeline's autoencoders are left as they are.

    Args:
        precision: as `route_sdpa` takes it. Calls with at most 1,024 keys stay in 16 bits, as do those that low
            precision cannot serve.
    """
    name = backend(precision)
    parts = getattr(pipeline, "components", {"model": pipeline})
    models = [model for role, model in parts.items() if "vae" not in role and _dispatches(model)]
    if not models:
        cause = f"{type(pipeline).__name__} has no attention that goes through diffusers' dispatcher"
        raise NotImplementedError(f"flashkiln: {cause}; run it inside `with flashkiln.route_sdpa():` instead")
    for model in models:
        model.set_attention_backend(name)


backend()
