"""`forward`, the call of the Ampere attention kernels on Hugging Face's hub.

`python -m flashkiln.hub` writes a folder with the same function and prebuilt kernels, for the `kernels` library.
"""

from torch import Tensor

from .._attention import attention
from ._tiling import tiling_tags


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    m_block_size: int | None = None,
    n_block_size: int | None = None,
    num_threads: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute softmax(softmax_scale * q k^T) v on [batch, token, head, channel] tensors.

    Args:
        softmax_scale: the default is 1 / sqrt(head size).
        is_causal: query i sees only the keys 0 to i, so the diagonal is top-left.
        m_block_size, n_block_size, num_threads: force a kernel whose CTA takes this many queries, walks this many keys
            at a time, and computes with this many threads. Leave them out to get the fastest kernel.
        out: where to write the result.
    """
    variant = tiling_tags(m_block_size, n_block_size, num_threads, max((*q.shape[-1:], *v.shape[-1:]), default=0))
    return attention(q, k, v, causal=is_causal, diagonal="top_left", scale=softmax_scale, variant=variant, out=out)
