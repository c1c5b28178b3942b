"""torch.compile, the operators and autocast."""

import re

import pytest
import torch
from support import DEVICE, FULL, integers, randn, random_qkv, starts_of
from torch.utils.checkpoint import checkpoint

import flashkiln
from flashkiln import attention, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

BACKEND = "inductor" if FULL else "aot_eager"  # the same tracing, without compiling what is around the operators


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "dynamic": True, "backend": BACKEND} | options)


def results(function, *inputs):
    """All that it returns, and the gradients of its floats."""
    torch.manual_seed(1)
    inputs = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    outs = function(*inputs)
    outs = outs if isinstance(outs, tuple) else (outs,)
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    flows = [torch.randn(x.shape).to(x) for x in outs]
    return *outs, *torch.autograd.grad(outs, leaves, flows)


def assert_same(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        torch.testing.assert_close(one, other, atol=2**-7, rtol=2**-7, check_stride=True)


def heads_first(q_len, kv_len, heads=2):
    return [x.transpose(1, 2).contiguous() for x in random_qkv(q_len, kv_len, 2, heads, dim=32)]


@pytest.mark.parametrize("on_device", [False, True], ids=["int", "tensor"])
def test_26_packed_attention_compiles_once_for_all_lengths(on_device):
    def layer(q, k, v, starts, longest):
        return flash_attn_varlen_func(q.transpose(0, 1), k, v, starts, starts, longest, longest, causal=True)

    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)

    traced = compiled(layer, backend=counting)
    for lengths in ((30, 70), (100, 0, 37), (12, 300, 100, 100)):
        tokens, longest = sum(lengths), integers(max(lengths)) if on_device else max(lengths)
        inputs = randn(2, tokens, 32), randn(tokens, 2, 32), randn(tokens, 2, 32), starts_of(*lengths), longest
        assert_same(results(traced, *inputs), results(layer, *inputs))
    assert len(graphs) == 1
    assert not re.search(r"_local_scalar_dense|\.item\(|\.tolist\(", graphs[0].code)


CALLS = {
    "sdpa": lambda q, k, v, _: flashkiln.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=q.size(3) ** -0.25
    ),
    "copied": lambda q, k, v, _: flashkiln.scaled_dot_product_attention(
        *(x[..., :29].transpose(1, 2) for x in (q, k, v)), is_causal=True
    ),
    "merged": lambda q, k, v, _: flashkiln.merge_states(
        *attention(q, k[:, :9], v[:, :9], causal=True, causal_offset=q.size(1), return_lse=True),
        *attention(q, k[:, 9:], v[:, 9:], causal=True, return_lse=True),
    ),
    "learnt": lambda q, k, v, bias: attention(q, k, v, mask=bias > -1, bias=bias, sinks=q[0, 0, :, 0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_calls_match_eager_ones(name):
    traced = compiled(CALLS[name])
    for length in (40, 71):
        inputs = *random_qkv(length, length, 2, 2, dim=32), randn(length, length) if name == "learnt" else None
        assert_same(results(traced, *inputs), results(CALLS[name], *inputs))


def test_a_compiled_step_appends_to_its_cache():
    def step(q, k_cache, v_cache, k, v, cos, sin, lengths):
        return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths), k_cache, v_cache

    (q, k, v), caches, tables = random_qkv(1, 1, 2, 2, dim=32), randn(2, 2, 50, 2, 32), randn(2, 50, 8)
    rest = k, v, *tables, integers([7, 30])
    own = [x.clone() for x in caches]
    assert_same([compiled(step)(q, *own, *rest)[0], *own], step(q, *caches, *rest))


def test_the_bare_backward_compiles():
    def gradients(q, k, v, d_out):
        return tuple(
            flashkiln.attention_backward(
                q, k, v, *attention(q, k, v, causal=True, return_lse=True), d_out, causal=True
            )[:3]
        )

    inputs = *random_qkv(40, 40, 2, 2, dim=32), randn(2, 40, 2, 32)
    assert_same(compiled(gradients)(*inputs), gradients(*inputs))


def test_opcheck():
    from flashkiln._operators import flatten
    from flashkiln._options import Extras, Options

    ops, fields = torch.ops.flashkiln, flatten(Options(heads_first=True, right=0, lse=True), Extras())
    q, k, v = heads_first(20, 30)
    out, lse = ops.attention(q, k, v, *fields)
    torch.library.opcheck(ops.attention.default, (*(x.clone().requires_grad_() for x in (q, k, v)), *fields))
    torch.library.opcheck(ops.attention_backward.default, (q, k, v, out, out.clone(), lse, None, False, *fields))
    part = out.transpose(1, 2).contiguous(), lse
    torch.library.opcheck(ops.merge.default, (*part, *(x.clone() for x in part)))
    q, k, v = random_qkv(1, 1, 2, 2, dim=32)
    cache, rotary = (integers([7, 30]), 1, None, None), (randn(50, 8), randn(50, 8), False)
    torch.library.opcheck(
        ops.append.default, (*random_qkv(1, 50, 2, 2, dim=32)[1:], k, v, q, *cache, *rotary, *[None] * 6)
    )


def test_autocast_and_checkpoints_inside_a_compiled_graph():
    def layer(q, k, v):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(flash_attn_func, q.float(), k.half().float(), v, causal=True, use_reentrant=False)

    inputs = [x.half().bfloat16() for x in random_qkv(40, 40, 2, 2, dim=32)]
    wanted = results(lambda *x: flash_attn_func(*x, causal=True), *inputs)
    assert_same(results(layer, *inputs), wanted)
    assert_same(results(compiled(layer), *inputs), wanted)


@pytest.mark.gpu
def test_compiled_cuda_graphs_replay():
    def layer(q, k, v):
        return flash_attn_func(q, k, v, causal=True)

    traced = compiled(layer, mode="reduce-overhead", dynamic=False)
    for _ in range(4):
        inputs = random_qkv(300, 300, 2, 2, dim=32)
        assert_same(results(traced, *inputs), results(layer, *inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
