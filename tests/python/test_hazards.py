"""Inputs that have broken attention libraries."""

import ctypes
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BUILD, DEVICE, CRun, assert_accurate, c_args, python, ramp, randn, random_qkv, rows, run

from flashkiln import _library as c
from flashkiln import attention, flash_attn_func, scaled_dot_product_attention

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def test_each_interface_puts_the_diagonal_in_its_corner():
    assert rows(flash_attn_func(*ramp(2, 5), causal=True)) == [2.5, 3]
    assert rows(flash_attn_func(*ramp(5, 2), causal=True)) == [0, 0, 0, 1, 1.5]
    heads_first = (x.transpose(1, 2) for x in ramp(2, 5))
    assert rows(scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)) == [1, 1.5]
    assert rows(attention(*ramp(3, 5), causal=True, diagonal="top_left", causal_offset=-1)) == [0, 1, 1.5]
    assert rows(attention(*ramp(2, 5), causal=True, causal_offset=10**30)) == [3, 3]


@pytest.mark.parametrize("kv_len", [0, 2])
def test_a_row_that_sees_no_key_is_zero(kv_len):
    q, k, v = ramp(5, kv_len)
    v[:, 1:] = math.nan  # the last query's own business
    out, lse = attention(q, k, v, causal=True, return_lse=True)
    assert (out[0, :3] == 0).all()
    assert (lse[0, 0, :3] == -math.inf).all()
    assert (flash_attn_func(q, k, v, causal=True, return_attn_probs=True)[1][0, 0, :3] == math.inf).all()


def test_keys_hidden_from_every_query_may_hold_nan():
    q, k, v = ramp(2, 300)
    k[:, 2:] = v[:, 2:] = math.nan
    assert rows(attention(q, k, v, causal=True, diagonal="top_left")) == [1, 1.5]


@pytest.mark.parametrize("size", [229376, 196608])
@pytest.mark.parametrize("kv_len", [1, 500])
def test_huge_finite_scores(size, kv_len):
    q, k, v = random_qkv(1, kv_len, dim=128)
    v.fill_(3)
    if kv_len > 1:
        v[:, :250], v[:, 250:] = 2, 4
    assert rows(flash_attn_func(q.fill_(size), k.fill_(size), v)) == [3]


def test_scores_at_the_end_of_fp32():
    q, k, v = ramp(1, 400)
    q[..., 0], k[..., 0], k[:, 199, :, 0] = 2.0**64, -1.5 * 2.0**63, 1.5 * 2.0**63
    out, lse = attention(q, k, v, scale=1.0, return_lse=True)
    assert rows(out) == [200]
    assert lse.item() == 1.5 * 2.0**127


@DTYPES
def test_values_at_the_end_of_the_dtype_stay_finite_and_infinite_ones_do_not(dtype):
    q, k, v = random_qkv(40, 400, dtype=dtype)
    v.fill_(torch.finfo(dtype).max)[0, 7, 0, 0] = math.inf
    out = flash_attn_func(4 * q, k, v)
    assert out[..., 1:].isfinite().all()
    assert not out[..., 0].isfinite().any()


def test_zero_and_negative_scales():
    q, k, _ = random_qkv(5, 5)
    v = ramp(5, 5)[2]
    assert rows(flash_attn_func(q, k, v, softmax_scale=0.0, causal=True)) == [1, 1.5, 2, 2.5, 3]
    negative = flash_attn_func(q, k, v, softmax_scale=-0.125, causal=True)
    assert torch.equal(negative, flash_attn_func(-q, k, v, softmax_scale=0.125, causal=True))


@DTYPES
@pytest.mark.parametrize("kv_len", [16, 700])
def test_a_nan_query_stays_visible_and_changes_no_other_row(dtype, kv_len):
    q, k, v = random_qkv(16, kv_len, dtype=dtype)
    q *= 16  # so that references move
    clean = flash_attn_func(q, k, v)
    q[0, 3, 0, 5] = math.nan
    out = flash_attn_func(q, k, v)
    others = [row for row in range(16) if row != 3]
    assert out[0, 3].isnan().all()
    assert torch.equal(out[0, others], clean[0, others])


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_offsets_beyond_32_bits(name, axis):
    shape, strides = [1, 2, 1, 64], [64, 64, 64, 1]
    shape[axis], strides[axis] = 130, 2**24  # 4 GiB, of which few pages are touched
    tensors = {key: randn(*shape) for key in ("q", "k", "v", "out")}
    expected = attention(tensors["q"], tensors["k"], tensors["v"], causal=True)
    wide = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=DEVICE)
    tensors[name] = wide.copy_(tensors[name])
    assert torch.equal(attention(**tensors, causal=True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_more_sequences_or_heads_than_a_grid_axis_has(batch, heads, causal):
    q, k, v = random_qkv(1, 1, batch, heads)
    assert torch.equal(flash_attn_func(q, k, v, causal=causal), v)


OFF_BOUNDARY = {
    "start": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    "rows": lambda x: torch.cat([x, x[..., :1]], dim=3)[..., :64],
}


@pytest.mark.parametrize("move", OFF_BOUNDARY.values(), ids=OFF_BOUNDARY)
def test_rows_off_a_16_byte_boundary_are_copied_by_python_and_refused_by_c(move):
    q, k, v = random_qkv(43, 43, heads=2)
    expected = flash_attn_func(q, k, v)
    assert torch.equal(flash_attn_func(move(q), move(k), move(v)), expected)
    assert torch.equal(attention(q, k, v, out=move(torch.zeros_like(q))), expected)
    call = CRun(q, move(k), v)
    with pytest.raises(NotImplementedError, match=r"args\.k\.(data|token_stride) is \d+; it must be a multiple of"):
        call()
    assert call.out.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_a_graph_captures_the_launch(causal):
    q, k, v = random_qkv(128, 128, batch=30, heads=16)
    v.fill_(1)
    flash_attn_func(q, k, v, causal=causal)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = flash_attn_func(q, k, v, causal=causal)
    for value in (2, 4):
        v.fill_(value)
        graph.replay()
        assert (out == value).all()


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    script = """
import torch, flashkiln
q, k, v = (torch.ones(30, 128, 16, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = flashkiln.flash_attn_func(q, k, v, causal=True)
for value in (2, 4):
    v.fill_(value)
    graph.replay()
    print(out.unique().tolist())
"""
    assert run(sys.executable, "-c", script).split()[-2:] == ["[2.0]", "[4.0]"]


@pytest.mark.gpu
def test_calls_queued_behind_a_slow_kernel_keep_their_own_arguments():
    problems = [random_qkv(length, length, batch=8, heads=16) for length in (300, 500)]
    for problem in problems:  # the driver waits for the GPU as it loads a variant
        flash_attn_func(*map(torch.zeros_like, problem), causal=True)
    torch.cuda._sleep(500_000_000)
    outs = [flash_attn_func(*problem, causal=True) for problem in problems]
    assert not torch.cuda.current_stream().query()
    for out, problem in zip(outs, problems, strict=True):
        assert_accurate(out, *problem, offset=0)


def test_two_threads_on_two_streams_get_their_own_answers():
    on_gpu = DEVICE == "cuda"

    def repeat(value):
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
            q, k, v = random_qkv(256, 256, 20, 8) if on_gpu else random_qkv(8, 8, heads=5)
            v.fill_(value)
            wrong = sum((flash_attn_func(q, k, v, causal=True) != value).sum() for _ in range(1000 if on_gpu else 10))
            return int(wrong)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(repeat, (1, 2))) == [0, 0]


def test_a_thread_without_a_context_can_compile_and_run_and_still_has_none():
    driver = ctypes.CDLL("libcuda.so.1" if DEVICE == "cuda" else str(BUILD / "lib" / "libflashkiln_emulator.so"))
    q, k, v = random_qkv(5, 5, dim=24)  # a head size that no other test compiles
    out = torch.empty_like(q)

    def first_work():
        plan = c.Plan(c.Problem(dtype=c.BF16, head_dim=24, heads=1, batch=1, q_len=5, kv_len=5))
        c.check(c.library.fk_run(plan.handle, bytes(c_args(plan, q=q, k=k, v=v, o=out))))
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first_work).result() is None
    assert_accurate(out, q, k, v)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(flash_attn_func, q, k, v).result(), out)


@pytest.mark.parametrize("tiles", [(48, 112), (96, 32)])
def test_each_kernel_gets_its_own_limit_on_shared_memory(tiles):
    q, k, v = random_qkv(70, 70)
    for tile in (*tiles, tiles[0]):
        assert_accurate(attention(q, k, v, variant=f"fwd-bf16-d64-none.sm90a.wgmma-q128-kv{tile}-s2"), q, k, v)


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the emulator's three GPUs")
def test_the_kernel_follows_the_problems_device():
    q, k, v = random_qkv(70, 70, heads=8)
    calls = [CRun(q, k, v, device=device, mask=c.MASK_CAUSAL) for device in (0, 1, 2)]
    assert [call.plan.variant.split(".")[1] for call in calls] == ["sm90a", "sm90a", "sm80"]
    for call in reversed(calls):
        assert_accurate(call(), q, k, v, offset=0)
    with pytest.raises(ValueError, match="device is 3; this process sees 3"):
        CRun(q, k, v, device=3)


@pytest.mark.parametrize("order", [1, -1])
def test_calls_of_one_shape_share_nothing_that_depends_on_dtype_or_strides(order):
    q, k, v = random_qkv(33 + order, 50, batch=2, heads=2)
    interleaved = torch.stack((k, v), dim=2).unbind(2)
    broadcast = [x[:1].expand_as(x) for x in (k, v)]
    for inputs in [(q, k, v), (q, *interleaved), (q.half(), k.half(), v.half()), (q, *broadcast)][::order]:
        assert_accurate(attention(*inputs), *inputs)


@pytest.mark.parametrize("major", [12, 13])
def test_every_compiler_gives_an_exact_mean_every_time(major, tmp_path):
    nvrtc = BUILD / "deps" / "nvrtc" / f"libnvrtc.so.{major}"
    if major == 12 and (DEVICE == "cpu" or not nvrtc.exists()):
        pytest.skip("needs a Hopper GPU, and NVRTC 12 in build/deps")
    script = """
for dtype in (torch.float16, torch.bfloat16):
    zeros = 0 * x(1024, 128, dtype)
    v = zeros + (torch.arange(1024, device=zeros.device) % 8).view(1, -1, 1, 1)
    q = zeros if zeros.is_cuda else zeros[:, :64]
    print(sum(int((flashkiln.attention(q, zeros, v) != 3.5).sum()) for _ in range(1000 if zeros.is_cuda else 2)))
"""
    env = {"FLASHKILN_NVRTC": str(nvrtc) if nvrtc.exists() else nvrtc.name, "FLASHKILN_CACHE_DIR": str(tmp_path)}
    assert python(script, env=env).split()[-2:] == ["0", "0"]
