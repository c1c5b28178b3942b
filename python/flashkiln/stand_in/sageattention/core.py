"""SageAttention's functions. Each runs at the precision that its name gives, unless the user has chosen another.

The arguments that tune SageAttention's own quantiser and accumulators are accepted, and have no effect.
"""

from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from ..._narrow import Precision
from ..._routing import chosen_precision, mask_obstacle

Result = Tensor | tuple[Tensor, Tensor]

_INT8, _INT8_FP8 = "int8", ("int8", "e4m3")
_TUNING = {"quantization_backend", "qk_quant_gran", "pv_accum_dtype", "smooth_k", "smooth_v"}
# What `sageattn` picks for each compute capability, as in docs/precision.md. Other GPUs gain nothing from 8 bits.
_FASTEST: dict[tuple[int, int], Precision] = {
    **dict.fromkeys(((7, 5), (8, 0), (8, 6), (8, 7)), _INT8),
    **dict.fromkeys(((8, 9), (9, 0), (12, 0), (12, 1)), _INT8_FP8),
}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)  # the emulator's usual GPU


def _fastest(q: Tensor) -> Precision:
    capability = _capability(q.device)
    return None if capability < (8, 0) and q.dtype == torch.bfloat16 else _FASTEST.get(capability)


def _read_keywords(sm_scale: float | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Translate the keywords that SageAttention swallows. They are those of PyTorch's function, which it replaces."""
    for name in keywords:
        if name not in _TUNING and name not in ("attn_mask", "dropout_p", "scale", "enable_gqa"):
            raise TypeError(f"flashkiln: unknown keyword {name!r} in the stand-in for sageattention")
    features = {"scale": keywords.get("scale") if sm_scale is None else sm_scale, "diagonal": "top_left"}
    features["dropout"] = keywords.get("dropout_p", 0.0)
    if (mask := keywords.get("attn_mask")) is not None:
        features["mask" if mask.dtype == torch.bool else "bias"] = mask
    return features


def _attend(
    usual: Precision,
    inputs: tuple[Tensor, Tensor, Tensor],
    layout: str,
    causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    keywords: dict[str, Any],
) -> Result:
    if layout not in ("HND", "NHD"):
        raise ValueError(f"flashkiln: tensor_layout is {layout!r}; it must be 'HND' or 'NHD'")
    if any(x.dim() != 4 for x in inputs):
        raise ValueError(f"flashkiln: q, k and v have {[x.dim() for x in inputs]} axes; they must have 4")
    q, k, v = (x.transpose(1, 2) if layout == "HND" else x for x in inputs)
    features = _read_keywords(sm_scale, keywords)
    obstacle = mask_obstacle(keywords.get("attn_mask"), features["dropout"])
    features |= {"causal": causal, "precision": chosen_precision(q, k, v, k.size(1), obstacle, usual)}
    out, lse = attention(q, k, v, return_lse=True, **features) if return_lse else (attention(q, k, v, **features), None)
    out = out.transpose(1, 2) if layout == "HND" else out
    return out if lse is None else (out, lse)


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    """Attend in the precision that suits the GPU. "HND" is [batch, head, token, channel]; "NHD" has tokens first."""
    return _attend(_fastest(q), (q, k, v), tensor_layout, is_causal, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return _attend(_INT8, (q, k, v), tensor_layout, is_causal, sm_scale, return_lse, {"attn_mask": attn_mask, **kwargs})


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return _attend(_INT8, (q, k, v), tensor_layout, is_causal, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return _attend(_INT8_FP8, (q, k, v), tensor_layout, is_causal, sm_scale, return_lse, kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return _attend(_INT8_FP8, (q, k, v), tensor_layout, is_causal, sm_scale, return_lse, kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Attend on [token, head, channel] tensors that hold a batch's sequences end to end."""
    features = _read_keywords(sm_scale, kwargs)
    mean_keys = k.size(0) // max(cu_seqlens_k.numel() - 1, 1)
    obstacle = mask_obstacle(kwargs.get("attn_mask"), features["dropout"])
    features |= {"causal": is_causal, "precision": chosen_precision(q, k, v, mean_keys, obstacle, _fastest(q))}
    out: Tensor = attention(q, k, v, q_starts=cu_seqlens_q, kv_starts=cu_seqlens_k, **features)
    return out
