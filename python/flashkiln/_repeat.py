"""Repeats a call that differs from an earlier one only in the addresses of its tensors.

Checking a call's keywords and packing them for C takes several times as long as its launch, and a model makes the same
call in every layer. So the packed arguments are kept, under a signature of all that the checks looked at, and the next
call with that signature only fills in its addresses. A call that copies or converts a tensor is never repeated.
"""

from array import array
from collections.abc import Iterable, Mapping
from ctypes import sizeof
from typing import Any

import torch
from torch import Tensor

from . import _call
from . import _library as c
from ._call import MAX_PREPARED, call_for, pack_inputs, pack_strides
from ._dispatch import is_watched, mark_written
from ._functions import TracedFunctions
from ._options import Captured, Extras, Options
from ._state import current_stream

Signature = tuple[object, ...]

_CONSTANTS = frozenset({bool, int, float, str, tuple, torch.dtype, type(None)})
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_NO_FUNCTIONS = {"mask_mod": None, "score_mod": None}


def _offsets(group: str, kind: Any, *names: str) -> dict[str, int]:
    return {name: getattr(c.HelperArgs, group).offset + getattr(kind, name).offset for name in names}


# The byte of fk_args at which each tensor's address lies.
_STARTS = c.HelperArgs.q_starts.offset
_SHARED_PLACES = {
    "q_starts": _STARTS,
    **_offsets("serving", c.Serving, "kv_lengths", "left_pads", "page_table"),
    **_offsets("scales", c.Scales, "q_descale", "k_descale", "v_descale"),
}
_FORWARD_PLACES = {
    **_SHARED_PLACES,
    **{"kv_starts": _STARTS + 8, "alibi_slopes": _STARTS + 24, "sinks": _STARTS + 56, "dropout_seed": _STARTS + 72},
    **_offsets("serving", c.Serving, "valid_keys", "positions", "tree", "bias"),
    **_offsets("latent", c.Latent, "q_v"),
    **_offsets("blocks", c.Layout, "layout"),
}
_INPUTS_WORD = (c.HelperArgs.inputs.offset - c.ARGS.size) // 8
_INPUT_WORDS, _INPUT_DATA_WORD = c.INPUT.size // 8, 2  # of fk_input
_APPEND_FIELDS = {"k_cache": "k", "v_cache": "v", "k": "new_k", "v": "new_v", "slots": "slots"}
_APPEND_PLACES = _SHARED_PLACES | {name: getattr(c.HelperArgs, field).offset for name, field in _APPEND_FIELDS.items()}


def signature_of(*arguments: Any) -> Signature | None:
    """Return all about the arguments but their addresses, or None if the call must take the long way."""
    if is_watched():
        return None
    parts, learns = [], torch.is_grad_enabled()
    for x in arguments:
        if type(x) in _CONSTANTS:
            parts.append(x)
        elif type(x) in _TENSORS and not (learns and x.requires_grad):
            parts.append((x.shape, x.stride(), x.dtype, x.device))
        else:
            return None
    return tuple(parts)


def attention_signature(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Mapping[str, Any],
    out: Tensor | None = None,
    lse: bool = False,
    traced: TracedFunctions | None = None,
) -> Signature | None:
    """Return a forward's signature. Its functions count by their graph and tensors, so their numbers may change."""
    values: Iterable[Any] = given.values()
    if traced is not None:
        values = (
            traced.text,
            traced.band and tuple(traced.band),
            *traced.captured.tensors,
            *{**given, **_NO_FUNCTIONS}.values(),
        )
    signature = signature_of(q, k, v, out, lse, *values)
    return signature and (*signature, k.data_ptr() == v.data_ptr(), *given)


class _Template:
    """A part of fk_args, as words of 8 bytes, and the argument whose address each of its pointers is."""

    def __init__(self, packed: bytes, start: int, places: Mapping[str, int], given: Mapping[str, Any]) -> None:
        self.words = array("Q", packed)
        used = {name: (offset - start) // 8 for name, offset in places.items() if offset - start < len(packed)}
        self.pointers = [(word, name) for name, word in used.items() if self.words[word]]
        if given.get("kv_starts") is None:  # which then default to the queries'
            self.pointers = [(word, "q_starts" if name == "kv_starts" else name) for word, name in self.pointers]
        tensors = {name for name, x in given.items() if isinstance(x, Tensor)}
        # Every pointer must lead to the caller's own tensor, and not to a copy.
        self.is_exact = tensors == {name for _, name in self.pointers} and self.filled(given) == self.words

    def filled(self, given: Mapping[str, Any]) -> "array[int]":
        words = self.words[:]
        for word, name in self.pointers:
            words[word] = given[name].data_ptr()
        return words


def remember(signature: Signature, repeat: "RepeatedForward | RepeatedAppend | None") -> None:
    """Keep a way to repeat the call, or the finding that there is none."""
    if len(_call.repeats) >= MAX_PREPARED:
        _call.repeats.clear()
    _call.repeats[signature] = repeat if repeat and repeat.template.is_exact else False


def recall(signature: Signature | None) -> Any:
    """Return what repeats the call, or False if nothing can, or None if the signature is new or absent."""
    return signature and _call.repeats.get(signature)


def may_repeat(options: Options, extras: Extras | None, given: Mapping[str, Any], out: Tensor | None) -> bool:
    """Return whether a forward's pointers are all in `_FORWARD_PLACES`, and no tensor hides in a pair of numbers."""
    pairs = (*(given.get("window") or ()), *(given.get("tile") or ()))
    if any(isinstance(x, Tensor) for x in pairs) or (out is not None and out.stride(-1) != 1):
        return False
    return extras is None or all(x is None for x in (extras.cells, extras.indices, options.row_layout))


class RepeatedForward:
    """A forward, with what it takes to make results in the caller's shapes."""

    def __init__(
        self,
        inputs: list[Tensor],
        options: Options,
        extras: Extras | None,
        given: Mapping[str, Any],
        results: tuple[Tensor, Tensor | None],
    ) -> None:
        q, k, v = inputs
        out, lse = results
        self.call = call = call_for(q, k, v, options)
        tail = b"" if extras is None or call.plan is None else call.pack_tail(k, extras)
        self.template = _Template(tail, c.ARGS.size, _FORWARD_PLACES, given)
        self.out_shape, self.out_strides = tuple(out.shape), out.stride()
        self.o_strides = pack_strides((out if out.dim() == 4 else out.unsqueeze(0)).stride(), options)
        self.lse_shape = None if lse is None else tuple(lse.shape)
        self.inputs = pack_inputs(extras.captured if extras and extras.captured else Captured())

    def _inputs_of(self, captured: Captured) -> "array[int]":
        if captured.numbers:
            return pack_inputs(captured)
        inputs = self.inputs[:]
        for i, x in enumerate(captured.tensors):
            inputs[i * _INPUT_WORDS + _INPUT_DATA_WORD] = x.data_ptr()
        return inputs

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        given: Mapping[str, Any],
        traced: TracedFunctions | None = None,
    ) -> Tensor | tuple[Tensor, Tensor] | None:
        """Return what `attention` does, or None if these addresses need copies, or the run was refused."""
        call = self.call
        if call.plan is None or (out is not None and out.data_ptr() in (q.data_ptr(), k.data_ptr(), v.data_ptr())):
            return None
        if out is not None:
            result = out
        elif call.keeps_dtype:  # passing a dtype would cost host time
            result = q.new_empty_strided(self.out_shape, self.out_strides)
        else:
            result = q.new_empty_strided(self.out_shape, self.out_strides, dtype=call.out_dtype)
        lse = None if self.lse_shape is None else q.new_empty(self.lse_shape, dtype=torch.float32)
        words = self.template.filled(given)
        if traced is not None and traced.text is not None:
            inputs = self._inputs_of(traced.captured)
            words[_INPUTS_WORD] = inputs.buffer_info()[0]
        tail = words.tobytes()
        if call.launch(call.plan, q, k, v, result, self.o_strides, 0 if lse is None else lse.data_ptr(), tail):
            return None
        if out is not None:
            mark_written(out)
        return result if lse is None else (result, lse)


class RepeatedAppend:
    """An append without a rotary embedding."""

    def __init__(self, plan: c.Plan, fields: dict[str, object], given: Mapping[str, Any]) -> None:
        self.plan, self.ordinal = plan, given["k_cache"].device.index or 0
        self.template = _Template(bytes(c.HelperArgs(size=sizeof(c.HelperArgs), **fields)), 0, _APPEND_PLACES, given)

    def __call__(self, given: Mapping[str, Any]) -> None:
        words = self.template.filled(given)
        words[c.HelperArgs.stream.offset // 8] = current_stream(self.ordinal)
        c.check(c.library.fk_run(self.plan.handle, words.tobytes()))
        mark_written(given["k_cache"], given["v_cache"])
