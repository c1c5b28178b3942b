"""Attention kernels for NVIDIA GPUs, generated and compiled on first use."""

from ._attention import attention, attention_backward
from ._flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._kernels import Problem, allow_jit, load_bundle, load_tuning, precompile
from ._library import DEVICE_TYPE, VERSION
from ._sdpa import scaled_dot_product_attention

__version__ = VERSION
__all__ = [
    "DEVICE_TYPE",
    "Problem",
    "allow_jit",
    "attention",
    "attention_backward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "load_bundle",
    "load_tuning",
    "precompile",
    "scaled_dot_product_attention",
]
