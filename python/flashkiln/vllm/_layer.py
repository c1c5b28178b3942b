"""The calls that the backends make on vLLM's tensors. This module does not import vLLM, so it also runs without it.

Nothing here reads a length on the host. A captured CUDA graph therefore follows whatever vLLM writes into its buffers
before a replay. A graph's batch is padded with sequences that have no query, and with tokens whose slot is -1.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import attention
from .._cache import append_to_cache

# vLLM's names for the FP8 caches, which it allocates as bytes.
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Images(NamedTuple):
    """For each of a step's tokens, how many tokens of its own image lie before it and after it. Text has none."""

    before: Tensor
    after: Tensor
    longest: int  # the most that any token has before it


@dataclass
class Step:
    """What a step's layers share. The fields have vLLM's usual names, since its wrappers and drafters read them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor = True  # or an integer for each sequence
    images: Images | None = None


def find_images(
    ranges: dict[int, list[tuple[int, int]]], q_starts: list[int], lengths: list[int], device: torch.device
) -> Images | None:
    """Place each sequence's (first, last) positions of images among the step's tokens. Return None if none is there."""
    reach = None
    for sequence, images in ranges.items():
        start, end = q_starts[sequence : sequence + 2]
        shift = end - lengths[sequence]  # from a position in the sequence to a token of the step
        for first, last in images:
            low, high = max(first + shift, start), min(last + shift + 1, end)
            if low < high:
                reach = torch.zeros(2, q_starts[-1], dtype=torch.int32, device="cpu") if reach is None else reach
                positions = torch.arange(low - shift, high - shift, device="cpu")
                reach[0, low:high], reach[1, low:high] = positions - first, last - positions
    if reach is None:
        return None
    before, after = reach.to(device, non_blocking=True)
    return Images(before, after, int(reach[0].max()))


def _image_mask(step: Step, images: Images, left: int | None, clamps: bool) -> dict[str, Any]:
    """Return the keywords under which a query sees its causal band, and also its own image."""

    def token(b: Any, q: Any) -> Any:
        return q + (step.query_start_loc[b + 1] - step.seq_lens[b])

    def up_to_images_end(b: Any, _h: Any, q: Any, k: Any) -> Any:
        return k <= q + images.after[token(b, q)]

    def window_or_image(b: Any, h: Any, q: Any, k: Any) -> Any:
        return up_to_images_end(b, h, q, k) & (k >= q - images.before[token(b, q)].clamp(min=left))

    if left is None:
        return {"mask_mod": up_to_images_end}
    # A mask function may read the keys that it hides, so a window keeps the kernel from the pages behind it.
    if clamps or images.longest <= left:
        return {"mask_mod": up_to_images_end, "window": (left, None)}
    return {"mask_mod": window_or_image, "window": (images.longest, None)}


class PagedLayer:
    """A layer's attention on a cache of [page, KV head, token, K's channels and then V's].

    `owner` is vLLM's Attention module, which has the cache's scales and says how the layer treats images.
    """

    def __init__(
        self,
        head_dim: int,
        scale: float,
        *,
        cache_dtype: str = "auto",
        window: int | None = None,
        soft_cap: float | None = None,
        slopes: list[float] | None = None,
        sinks: Tensor | None = None,
        batch_invariant: bool = False,
    ) -> None:
        self.head_dim, self.fp8, self.sinks = head_dim, FP8_DTYPES.get(cache_dtype), sinks
        self.left = None if window is None else window - 1  # vLLM's window counts the query
        self.features: dict[str, Any] = {"scale": scale, "soft_cap": soft_cap, "batch_invariant": batch_invariant}
        if slopes is not None:  # vLLM builds its layers with the GPU as the default device
            self.features["alibi_slopes"] = torch.tensor(slopes, dtype=torch.float32)

    def _open(self, owner: Any, cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Return K and V as [page, token, KV head, channel], and the keywords for their descales."""
        rows = (cache if self.fp8 is None else cache.view(self.fp8)).transpose(1, 2)
        k, v = rows.split_with_sizes((self.head_dim, rows.size(3) - self.head_dim), 3)
        return k, v, {} if self.fp8 is None else {"k_descale": owner._k_scale, "v_descale": owner._v_scale}

    def _mask(self, owner: Any, step: Step) -> dict[str, Any]:
        left, causal = self.left, step.causal
        if causal is True and step.images is not None and owner.use_mm_prefix:
            return _image_mask(step, step.images, left, owner.mm_prefix_clamp_sliding_window)
        window = None if left is None else (left, left)
        if isinstance(causal, Tensor):
            return {"window": window, "mask_mod": lambda b, _h, q, k: (k <= q) | (causal[b] == 0)}
        return {"window": window, "causal": causal}

    def append(self, owner: Any, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor) -> None:
        k_cache, v_cache, descales = self._open(owner, cache)
        count = slots.size(0)
        append_to_cache(k_cache, v_cache, _first(count, k), _first(count, v), slots=slots.int(), **descales)

    def attend(self, owner: Any, q: Tensor, cache: Tensor, step: Step, out: Tensor) -> None:
        k_cache, v_cache, descales = self._open(owner, cache)
        attention(
            _first(step.num_actual_tokens, q),
            k_cache,
            v_cache,
            out=_first(step.num_actual_tokens, out),
            q_starts=step.query_start_loc,
            kv_lengths=step.seq_lens,
            page_table=step.block_table,
            sinks=None if self.sinks is None else self.sinks.float(),  # a weight, which may be loaded again
            **self._mask(owner, step),
            **self.features,
            **descales,
        )


def _first(count: int, tokens: Tensor) -> Tensor:
    """Drop the padding of a piecewise graph. Slicing costs host time, so it is skipped where there is none."""
    return tokens if tokens.size(0) == count else tokens[:count]


# ---- MLA, whose cache is [page, token, the latent channels and then the rotary ones]


def _latent_parts(cache: Tensor, rank: int, cache_dtype: str) -> tuple[Tensor, ...]:
    rows = cache.view(FP8_DTYPES.get(cache_dtype, cache.dtype)).unsqueeze(2)
    return rows.split_with_sizes((rank, rows.size(3) - rank), 3)


def append_latent(
    latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, cache_dtype: str, descale: Tensor
) -> None:
    """Write the new tokens' `latent`, [token, channel], and their `rotary`, [token, 1, channel]."""
    count, factor = slots.size(0), descale if cache_dtype in FP8_DTYPES else None
    parts = _latent_parts(cache, latent.size(1), cache_dtype)
    new = _first(count, latent).unsqueeze(1), _first(count, rotary)
    append_to_cache(parts[0], parts[1], *new, slots=slots.int(), k_descale=factor, v_descale=factor)


def attend_latent(
    q_latent: Tensor, q_rotary: Tensor, cache: Tensor, step: Step, scale: float, cache_dtype: str, descale: Tensor
) -> Tensor:
    """Return [token, head, latent channel], for queries that have absorbed the keys' projection."""
    latent, rotary = _latent_parts(cache, q_latent.size(2), cache_dtype)
    factor = descale if cache_dtype in FP8_DTYPES else None
    return attention(
        q_rotary,
        rotary,
        latent,
        q_v=q_latent,
        causal=True,
        scale=scale,
        q_starts=step.query_start_loc,
        kv_lengths=step.seq_lens,
        page_table=step.block_table,
        k_descale=factor,
        v_descale=factor,
    )
