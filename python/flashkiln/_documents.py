"""Keeps packed documents apart in the transformers backend.

A model tells its attention layers of documents by `cu_seq_lens_q`, by `seq_idx`, or only by positions that restart.
This module turns those into the starts of a packed batch, or into a mask where a packed call cannot serve the layer.
transformers.py describes the masks that it reads.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ._dispatch import is_watched
from ._masks import pack_bits

_separations: Any = WeakIdKeyDictionary()  # the first layer's `_separate` result, for the later layers


def begin_forward() -> None:
    """Forget the cached document boundaries, since an inference-mode tensor has no version to show that it changed."""
    if not torch.compiler.is_compiling():
        _separations.clear()


def may_read(x: Tensor) -> bool:
    """Whether the host may synchronise and read x's values, which it may not while tracing or capturing a graph."""
    return not is_watched(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def is_band(mask: Tensor, kv_len: int) -> bool:
    return mask.dtype == torch.int32 and mask.size(3) in (0, (kv_len + 31) // 32)


class _Layer(NamedTuple):
    """Everything besides its tensors that decides how a layer keeps documents apart."""

    batch: int
    q_len: int
    kv_len: int
    filled: int  # the number of keys in use; a static cache's kv_len is larger
    window: tuple[int | None, int | None] | None
    needs_square: bool  # a [query, key] mask is needed: a varlen call takes no bias and no mask that varies by query


def _real_keys(features: dict[str, Any], layer: _Layer) -> Tensor | None:
    """Return booleans [batch, filled key] that are false for padding, or None if the mask does not show padding."""
    if (words := features.get("valid_keys")) is not None:
        bits = words[..., None] >> torch.arange(32, dtype=words.dtype, device=words.device) & 1
        return bits.flatten(1)[:, : layer.filled].bool().expand(layer.batch, -1)
    mask = features.get("mask", features.get("bias"))
    if mask is None or (mask.size(2) > 1 and layer.filled != layer.q_len):
        return None
    own = mask[:, 0, 0] if mask.size(2) == 1 else mask[:, 0].diagonal(dim1=1, dim2=2)  # a real token sees itself
    real = own > torch.finfo(own.dtype).min / 2 if own.is_floating_point() else own
    return real.expand(layer.batch, layer.filled)


def _slots(starts: Tensor, real: Tensor | None) -> Tensor:
    """Return the starts as indices into the flattened batch. The given ones may count padding, or only real tokens."""
    if real is None:
        return starts
    counts = real.flatten().cumsum(0)
    return torch.where(starts[-1] == counts[-1], torch.searchsorted(counts, starts.long() + 1), starts)


def _restarts(labels: Tensor, real: Tensor | None, are_positions: bool) -> Tensor:
    """Return booleans [batch, token], true for the first real token of each document except a row's first.

    A document begins where a seq_idx changes, or where the positions fall or repeat their lowest value. Gaps and other
    repeats in the positions do not begin one.
    """
    follows: Tensor | bool
    if real is None:
        earlier, follows, lowest = labels[:, :-1], True, labels.amin(1, keepdim=True)
    else:
        places = torch.arange(labels.size(1), device=labels.device)
        last_real = torch.where(real, places, -1).cummax(1).values[:, :-1]
        earlier, follows = labels.gather(1, last_real.clamp(min=0)), real[:, 1:] & (last_real >= 0)
        lowest = torch.where(real, labels, labels.amax()).amin(1, keepdim=True)
    later = labels[:, 1:]
    return pad(((later < earlier) | (later == lowest) if are_positions else later != earlier) & follows, (1, 0))


def _implied_starts(restarts: Tensor, layer: _Layer, documents: int | None) -> Tensor:
    """Return the documents' starts.

    Where the host cannot read the number of documents, it takes an upper bound, and the spare documents are empty.
    """
    begins = pad(restarts[:, 1:], (1, 0), value=True)
    counts = begins.flatten().cumsum(0)
    if documents is not None:
        if layer.filled != layer.q_len:
            raise NotImplementedError("flashkiln: the transformers backend does not take documents after cached keys")
    elif layer.needs_square:
        documents = counts.size(0)
    else:
        documents = layer.batch + 64 + counts.size(0) // 64  # a spare document costs one empty tile per head
        advice = "flashkiln: too many documents for a traced call to find by itself; pass cu_seq_lens_q"
        torch._assert_async(counts[-1] <= documents, advice)
    return torch.searchsorted(counts, torch.arange(1, documents + 2, device=counts.device), out_int32=True)


def _same_document(q_starts: Tensor, kv_starts: Tensor, layer: _Layer) -> Tensor:
    """Return booleans [batch, 1, query, key], true where the key is in the query's document and in its window."""

    def documents(starts: Tensor, length: int) -> Tensor:
        places = torch.arange(layer.batch * length, device=starts.device)
        return torch.searchsorted(starts.long(), places, right=True).view(layer.batch, 1, length)

    of_keys = pad(documents(kv_starts, layer.filled), (0, layer.kv_len - layer.filled), value=-1)
    same = documents(q_starts, layer.q_len)[..., None] == of_keys[:, :, None]
    left, right = layer.window or (None, None)
    same = same if left is None else same.triu(layer.filled - layer.q_len - left)
    return same if right is None else same.tril(layer.filled - layer.q_len + right)


def _separate(features: dict[str, Any], layer: _Layer, name: str, q_side: Tensor, kv_side: Tensor) -> dict[str, Any]:
    """Return the keywords of `attention` that keep the documents apart, given the model's keyword `name`."""
    real = _real_keys(features, layer)
    real_queries = None if real is None else real[:, -layer.q_len :]
    if name == "cu_seq_lens_q":
        is_self = features.get("causal") or layer.filled == layer.q_len
        q_starts, kv_starts = _slots(q_side, real_queries if is_self else None), _slots(kv_side, real)
    else:
        restarts = _restarts(q_side.expand(layer.batch, -1), real_queries, name == "position_ids")
        documents = None
        if may_read(restarts):  # the same wait also tells whether a padding mask is all ones, and so needs no holes
            all_real = real is not None and "valid_keys" in features and real.all()
            documents, is_full = divmod(int(2 * (layer.batch + restarts.sum()) + all_real), 2)
            if documents == layer.batch:
                return {"valid_keys": None} if is_full else {}
        q_starts = kv_starts = _implied_starts(restarts, layer, documents)
    if layer.needs_square:
        same = _same_document(q_starts, kv_starts, layer)
        return {"mask": same & features["mask"] if "mask" in features else same, "window": None}
    holes = {} if real is None else {"valid_keys": pack_bits(real.flatten()[None]), "mask": None}
    return {"q_starts": q_starts, "kv_starts": kv_starts, **holes}


def _packing_keyword(mask: Tensor | None, layer: _Layer, causal: bool, given: dict[str, Any]) -> str | None:
    """Return the name of the model's keyword that may describe documents, or None."""
    if given.get("cu_seq_lens_q") is not None:
        return "cu_seq_lens_q"
    if mask is not None and mask.dtype != torch.int8 and not is_band(mask, layer.kv_len):
        is_padding = mask.dtype == torch.bool and mask.size(2) == 1
        if not is_padding:  # the mask is the caller's or the model's, and has the last word
            return None
    for name in ("seq_idx", "position_ids"):
        labels = given.get(name)
        if isinstance(labels, Tensor) and labels.shape in ((1, layer.q_len), (layer.batch, layer.q_len)):
            # After cached keys, documents are unsupported, and are detected only in order to raise an error.
            return name if layer.filled == layer.q_len or (causal and may_read(labels)) else None
    return None


def document_features(
    q: Tensor, kv_len: int, mask: Tensor | None, features: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Return the keywords to add to `features` so that packed documents do not attend to each other.

    The layers of one forward share the result, so that the work and the host's wait for the device happen once.
    """
    if q.size(1) < 2 and given.get("cu_seq_lens_q") is None:
        return {}
    filled = q.size(1) if mask is not None and mask.dtype == torch.int8 else kv_len
    needs_square = "bias" in features or given.get("position_bias") is not None
    needs_square = needs_square or ("mask" in features and features["mask"].shape[1:3] != (1, 1))
    layer = _Layer(q.size(0), q.size(1), kv_len, filled, features.get("window"), needs_square)
    name = _packing_keyword(mask, layer, bool(features.get("causal")), given)
    if name is None or not q.numel():
        return {}
    q_side = kv_side = given[name]
    are_starts = name == "cu_seq_lens_q"
    if are_starts and given.get("cu_seq_lens_k") is not None:
        kv_side = given["cu_seq_lens_k"]
    if are_starts and kv_side is q_side and mask is not None and filled != layer.q_len:
        raise NotImplementedError("flashkiln: after cached keys, cu_seq_lens_k must count them; it is cu_seq_lens_q")
    if not may_read(q_side) or (are_starts and (mask is None or q_side.is_inference())):
        return _separate(features, layer, name, q_side.to(q.device), kv_side.to(q.device))

    owner, sides = q_side if mask is None else mask, (q_side, kv_side)
    state = layer, q.device, [None if x.is_inference() else x._version for x in (owner, *sides)]
    old_state, old_sides, found = _separations.get(owner, (None, (), {}))
    if state != old_state or any(old() is not new for old, new in zip(old_sides, sides, strict=True)):
        found = _separate(features, layer, name, q_side.to(q.device), kv_side.to(q.device))
        _separations[owner] = state, [weakref.ref(x) for x in sides], found
    return found
