"""Attention kernels for NVIDIA GPUs, generated and compiled on first use."""

import torch

from . import _flops as _flops
from ._attention import attention, attention_backward
from ._cache import Rotary, append_to_cache, cache_errors
from ._flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._flash_attn_cache import flash_attn_with_kvcache
from ._flex import flex_attention
from ._kernels import Problem, allow_jit, load_bundle, load_tuning, precompile
from ._layouts import BlockLayout
from ._library import DEVICE_TYPE, VERSION
from ._masks import PreparedMask, pack_bits, prepare_mask
from ._merge import merge_states
from ._rows import RowLayout
from ._sdpa import scaled_dot_product_attention
from ._takeover import route_sdpa
from ._tune import Tuned, tune
from .hub import forward

__version__ = VERSION
__all__ = [
    "DEVICE_TYPE",
    "BlockLayout",
    "PreparedMask",
    "Problem",
    "Rotary",
    "RowLayout",
    "Tuned",
    "allow_jit",
    "append_to_cache",
    "attention",
    "attention_backward",
    "cache_errors",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "forward",
    "load_bundle",
    "load_tuning",
    "merge_states",
    "pack_bits",
    "precompile",
    "prepare_mask",
    "route_sdpa",
    "scaled_dot_product_attention",
    "tune",
]

# Before 2.11, torch.compile cannot trace the code that reads the arguments, so each call enters the graph whole.
if torch.__version__ < "2.11":
    for _name in __all__:
        if _name.startswith(("attention", "scaled", "flash_attn", "forward", "merge", "append")):
            torch.compiler.allow_in_graph(globals()[_name])
