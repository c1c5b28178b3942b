"""route_sdpa must never change a result."""

import contextlib
import functools
import logging
import random
import threading

import pytest
import torch
from support import DEVICE, FULL, randn, random_qkv
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import flashkiln
from flashkiln import route_sdpa

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning")
PYTORCHS = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    flashkiln._routing._reported.clear()


@pytest.fixture
def launches(monkeypatch):
    """Gains an item for each call that our kernels serve."""
    seen, run = [], flashkiln._call._run
    monkeypatch.setattr(flashkiln._call, "_run", lambda *given: seen.append(1) or run(*given))
    return seen


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def heads_first(q_len, kv_len, heads=2, **options):
    return [x.transpose(1, 2).contiguous() for x in random_qkv(q_len, kv_len, 2, heads, **{"dim": 32} | options)]


def test_routing_reaches_every_name_and_ends_with_its_block():
    inputs = heads_first(40, 40)
    ours = flashkiln.scaled_dot_product_attention(*inputs, is_causal=True)
    assert not torch.equal(PYTORCHS(*inputs, is_causal=True), ours)
    with pytest.raises(ZeroDivisionError), route_sdpa():  # noqa: PT012
        with route_sdpa("e4m3"):
            assert torch.equal(scaled_dot_product_attention(*inputs, None, 0.0, True), ours)  # short, so in 16 bits
        assert torch.equal(functional.scaled_dot_product_attention(*inputs, is_causal=True), ours)
        traced = compiled(lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True))
        assert torch.equal(traced(*inputs), ours)
        raise ZeroDivisionError
    assert functional.scaled_dot_product_attention is scaled_dot_product_attention is PYTORCHS
    assert not torch.equal(traced(*inputs), ours)


def precision_in_force(inputs):
    """Of a routed call, or "PyTorch" if it is not routed."""
    out = functional.scaled_dot_product_attention(*inputs, is_causal=True)
    ours = functools.partial(flashkiln.scaled_dot_product_attention, *inputs, is_causal=True)
    is_routed = functional.scaled_dot_product_attention is not PYTORCHS
    return next(p for p in ("e4m3", None) if torch.equal(out, ours(precision=p))) if is_routed else "PyTorch"


def test_long_keys_are_quantised_unless_one_named_cause_prevents_it(caplog):
    q, k, v = inputs = heads_first(8, 1100, heads=1)
    traced = compiled(lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True))
    with caplog.at_level(logging.WARNING, "flashkiln"), route_sdpa(precision="e4m3"):
        assert precision_in_force(inputs) == "e4m3"
        assert torch.equal(traced(*inputs), scaled_dot_product_attention(*inputs, is_causal=True))
        with route_sdpa():
            assert torch.equal(traced(*inputs), scaled_dot_product_attention(*inputs, is_causal=True))
        scaled_dot_product_attention(*inputs, torch.zeros(8, 1100, dtype=q.dtype, device=DEVICE))
        wide = flashkiln.scaled_dot_product_attention(*inputs, is_causal=True)
        assert torch.equal(scaled_dot_product_attention(q.requires_grad_(), k, v, is_causal=True), wide)
    causes = [message for message in caplog.messages if "16 bits" in message]
    assert causes == [f"calls with {cause} stay in 16 bits" for cause in ("an additive mask", "gradients")]
    with pytest.raises(ValueError, match="precision is 'fp3'"), route_sdpa("fp3"):
        pass


@pytest.mark.parametrize("seed", range(3))
def test_blocks_may_end_in_any_order(seed):
    draw, inputs = random.Random(seed), heads_first(8, 1100, heads=1)
    blocks = [(route_sdpa(precision), precision) for precision in ("e4m3", None, draw.choice(["e4m3", None]))]
    for block, _ in blocks:
        block.__enter__()
    while blocks:
        assert precision_in_force(inputs) == blocks[-1][1]
        blocks.pop(draw.randrange(len(blocks)) if seed else 0)[0].__exit__(None, None, None)
    assert precision_in_force(inputs) == "PyTorch"
    assert flashkiln._routing.chosen_precision(*inputs, 1100, None) is None


def test_a_thread_keeps_its_own_precision_and_one_without_takes_the_latest():
    inputs, found = heads_first(8, 1100, heads=1), []
    has_begun, may_end = threading.Event(), threading.Event()

    def quantising():
        with route_sdpa("e4m3"):
            has_begun.set()
            may_end.wait(60)

    with route_sdpa():
        other, worker = (
            threading.Thread(target=quantising),
            threading.Thread(target=lambda: found.append(precision_in_force(inputs))),
        )
        other.start()
        has_begun.wait(60)
        worker.start()
        worker.join()
        found.append(precision_in_force(inputs))
        may_end.set()
        other.join()
    assert found == ["e4m3", None]


def test_what_cannot_be_served_goes_on_with_one_line(caplog):
    inputs = heads_first(8, 8)
    wide = [x.float() for x in inputs]
    with caplog.at_level(logging.WARNING, "flashkiln"), route_sdpa():
        for _ in range(2):
            assert torch.equal(scaled_dot_product_attention(*wide), PYTORCHS(*wide))
        assert caplog.messages == ["scaled_dot_product_attention goes on to PyTorch where an input is torch.float32"]
        with pytest.raises(RuntimeError):  # PyTorch's own
            scaled_dot_product_attention(inputs[0][..., :16], *inputs[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["served", "passed on"])
@pytest.mark.parametrize(("bias", "means"), [(causal_lower_right, [2.5, 3.0]), (causal_upper_left, [1.0, 1.5])])
def test_a_causal_bias_keeps_its_meaning(bias, means, dtype):
    def by_name(*inputs):
        return functional.scaled_dot_product_attention(*inputs)

    q, k, v = (x.zero_() for x in heads_first(2, 5, dtype=dtype))
    v += torch.arange(1, 6, device=DEVICE).view(5, 1)
    with route_sdpa():
        for function in (by_name, PYTORCHS, torch.compile(by_name, backend="aot_eager")):
            torch.testing.assert_close(function(q, k, v, bias(2, 5))[0, 0, :, 0].tolist(), means, atol=1e-5, rtol=0)


def test_a_causal_bias_is_never_read_as_a_tensor():
    q, k, v = heads_first(2, 5)
    with pytest.raises(ValueError, match=r"CausalBias for the lengths \(3, 5\)"):
        flashkiln.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 5))
    with pytest.raises(NotImplementedError, match="the bias is a CausalBias"):
        flashkiln.attention(q, q, q, bias=causal_lower_right(2, 2))


def test_subclasses_and_modes_recognise_pytorchs_function():
    def handle(function, args, kwargs):
        if function is functional.scaled_dot_product_attention:
            return "recognised"
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs or {})

    class Special(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return handle(function, args, kwargs)

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return handle(function, args, kwargs)

    q, k, v = heads_first(8, 8)
    with route_sdpa():
        assert scaled_dot_product_attention(q, k, v, randn(8, 8).as_subclass(Special)) == "recognised"
        assert scaled_dot_product_attention(q, k, value=v.as_subclass(Special)) == "recognised"
        with Mode():
            assert scaled_dot_product_attention(q, k, v) == "recognised"
        assert functional.scaled_dot_product_attention is not PYTORCHS


def test_a_chosen_backend_is_honoured(launches):
    def layer(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(*inputs, is_causal=True)

    inputs = heads_first(40, 40)
    wanted = layer(*inputs)
    with route_sdpa():
        assert torch.equal(layer(*inputs), wanted)
        assert torch.equal(compiled(layer)(*inputs), wanted)
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
            scaled_dot_product_attention(*inputs, is_causal=True)
        assert not launches
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            scaled_dot_product_attention(*inputs, is_causal=True)
    assert launches


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(("dim", "learns", "is_served"), [(384, False, True), (384, True, False), (640, False, False)])
def test_large_heads_are_served_where_there_is_a_kernel(dim, learns, is_served, wrap, launches):
    inputs = [x.requires_grad_(learns) for x in heads_first(8, 8, heads=1, dim=dim)]
    with route_sdpa():
        out = wrap(lambda *x: functional.scaled_dot_product_attention(*x))(*inputs)
    assert bool(launches) == is_served
    torch.testing.assert_close(out, PYTORCHS(*inputs), atol=0.03, rtol=0)


# ---- One small model, with and without routing, under everything that PyTorch can do to it

MASKS = {
    "none": lambda q, k: {},
    "is_causal": lambda q, k: {"is_causal": True},
    "boolean": lambda q, k: {"attn_mask": (randn(2, 1, q, k) > 0).index_fill(-1, torch.tensor(0).to(DEVICE), True)},
    "padding": lambda q, k: {"attn_mask": torch.arange(k, device=DEVICE).expand(2, 1, 1, k) < k - 2},
    "additive": lambda q, k: {"attn_mask": randn(q, k)},
    "lowest": lambda q, k: {"attn_mask": torch.full((q, k), torch.finfo(torch.bfloat16).min).triu(2).to(randn())},
    "learnt": lambda q, k: {"attn_mask": torch.nn.Parameter(randn(2, q, k))},
    "lower right": lambda q, k: {"attn_mask": causal_lower_right(q, k)},
    "upper left": lambda q, k: {"attn_mask": causal_upper_left(q, k)},
}


class Model(torch.nn.Module):
    def __init__(self, q_len, kv_heads, scale, attn_mask=None, is_causal=False):
        super().__init__()
        self.weights = torch.nn.Parameter(randn(3, 32, 32) / 6)
        self.q_len, self.kv_heads, self.scale, self.mask, self.is_causal = q_len, kv_heads, scale, attn_mask, is_causal

    def forward(self, x):
        q, k, v = x[:, :, : self.q_len] @ self.weights[0], x @ self.weights[1], x @ self.weights[2]
        k, v, grouped = k[:, : self.kv_heads], v[:, : self.kv_heads], self.kv_heads < 2
        out = functional.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.is_causal, scale=self.scale, enable_gqa=grouped
        )
        return out.tanh() + q


def trained(model, x, run=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = (model if run is None else run)(x)
    out.float().square().sum().backward()
    return out, x.grad, *(parameter.grad for parameter in model.parameters())


def within(context):
    def run(model, x):
        with context():
            return trained(model, x) if torch.is_grad_enabled() else [model(x)]

    return run


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(-1))))


def twice(model, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(model(x).float().square().sum(), x, create_graph=True)
    return first, *torch.autograd.grad(first.float().square().sum(), list(model.parameters()))


def batched_gradients(model, x):
    out = model(x := x.detach().requires_grad_())
    return torch.autograd.grad(out, x, torch.stack([out, out.flip(-1)]).detach(), is_grads_batched=True)


def checkpointed(**options):
    return lambda model, x: trained(model, x, lambda y: checkpoint(model, y, use_reentrant=False, **options))


def saving_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


def loss_of(model):
    return lambda x: model(x).float().square().sum()


class Idle(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


# Each gives tensors from a model and its input. Tracers record other values than they replay.
WAYS = {
    "eager": trained,
    "jit.trace": lambda model, x: trained(model, x, torch.jit.trace(model, -x, check_trace=False)),
    "jit.script": lambda model, x: [torch.jit.script(self_attention)(model(x))],
    "fx.symbolic_trace": lambda model, x: [torch.fx.symbolic_trace(model)(x)],
    "make_fx": lambda model, x: trained(model, x, make_fx(model)(-x)),
    "make_fx before dispatch": lambda model, x: [make_fx(model, pre_dispatch=True)(-x)(x)],
    "export": lambda model, x: [torch.export.export(model, (-x,)).module()(x)],
    "strict export": lambda model, x: [torch.export.export(model, (-x,), strict=True).module()(x)],
    "compile": lambda model, x: trained(model, x, torch.compile(model, backend="aot_eager", fullgraph=True)),
    "compiled grad": lambda model, x: [torch.compile(torch.func.grad(loss_of(model)), backend="aot_eager")(x)],
    "vmap": lambda model, x: [torch.vmap(model)(torch.stack([x, -x]))],
    "grad": lambda model, x: [torch.func.grad(loss_of(model))(x)],
    "vmap of grad": lambda model, x: [torch.vmap(torch.func.grad(loss_of(model)))(torch.stack([x, -x]))],
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.flip(-1),)),
    "functionalize": lambda model, x: [torch.func.functionalize(model)(x)],
    "dual": dual,
    "double backward": twice,
    "batched gradients": batched_gradients,
    "checkpoint": checkpointed(),
    "selective checkpoint": checkpointed(context_fn=saving_everything),
    "save_on_cpu": within(torch.autograd.graph.save_on_cpu),
    "no_grad": within(torch.no_grad),
    "inference_mode": within(torch.inference_mode),
    "autocast": lambda model, x: within(lambda: torch.autocast(DEVICE, torch.bfloat16))(model, x.float()),
    "math backend": within(lambda: sdpa_kernel(SDPBackend.MATH)),
    "flop counter": within(lambda: FlopCounterMode(display=False)),
    "function mode": within(Idle),
    "default device": within(lambda: torch.device(DEVICE)),
}
SERVED = {"eager", "compile", "batched gradients", "checkpoint", "selective checkpoint", "save_on_cpu"}
SERVED |= {"double backward", "no_grad", "inference_mode", "autocast", "flop counter", "default device"}

COMPILING = {"export", "strict export", "compile", "compiled grad"}  # the quick tests try one mask with each


def self_attention(x):
    return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def unrouted(way, model, x):
    """PyTorch's results, and a backend that gives them. Its fused ones lack forward and second derivatives."""
    for backend in (contextlib.nullcontext, functools.partial(sdpa_kernel, SDPBackend.MATH)):
        torch.compiler.reset()
        with contextlib.suppress(Exception), backend():
            results = WAYS[way](model, x)
            if not any(isinstance(result, CausalBias) for result in results):  # or it took the bias for a tensor
                return results, backend
    return None, None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_model_gives_the_same_with_and_without_routing(way, launches):
    draw, compared = random.Random(way), 0
    masks = draw.sample(list(MASKS), len(MASKS))
    enough = len(masks) if FULL or way not in COMPILING else 1
    for mask in masks:
        kv_len = draw.randint(4, 20)
        q_len, x = draw.randint(1, kv_len), randn(2, 2, kv_len, 32)
        model = Model(q_len, draw.randint(1, 2), draw.choice([None, 0.1]), **MASKS[mask](q_len, kv_len))
        wanted, backend = unrouted(way, model, x)
        if wanted is None:  # PyTorch itself raises
            continue
        torch.compiler.reset()
        launches.clear()
        with backend(), route_sdpa():
            found = WAYS[way](model, x)
        assert launches or way not in SERVED or backend is not contextlib.nullcontext, mask
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), mask
            assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm() + 1e-3, mask
        if (compared := compared + 1) == enough:
            break
    assert compared >= min(enough, 7), "PyTorch raises for too many masks"


def test_a_second_derivative_works_where_pytorch_has_one(launches):
    def second(x):  # on three axes PyTorch takes its math backend unasked
        out = functional.scaled_dot_product_attention(x, x, x.flip(1), is_causal=True)
        (first,) = torch.autograd.grad(out.float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.float().square().sum(), x)[0].float()

    x = (randn(2, 9, 32) / 2).requires_grad_()
    wanted = second(x)
    with route_sdpa():
        assert (second(x) - wanted).norm() <= 0.03 * wanted.norm()
    assert launches
