"""How flashkiln and each peer is called for a case of workloads.py."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable

import torch
from cases import DTYPES
from contenders import OURS, Attention, dense_contenders, installed_fa3, sdpa
from engine_step import EngineStep
from torch import Tensor
from torch.nn.attention import SDPBackend
from workload_cases import Workload

import flashkiln

Call = Callable[[], Tensor]
Engine = Callable[[EngineStep], Call]  # what it does before it returns the call is not timed


def _our_window(case: Workload) -> tuple[int, int] | None:
    return (width - 1, 0) if (width := case.number("window")) else None


def kinds_of(case: Workload) -> list[flashkiln.Problem]:
    """Return the kinds of call that flashkiln's contender makes for this case."""
    return [
        flashkiln.Problem(
            dtype=torch.bfloat16,
            k_dtype=DTYPES["e4m3" if case.has("e4m3") else "bf16"],
            head_dim=case.dim,
            v_head_dim=case.v_dim,
            causal=case.causal and not case.is_sparse,
            window=_our_window(case),
            sinks=case.has("sinks"),
            packed=case.cached and not case.is_sparse,
            cached=case.cached,
            latent=case.suite == "latent",
            indices=case.is_sparse,
            scaled_rows=case.has("rows"),
            backward=backward,
        )
        for backward in ((False, True) if case.suite == "train" else (False,))
    ]


def flashkiln_call(step: EngineStep) -> Call:
    if step.case.is_sparse:
        layout = flashkiln.RowLayout() if step.case.has("rows") else None
        return lambda: flashkiln.attention(step.q, step.k, step.v, indices=step.table, row_layout=layout)
    window = _our_window(step.case)
    return lambda: flashkiln.attention(
        step.q,
        step.k,
        step.v,
        causal=True,
        window=window,
        sinks=step.sinks,
        q_starts=step.starts,
        kv_lengths=step.lengths,
        page_table=step.table,
    )


def fa3_call(step: EngineStep) -> Call:
    """vLLM's FlashAttention 3. Its schedule is made beforehand, as an engine does once for all layers."""
    fa3, case = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface"), step.case
    q, k, q_v = step.q.to(step.k.dtype), step.k, None
    if case.suite == "latent":
        q, k, q_v = q[..., case.v_dim :], k[..., case.v_dim :], q[..., : case.v_dim]
    shared = {
        "max_seqlen_q": max(step.queries),
        "max_seqlen_k": max(step.keys),
        "cu_seqlens_q": step.starts,
        "causal": True,
        "window_size": (step.window - 1, 0) if step.window else (-1, -1),
    }
    heads = {"num_heads_q": case.heads, "num_heads_kv": case.kv_heads, "headdim": q.size(-1), "headdim_v": case.v_dim}
    schedule = fa3.get_scheduler_metadata(
        len(step.keys), cache_seqlens=step.lengths, qkv_dtype=q.dtype, page_size=step.page, **heads, **shared
    )
    shared |= {"seqused_k": step.lengths, "block_table": step.table, "scheduler_metadata": schedule, "fa_version": 3}
    sinks = None if step.sinks is None else step.sinks.bfloat16()
    scale = case.dim**-0.5
    return lambda: fa3.flash_attn_varlen_func(q, k, step.v, q_v=q_v, softmax_scale=scale, s_aux=sinks, **shared)


def flashmla_call(step: EngineStep) -> Call:
    """vLLM's FlashMLA, which makes its schedule in the first call."""
    mla, case = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface"), step.case
    if case.has("chosen"):
        return lambda: mla.flash_mla_sparse_fwd(step.q, step.k[:, 0], step.table[:, None], case.dim**-0.5)[0]
    q = step.q.unflatten(0, (len(step.keys), -1))
    arguments = q, step.k, step.table, step.lengths, case.v_dim, mla.get_mla_metadata()[0]
    return lambda: mla.flash_mla_with_kvcache(*arguments, causal=True)[0].flatten(0, 1)


def cached_contenders(case: Workload) -> dict[str, Engine]:
    peers: dict[str, Engine] = {}
    if importlib.util.find_spec("vllm") and not case.has("rows"):
        peers = {"fa3": fa3_call} | ({"flashmla": flashmla_call} if case.suite == "latent" else {})
    return peers | {OURS: flashkiln_call}


def uncached_contenders(case: Workload) -> dict[str, Attention]:
    """The scoreboard's contenders, and PyTorch's efficient backend, which has no GQA but any head size."""
    found = dense_contenders(case.as_scoreboard_case(), flashkiln, installed_fa3())
    efficient, group = sdpa(SDPBackend.EFFICIENT_ATTENTION, is_causal=case.causal), case.heads // case.kv_heads

    def on_repeated_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return efficient(q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))

    if case.dim > 256:  # which no other peer has
        return {"efficient": on_repeated_heads if group > 1 else efficient, OURS: found[OURS]}
    return found | ({"efficient": efficient} if group == 1 else {})
