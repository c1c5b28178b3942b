"""A backend for Hugging Face transformers. Import this module, and load a model with attn_implementation="kiln".

The name has no "flash" in it, or transformers would treat it as FlashAttention.

A mask travels from `make_mask` to `attend` as a tensor of 4 axes, which transformers passes on untouched. Most are a
band: int32 [batch, 1, reach, word]. A query then sees the `reach` keys that end at its own, if their bits are set;
there are no words without padding. Any other mask is boolean or additive, as for PyTorch. A model that may read its
mask itself gets eager attention's.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from ._attention import attention
from ._masks import pack_bits
from ._routing import chosen_precision

NAME = "kiln"


def _descendants(model: Any) -> Iterator[Any]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _supports_flash_attention(config: type) -> bool:
    for kind in config.__mro__:
        if models := [model for model in _descendants(PreTrainedModel) if model.config_class is kind]:
            return all(model._supports_flash_attn for model in models)
    return False


# The compiler would trace through a bare cache.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leaves_masks_alone(config: type) -> bool:
    """Models that can run FlashAttention do, since its masks are no squares either."""
    return _supports_flash_attention(config)


def _reach(given: dict[str, Any]) -> int | None:
    """None unless the mask is a band: no overlay, and no unfilled end of a static cache."""
    q_offset, kv_length = given.get("q_offset"), given["kv_length"]
    if q_offset is None or isinstance(q_offset, Tensor):
        return None
    if q_offset + given["q_length"] != given.get("kv_offset", 0) + kv_length:
        return None
    if given.get("mask_function") is masking_utils.causal_mask_function:
        return kv_length
    config, window = given.get("config"), given.get("local_size")
    is_window = window == getattr(config, "sliding_window", None) and not getattr(config, "attention_chunk_size", None)
    return window if is_window and given.get("allow_is_causal_skip") else None


def _valid_keys(given: dict[str, Any]) -> Tensor:
    first, count = given.get("kv_offset", 0), given["kv_length"]
    padding: Any = masking_utils.prepare_padding_mask(given["attention_mask"], count, first)
    return padding[:, None, None, first : first + count].bool()


def make_mask(**given: Any) -> Tensor | None:
    if not _leaves_masks_alone(type(given.get("config"))):
        return masking_utils.eager_mask(**given)
    is_padded, reach = given.get("attention_mask") is not None, _reach(given)
    if reach is not None:
        none = torch.empty(given["batch_size"], 1, 1, 0, dtype=torch.int32, device=given.get("device"))
        return (pack_bits(_valid_keys(given)) if is_padded else none).expand(-1, -1, reach, -1)
    if is_padded and given.get("mask_function") is masking_utils.bidirectional_mask_function:
        return _valid_keys(given)
    general: dict[str, Any] = {**given, "allow_is_causal_skip": False}
    return masking_utils.sdpa_mask(**general)


def _mask_features(mask: Tensor | None, kv_len: int, causal: bool, window: int | None) -> dict[str, Any]:
    if mask is None:
        return {"causal": causal, "window": (window - 1, 0) if causal and window else None}
    if mask.dim() != 4:
        raise ValueError(f"flashkiln: the model's mask has shape {tuple(mask.shape)}; it must have 4 axes")
    if mask.dtype == torch.int32 and mask.size(3) in (0, (kv_len + 31) // 32):
        band = {"causal": True, "window": (mask.size(2) - 1, 0) if mask.size(2) < kv_len else None}
        return {**band, "valid_keys": mask[:, 0, 0]} if mask.size(3) else band
    mask = mask[..., :kv_len]
    return {"bias": mask} if mask.is_floating_point() else {"mask": mask.bool()}


def _in_16_bits(module: torch.nn.Module, *inputs: Tensor) -> list[Tensor]:
    """Adapters and norms may hand a 16-bit model's attention FP32."""
    halves = [x.dtype for x in (*inputs, *module.parameters()) if x.dtype in (torch.float16, torch.bfloat16)]
    return [x.to(halves[0]) if halves else x for x in inputs]


def _refuse_unsupported(mask: Tensor | None, given: dict[str, Any]) -> None:
    has_selection = given.get("indices") is not None or given.get("block_indices") is not None
    for feature, is_asked in {
        "continuous batching's paged cache": type(given.get("cache")).__name__ == "PagedAttentionCache",
        "a sink for each token": given.get("sinks") is not None,
        "indices of keys in place of a mask": has_selection and (mask is None or mask.dtype == torch.int32),
    }.items():
        if is_asked:
            raise NotImplementedError(f"flashkiln: the transformers backend does not take {feature}")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, head, token, channel], and returns [batch, token, head, channel]."""
    _refuse_unsupported(attention_mask, given)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if torch.float32 in (q.dtype, k.dtype, v.dtype):
        q, k, v = _in_16_bits(module, q, k, v)
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    features = _mask_features(attention_mask, k.size(1), causal, given.get("sliding_window"))
    if (bias := given.get("position_bias")) is not None:
        features["bias"] = bias + features["bias"] if "bias" in features else bias
    is_plain = all(name in ("causal", "window") for name in features)
    features |= {"scale": scaling, "dropout": dropout, "soft_cap": given.get("softcap"), "sinks": given.get("s_aux")}
    features["deterministic"] = bool(given.get("deterministic"))
    if (precision := chosen_precision(q, k, v, k.size(1), is_plain and not dropout and q.size(1) > 1)) is not None:
        features["precision"] = precision
    if is_plain and given.get("cu_seq_lens_q") is not None:  # otherwise the mask keeps the documents apart
        features |= {"q_starts": given["cu_seq_lens_q"], "kv_starts": given.get("cu_seq_lens_k")}
        out: Tensor = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **features)
        return out.unflatten(0, q.shape[:2]), None
    return attention(q, k, v, **features), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
