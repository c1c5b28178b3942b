"""Mask and score functions from Python. The reference calls the same function on real tensors."""

import math
import random

import pytest
import torch
from support import DEVICE, SEEDS, assert_near_exact, integers, needs_full, randn, starts_of
from torch.nn.attention import flex_attention as flex
from torch.utils.flop_counter import FlopCounterMode

import flashkiln
from flashkiln import attention, flex_attention
from flashkiln._functions import _trace, _trace_or_recall
from flashkiln._trace import _float_bits


def heads_first(q_len, kv_len, batch=1, heads=2, kv_heads=None, dim=32):
    shapes = (heads, q_len), (kv_heads or heads, kv_len), (kv_heads or heads, kv_len)
    return [randn(batch, *shape, dim) for shape in shapes]


def plain_flex(q, k, v, score_mod=None, mask_mod=None, shift=0, first_batch=0):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * q.size(3) ** -0.5
    b, h, query, key = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    indices = b + first_batch, h, query + shift, key
    scores = scores if score_mod is None else score_mod(scores, *indices).to(q.dtype)
    visible = (scores > -math.inf) & (True if mask_mod is None else mask_mod(*indices))
    is_empty = ~visible.any(3, keepdim=True)
    return scores.masked_fill(~visible, -math.inf).masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0) @ v


def assert_trains(ours, reference, inputs, tables=()):
    """Both functions take q, k, v and the learned tables. The rule is that of `assert_trains_accurately`."""
    d_out = torch.randn_like(inputs[0])

    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        leaves += [x.detach().to(torch.promote_types(x.dtype, dtype)).requires_grad_() for x in tables]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype), materialize_grads=True)

    found = results(ours, torch.bfloat16), results(reference, torch.float64), results(reference, torch.bfloat16)
    for i, three in enumerate(zip(*found, strict=True)):
        assert_near_exact(
            *three, 3 if i else 2, torch.bfloat16, ("O", "dQ", "dK", "dV", "a table's gradient")[min(i, 4)]
        )


def assert_flex_trains(inputs, **mods):
    assert_trains(lambda *x: flex_attention(*x, enable_gqa=True, **mods), lambda *x: plain_flex(*x, **mods), inputs)


def causal(_b, _h, q, k):
    return q >= k


def window_of(width):
    return lambda _b, _h, q, k: (q >= k) & (q - k < width)


def documents_of(*rows):
    ids = torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in rows]).to(DEVICE)
    return lambda b, _h, q, k: ids[b, q] == ids[b, k]


def test_documents_within_a_window_train():
    mask_mod = flex.and_masks(documents_of((150, 7, 243), (399, 1)), window_of(200))
    assert_flex_trains(heads_first(400, 400, batch=2, heads=2, kv_heads=1), mask_mod=mask_mod)


def test_a_tensor_may_be_indexed_one_axis_at_a_time():
    ids, inputs = integers([[0, 0, 1, 1, 1], [0, 1, 1, 2, 2]]), heads_first(5, 5, batch=2)
    apart, together = (lambda b, _h, q, k: ids[b][q] == ids[b][k]), (lambda b, _h, q, k: ids[b, q] == ids[b, k])
    assert torch.equal(flex_attention(*inputs, mask_mod=apart), flex_attention(*inputs, mask_mod=together))


def test_a_soft_cap_with_alibi_trains():
    def score_mod(score, _b, h, q, k):
        return 3 * torch.tanh(score / 3) + torch.exp2(-(h + 5.0)) * (k - q)

    assert_flex_trains(heads_first(150, 210), score_mod=score_mod)


@needs_full
def test_a_score_of_minus_infinity_hides_its_key_and_may_hide_a_row():
    def score_mod(score, _b, _h, q, k):
        return torch.where(q - 3 >= k, score, -math.inf)

    assert_flex_trains(heads_first(140, 140), score_mod=score_mod)


@needs_full
def test_a_hidden_score_may_be_nan():
    def score_mod(score, _b, _h, q, k):
        return score * torch.sqrt((q - k) / 100)

    def harmless(score, b, h, q, k):  # PyTorch's own gradient would be NaN
        return score_mod(score, b, h, torch.maximum(q, k), k)

    def no_band(b, _h, q, k):
        return q >= k + b

    inputs = heads_first(140, 140, batch=1)
    assert_trains(
        lambda *x: flex_attention(*x, score_mod, mask_mod=no_band), lambda *x: plain_flex(*x, harmless, causal), inputs
    )


def learned_score(table, gains):
    return lambda s, _b, h, q, k: s * gains[h] + table[h, (k - q).clamp(-20, 20)] * table[0][q % 3]


def test_captured_tables_get_gradients():
    tables = randn(2, 82, dtype=torch.float32)[:, ::2], 1 + randn(2, dtype=torch.float32) / 4
    assert_trains(
        lambda q, k, v, *more: flex_attention(q, k, v, learned_score(*more), mask_mod=causal),
        lambda q, k, v, *more: plain_flex(q, k, v, learned_score(*more), causal),
        heads_first(170, 150),
        tables,
    )


# ---- Random expressions


def random_integer(rng, depth, table):
    if not depth:
        return rng.choice(["q", "k", "q", "k", "h", "b", f"(q * 0 + {rng.randint(-40, 40)})"])
    a, b = (random_integer(rng, rng.randrange(depth), table) for _ in range(2))
    divisor = rng.choice([-7, -1, 3, 16, 50, f"({b} % 9 + 1)", f"(-1 - {b} % 5)"])
    forms = f"{a} + {b}", f"{a} - {b}", f"{a} * {rng.randint(-3, 3)}", f"{a} // {divisor}", f"{a} % {divisor}"
    forms += f"abs({a})", f"torch.minimum({a}, {b})", f"{a} ^ {b}", f"~{a} >> 2", f"{table}[{a} % 60 - 30]"
    return f"({rng.choice(forms)})"


def random_test(rng, depth):
    if not depth:
        a, b = random_integer(rng, 3, "steps"), random_integer(rng, 2, "steps")
        return f"({a} {rng.choice(['<', '<=', '>', '>=', '!=', '=='])} {b})"
    a, b = random_test(rng, depth - 1), random_test(rng, depth - 1)
    return rng.choice([f"({a} & {b})", f"({a} | {b})", f"(~{a} | {b})", f"({a} ^ {b})"])


def random_score(rng, depth):
    if not depth:
        return rng.choice(["s", "s", f"(s + {random_integer(rng, 2, 'steps')} % 7 / 5)", "(s * weights[k % 30])"])
    a, b = random_score(rng, depth - 1), random_score(rng, rng.randrange(depth))
    forms = f"{a} + {b}", f"0.5 * {a} - {b}", f"{a} * {b}.tanh()", f"{a} / (1 + {b} ** 2)", f"-{a}.sigmoid()"
    forms += f"torch.log(2 + {a}.square())", f"(1 + {a} * {a}).sqrt()", f"torch.where({random_test(rng, 0)}, {a}, {b})"
    return f"({rng.choice(forms)})"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=needs_full) for seed in range(1, SEEDS // 2))])
def test_random_functions_train(seed):
    rng = random.Random(seed)
    names = {"torch": torch, "steps": integers([rng.randint(-50, 200) for _ in range(30)])}
    mask_mod = eval(f"lambda b, h, q, k: {random_test(rng, 1)}", names)
    score = f"lambda s, b, h, q, k: {random_score(rng, 2)}"
    assert_trains(
        lambda q, k, v, w: flex_attention(q, k, v, eval(score, names | {"weights": w}), mask_mod=mask_mod),
        lambda q, k, v, w: plain_flex(q, k, v, eval(score, names | {"weights": w}), mask_mod),
        heads_first(rng.randint(100, 300), rng.randint(100, 300), batch=2),
        [randn(30, dtype=torch.float32)],
    )


# ---- Skipping


@pytest.mark.parametrize("variant", ["wgmma", pytest.param("warp", marks=needs_full)])
@pytest.mark.parametrize("kv_len", [2048, pytest.param(40000, marks=needs_full)])
def test_hidden_blocks_are_not_read(kv_len, variant):
    """A block that is read would spread its NaN, since a weight of 0 still multiplies it."""
    is_shown = torch.zeros(kv_len, dtype=torch.bool, device=DEVICE)
    is_poisoned = torch.ones_like(is_shown)
    for start in (kv_len // 8, kv_len // 2, kv_len - 20):
        is_shown[start : start + 10], is_poisoned[max(start - kv_len // 10, 0) : start + kv_len // 10] = True, False

    def mask_mod(_b, _h, _q, k):
        return is_shown[k]

    q, k, v = heads_first(5, kv_len, heads=1)
    poisoned = v.masked_fill(is_poisoned.view(-1, 1), math.nan)
    out = attention(*(x.transpose(1, 2) for x in (q, k, poisoned)), mask_mod=mask_mod, variant=variant).transpose(1, 2)
    exact = plain_flex(q.double(), k.double(), v.double(), mask_mod=mask_mod)
    assert_near_exact(out, exact, plain_flex(q, k, v, mask_mod=mask_mod), 2, torch.bfloat16)


def test_new_lengths_tensors_and_numbers_compile_nothing():
    def run(length, width):
        mask_mod = flex.and_masks(documents_of((length - 9, 9), (1, length - 1)), window_of(width))
        inputs = heads_first(length, length, batch=2, kv_heads=1)
        exact = plain_flex(*(x.double() for x in inputs), mask_mod=mask_mod)
        out = flex_attention(*inputs, enable_gqa=True, mask_mod=mask_mod)
        assert_near_exact(out, exact, plain_flex(*inputs, mask_mod=mask_mod), 2, torch.bfloat16)

    run(40, 20)
    flashkiln.allow_jit(False)
    try:
        run(300, 1)
    finally:
        flashkiln.allow_jit(True)


# ---- Beside other features


def test_the_tokens_of_an_image_see_each_other_in_a_paged_mixed_step():
    new, lengths, page = (70, 1, 3), (200, 300, 3), 16
    image = torch.full((3, 304), -1, device=DEVICE)
    image[0, 150:190], image[1, 10:50], image[2, :2] = 0, 0, 4

    def mask_mod(b, _h, q, k):
        return (k <= q) | ((image[b, q] >= 0) & (image[b, q] == image[b, k]))

    q, (k, v) = randn(sum(new), 4, 32), randn(2, 57, page, 2, 32)
    table = integers(torch.randperm(57).view(3, 19))
    out = attention(
        q, k, v, q_starts=starts_of(*new), kv_lengths=integers(lengths), page_table=table, mask_mod=mask_mod
    )
    for b, (own_q, own_out) in enumerate(zip(q.split(new), out.split(new), strict=True)):
        own = own_q, *(x[table[b]].flatten(0, 1)[: lengths[b]] for x in (k, v))
        exact, plain = (
            plain_flex(*(x.to(dtype).transpose(0, 1)[None] for x in own), None, mask_mod, lengths[b] - new[b], b)
            for dtype in (torch.float64, q.dtype)
        )
        assert_near_exact(own_out.transpose(0, 1)[None], exact, plain, 2, torch.bfloat16)


@needs_full
def test_a_window_that_looks_ahead_does_not_move_a_functions_query():
    def score_mod(score, _b, _h, q, _k):
        return score * (q % 3)

    def ours(*inputs):
        return attention(*(x.transpose(1, 2) for x in inputs), window=(None, 4), score_mod=score_mod).transpose(1, 2)

    assert_trains(ours, lambda *x: plain_flex(*x, score_mod, lambda _b, _h, q, k: k <= q + 4, 20), heads_first(30, 50))


def test_a_block_mask_applies_its_function_only_to_partial_blocks():
    def lists(*rows):
        return integers([[[len(row) for row in rows]]]), integers([[[[*row, 0, 0, 0][:3] for row in rows]]])

    partial, full = lists([0], [], [2, 0]), lists([2], [1], [])
    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, (64, 128), causal, seq_lengths=(190, 300))
    kinds = integers([[1, 0, 2], [0, 2, 0], [1, 0, 1]])

    def mask_mod(_b, _h, q, k):
        return kinds[q // 64, k // 128] > (q < k)

    inputs = heads_first(190, 300, batch=2)
    assert_trains(
        lambda *x: flex_attention(*x, block_mask=block_mask), lambda *x: plain_flex(*x, None, mask_mod), inputs
    )
    block_mask.full_kv_num_blocks.zero_()
    assert not flex_attention(*inputs, block_mask=block_mask)[:, :, 64:128].any()
    with pytest.raises(ValueError, match=r"made for the lengths \(190, 300\)"):
        flex_attention(*heads_first(8, 8), block_mask=block_mask)


# ---- Under PyTorch's tracers


@pytest.mark.parametrize("watcher", ["mode", "grad", "compile"])
def test_watched_calls_give_the_same_bits(watcher):
    inputs = heads_first(70, 50)
    tables = randn(2, 41, dtype=torch.float32).requires_grad_(), torch.ones(2, device=DEVICE, requires_grad=True)

    def loss(q, table, gains):
        return flex_attention(q, *inputs[1:], learned_score(table, gains), mask_mod=causal).float().square().sum()

    def gradients(function):
        leaves = inputs[0].detach().requires_grad_(), *tables
        return torch.autograd.grad(function(*leaves), leaves)

    if watcher == "mode":
        with FlopCounterMode(display=False):
            watched = gradients(loss)
    elif watcher == "grad":
        watched = torch.func.grad(loss, (0, 1, 2))(inputs[0], *tables)
    else:
        watched = gradients(torch.compile(loss, backend="aot_eager", fullgraph=True))
    eager = gradients(loss)
    assert torch.equal(watched[0], eager[0])
    torch.testing.assert_close(watched[1:], eager[1:], atol=1e-3, rtol=1e-4)  # these are sums in any order


@pytest.mark.gpu
def test_a_cuda_graph_reads_captured_tensors_when_it_is_replayed():
    inputs, width = heads_first(300, 300), integers(5)
    flex_attention(*inputs, mask_mod=window_of(width))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(*inputs, mask_mod=window_of(width))
    width.fill_(200)
    graph.replay()
    assert torch.equal(out, flex_attention(*inputs, mask_mod=window_of(width)))


# ---- Refusals


def endless(_b, _h, q, k):
    while True:
        q = q + k


@pytest.mark.parametrize(
    ("mask_mod", "error", "message"),
    [
        (lambda _b, _h, q, k: q >= k and k > 2, NotImplementedError, "torch.where"),
        (lambda _b, _h, q, k: any(k == i for i in range(q)), NotImplementedError, r"range\(q\)"),
        (lambda _b, _h, q, _k: torch.sin(q) > 0, NotImplementedError, "the operator sin"),
        (lambda _b, _h, q, _k: q.cumsum(0) > 0, NotImplementedError, "the operator cumsum"),
        (endless, NotImplementedError, "over 512 operations"),
        (lambda _b, _h, q, _k: q < 2**40, NotImplementedError, "32 bits"),
        (lambda _b, _h, q, _k: q < torch.ones(3, device=DEVICE), NotImplementedError, "index it first"),
        (lambda _b, _h, q, _k: torch.ones(3, 3, device=DEVICE)[q], NotImplementedError, "each axis needs one"),
        (lambda _b, _h, q, _k: torch.ones(3, 3, device=DEVICE)[q, :], NotImplementedError, "a slice"),
        (lambda _b, _h, q, k: (q / 2 & k) > 0, ValueError, "integers, not floats"),
        (lambda _b, _h, q, k: q - k, ValueError, "must give a boolean"),
        (lambda _b, _h, _q, _k: None, NotImplementedError, "a NoneType"),
        (torch.ones(3), TypeError, "must be a function"),
    ],
)
def test_what_cannot_be_traced_is_refused(mask_mod, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*heads_first(8, 8), mask_mod=mask_mod)


class Settings:
    reach = 1


def test_a_trace_is_reused_only_while_all_that_a_function_reads_is_unchanged():
    q, settings, table = randn(1), Settings(), integers([1, 2, 3])
    reach, other, scale = 1, table, 0.0

    def inner(q, k):
        return q - k < reach

    def masked(condition):
        return lambda _b, _h, q, k: condition(q, k)

    masks = [
        masked(inner),
        masked(lambda q, k: table[q] == other[k]),
        masked(lambda q, k: q * scale < k + len(table)),
        masked(lambda q, k: q - k < int(table[0])),
        masked(lambda q, k: (2 * table)[q] < k),
        masked(lambda q, k: q - k < settings.reach),
    ]

    def described(text, captured, _band):
        return text, [x.tolist() for x in captured.tensors], [repr(x) for x in captured.numbers]

    def assert_fresh():
        for mask_mod in masks:
            expected = described(*_trace(q.device, mask_mod, None))
            assert all(described(*_trace_or_recall(q.device, mask_mod, None)) == expected for _ in range(3))

    for chosen in [[mask] for mask in masks]:  # they share their outer code, so each runs through the changes alone
        masks, reach, scale, table = chosen, 1, 0.0, integers([1, 2, 3])
        other = table
        assert_fresh()
        reach, scale, settings.reach = 1.0, -0.0, settings.reach + 1
        assert_fresh()
        table[0] += 5
        assert_fresh()
        other = integers([4, 5, 6])
        assert_fresh()
        table = integers([7, 8, 9, 10])
        assert_fresh()


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    q, ids = randn(1), integers([[1, 2, 3]])
    mask_mod = flex.and_masks(lambda b, _h, q, k: ids[b][q] == ids[b, k], lambda _b, _h, q, k: torch.abs(q - k) < 9)
    first, _ = (_trace_or_recall(q.device, mask_mod, None) for _ in range(2))
    monkeypatch.delattr("flashkiln._functions._trace")
    ids = ids + 1
    text, captured, _ = _trace_or_recall(q.device, mask_mod, None)
    assert text == first[0]
    assert captured.tensors[0] is ids


def test_a_mask_is_taken_for_a_band_only_if_it_is_that_band():
    rng, found = random.Random(0), 0
    q, k = torch.arange(40).view(-1, 1), torch.arange(40)

    def side():
        n = rng.randint(-9, 9)
        usual = ["q", "k", "q - k", "k - q", f"q + {n}", f"{n} + k", f"{n}", f"{n} - (k - q)", "abs(q - k)"]
        return rng.choice(usual * 3 + ["q + k", "2 * q", f"{n}.5", "q // 2", "h", f"abs(q - {n})"])

    for _ in range(3000):
        tests = [f"({side()} {rng.choice(['<', '<=', '>', '>=', '=='])} {side()})" for _ in range(rng.randint(1, 2))]
        mask_mod = eval(f"lambda b, h, q, k: {rng.choice([' & ', ' & ', ' | ']).join(tests)}")
        if (band := _trace(q.device, mask_mod, None, finds_band=True).band) is not None:
            left, right = (99 if side is None else side for side in band)
            assert torch.equal((q - k <= left) & (k - q <= right), mask_mod(0, 0, q, k)), tests
            found += 1
    assert found > 100


@pytest.mark.parametrize("diagonal", ["top_left", "bottom_right"])
def test_a_band_runs_on_the_built_in_kernels(diagonal):
    inputs = [x.transpose(1, 2) for x in heads_first(70, 150)]
    mask_mod = flex.and_masks(lambda _b, _h, q, k: q > k, lambda _b, _h, q, k: (q - k).abs() < 30)
    out = attention(*inputs, mask_mod=mask_mod, diagonal=diagonal, causal_offset=2)
    assert torch.equal(out, attention(*inputs, window=(29, -1), diagonal=diagonal, causal_offset=2))
    as_function = attention(*inputs, mask_mod=mask_mod, diagonal=diagonal, causal_offset=2, causal=False)
    torch.testing.assert_close(out, as_function, atol=2e-2, rtol=2e-2)


def test_a_constants_bits_are_those_of_fp32():
    rng = random.Random(0)
    numbers = [0.0, -0.0, 1e-45, 1e-39, 3.4028235e38, 1e39, math.inf, -math.inf, 2 - 2**-25]
    numbers += [rng.uniform(-1, 1) * 2.0 ** rng.randint(-150, 130) for _ in range(1000)]
    bits = torch.tensor(numbers, dtype=torch.float64).float().view(torch.int32).long() % 2**32
    assert list(map(_float_bits, numbers)) == bits.tolist()
