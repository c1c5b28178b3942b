"""Appends tokens to a KV cache, and reads the out-of-range errors that kernels report about a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _library as c
from ._call import address, cache_fields, scales_fields
from ._dispatch import define_operator, is_watched, mark_written
from ._features import as_batch, integers, read_cache, read_starts
from ._helpers import adjacent, check_devices, check_tensors, helper_plan, rows_of, run_helper
from ._kernels import ordinal_of
from ._narrow import read_descale
from ._options import DTYPES, Cache, Extras, Scales, stored_dtype
from ._repeat import RepeatedAppend, recall, remember, signature_of
from ._routing import report_once
from ._rows import RowLayout, check_rows, code_strides, row_fields
from ._state import take_errors

_ERRORS = ("length", "page", "position")  # the bits of fk_range_error
_OnRun = Callable[[c.Plan, dict[str, object]], None]  # takes the plan and the fields of fk_args that ran


class Rotary(NamedTuple):
    """A rotary embedding (RoPE). Its tables are [position, channel pair]; any later channels are not rotated."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False  # if true, pair i is channels (2i, 2i + 1); if false, (i, i + pairs)


def warn_if_detached(function: str, *arguments: object) -> bool:
    """Warn once, and return True, if an argument wants a gradient from a function that has none.

    This is not an error, because flash_attn lets inference code pass tensors that require gradients.
    """
    if not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)):
        return False
    report_once(f"{function} has no gradient, so its result is detached; call it under torch.no_grad()")
    return True


def _check_tokens(caches: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor] | None, q: Tensor | None) -> None:
    k_cache, v_cache = caches
    if k_cache.shape[:3] != v_cache.shape[:3] or v_cache.dim() != 4 or any(x.stride(3) != 1 for x in caches):
        shapes = f"{tuple(k_cache.shape)} and {tuple(v_cache.shape)}"
        raise ValueError(f"flashkiln: the caches are {shapes}; they must differ only in channels, which are adjacent")
    lead = new[0] if new else q if q is not None else k_cache
    tokens = lead.shape[:2]
    wanted = [(x, name, (*tokens, *cache.shape[2:])) for x, name, cache in zip(new or (), "kv", caches, strict=False)]
    wanted += [] if q is None else [(q, "q", (*tokens, *q.shape[2:3], k_cache.size(3)))]
    dtype = next((cache.dtype for cache in caches if cache.itemsize > 1), lead.dtype)  # an FP8 cache takes any dtype
    for x, name, shape in wanted + [(cache, "a cache", tuple(cache.shape)) for cache in caches if cache.itemsize > 1]:
        if (x.shape, x.dtype) != (shape, dtype):
            given = f"{tuple(x.shape)}, {x.dtype}"
            raise ValueError(f"flashkiln: {name} is {given}; for this cache it must be {shape}, {dtype}")


def _check_whole_keys(caches: tuple[Tensor, Tensor], k: Tensor, layout: RowLayout) -> None:
    check_rows(caches[0], layout)
    if caches[0].data_ptr() != caches[1].data_ptr():
        raise ValueError("flashkiln: with a row_layout, k_cache and v_cache must both be the cache")
    if k.shape[2:] != (caches[0].size(2), layout.head_dim) or k.itemsize != 2:
        wanted = f"{caches[0].size(2)} heads of {layout.head_dim} channels, in 16 bits"
        raise ValueError(f"flashkiln: k is {tuple(k.shape)}, {k.dtype}; for these rows it must have {wanted}")


def _rotary_fields(rotary: Rotary) -> dict[str, int]:
    cos, sin, interleaved = rotary
    if cos.dim() != 2 or (cos.shape, cos.dtype) != (sin.shape, sin.dtype) or cos.dtype not in DTYPES or not cos.numel():
        given = f"{tuple(cos.shape)}, {cos.dtype} and {tuple(sin.shape)}, {sin.dtype}"
        raise ValueError(f"flashkiln: the rotary tables are {given}; they must be alike, [position, pair] floats")
    tables = {"rotary_cos": cos.data_ptr(), "rotary_sin": sin.data_ptr(), "rotary_dtype": DTYPES[cos.dtype]}
    return tables | {"rotary_len": len(cos), "rotary_dim": 2 * cos.size(1), "rotary_interleaved": bool(interleaved)}


def _run(
    caches: tuple[Tensor, Tensor],
    cache: Cache,
    new: tuple[Tensor, Tensor] | None,
    q: Tensor | None,
    rotary: Rotary | None,
    scales: Scales,
    q_starts: Tensor | None,
    slots: Tensor | None,
    positions: Tensor | None,
    layout: RowLayout | None,
    on_run: _OnRun | None = None,
) -> Tensor | None:
    k_cache, v_cache = caches
    k, v = map(adjacent, new) if new else (None, None)
    cos, sin = (x.contiguous() for x in rotary[:2]) if rotary else (None, None)
    device = check_devices(k_cache=k_cache, v_cache=v_cache, k=k, v=v, q=q, cos=cos, sin=sin)
    lead = k if k is not None else q
    if lead is None or lead.dim() != 4:
        raise ValueError("flashkiln: the new tokens must be [batch, token, head, channel]")
    q_starts = None if q_starts is None else read_starts("q_starts", q_starts, q_starts, lead)
    batch = len(lead) if q_starts is None else len(q_starts) - 1
    cache, capacity = read_cache(cache, batch, k_cache)
    if layout:
        _check_whole_keys(caches, lead, layout)
    else:
        _check_tokens(caches, new, q)
    per_token = lead.shape[:2] if q_starts is None else lead.shape[1:2]
    slots, positions = integers("slots", slots, per_token, lead), integers("positions", positions, per_token, lead)
    turned = None if q is None or rotary is None else adjacent(q)
    rotated = None if turned is None else torch.empty(turned.shape, dtype=turned.dtype, device=device)

    sizes = {"batch": batch, "q_len": lead.size(1), "kv_len": capacity}
    kv_heads = k_cache.size(2)
    plan = helper_plan(
        device,
        pass_=c.APPEND,
        dtype=stored_dtype(lead.dtype),
        k_dtype=c.E4M3 if layout else stored_dtype(k_cache.dtype),
        v_dtype=c.E4M3 if layout else stored_dtype(v_cache.dtype),
        head_dim=layout.head_dim if layout else k_cache.size(3),
        v_head_dim=layout.v_head_dim if layout else v_cache.size(3),
        scaled_rows=layout is not None,
        heads=kv_heads if turned is None else turned.size(2),
        kv_heads=kv_heads,
        packed=q_starts is not None,
        **sizes,
    )
    tensors = {"k": k_cache, "v": v_cache, "new_k": k, "new_v": v, "q": turned, "rotated_q": rotated}
    fields: dict[str, object] = {name: rows_of(x) for name, x in tensors.items()}
    fields |= {"q_starts": address(q_starts), "slots": address(slots), "new_positions": address(positions)}
    fields["scales"] = all_scales = scales_fields(scales)
    if layout:
        all_scales.k_scales, parts = row_fields(k_cache, layout)
        fields |= {"k": c.CTensor(k_cache.data_ptr(), *code_strides(k_cache, layout)), "latent": c.Latent(**parts)}
    if rotary and cos is not None and sin is not None:
        fields |= _rotary_fields(Rotary(cos, sin, rotary[2]))
    serving = c.Serving(**cache_fields(cache, k_cache, batch if slots is None else 0))  # a slot names its own page
    fields |= {"serving": serving, **sizes}
    run_helper(plan, device, **fields)
    if on_run is not None:
        on_run(plan, fields)
    mark_written(*caches if new else ())
    return rotated


def _run_flat(k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, q: Tensor | None, *rest: Any) -> Tensor:
    cache, rotary, scales = Cache(*rest[:4]), Rotary(*rest[4:7]), Scales(None, *rest[7:9])
    new = None if k is None else (k, v)
    q_starts, slots, positions, numbers = rest[9:]
    places = q_starts, slots, positions, numbers and RowLayout(*numbers)
    rotated = _run((k_cache, v_cache), cache, new, q, None if rest[4] is None else rotary, scales, *places)
    return k_cache.new_empty(0) if rotated is None else rotated


def _predict(k_cache: Tensor, _v_cache: Tensor, _k: Any, _v: Any, q: Tensor | None, *rest: Any) -> Tensor:
    return k_cache.new_empty(0) if q is None or rest[4] is None else q.new_empty(q.shape)


_operator = define_operator(
    "append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? q, Tensor? lengths, SymInt added, "
    "Tensor? left_pads, Tensor? page_table, Tensor? cos, Tensor? sin, bool interleaved, Tensor? k_descale, "
    "Tensor? v_descale, Tensor? q_starts, Tensor? slots, Tensor? positions, int[]? row_layout) -> Tensor",
    _run_flat,
    _predict,
)


def append(
    caches: tuple[Tensor, Tensor],
    cache: Cache,
    new: tuple[Tensor, Tensor] | None,
    q: Tensor | None,
    rotary: Rotary | None,
    *,
    q_starts: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    scales: Scales | None = None,
    layout: RowLayout | None = None,
    on_run: _OnRun | None = None,
) -> Tensor | None:
    """Write the new k and v, if there are any, into the caches, and return q rotated. The tensors have 4 axes."""
    scales, places = scales or Scales(), (q_starts, slots, positions)
    tokens, tables = (*(new or (None, None)), q), rotary or (None, None, False)
    if is_watched(*caches, *tokens, *tables[:2], *places, *Extras(cache=cache, scales=scales).tensors()):
        rotated = _operator(
            *caches, *tokens, *cache, *tables, scales.k_descale, scales.v_descale, *places, layout and list(layout)
        )
    else:
        rotated = _run(caches, cache, new, q, rotary, scales, *places, layout, on_run)
    return q if q is None or rotary is None else rotated


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_starts: Tensor | None = None,
    slots: Tensor | None = None,
    rotary: Rotary | None = None,
    positions: Tensor | None = None,
    q: Tensor | None = None,
    k_descale: Tensor | float | None = None,
    v_descale: Tensor | float | None = None,
    row_layout: RowLayout | None = None,
) -> Tensor | None:
    """Write new tokens to the end of each sequence, in place. The cache's arguments are those of `attention`.

    Args:
        k, v: the new tokens, [batch, token, head, channel]. With q_starts, which gives each sequence its own number of
            new tokens, they are [token, head, channel].
        kv_lengths: [batch], the length of each sequence including its new tokens.
        slots: a slot mapping, which overrides where each token goes: page * page_size + offset in the page, or -1 to
            skip the token. Slots need no kv_lengths, page_table or q_starts, so k and v may then also be [token, head,
            channel].
        rotary: a rotary embedding, applied to k and q in FP32.
        positions: for each token, its row of the rotary tables. The default is its index in the sequence.
        q: the same tokens' queries, which are returned rotated.
        k_descale, v_descale: the dequantisation factors of an FP8 cache. New tokens are divided by them, and clamped to
            FP8's range.
        row_layout: makes both caches the same tensor of scaled rows, into which k is quantised. v is the start of k,
            and is not read.
    """
    given: dict[str, Any] = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "kv_lengths": kv_lengths}
    given |= {"slots": slots, "page_table": page_table, "q_starts": q_starts}
    given |= {"k_descale": k_descale, "v_descale": v_descale}
    is_plain = rotary is None and positions is None and q is None and row_layout is None
    signature = signature_of("append", *given.values()) if is_plain else None
    if repeat := signature and recall(signature):
        return repeat(given)

    def on_run(plan: c.Plan, fields: dict[str, object]) -> None:
        if signature is not None and repeat is None:
            remember(signature, RepeatedAppend(plan, fields, given))

    check_tensors(k=k, v=v, q=q, kv_lengths=kv_lengths, q_starts=q_starts, slots=slots, positions=positions)
    warn_if_detached("append_to_cache", k_cache, v_cache, k, v, q)
    packed, cache = q_starts is not None, Cache(kv_lengths, page_table=page_table)
    if slots is not None and not packed and k.dim() == 3:  # the kernel treats these tokens as one sequence
        packed, cache = True, Cache()
        slots, positions = slots.unsqueeze(0), None if positions is None else positions.unsqueeze(0)
    if cache.lengths is None and slots is None:
        raise ValueError("flashkiln: append_to_cache needs kv_lengths or slots, which say where the tokens go")
    if cache.lengths is None and rotary is not None and positions is None:
        raise ValueError("flashkiln: rotary needs positions, unless kv_lengths gives each sequence's own")
    k, v, *queries = as_batch(k, v, *[] if q is None else [q]) if packed else [k, v, *([] if q is None else [q])]
    places = {"q_starts": q_starts, "slots": slots, "positions": positions}
    shape = k.size(0) if q_starts is None else q_starts.numel() - 1, k_cache.size(-2)
    with torch.no_grad():
        descales = read_descale("k_descale", k_descale, shape, k), read_descale("v_descale", v_descale, shape, k)
        new_q, scales = queries[0] if queries else None, Scales(None, *descales)
        rotated = append(
            (k_cache, v_cache), cache, (k, v), new_q, rotary, **places, scales=scales, layout=row_layout, on_run=on_run
        )
    return rotated.squeeze(0) if packed and rotated is not None else rotated


def cache_errors(device: torch.device | str | int | None = None) -> set[str]:
    """Wait for the device, and return what its kernels have found out of range since the last call of this function.

    The set may hold "length", "page" and "position" (a rotary one). A bad entry of `indices` counts as a page.
    An out-of-range value never makes a kernel touch
    memory outside the cache.
    """
    errors = take_errors(ordinal_of(device))
    return {name for bit, name in enumerate(_ERRORS) if errors >> bit & 1}
