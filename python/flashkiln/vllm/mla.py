"""vLLM's backends for multi-head latent attention: FLASHKILN_MLA for decode, and FLASHKILN for MLA's prefill.

vLLM splits each step. Decodes attend to the latent cache itself. For prefills it projects the cache to ordinary keys
and values, a chunk at a time, and merges the results by their LSEs.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from .._attention import attention
from . import MLA_NAME, NAME
from ._layer import append_latent, attend_latent
from .backend import cache_dtype_conflict


class LatentBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return MLA_NAME

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 576]  # 256 or 512 latent channels, and 64 rotary ones

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        return cache_dtype_conflict(dtype, kv_cache_dtype)


@dataclass
class Decodes(MLACommonDecodeMetadata):
    """Adds the queries' starts, since with speculative tokens a decode may have several."""

    query_start_loc: Tensor


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM plans MLA's prefills on the host
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, **_: Any
    ) -> Decodes:
        fields: Any = block_table_tensor, seq_lens_device, None, query_start_loc_device
        return Decodes(*fields)


class LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # queries keep their 16 bits beside an FP8 cache

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # there is no cache yet while vLLM measures its memory
            append_latent(kv_c_normed, k_pe, kv_cache, slot_mapping.flatten(), kv_cache_dtype, k_scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        latent, rotary = q.tensor_split((self.kv_lora_rank,), 2) if isinstance(q, Tensor) else q
        cache = kv_c_and_k_pe_cache, attn_metadata.decode
        return attend_latent(latent, rotary, *cache, self.scale, self.kv_cache_dtype, layer._k_scale), None


class PrefillBackend(MLAPrefillBackend):
    """Attends on projected keys and values. It works with any of vLLM's backends for MLA's decode."""

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("flashkiln: the vLLM backend does not quantise its output")
        results: dict[str, Any] = {"return_lse": return_softmax_lse, "out": out}
        starts = self._prefill_metadata.query_start_loc
        return attention(q, k, v, causal=True, scale=self.scale, q_starts=starts, **results)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        q_starts, kv_starts = chunk.query_start_loc, chunk.cu_seq_lens
        return attention(q, k, v, scale=self.scale, q_starts=q_starts, kv_starts=kv_starts, return_lse=True, out=out)
