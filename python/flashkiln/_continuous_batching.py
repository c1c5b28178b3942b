"""Serves transformers' continuous batching (`generate_batch`) with the transformers backend.

transformers decides by a backend's name whether it may serve continuous batching, and has no registry for that. A name
with "flash" in it would pass, but would also make every model drop its masks. So the functions that decide are wrapped,
and act as before for every other backend.
"""

import functools
from typing import Any

from torch import Tensor
from transformers.generation import continuous_batching

from ._attention import attention
from ._cache import append_to_cache


def admit_to_continuous_batching(name: str) -> None:
    """Let the backend serve, with the page table and the CUDA graphs that FlashAttention gets."""
    manager, setup = continuous_batching.ContinuousBatchingManager, getattr(continuous_batching, "initialization", None)
    if setup is None or not hasattr(setup, "lazy_import_flash_attention"):
        return  # in these older versions, each backend had a second one that managed the paged cache
    switch = manager.switch_to_cb_friendly_attn
    asks_for_flash, import_flash = setup.is_flash_attention_requested, setup.lazy_import_flash_attention

    @functools.wraps(switch)
    def keep_backend(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        # Continuous batching gives no masks, so transformers may still refuse a model that depends on them.
        if model.config._attn_implementation != name or not model._supports_flash_attn:
            switch(self, model, *arguments, **keywords)

    def acts_as_flash(config: Any, **keywords: Any) -> bool:
        return config._attn_implementation == name or asks_for_flash(config, **keywords)

    def functions_of(backend: str) -> Any:  # the set-up asks only whether the third, for a paged cache, exists
        return ((None, None, decode_from_pages), None) if backend == name else import_flash(backend)

    manager.switch_to_cb_friendly_attn = keep_backend
    setup.is_flash_attention_requested, setup.lazy_import_flash_attention = acts_as_flash, functions_of


def decode_from_pages(q: Tensor, k: Tensor, v: Tensor, features: dict[str, Any], given: dict[str, Any]) -> Tensor:
    """Append each sequence's one new token, and attend. The tensors are [1, sequence, head, channel].

    The sequences that pad a CUDA graph's batch have a length of 0, and append nothing.
    """
    count = q.size(1)
    cache = {
        "q_starts": given["cu_seq_lens_q"][: count + 1],
        "kv_lengths": given["cu_seq_lens_k"][: count + 1].diff(),
        "page_table": given["block_table"][:count],
    }
    append_to_cache(given["k_cache"], given["v_cache"], k[0], v[0], **cache)
    out: Tensor = attention(q[0], given["k_cache"], given["v_cache"], **cache, **features)
    return out.unsqueeze(0)
