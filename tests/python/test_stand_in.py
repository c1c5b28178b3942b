"""The stand-in for the flash_attn package."""

import importlib.metadata
import importlib.util
import math
import re
import sys

import pytest
import torch
import transformers
from caches import rotated
from support import DEVICE, ROOT, assert_accurate, integers, positional, randn, random_qkv, run, starts_of

import flashkiln
from flashkiln import stand_in
from flashkiln.stand_in.flash_attn import bert_padding, flash_attn_interface
from flashkiln.stand_in.flash_attn.layers import rotary


@pytest.fixture
def uninstalls(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield
    flashkiln._routing.choice.precision = None
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


def test_it_is_found_only_on_request_and_shadows_only_on_request(uninstalls, tmp_path, monkeypatch):
    assert "flash_attn" not in sys.modules
    (tmp_path / "flash_attn.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=f"flash_attn is installed, at {tmp_path}"):
        stand_in.install()
    assert "flash_attn" not in sys.modules
    stand_in.install(replace=True)
    stand_in.install()
    from flash_attn.layers.rotary import apply_rotary_emb

    assert apply_rotary_emb is rotary.apply_rotary_emb
    assert importlib.util.find_spec("flash_attn")
    assert importlib.metadata.version("flash-attn").startswith("2.8.")
    assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]


def test_flash_attention_3_is_a_choice_of_its_own(uninstalls, tmp_path, monkeypatch):
    stand_in.install()
    assert importlib.util.find_spec("flash_attn_interface") is None
    (tmp_path / "flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=f"flash_attn_interface is installed, at {tmp_path}"):
        stand_in.install(flash_attn_3=True)
    stand_in.install(flash_attn_3=True, replace=True)
    import flash_attn_interface as third
    from flash_attn_3.flash_attn_interface import flash_attn_func

    assert third.flash_attn_func is flash_attn_func
    assert positional(flash_attn_func).startswith("q k v softmax_scale causal qv ")
    assert importlib.metadata.version("flash-attn-3").startswith("3.")
    assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]
    with pytest.raises(ImportError, match="stand-in for flash_attn_3"):
        exec("import flash_attn_3._C")


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("bert_padding", "index_first_axis, pad_input, rearrange, unpad_input, IndexFirstAxis"),
        ("flash_attn_interface", "FlashAttnVarlenFunc, maybe_contiguous"),
        ("layers.rotary", "ApplyRotaryEmb, ApplyRotaryEmbQKV_, apply_rotary_emb_func, rotate_half"),
        ("losses.cross_entropy", "CrossEntropyLoss"),
        ("ops.activations", "swiglu"),
        ("ops.rms_norm", "RMSNorm, rms_norm"),
        ("ops.triton.cross_entropy", "cross_entropy_loss"),
        ("ops.triton.layer_norm", "RMSNorm, layer_norm_fn, rms_norm_fn"),
        ("ops.triton.rotary", "apply_rotary"),
        ("utils.distributed", "all_gather, all_reduce"),
    ],
)
def test_what_other_code_imports(module, names, uninstalls):
    stand_in.install()
    exec(f"from flash_attn.{module} import {names}", {}, found := {})
    assert [name for name, x in found.items() if callable(x)] == names.split(", ")


def test_what_is_missing_fails_to_import_by_name(uninstalls):
    stand_in.install()
    for line in ("import flash_attn.modules.mha", "import flash_attn.ops.fused_dense", "from flash_attn import cute"):
        with pytest.raises(ImportError, match=r"stand.in"):
            exec(line)
    with pytest.raises(ImportError, match=r"stand.in"):
        exec("from flash_attn.bert_padding import other")
    assert importlib.util.find_spec("flash_attn.cute") is None


def test_a_function_class_takes_flash_attns_arguments():
    inputs = random_qkv(30, 20, heads=2, dim=32)
    out = flash_attn_interface.FlashAttnFunc.apply(*inputs, 0.0, 0.2, True, (-1, -1), 0.0, None, False, False, True)
    assert torch.equal(out, flashkiln.flash_attn_func(*inputs, 0.0, 0.2, True))


def test_an_unedited_script_runs_in_8_bits(tmp_path):
    (tmp_path / "model.py").write_text(
        f"""import sys, torch, flash_attn, flashkiln
torch.manual_seed(0)
for keys in (1100, 512):
    q, k, v = (torch.randn(n, 1, 32, device="{DEVICE}").bfloat16() for n in (8, keys, keys))
    given = dict(q=q, k=k, v=v, max_seqlen_q=8, max_seqlen_k=keys, causal=True)
    given |= {{f"cu_seqlens_{{x}}": torch.tensor([0, n], device=q.device).int() for x, n in (("q", 8), ("k", keys))}}
    out = flash_attn.flash_attn_varlen_func(**given)
    same = [p for p in (None, "e4m3") if torch.equal(out, flashkiln.flash_attn_varlen_func(**given, precision=p))]
    print(sys.argv[1], keys, same)"""
    )
    output = run(sys.executable, "-m", "flashkiln.stand_in", "--precision", "e4m3", tmp_path / "model.py", "--own")
    assert output.endswith("--own 1100 ['e4m3']\n--own 512 [None]\n")


def test_it_compiles_at_the_chosen_precision():
    def layer(q, k, v):
        return flash_attn_interface.flash_attn_func(q, k, v, causal=True)

    inputs = random_qkv(8, 1100, dim=32)
    with flashkiln.route_sdpa("e4m3"):
        out = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
    assert torch.equal(out, flashkiln.flash_attn_func(*inputs, causal=True, precision="e4m3"))


def test_the_manuals_examples(uninstalls, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    names = dict(zip("qkv", random_qkv(40, 40, dim=32), strict=True))
    names |= {"torch": torch, "flashkiln": flashkiln, "transformers": transformers, "name": tmp_path}
    pages = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("pytorch", "transformers", "flash-attn"))
    for example in re.findall(r"```python\n(.*?)```", pages.replace('"cuda"', f'"{DEVICE}"'), re.DOTALL):
        exec(example.replace("dynamic=True", "dynamic=True, backend='aot_eager'"), names)
    assert_accurate(names["out"].transpose(1, 2), *(names[name] for name in "qkv"))
    assert names["model"].config._attn_implementation == "kiln"
    assert names["logits"].shape == (1, 5, 8)
    assert [bool(result.generated_tokens) for result in names["results"].values()] == [True, True]
    assert_accurate(names["result"], *(names[name] for name in "qkv"), offset=0, lse=names["lse"])
    assert sys.modules["flash_attn"] is stand_in.flash_attn


def test_padding_there_and_back():
    x, mask = randn(3, 4, 2, 8).requires_grad_(), integers([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask, integers([[0, 0, 0, 1]] + [[0] * 4] * 2))
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == (
        [1, 2, 3, 8, 9, 11],
        [0, 3, 3, 6],
        3,
        [2, 0, 3],
    )
    assert starts.dtype == torch.int32
    tokens, indices, *_ = bert_padding.unpad_input(x, mask)
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0, 0].int(), mask)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    angles = torch.arange(20, device=DEVICE)[:, None] * 100 ** (-torch.arange(4, device=DEVICE) / 4)
    qkv, tables, offsets = randn(2, 5, 3, 2, 12, dtype=torch.float32), (angles.cos(), angles.sin()), integers([9, 2])
    wanted = qkv.clone()
    for part in (0, 1):
        wanted[:, :, part] = rotated(
            qkv[:, :, part], *tables, offsets[:, None] + torch.arange(5).to(DEVICE), interleaved
        )
    q, embed = qkv[:, :, 0], rotary.RotaryEmbedding(8, 100, interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb(q, *tables, interleaved, False, offsets), wanted[:, :, 0])
    packed = rotary.apply_rotary_emb(
        q.flatten(0, 1), *tables, interleaved, False, integers([9, 7, 2]), starts_of(5, 0, 5)
    )
    torch.testing.assert_close(packed, wanted[:, :, 0].flatten(0, 1))
    torch.testing.assert_close(embed(qkv.clone(), seqlen_offset=offsets), wanted)
    torch.testing.assert_close(embed(qkv.flatten(2, 3).clone(), None, offsets, num_heads_q=2), wanted.flatten(2, 3))
    torch.testing.assert_close(embed(q.clone(), qkv[:, :, 1:].clone(), offsets), (wanted[:, :, 0], wanted[:, :, 1:]))


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "varlen"])
def test_the_bare_passes_agree_with_autograd(packed):
    inputs = [(x[0] if packed else x).requires_grad_() for x in random_qkv(30, 20, heads=2, dim=32)]
    form, lengths = ("_varlen", (starts_of(10, 20), starts_of(15, 5), 20, 15)) if packed else ("", ())
    forward, backward = (getattr(flash_attn_interface, f"_flash_attn{form}_{x}") for x in ("forward", "backward"))
    assert "softmax_scale causal window_size_left window_size_right softcap alibi_slopes" in positional(forward)
    settings, d_out = (0.0, 0.2, True, -1, -1, 0.0, None), randn(*inputs[0].shape)
    out, lse, _, state = forward(*inputs, *lengths, *settings, False)
    gradients = [torch.full_like(x, math.nan) for x in inputs]
    delta = backward(d_out, *inputs, out, lse, *gradients, *lengths, *settings, False, state)

    wanted = getattr(flashkiln, f"flash_attn{form}_func")(*inputs, *lengths, 0.0, 0.2, True, return_attn_probs=True)
    assert lse.isposinf().any()  # rows that see nothing
    torch.testing.assert_close((out, lse), wanted[:2])
    torch.testing.assert_close(gradients, list(torch.autograd.grad(wanted[0], inputs, d_out)))
    assert delta.shape == ((2, 30 + 2 * 128) if packed else (1, 2, 128))
    rows = [*range(10), *range(138, 158)] if packed else [*range(30)]
    torch.testing.assert_close(delta[..., rows].transpose(-1, -2), (d_out.float() * out).sum(-1))
