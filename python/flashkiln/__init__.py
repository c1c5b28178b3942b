"""Attention kernels for NVIDIA GPUs, generated and compiled on first use."""

from ._attention import attention
from ._flash_attn import flash_attn_func
from ._forward import load_bundle
from ._library import VERSION
from ._sdpa import scaled_dot_product_attention

__version__ = VERSION
__all__ = ["attention", "flash_attn_func", "load_bundle", "scaled_dot_product_attention"]
