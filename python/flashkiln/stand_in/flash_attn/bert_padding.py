"""Between a padded batch, [batch, token, ...], and a packed one, [token, ...]. Every function has a gradient."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices, values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Return the tokens that either mask keeps, their places, the starts, the longest length and the used lengths."""
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    tokens, starts = index_first_axis(hidden_states.flatten(0, 1), indices), pad(lengths.cumsum(0), (1, 0)).int()
    return tokens, indices, starts, int(lengths.max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
