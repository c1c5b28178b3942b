"""A backend for Hugging Face transformers. Import this module, and load a model with attn_implementation="kiln".

The name has no "flash" in it, or transformers would treat it as FlashAttention.

A mask travels from `make_mask` to `attend` as a tensor of 4 axes, which transformers passes on untouched. Most masks
are a causal or sliding-window band, encoded as int32 [batch, 1, reach, word]. A query then sees the `reach` keys that
end at its own, if their bits are set in the words; without padding, the word axis is empty. Any other mask is boolean
or additive, as for PyTorch. A model that may read the mask itself gets the one that eager attention uses.

`make_mask` is not told of packed documents, so `attend` keeps them apart. It must not infer documents from the
positions when the caller has made the mask, as for a tree of tokens. So that `attend` can tell the two apart, a causal
[query, key] mask that `make_mask` builds for a whole prompt is int8 instead of boolean.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from ._attention import attention
from ._continuous_batching import admit_to_continuous_batching, decode_from_pages
from ._documents import begin_forward, document_features, is_band, may_read
from ._generation import TokenCall
from ._masks import pack_bits, prepare_mask
from ._routing import chosen_precision, mask_obstacle

NAME = "kiln"

# Whether sparse-attention models put their selected keys into the mask. Older versions of transformers did so only for
# eager and SDPA.
_MASKS_CHOICES = hasattr(masking_utils, "build_attention_mask_from_topk")
_packed_masks: Any = WeakIdKeyDictionary()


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


# torch.compile would trace through a bare functools.cache, so this wrapper marks the result as constant.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leaves_masks_alone(config: type) -> bool:
    """Whether the model never reads its mask. One that can run FlashAttention cannot expect a [query, key] mask."""
    return _supports_flash_attention(config)


def _reach(given: dict[str, Any]) -> int | None:
    """Return how many keys a query sees if the mask is a band, and otherwise None.

    A mask with an overlay, or one for a static cache with an unfilled end, is not a band.
    """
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


def _is_causal_prompt(given: dict[str, Any]) -> bool:
    """Whether a decoder's mask is for several queries, with no cached key before them."""
    if "allow_is_bidirectional_skip" in given or given.get("q_length", 1) == 1:
        return False
    offset = given.get("q_offset", 0)
    return (not isinstance(offset, Tensor) or may_read(offset)) and bool(offset == 0)


def make_mask(**given: Any) -> Tensor | None:
    begin_forward()
    if not _leaves_masks_alone(type(given.get("config"))):
        return masking_utils.eager_mask(**given)
    is_padded, reach = given.get("attention_mask") is not None, _reach(given)
    if reach is not None:
        # For several queries, `attend` finds a mask of all ones, when it waits for the GPU to find documents.
        if is_padded and not (may_read(valid := _valid_keys(given)) and given["q_length"] == 1 and valid.all()):
            return pack_bits(valid).expand(-1, -1, reach, -1)
        return torch.empty(given["batch_size"], 1, reach, 0, dtype=torch.int32, device=given.get("device"))
    if is_padded and given.get("mask_function") is masking_utils.bidirectional_mask_function:
        return _valid_keys(given)
    general: dict[str, Any] = {**given, "allow_is_causal_skip": False}
    square = masking_utils.sdpa_mask(**general)
    return _recast(square, torch.int8) if square is not None and _is_causal_prompt(given) else square


def _recast(flags: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert between bool and int8 without a copy. torch.compile may refuse the view, but fuses a conversion."""
    return flags.to(dtype) if torch.compiler.is_compiling() else flags.view(dtype)


def _window(size: int | tuple[int, int] | None, causal: bool) -> tuple[int | None, int | None] | None:
    """Convert a model's `sliding_window`, a size that counts the query or a flash_attn pair, to (left, right)."""
    if not size:
        return None
    left, right = size if isinstance(size, tuple | list) else (size - 1, size - 1)
    return None if left < 0 else left, 0 if causal else None if right < 0 else right


def _mask_features(mask: Tensor | None, kv_len: int, causal: bool, window: Any) -> dict[str, Any]:
    if mask is None:
        return {"causal": causal, "window": _window(window, causal)}
    shape = mask.shape
    if len(shape) != 4:
        raise ValueError(f"flashkiln: the model's mask has shape {tuple(shape)}; it must have 4 axes")
    if is_band(mask, kv_len):
        band = {"causal": True, "window": (shape[2] - 1, 0) if shape[2] < kv_len else None}
        return {**band, "valid_keys": mask[:, 0, 0]} if shape[3] else band
    mask = mask if shape[3] == kv_len else mask[..., :kv_len]
    if mask.is_floating_point():
        return {"bias": mask}
    return {"mask": _recast(mask, torch.bool) if mask.dtype == torch.int8 else mask.bool()}


def _packed_once(module: torch.nn.Module, owner: Tensor, mask: Tensor, kv_len: int) -> dict[str, Any]:
    """Return the keywords for a boolean `mask`, which is a view of the model's mask `owner`, packed to bits.

    A forward's later layers take the bits that its first layer packed. An inference-mode tensor has no version to show
    that it has changed since, so the bits serve only while the layers' indices rise.
    """
    layer = getattr(module, "layer_idx", None)
    if not isinstance(layer, int) or not may_read(mask):  # a trace or a graph must hold its own packing
        return {"mask": mask}
    state = kv_len, None if owner.is_inference() else owner._version
    last_layer, last_state, packed = _packed_masks.get(owner, (layer, None, None))
    if layer <= last_layer or state != last_state:
        is_padding = mask.shape[1:] == (1, 1, kv_len)
        packed = {"mask": None, "valid_keys": pack_bits(mask[:, 0, 0])} if is_padding else {"mask": prepare_mask(mask)}
    _packed_masks[owner] = layer, state, packed
    return packed


def _in_16_bits(module: torch.nn.Module, *inputs: Tensor) -> list[Tensor]:
    """Cast the inputs to the model's 16-bit dtype, since adapters and norms may hand its attention FP32."""
    halves = [x.dtype for x in (*inputs, *module.parameters()) if x.dtype in (torch.float16, torch.bfloat16)]
    return [x.to(halves[0]) if halves else x for x in inputs]


def _selected(indices: Tensor, kv_len: int) -> Tensor:
    """Return booleans [batch, 1, query, key] of the keys that each query selected, ignoring out-of-range indices."""
    places = torch.where((indices < 0) | (indices >= kv_len), kv_len, indices).long()
    none = torch.zeros(*indices.shape[:-1], kv_len + 1, dtype=torch.bool, device=indices.device)
    return none.scatter(-1, places, True)[:, None, :, :kv_len]


def _unsupported(mask: Tensor | None, given: dict[str, Any]) -> str | None:
    if given.get("sinks") is not None:
        return "a sink for each token"
    if given.get("head_mask") is not None:
        return "a head_mask"
    has_blocks = given.get("block_indices") is not None
    if (has_blocks or given.get("indices") is not None) and (mask is None or mask.dtype == torch.int32):
        return "indices of keys in place of a mask"
    if has_blocks and not _MASKS_CHOICES:
        return "block_indices, in this version of transformers"
    is_unwritten = type(given.get("cache")).__name__ == "PagedAttentionCache"
    if is_unwritten or (given.get("block_table") is not None and given.get("k_cache") is None):
        return "a paged cache that the model has not updated"
    return None


def _obstacle(q: Tensor, features: dict[str, Any]) -> str | None:
    """Name what keeps a call out of low precision."""
    return mask_obstacle(features.get("bias"), features["dropout"]) or ("one query" if q.size(1) == 1 else None)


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
    """Run one layer's attention, from [batch, head, token, channel] inputs to [batch, token, head, channel]."""
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    token = None
    if query.size(2) == 1:
        keywords = {**given, "dropout": dropout, "scaling": scaling, "is_causal": causal}
        token = TokenCall(query, key, value, attention_mask, keywords)
        if (out := token.repeat()) is not None:
            return out, None

    if feature := _unsupported(attention_mask, given):
        raise NotImplementedError(f"flashkiln: the transformers backend does not take {feature}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.float32 in (q.dtype, k.dtype, v.dtype):
        q, k, v = _in_16_bits(module, q, k, v)
    kv_len = k.size(1)
    features = _mask_features(attention_mask, kv_len, causal, given.get("sliding_window"))
    features |= {"scale": scaling, "dropout": dropout, "soft_cap": given.get("softcap"), "sinks": given.get("s_aux")}
    if given.get("block_table") is not None:
        return decode_from_pages(q, k, v, features, given), None

    models_mask = features.get("mask")
    features |= document_features(q, kv_len, attention_mask, features, given)
    if given.get("indices") is not None and not _MASKS_CHOICES:
        chosen = _selected(given["indices"], kv_len)
        features["mask"] = chosen if features.get("mask") is None else chosen & features["mask"]
    if attention_mask is not None and models_mask is not None and features["mask"] is models_mask:
        features |= _packed_once(module, attention_mask, models_mask, kv_len)
    if (bias := given.get("position_bias")) is not None:
        features["bias"] = bias + features["bias"] if "bias" in features else bias
    if given.get("deterministic"):
        features["deterministic"] = True
    if (precision := chosen_precision(q, k, v, kv_len, _obstacle(q, features))) is not None:
        features["precision"] = precision
    if "q_starts" in features:
        out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **features)
        return out.unflatten(0, q.shape[:2]), None
    out = attention(q, k, v, **features)
    if token is not None:
        token.remember(q, k, v, features)
    return out, None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
admit_to_continuous_batching(NAME)
