"""The C interface: plans, runs, workspaces and descriptors."""

import ctypes
import math

import pytest
import torch
from support import DEVICE, CRun, assert_accurate, build_test_kernel, random_qkv

import flashkiln
from flashkiln import _library as c

SM_COUNTS = [3, 7] if DEVICE == "cpu" else [torch.cuda.get_device_properties(0).multi_processor_count]


def test_a_descriptor_of_several_steps_sized_by_the_sm_count(tmp_path):
    flashkiln.load_bundle(build_test_kernel(tmp_path, "steps"))
    for device, sm_count in enumerate(SM_COUNTS):
        call = CRun(*random_qkv(3, 1, dim=1032), device=device)
        ctas = 2 * sm_count + 1
        expected = torch.tensor([ctas * (ctas + 1) / 2, ctas - 1, sm_count if sm_count > 5 else math.nan])
        assert (call.plan.workspace_bytes, call.plan.state_bytes) == (math.ceil(ctas / 64) * 256 + 256, 256)
        call()
        torch.testing.assert_close(call.lse.cpu().flatten(), expected, equal_nan=True)

        state = torch.zeros(256, dtype=torch.uint8, device=DEVICE)
        call.args.state, call.args.state_bytes = state.data_ptr(), 256
        call.args.workspace_bytes -= 256
        call.workspace.fill_(255)
        for _ in range(2):
            call.lse.fill_(math.nan)
            call()
            torch.testing.assert_close(call.lse.cpu().flatten(), expected, equal_nan=True)
        assert not state.any()
        assert (call.workspace[-256:] == 255).all()


@pytest.mark.parametrize("mask", [0, c.MASK_CAUSAL])
def test_the_workspace_does_not_grow_with_length(mask):
    def workspace_bytes(length):
        shape = {"batch": 8, "heads": 64, "q_len": length, "kv_len": length}
        return c.Plan(c.Problem(dtype=c.BF16, head_dim=128, mask=mask, **shape)).workspace_bytes

    assert max(map(workspace_bytes, (1000, 1025, 10**5, 10**7, 10**7 + 1))) == 256
    q, k, v = random_qkv(300, 300, heads=4, dim=128)
    call = CRun(q, k, v, mask=mask, workspace_limit=1 << 20, spare_sms=SM_COUNTS[0] - 2)
    assert_accurate(call(), q, k, v, offset=0 if mask else None, lse=call.lse)


def test_one_plan_serves_every_length_within_its_bounds():
    q, k, v = random_qkv(150, 260, batch=2)
    call = CRun(q, k, v, mask=c.MASK_CAUSAL, diagonal=c.DIAGONALS["bottom_right"])
    for batch, q_len, kv_len in [(2, 150, 260), (1, 7, 130), (2, 100, 3)]:
        call.out.fill_(math.nan)
        call.args.batch, call.args.q_len, call.args.kv_len = batch, q_len, kv_len
        out = call()
        assert_accurate(out[:batch, :q_len], q[:batch, :q_len], k[:batch, :kv_len], v[:batch, :kv_len], kv_len - q_len)
        assert out[batch:].isnan().all()
        assert out[:, q_len:].isnan().all()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"dtype": 0}, ValueError, "dtype is 0"),
        ({"head_dim": -8}, ValueError, "head_dim is -8"),
        ({"heads": 6, "kv_heads": 4}, ValueError, "kv_heads is 4; it must divide heads, which is 6"),
        ({"causal_offset": 3}, ValueError, "causal_offset is 3, but the mask is not causal"),
        ({"variant": b"fastest"}, ValueError, "'fastest' is not a variant's name"),
        ({"head_dim": 60}, NotImplementedError, "head_dim is 60; it must be a multiple of 8, at most 576"),
        ({"v_head_dim": 264}, NotImplementedError, "v_head_dim is 264"),
        ({"dtype": 3}, NotImplementedError, "dtype 'fp32' is not supported"),
        ({"out_dtype": 1}, NotImplementedError, "out_dtype is fp16; it must be bf16 or fp32"),
        ({"window_left": 3}, ValueError, "window_left is set, but the mask is not a window"),
        ({"accumulate": 1}, ValueError, "it needs the backward pass"),
        ({"fp32_bias": 1}, NotImplementedError, "fp32_bias needs bias"),
        ({"kv_len": 2**31}, NotImplementedError, r"q_len \+ kv_len must be at most"),
        ({"batch": 2**62, "heads": 2**62}, NotImplementedError, "must be below 2"),
    ],
)
def test_a_refused_problem_names_its_cause(fields, error, message):
    base = {"dtype": c.BF16, "head_dim": 64, "heads": 1, "batch": 1, "q_len": 1, "kv_len": 1}
    problem = c.Problem(ctypes.sizeof(c.Problem), **base | fields)
    with pytest.raises(error, match=message):
        c.check(c.library.fk_supports(c.runtime, ctypes.byref(problem)))
    with pytest.raises(error, match=message):
        c.Plan(problem)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("size", 8, "args.size is 8"),
        ("q_len", 11, "args.q_len is 11; the plan holds for 0 to 10"),
        ("kv_len", -1, "args.kv_len is -1"),
        ("scale", math.nan, "args.scale is -?nan"),
        ("scale", 1e39, "must be finite in FP32"),
        ("workspace", 0, "args.workspace is NULL"),
        ("workspace_bytes", 3, "args.workspace_bytes is 3; the plan needs 256"),
        ("v.data", None, "args.v.data is NULL"),
        ("o.token_stride", 0, "args.o.token_stride is 0; results must not overlap"),
    ],
)
def test_refused_arguments_name_their_cause_and_run_nothing(field, value, message):
    call = CRun(
        *random_qkv(10, 10, heads=2 * SM_COUNTS[0] + 1), mask=c.MASK_CAUSAL
    )  # more tiles than CTAs need a counter
    tensor, _, name = field.rpartition(".")
    setattr(getattr(call.args, tensor) if tensor else call.args, name, value)
    with pytest.raises(ValueError, match=message):
        call()
    assert call.out.isnan().all()


def test_a_newer_struct_is_taken_while_its_new_fields_are_off():
    q, k, v = random_qkv(10, 10)
    call = CRun(q, k, v)
    unused = bytes(ctypes.sizeof(c.HelperArgs) - call.args.size)
    call.args.size += len(unused) + 8
    with pytest.raises(NotImplementedError, match="does not know"):
        c.check(c.library.fk_run(call.plan.handle, bytes(call.args) + unused + b"\1" * 8))
    c.check(c.library.fk_run(call.plan.handle, bytes(call.args) + unused + bytes(8)))
    assert_accurate(call.out, q, k, v)
