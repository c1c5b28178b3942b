"""Repeats the attention of a generating model, from layer to layer and from token to token.

Each layer of a token makes the same call, so the later ones only fill in their addresses (_repeat.py). The next token's
call differs only in having one more key, and so keeps the plan and the checks too. transformers.py describes the masks.
"""

from copy import copy
from typing import Any

from torch import Tensor

from ._attend import is_autocasting
from ._call import planned_keys
from ._documents import is_band
from ._repeat import Signature, attention_signature, recall, remember, signature_of


class TokenCall:
    """One layer's call for a single query, on [batch, head, token, channel] tensors."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, given: dict[str, Any]) -> None:
        self.tensors: dict[str, Any] = {
            "q": query,
            "k": key,
            "v": value,
            "valid_keys": mask,
            "sinks": given.get("s_aux"),
        }
        self.signature = None if is_autocasting() else signature_of(key, value, mask, query, *given.values())
        if self.signature is not None:
            self.signature += (key.data_ptr() == value.data_ptr(), *given)

    def _for_any_length(self, signature: Signature) -> Signature | None:
        """Return the signature that this call shares with those of other lengths that have the same plan."""
        key, value, mask = self.tensors["k"], self.tensors["v"], self.tensors["valid_keys"]
        kv_len, band = key.size(2), None
        if mask is not None:
            if mask.dim() != 4 or not is_band(mask, kv_len):
                return None
            batch, _, reach, words = mask.shape
            band = (
                batch,
                reach if reach < kv_len else None,
                words and (words, mask.stride(0), mask.stride(3)),
                mask.device,
            )
        sizes = [(x.shape[:2], x.size(2) - kv_len, x.size(3), x.stride(3), x.dtype, x.device) for x in (key, value)]
        return planned_keys(kv_len), key.stride() == value.stride(), band, *sizes, *signature[3:]

    def repeat(self) -> Any:
        """Return the result if an earlier call can be repeated, and otherwise None."""
        if self.signature is None:
            return None
        query, key, value = self.tensors["q"], self.tensors["k"], self.tensors["v"]
        repeat = recall(self.signature)
        if repeat is None and (of_other_length := recall(self._for_any_length(self.signature))):
            repeat = copy(of_other_length)
            repeat.call = repeat.call.with_keys(key.transpose(1, 2), value.transpose(1, 2))
            remember(self.signature, repeat)
        return repeat(query, key, value, None, self.tensors) if repeat else None

    def remember(self, q: Tensor, k: Tensor, v: Tensor, features: dict[str, Any]) -> None:
        """Keep the call that `attention` has just run, if it read the model's own tensors and none made for it."""
        if self.signature is None or recall(self.signature) is not None:
            return
        read = {name: x for name, x in ({"q": q, "k": k, "v": v} | features).items() if isinstance(x, Tensor)}
        own = {name: x.data_ptr() for name, x in self.tensors.items() if x is not None}
        is_own = all(own.get(name) == x.data_ptr() for name, x in read.items())
        repeat = recall(attention_signature(q, k, v, features)) if is_own else None
        remember(self.signature, repeat)
        if repeat and repeat.call.plan and (signature := self._for_any_length(self.signature)):
            remember(signature, repeat)
