"""Attention backends for vLLM, which finds `register` through its `vllm.general_plugins` entry point.

`backend` and `mla` hold vLLM's classes, and `_layer` holds the calls that they make, without importing vLLM.
"""

from typing import Any

NAME, MLA_NAME = "FLASHKILN", "FLASHKILN_MLA"


def _registered(is_prefill: bool, name: str, path: str) -> Any:
    """Return a backend's member of vLLM's enumeration, after adding it if this process has not yet."""
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    registry = MLAPrefillBackendEnum if is_prefill else AttentionBackendEnum
    if name not in registry.__members__:
        # A process that vLLM spawns unpickles its configuration before it loads plug-ins, so unpickling registers too.
        registry.register(name, path).__reduce_ex__ = lambda _: (_registered, (is_prefill, name, path))
    return registry[name]


def register() -> None:
    """Make the backends' names known to vLLM. None is used unless the user chooses it."""
    _registered(False, NAME, f"{__name__}.backend.Backend")
    _registered(False, MLA_NAME, f"{__name__}.mla.LatentBackend")
    _registered(True, NAME, f"{__name__}.mla.PrefillBackend")
