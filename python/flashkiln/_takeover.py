"""route_sdpa: takes over torch.nn.functional.scaled_dot_product_attention, where that cannot change the result.

It rebinds the function's name, because none of PyTorch's hooks will do. A TorchFunctionMode holds for one thread only,
and slows every operation in it. A kernel in the dispatcher, such as PyTorch's registry of flash attention
implementations installs, has no guard in torch.compile, so a compiled graph would keep flashkiln's kernels and
precision after the `with` block has ended. The price of rebinding is that code which compares the name with PyTorch's
function sees a difference; `_pass_on` and `_install` correct for that.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ._attend import autocast
from ._dispatch import has_function_mode, has_tangents, is_jit_tracing, is_transforming, wants_gradient
from ._kernels import Problem, is_supported
from ._library import DEVICE_TYPE
from ._masks import is_causal_bias
from ._narrow import Precision, read_precision
from ._routing import Block, choice, chosen_precision, mask_obstacle, report_once, threads_choice
from ._sdpa import scaled_dot_product_attention

_NAME = "scaled_dot_product_attention"
_MATH_BACKEND = 0  # SDPBackend.MATH
_pytorchs = functional.scaled_dot_product_attention
_lock = threading.RLock()  # guards the blocks, the name bindings and _passing_on
_passing_on: list[None] = []  # an item for each call that needs the name to mean PyTorch's function


def _is_plain(x: object) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter)


def _wants_flash_attention() -> bool:
    """Whether PyTorch's flash attention backend is wanted.

    flashkiln stands in for that backend, so sdpa_kernel turns flashkiln off by disabling it or by putting math first.
    """
    order: list[int] = getattr(torch._C, "_get_sdp_priority_order", list)()
    math_is_first = order[:1] == [_MATH_BACKEND] and torch._C._get_math_sdp_enabled()
    return torch._C._get_flash_sdp_enabled() and not math_is_first


@functools.cache
def _has_kernel(kind: Problem) -> bool:
    return is_supported(kind)


def _serves_wide_heads(
    device: int | None, dtype: torch.dtype, sizes: tuple[int, int], mask: torch.dtype | None, dropout: bool
) -> bool:
    bias = None if mask == torch.bool else mask
    features: dict[str, Any] = {"mask": mask == torch.bool, "bias": bias, "dropout": dropout}
    return _has_kernel(Problem(device=device, dtype=dtype, head_dim=sizes[0], v_head_dim=sizes[1], **features))


def _watcher() -> str | None:
    """Return why PyTorch's own function must run, or None. A transform or tracer may need it, or the user chose it."""
    if is_transforming():
        return "a torch.func transform is active"
    if has_tangents():
        return "forward-mode differentiation is on"
    if is_jit_tracing():
        return "torch.jit.trace is recording"
    if has_function_mode() and not is_compiling():
        return "a TorchFunctionMode is active"
    return None if _wants_flash_attention() else "sdpa_kernel has chosen another backend than flash attention"


def input_obstacle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> str | None:
    """Return why flashkiln cannot serve these inputs, or None. It checks before the call, so it works when compiled."""
    for x in (q, k, v):
        if x.is_nested or x.layout != torch.strided or x.dim() < 2:
            return "an input is not a dense tensor with 2 axes or more"
        if x.device.type != DEVICE_TYPE:
            return f"an input is on {x.device}"
        if x.dtype not in (torch.float16, torch.bfloat16):
            return f"an input is {x.dtype}"
    if dropout >= 1:
        return "dropout drops every weight"
    if max(q.size(-1), v.size(-1)) <= 256:
        return None
    if wants_gradient(q, k, v, mask):
        return "a head size over 256 needs gradients"
    sizes = range(q.size(-1)).stop, range(v.size(-1)).stop  # range() makes torch.compile specialise a dynamic size
    if _serves_wide_heads(q.device.index, q.dtype, sizes, None if mask is None else mask.dtype, bool(dropout)):
        return None
    return "no kernel has heads so large"


def _pass_on(*arguments: Any, **keywords: Any) -> Tensor:
    """Call PyTorch's function. Subclasses and modes compare it with the name, so for them the name is restored."""
    if is_compiling() or not torch.overrides.has_torch_function((*arguments, *keywords.values())):
        return _pytorchs(*arguments, **keywords)
    with _changing_bindings():
        _passing_on.append(None)
    try:
        return _pytorchs(*arguments, **keywords)
    finally:
        with _changing_bindings():
            _passing_on.pop()


class _HigherDerivatives(torch.autograd.Function):
    """Passes flashkiln's result through. A backward under create_graph then takes PyTorch's gradients instead."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, pytorchs: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.pytorchs = pytorchs
        return out.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return d_out, None, *(None for _ in needs)
        inputs = [x.view_as(x) for x in ctx.saved_tensors]  # so that each has its own gradient, even if q is k
        learnt = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(ctx.pytorchs(*inputs), learnt, d_out, create_graph=True))
        return None, None, *(next(gradients) if is_needed else None for is_needed in needs)


def _serve(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, *others: Any, **keywords: Any
) -> Tensor:
    mask_tensor = None if is_causal_bias(mask) else mask
    precision = chosen_precision(q, k, v, k.size(-2), mask_obstacle(mask_tensor, dropout))
    out = scaled_dot_product_attention(q, k, v, mask, dropout, *others, **keywords, precision=precision)
    if not out.requires_grad or dropout or is_compiling():  # PyTorch's dropout would drop other weights
        return out

    def pytorchs(q: Tensor, k: Tensor, v: Tensor, saved_mask: Tensor | None = mask) -> Tensor:
        return _pass_on(q, k, v, saved_mask, 0.0, *others, **keywords)

    learns_mask = mask_tensor is not None and mask_tensor.requires_grad
    result: Tensor = _HigherDerivatives.apply(out, pytorchs, q, k, v, *([mask] if learns_mask else []))
    return result


def _routed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *others: Any,
    **keywords: Any,
) -> Tensor:
    if choice.blocks:
        has_mask_tensor = attn_mask is not None and not is_causal_bias(attn_mask)
        obstacle = _watcher()
        if not (_is_plain(query) and _is_plain(key) and _is_plain(value)) or (
            has_mask_tensor and not _is_plain(attn_mask)
        ):
            obstacle = "an input is not a plain tensor"
        if obstacle is None:
            q, k, v = autocast(query, key, value)
            mask = autocast(attn_mask)[0] if has_mask_tensor and attn_mask is not None else attn_mask
            obstacle = input_obstacle(q, k, v, mask if has_mask_tensor else None, dropout_p)
        if obstacle is None:
            try:
                return _serve(q, k, v, mask, dropout_p, *others, **keywords)
            except (NotImplementedError, ValueError) as error:
                obstacle = str(error).removeprefix("flashkiln: ")
        report_once(f"scaled_dot_product_attention goes on to PyTorch where {obstacle}")
    return _pass_on(query, key, value, attn_mask, dropout_p, *others, **keywords)


@functools.cache
def _install() -> None:
    """Register `_routed` wherever PyTorch knows its own function by identity. Outside a block this changes nothing."""
    from torch.nn.attention.bias import CausalBias  # deferred to here because it imports the compiler

    torch.overrides.get_overridable_functions()  # its first answer is cached, and must list PyTorch's function
    torch.jit._builtins._register_builtin(_routed, f"aten::{_NAME}")
    for question in (_watcher, _serves_wide_heads):
        torch.compiler.assume_constant_result(question)

    # CausalBias would not recognise an alias of PyTorch's function, which would then read the bias's empty storage.
    handle = CausalBias.__dict__["__torch_function__"].__func__

    def handle_either(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_sdpa = function is _pytorchs or function is _routed
        return cls._dispatch(*args, **kwargs or {}) if is_sdpa else handle(cls, function, types, args, kwargs)  # type: ignore[attr-defined]

    CausalBias.__torch_function__ = classmethod(handle_either)  # type: ignore[assignment]


def _rebind(old: object, new: object) -> None:
    """Replace `old` with `new` in every module that has imported the function's name."""
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if names.get(_NAME) is old and name != "torch._C._nn":
            names[_NAME] = new


@contextmanager
def _changing_bindings() -> Iterator[None]:
    """Hold the lock while the blocks or `_passing_on` change, and then rebind the names to match."""
    with _lock:
        was_routed = bool(choice.blocks)
        yield
        if bool(choice.blocks) != was_routed:
            _rebind(*(_routed, _pytorchs) if was_routed else (_pytorchs, _routed))
        if vars(functional)[_NAME] in (_routed, _pytorchs):  # otherwise another library has wrapped it
            vars(functional)[_NAME] = _routed if choice.blocks and not _passing_on else _pytorchs


@contextmanager
def route_sdpa(precision: Precision = None) -> Iterator[None]:
    """Run PyTorch's scaled_dot_product_attention with flashkiln, in every thread, until the last block ends.

    A call that flashkiln cannot serve falls back to PyTorch, and each distinct reason is logged once.

    Args:
        precision: as `attention` takes it. It also governs the flash_attn stand-in and the transformers backend.
            Calls with at most 1,024 keys stay in 16 bits, as do those that low precision cannot serve. A thread takes
            the precision of its own innermost block, or else of the latest block of any thread.
    """
    read_precision(precision)
    block, lists = Block(precision), (choice.blocks, threads_choice.blocks)
    with _changing_bindings():
        _install()
        for blocks in lists:
            blocks.append(block)
    try:
        yield
    finally:
        with _changing_bindings():
            for blocks in lists:
                blocks.remove(block)
