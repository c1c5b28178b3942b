"""Describes a latent cache whose FP8 rows hold their own scales, and finds the parts of such rows for C."""

from typing import NamedTuple

from torch import Tensor

from . import _library as c


class RowLayout(NamedTuple):
    """Says where a key's parts lie in a cache of bytes, [page, token, head, byte]. The defaults are DeepSeek V3.2's.

    A row begins with the E4M3 codes of all but the key's last `tail_dim` channels, which have the queries' dtype. The
    key's value is its first `v_head_dim` channels.
    """

    head_dim: int = 576
    v_head_dim: int = 512
    tail_dim: int = 64
    tail_offset: int = 528  # in bytes, from the start of the row
    scale_block: int = 128  # the number of codes that share a scale
    scale_bytes: int = 4  # 4 for FP32 scales, or 1 for UE8M0
    scales_offset: int = 512  # in bytes, from the start of the row, or of its share of the bytes apart
    bytes_apart: int = 0  # of each row's bytes, this many hold its scales and lie after all the rows of the page


def check_rows(rows: Tensor, layout: RowLayout) -> None:
    """Check that the cache has room for each part. C checks the numbers that it is given, and their alignment."""
    given = f"the cache is {tuple(rows.shape)}, {rows.dtype}, with strides {rows.stride()}"
    if rows.dim() != 4 or rows.itemsize != 1 or rows.stride(3) != 1:
        raise ValueError(f"flashkiln: {given}; scaled rows are [page, token, head, byte], with adjacent bytes")
    if min(layout) < 0 or not layout.scale_block or layout.scale_bytes not in (1, 4):
        raise ValueError(f"flashkiln: {layout} must have no negative number, a scale_block, and 1 or 4 scale_bytes")
    if layout.bytes_apart and (rows.size(2) != 1 or (rows.size(1) > 1 and rows.stride(1) != rows.size(3))):
        raise ValueError(f"flashkiln: {given}; with bytes_apart, it must have one head and contiguous pages")
    coded, row_bytes = layout.head_dim - layout.tail_dim, rows.size(3) - layout.bytes_apart
    scales = range(layout.scales_offset, layout.scales_offset - coded // -layout.scale_block * layout.scale_bytes)
    parts = [range(coded), range(layout.tail_offset, layout.tail_offset + 2 * layout.tail_dim)]
    parts = sorted(filter(None, parts if layout.bytes_apart else [*parts, scales]), key=lambda part: part.start)
    ends = [*(part.start for part in parts[1:]), row_bytes]
    if any(part.stop > end for part, end in zip(parts, ends, strict=False)) or 0 < layout.bytes_apart < scales.stop:
        raise ValueError(f"flashkiln: {given}; the parts of {layout} overlap, or do not fit its rows")
    if any(n % 4 for n in (*code_strides(rows, layout), layout.bytes_apart % layout.scale_bytes)):
        raise ValueError(
            f"flashkiln: {given}; its rows must lie a multiple of 16 bytes apart, and its scales be aligned"
        )


def code_strides(rows: Tensor, layout: RowLayout) -> tuple[int, ...]:
    """Return the bytes between pages, tokens and heads, with 0 for an axis of one."""
    strides = rows.stride(0), rows.stride(1) - layout.bytes_apart, rows.stride(2)
    return tuple(stride if size > 1 else 0 for size, stride in zip(rows.shape, strides, strict=False))


def row_fields(rows: Tensor, layout: RowLayout) -> tuple[c.CTensor, dict[str, object]]:
    """Return fk_args' k_scales, and the fields of c.Latent that describe the rows."""
    start, (page, token, head) = rows.data_ptr(), code_strides(rows, layout)
    tail = c.CTensor(start + layout.tail_offset, page // 2, token // 2, head // 2)
    if layout.bytes_apart:
        start, token = start + rows.size(1) * (rows.size(3) - layout.bytes_apart), layout.bytes_apart
    scales = c.CTensor(start + layout.scales_offset, *(stride // layout.scale_bytes for stride in (page, token, head)))
    numbers = {name: getattr(layout, name) for name in ("tail_dim", "scale_block", "scale_bytes")}
    return scales, {"k_tail": tail, **numbers}
