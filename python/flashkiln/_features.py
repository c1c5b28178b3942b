"""Checks the features that a caller asks for, and turns them into options and extras."""

import math

import torch
from torch import Tensor

from ._dispatch import refuse_derivative
from ._helpers import adjacent, check_tensors, narrowed
from ._layouts import BlockLayout, with_layout
from ._masks import PreparedMask, check_mask_type, pack_bits, prepare_mask
from ._options import Cache, Cells, Extras, Options, axes

_INTEGERS = (torch.int32, torch.int64)


def _check(name: str, x: Tensor, q: Tensor, fits: bool, wanted: str) -> None:
    if not fits or x.device != q.device:
        given = f"{tuple(x.shape)}, {x.dtype}, {x.device}"
        raise ValueError(f"flashkiln: {name} is {given}; it must be {wanted}, on {q.device}")


def integers(name: str, x: Tensor | None, shape: tuple[int, ...], q: Tensor) -> Tensor | None:
    if x is None:
        return None
    check_tensors(**{name: x})
    _check(name, x, q, x.dtype in _INTEGERS and x.shape == shape, f"integers of shape {shape}")
    return narrowed(x).contiguous()


def read_starts(name: str, starts: Tensor, like: Tensor, q: Tensor) -> Tensor:
    check_tensors(**{name: starts})
    fits = starts.dtype in _INTEGERS and starts.shape == like.shape and starts.dim() == 1
    _check(name, starts, q, fits and starts.size(0) > 0, "integers, one more than there are sequences")
    return narrowed(starts).contiguous()


def as_batch(*tensors: Tensor) -> list[Tensor]:
    """View a varlen batch's [token, head, channel] tensors as a batch of 1."""
    for x in tensors:
        if x.dim() != 3:
            raise ValueError(f"flashkiln: a tensor of a packed batch has shape {tuple(x.shape)}; it must have 3 axes")
    return [x.unsqueeze(0) for x in tensors]


def with_features(
    q: Tensor,
    options: Options,
    *,
    starts: tuple[Tensor, Tensor | None] | None = None,
    soft_cap: float = 0.0,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[Options, Extras]:
    if q.dim() != 4:
        raise ValueError(f"flashkiln: q has shape {tuple(q.shape)}; it must have 4 axes")
    refuse_derivative("the soft cap", soft_cap)
    refuse_derivative("the chance of dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"flashkiln: the chance of dropout is {dropout}; it must be from 0 to below 1")
    if not 0 <= soft_cap < math.inf:
        raise ValueError(f"flashkiln: the soft cap is {soft_cap}; it must be positive, or 0 for none")
    batch, _, heads, _ = axes(q.shape, options)
    q_starts = kv_starts = None
    if starts is not None:
        q_starts = read_starts("the queries' starts", starts[0], starts[0], q)
        kv_starts = None if starts[1] is None else read_starts("the keys' starts", starts[1], starts[0], q)
        batch = q_starts.size(0) - 1
    if slopes is not None:
        _check(
            "the ALiBi slopes", slopes, q, slopes.shape in ((heads,), (batch, heads)), f"({heads},) or {batch, heads}"
        )
        if slopes.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("flashkiln: the ALiBi slopes require a gradient; that is not supported")
        slopes = slopes.float().expand(batch, heads)
    if sinks is not None:
        _check("sinks", sinks, q, sinks.shape == (heads,), f"({heads},)")
        sinks = sinks.float().contiguous()
    if not dropout:
        seed = None
    elif seed is None:  # the seed is drawn on the device, so that each replay of a CUDA graph gets a new one
        seed = torch.randint(2**63 - 1, (1,), device=q.device)
    else:
        _check("the dropout seed", seed, q, seed.dtype == torch.int64 and seed.numel() == 1, "one int64")
    sequences = None if starts is None else batch
    options = options._replace(soft_cap=float(soft_cap), dropout=float(dropout), sequences=sequences)
    options = options.with_on(alibi=slopes is not None, sinks=sinks is not None)
    return options, Extras(q_starts, kv_starts, slopes, sinks, seed)


def capacity_of(cache: Cache, k: Tensor) -> int:
    """Return the number of keys that one sequence of the cache has room for."""
    if k.dim() != 4:
        raise ValueError(f"flashkiln: the cache has shape {tuple(k.shape)}; it must have 4 axes")
    return k.size(1) * (1 if cache.page_table is None else cache.page_table.size(-1))


def read_cache(cache: Cache, batch: int, k: Tensor) -> tuple[Cache, int]:
    """Check the cache's tensors, and return the cache in the form that the kernels take, with its capacity."""
    table = cache.page_table
    if table is not None:
        check_tensors(page_table=table)
        fits = table.dtype in _INTEGERS and table.dim() == 2 and table.size(0) == batch
        _check("the page table", table, k, fits, f"integers, with {batch} rows")
        table = narrowed(table)
        table = adjacent(table) if table.stride(0) >= table.size(1) else table.contiguous()
    lengths = integers("the cache's lengths", cache.lengths, (batch,), k)
    left_pads = integers("the left pads", cache.left_pads, (batch,), k)
    return Cache(lengths, cache.added, left_pads, table), capacity_of(cache, k)


def with_cache(q: Tensor, k: Tensor, options: Options, extras: Extras, cache: Cache) -> tuple[Options, Extras]:
    cache, capacity = read_cache(cache, q.size(0) if options.sequences is None else options.sequences, k)
    return options._replace(capacity=capacity), extras._replace(cache=cache)


def _per_entry(name: str, x: Tensor, q: Tensor, entries: int, length: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    fits = x.dtype in dtypes and x.shape in ((length,), (1, length), (entries, length))
    _check(name, x, q, fits, f"{' or '.join(map(str, dtypes))}, of shape {entries, length}")
    return x


def _read_bias(bias: Tensor, q: Tensor, shape: tuple[int, int, int, int], options: Options) -> Tensor:
    check_mask_type("the bias", bias)
    broadcasts = bias.dim() <= 4 and all(n in (1, full) for n, full in zip(bias.shape[::-1], shape[::-1], strict=False))
    _check("the bias", bias, q, bias.is_floating_point() and broadcasts, f"floats that broadcast to {shape}")
    bias = (bias if bias.dtype == q.dtype else bias.float())[(None,) * (4 - bias.dim())]
    bias = adjacent(bias.expand(-1, -1, -1, shape[3]))
    # The kernels sum a broadcast bias's gradient in no fixed order, so a deterministic call expands the bias first.
    repeats = "deterministic" in options.features or torch.are_deterministic_algorithms_enabled()
    return bias.expand(shape) if repeats else bias


def with_masks(
    q: Tensor,
    k: Tensor,
    options: Options,
    extras: Extras,
    *,
    mask: Tensor | PreparedMask | BlockLayout | None = None,
    bias: Tensor | None = None,
    valid_keys: Tensor | None = None,
    positions: Tensor | None = None,
    tree: Tensor | None = None,
) -> tuple[Options, Extras]:
    """Add the masks and the bias to the options and extras. Call it after `with_features` and `with_cache`."""
    if k.dim() != 4:
        raise ValueError(f"flashkiln: k has shape {tuple(k.shape)}; it must have 4 axes")
    batch, q_len, heads, _ = axes(q.shape, options)
    kv_len = axes(k.shape, options)[1] if options.capacity is None else options.capacity
    entries = batch if options.capacity is None or options.sequences is None else options.sequences
    words, cells = -(-kv_len // 32), None
    if valid_keys is not None:
        is_packed = valid_keys.dtype == torch.int32
        _per_entry("valid_keys", valid_keys, q, entries, words if is_packed else kv_len, (torch.bool, torch.int32))
        valid_keys = valid_keys if is_packed else pack_bits(valid_keys)
    is_ragged = options.sequences is not None or options.capacity is not None
    if isinstance(mask, BlockLayout):
        if is_ragged:
            raise NotImplementedError("flashkiln: a BlockLayout is not supported with a varlen batch or a KV cache")
        options, extras = with_layout(q, kv_len, options, extras, mask)
    elif mask is not None:
        mask = mask if isinstance(mask, PreparedMask) else prepare_mask(mask)
        if mask.device != q.device:
            raise ValueError(f"flashkiln: the mask is on {mask.device}, but q is on {q.device}")
        packed = mask._for_call(entries, heads, q_len, kv_len)
        if isinstance(packed, Cells) and packed.block and packed.block % 64 == 0 and not is_ragged:
            blocks = packed.data.expand(-1, -1, -(-q_len // packed.block), -(-kv_len // packed.block))
            options, extras = with_layout(q, kv_len, options, extras, BlockLayout(blocks, block=packed.block))
            options = options.with_on(may_pack=True)
        elif isinstance(packed, Cells):
            cells = packed
        else:
            valid_keys = packed if valid_keys is None else packed & valid_keys
    if positions is not None:
        positions = narrowed(_per_entry("positions", positions, q, entries, kv_len, _INTEGERS))
    if tree is not None:
        if tree.dtype == torch.bool and tree.dim() > 1 and 0 < tree.size(-1) <= 64:
            tree = pack_bits(tree, torch.int64).squeeze(-1)
        tree = adjacent(_per_entry("tree", tree, q, batch, q_len, (torch.int64,))).expand(batch, -1)
    valid_keys, positions = (None if x is None else adjacent(x).expand(entries, -1) for x in (valid_keys, positions))
    bias = None if bias is None else _read_bias(bias, q, (batch, heads, q_len, kv_len), options)

    # Positions affect only a window or ALiBi, so they are dropped without either.
    measures = options.left is not None or bool(options.right) or "alibi" in options.features
    positions = positions if measures else None
    options = options.with_on(
        custom=cells is not None,
        holes=valid_keys is not None,
        positions=positions is not None,
        tree=tree is not None,
        bias=bias is not None,
        fp32_bias=bias is not None and bias.dtype == torch.float32,
    )
    return options, extras._replace(valid_keys=valid_keys, positions=positions, tree=tree, bias=bias, cells=cells)
