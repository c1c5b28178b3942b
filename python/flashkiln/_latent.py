"""Checks the arguments of latent and token-sparse attention, and turns them into options and extras."""

from torch import Tensor

from ._features import integers
from ._helpers import adjacent
from ._options import Cache, Extras, Options, may_be_latent
from ._rows import RowLayout


def with_latent(
    inputs: list[Tensor], options: Options, extras: Extras, q_v: Tensor | None, layout: RowLayout | None
) -> tuple[Options, Extras]:
    """Add scaled rows, or the second part of the queries. Call it after the cache or the indices are added."""
    q, _, v = inputs
    if layout is not None:
        if not isinstance(layout, RowLayout):
            raise ValueError(f"flashkiln: row_layout is {layout!r}; it must be a flashkiln.RowLayout")
        if options.capacity is None:
            raise ValueError("flashkiln: row_layout describes a cache, so it needs kv_lengths or indices")
        options = options._replace(row_layout=layout)
    if q_v is None:
        return options, extras
    shape = (*q.shape[:3], layout.v_head_dim if layout else v.size(-1))
    if (q_v.shape, q_v.dtype, q_v.device) != (shape, q.dtype, q.device):
        given = f"{tuple(q_v.shape)}, {q_v.dtype}, {q_v.device}"
        raise ValueError(f"flashkiln: q_v is {given}; it must be like q, with V's {shape[3]} channels")
    if not may_be_latent(q.size(3) + shape[3], shape[3]):
        wanted = "q and q_v have over 256 channels together, and q_v a multiple of 128"
        raise NotImplementedError(
            f"flashkiln: q_v has {shape[3]} channels and q {q.size(3)}; it is needed that {wanted}"
        )
    return options.with_on(latent=True), extras._replace(q_v=adjacent(q_v))


def as_single_queries(x: Tensor) -> Tensor:
    """Make each token of [batch, token, head, channel] or [token, head, channel] an entry of the batch."""
    return x.flatten(0, -3).unsqueeze(1)


def with_indices(q: Tensor, k: Tensor, options: Options, extras: Extras, indices: Tensor) -> tuple[Options, Extras]:
    """Add the lists of keys, for the queries in the shape that the caller gave."""
    if k.dim() != 4:
        raise ValueError(f"flashkiln: the cache has shape {tuple(k.shape)}; it must be [page, token, head, channel]")
    lists = integers("indices", indices, (*q.shape[:-2], *indices.shape[-1:]), q)
    assert lists is not None
    options = options._replace(capacity=lists.size(-1)).with_on(indices=True)
    return options, extras._replace(indices=lists.flatten(0, -2), cache=Cache())
