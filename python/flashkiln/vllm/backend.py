"""vLLM's attention backend FLASHKILN, for decoders with ordinary or grouped-query attention."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from . import NAME
from ._layer import FP8_DTYPES, PagedLayer, Step, find_images


def cache_dtype_conflict(dtype: torch.dtype, cache_dtype: str | None) -> str | None:
    if cache_dtype in ("float16", "bfloat16") and getattr(torch, cache_dtype) != dtype:
        return f"a {cache_dtype} cache needs a model of that dtype"
    return None


def _has_head_size(size: int, largest: int) -> bool:
    return 0 < size <= largest and size % (8 if size <= 256 else 16) == 0


class Backend(AttentionBackend):
    """Declares what the backend serves. vLLM refuses any other configuration, and names the reason."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # any size works, but vLLM may pick the smallest, and prefill is faster with these

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return _has_head_size(head_size, 512)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return _has_head_size(head_size_v, 512)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_mm_prefix = supports_sink
    supports_per_head_quant_scales = supports_batch_invariance = supports_sink

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        if kv_cache_dtype in FP8_DTYPES and head_size % 16:
            return "an FP8 cache needs a head size that is a multiple of 16"
        if use_mm_prefix and envs.VLLM_BATCH_INVARIANT:
            return "steps with images run another kernel, so they are not batch-invariant"
        return cache_dtype_conflict(dtype, kv_cache_dtype)


class Builder(AttentionMetadataBuilder):
    """Passes vLLM's own buffers on. The kernels divide the work on the device, so there is no schedule to build."""

    supports_update_block_table = supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # A graph is captured without images. That is right only for a sequence's last token, which has no later key.
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_images else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common, images = common_attn_metadata, None
        if common.mm_req_doc_ranges and any(common.mm_req_doc_ranges.values()):
            # The bound on a length is exact during the prompt, which is where images are.
            q_starts, lengths = common.query_start_loc_cpu.tolist(), common.seq_lens_cpu_upper_bound.tolist()
            images = find_images(common.mm_req_doc_ranges, q_starts, lengths, self.device)
        sequences = common.query_start_loc.size(0) - 1
        return Step(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens[:sequences],
            common.block_table_tensor[:sequences],
            common.slot_mapping,
            common.causal,
            images,
        )

    def update_block_table(self, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        return replace(metadata, block_table=blk_table[: metadata.seq_lens.size(0)], slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Do nothing, since a step holds only the buffers that the drafter updates."""


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.paged = PagedLayer(
            head_size,
            self.scale,
            cache_dtype=kv_cache_dtype,
            window=sliding_window,
            soft_cap=logits_soft_cap,
            slopes=alibi_slopes,
            sinks=sinks,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():  # there is no cache yet while vLLM measures its memory
            self.paged.append(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("flashkiln: the vLLM backend does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        self.paged.attend(layer, query, kv_cache, attn_metadata, output)
        return output
