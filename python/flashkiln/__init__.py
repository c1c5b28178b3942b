"""Attention kernels for NVIDIA GPUs, generated and compiled on first use."""

from ._attention import attention
from ._flash_attn import flash_attn_func
from ._kernels import Problem, allow_jit, load_bundle, load_tuning, precompile
from ._library import VERSION
from ._sdpa import scaled_dot_product_attention

__version__ = VERSION
__all__ = [
    "Problem",
    "allow_jit",
    "attention",
    "flash_attn_func",
    "load_bundle",
    "load_tuning",
    "precompile",
    "scaled_dot_product_attention",
]
