"""Checks the low-precision arguments, and turns them into options and extras. "Narrow" means 8 bits or fewer."""

import torch
from torch import Tensor

from . import _library as c
from ._dispatch import is_watched, refuse_derivative
from ._helpers import adjacent
from ._options import BLOCKS, Extras, Options, Scales, axes, stored_dtype

Precision = str | torch.dtype | tuple[str | torch.dtype | None, str | torch.dtype | None] | None

_PRECISIONS = {
    **dict.fromkeys(("e4m3", "fp8", "float8_e4m3fn"), c.E4M3),
    **dict.fromkeys(("e5m2", "float8_e5m2"), c.E5M2),
    **{"mxfp8": c.MXFP8, "nvfp4": c.NVFP4, "int8": c.INT8, "int4": c.INT4},
    **dict.fromkeys(("bf16", "bfloat16", "fp16", "float16", "none"), 0),  # 0 means no quantisation
}
_SCALE_DTYPES = {
    c.MXFP8: ("float8_e8m0fnu", "uint8"),
    c.NVFP4: ("float8_e4m3fn", "uint8"),
    c.INT8: ("float32",),
}


def _name(value: object) -> str:
    return str(value).lower().removeprefix("torch.")


def read_precision(precision: Precision) -> tuple[int, int] | None:
    """Return the fk_dtypes to quantise Q and K to, and V to, with 0 for no quantisation; or None if both are 0."""
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    if len(pair) != 2 or not all(_name(part) in _PRECISIONS for part in pair):
        known = "'int8', 'int4', 'e4m3', 'e5m2', 'mxfp8', 'nvfp4' or None, or a pair of them for Q K' and P V"
        raise ValueError(f"flashkiln: precision is {precision!r}; it must be {known}")
    qk, pv = (_PRECISIONS[_name(part)] for part in pair)
    pv = 0 if pv in (c.INT8, c.INT4) and not isinstance(precision, tuple | list) else pv
    return (qk, pv) if qk or pv else None


def precision_names(precision: Precision) -> tuple[str, str] | None:
    """Return a precision's one spelling as a pair of names, or None if it quantises nothing."""
    pair = read_precision(precision)
    names = {dtype: name for name, dtype in reversed(_PRECISIONS.items())} | {0: "none"}
    return None if pair is None else (names[pair[0]], names[pair[1]])


def read_descale(name: str, descale: Tensor | float | None, shape: tuple[int, int], like: Tensor) -> Tensor | None:
    if descale is None:
        return None
    refuse_derivative(name, descale)
    if not isinstance(descale, Tensor):
        descale = like.new_full((), descale, dtype=torch.float32)
    fits = descale.dim() <= 2 and all(n in (1, full) for n, full in zip(descale.shape[::-1], shape[::-1], strict=False))
    if not fits or descale.device != like.device or not descale.is_floating_point():
        given = f"{tuple(descale.shape)}, {descale.dtype}, {descale.device}"
        raise ValueError(f"flashkiln: {name} is {given}; it must be floats that broadcast to {shape}, on {like.device}")
    return descale.float().expand(shape)


def _scales_shape(role: str, x: Tensor, dtype: int, options: Options) -> tuple[int, ...]:
    """Return the shape that the block scales of x have in the plain (not tiled) layout."""
    entries, tokens, heads, channels = x.shape
    channels *= 2 if dtype == c.NVFP4 else 1
    block, is_packed = BLOCKS.get(dtype, 64), options.sequences is not None and options.capacity is None
    key_blocks = tokens // block + (options.sequences or 0) if is_packed else -(-tokens // block)
    if dtype == c.INT8:
        return entries, tokens if role == "q" else 4 * key_blocks, heads
    return (entries, key_blocks, heads, channels) if role == "v" else (entries, tokens, heads, -(-channels // block))


def _read_scales(role: str, x: Tensor, scales: Tensor | None, tiled: bool, options: Options) -> Tensor | None:
    """Check the block scales of x, and return them as [batch, token, head, ...] with the strides that C takes."""
    dtype, name = stored_dtype(x.dtype, scales is not None), f"{role}_scales"
    if (scales is None) == (dtype in _SCALE_DTYPES):
        raise ValueError(f"flashkiln: {role} is {x.dtype}, which {'needs' if scales is None else 'takes no'} {name}")
    if scales is None:
        return None
    refuse_derivative(name, scales)
    shape, is_tiled = _scales_shape(role, x, dtype, options), tiled and dtype != c.INT8
    if is_tiled:
        rows, columns = (shape[3], shape[1]) if role == "v" else (shape[1], shape[3])
        tiles = -(-rows // 128), -(-columns // 4) * 512
        shape = (shape[0], shape[2], tiles[0] * tiles[1])
    scales = scales.unsqueeze(0) if scales.dim() == len(shape) - 1 and shape[0] == 1 else scales
    if (scales.shape, scales.device) != (shape, x.device) or _name(scales.dtype) not in _SCALE_DTYPES[dtype]:
        given = f"{tuple(scales.shape)}, {scales.dtype}, {scales.device}"
        wanted = f"{shape}, {' or '.join(_SCALE_DTYPES[dtype])}, {x.device}"
        raise ValueError(f"flashkiln: {name} is {given}; it must be {wanted}")
    if dtype == c.INT8:
        return scales
    scales = adjacent(scales.view(torch.uint8))
    # The kernels read several scales at once, so these must be aligned. A watched tensor may have no address yet.
    if is_watched(scales) or scales.data_ptr() % 16 or not scales.is_contiguous():
        scales = scales.clone(memory_format=torch.contiguous_format)
    return scales.unflatten(2, tiles).transpose(1, 2) if is_tiled else scales


def with_channels_paired(v: Tensor, tokens: int) -> Tensor:
    """Repack an NVFP4 V that was quantised transposed, with two tokens in a byte, to have two channels in a byte."""
    if v.dim() != 4 or v.size(1) == tokens or v.size(1) != -(-tokens // 2) or stored_dtype(v.dtype, True) != c.NVFP4:
        return v
    codes = v.view(torch.uint8)
    codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1, 2)[:, :tokens]
    return codes[..., ::2] | codes[..., 1::2] << 4


def with_narrow(
    inputs: list[Tensor],
    options: Options,
    extras: Extras,
    *,
    precision: Precision = None,
    tiled_scales: bool = False,
    **given: Tensor | None,
) -> tuple[Options, Extras]:
    """Add low precision to the options and extras. Call it after `with_features` and `with_cache`.

    `given` holds the descales and block scales of q, k and v, under the names that `attention` takes.
    """
    q, k, v = inputs
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"flashkiln: k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}; they must have 4 axes")
    shape = q.size(0) if options.sequences is None else options.sequences, axes(k.shape, options)[2]
    descales = [read_descale(f"{role}_descale", given.get(f"{role}_descale"), shape, q) for role in "qkv"]
    scales = [
        _read_scales(role, x, given.get(f"{role}_scales"), tiled_scales, options)
        for role, x in zip("qkv", inputs, strict=True)
    ]
    options = options._replace(precision=read_precision(precision), scaled=tuple(x is not None for x in scales))
    return options, extras._replace(scales=Scales._make((*descales, *scales, tiled_scales)))
