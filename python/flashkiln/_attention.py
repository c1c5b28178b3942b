"""flashkiln's own function."""

from typing import Literal, overload

from torch import Tensor

from ._forward import Options, forward
from ._kernels import forced_variant
from ._library import DIAGONALS

Diagonal = Literal["top_left", "bottom_right"]


# fmt: off
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., diagonal: Diagonal = ...,
              causal_offset: int = ..., scale: float | None = ..., return_lse: Literal[False] = ...,
              out: Tensor | None = ..., variant: str | None = ..., tile: tuple[int, int] | None = ...,
              warps: int | None = ...) -> Tensor: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = ..., diagonal: Diagonal = ...,
              causal_offset: int = ..., scale: float | None = ..., return_lse: Literal[True],
              out: Tensor | None = ..., variant: str | None = ..., tile: tuple[int, int] | None = ...,
              warps: int | None = ...) -> tuple[Tensor, Tensor]: ...
# fmt: on
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    diagonal: Diagonal = "bottom_right",
    causal_offset: int = 0,
    scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    variant: str | None = None,
    tile: tuple[int, int] | None = None,
    warps: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(scale * q k') v on [batch, token, head, channel] tensors.

    Args:
        q, k, v: FP16 or BF16. The heads of k and v must divide those of q; v may have another head size.
        causal: query i sees key j when j <= i + causal_offset, plus kv_len - q_len for the bottom-right diagonal.
        scale: any finite number. The default is 1 / sqrt(head size).
        return_lse: also return each row's log-sum-exp, as FP32 [batch, head, token].
        out: where to write the result. It must not overlap the inputs.
        variant: the kernel to use, by its name or by tags such as "warp" or "s3-classic".
        tile, warps: force a kernel with this tile of (queries, keys), or this many warps.

    A row that sees no key gives 0, and an LSE of -inf.
    """
    if diagonal not in DIAGONALS:
        raise ValueError(f"flashkiln: diagonal is {diagonal!r}; it must be 'top_left' or 'bottom_right'")
    options = Options(
        False, diagonal if causal else None, causal_offset, scale, return_lse, forced_variant(variant, tile, warps)
    )
    result, lse = forward(q, k, v, options, out)
    return (result, lse) if return_lse else result
