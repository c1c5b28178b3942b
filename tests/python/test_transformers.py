"""The transformers backend, against eager attention."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import DEVICE, FULL, LONG, ramp, rows

import flashkiln.transformers

LENGTH, DIM = (300, 64) if DEVICE == "cuda" else (24, 32)
SIZES = {"hidden_size": 4 * DIM, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {
    **SIZES,
    "vocab_size": 50,
    "num_key_value_heads": 2,
    "head_dim": DIM,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**TEXT),
    "gemma2": lambda: transformers.Gemma2Config(
        **TEXT, sliding_window=LENGTH // 3, attn_logit_softcapping=2.0, query_pre_attn_scalar=DIM
    ),
}


def variants(model):
    """Exact, usual and ours, with the same weights."""
    model = model.to(DEVICE, torch.bfloat16).eval()
    for dtype, name in ((torch.float32, "eager"), (torch.bfloat16, "eager"), (torch.bfloat16, "kiln")):
        variant = copy.deepcopy(model).to(dtype)
        variant.set_attn_implementation(name)
        assert variant.config._attn_implementation == name
        yield variant


def language_model(name):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())


def assert_as_close_as_eager(model, run):
    """`run` returns tensors. Each may have twice the error that eager attention has in the same dtype."""
    for exact, usual, ours in zip(*map(run, variants(model)), strict=True):
        assert (ours - exact).norm() <= 2 * (usual - exact).norm()
        assert (usual - exact).norm() <= 0.1 * exact.norm()  # or the line above would say little


def with_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    gradients = torch.autograd.grad((logits.float() * weights).sum(), list(model.parameters()), allow_unused=True)
    return logits.detach(), torch.cat([x.flatten() for x in gradients if x is not None])


def batch(padding):
    tokens, mask = torch.randint(1, 50, (2, LENGTH), device=DEVICE), torch.ones(2, LENGTH, device=DEVICE).long()
    mask[1, {"left": slice(7), "right": slice(-7, None)}.get(padding, slice(0))] = 0
    return tokens, mask


def case(name, *others, is_quick=False):
    reason = "needs a Hopper GPU, or FLASHKILN_TEST_FULL=1"
    return pytest.param(name, *others, marks=pytest.mark.skipif(not (FULL or is_quick), reason=reason))


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        case(name, padding, is_quick=name == "llama" and padding != "documents")
        for name in CONFIGS
        for padding in ("none", "left", "right", "documents")
    ],
)
def test_logits_and_gradients(name, padding):
    tokens, mask = batch(padding)
    given = {"attention_mask": None if padding == "none" else mask}
    if padding == "documents":
        given = {"position_ids": torch.arange(LENGTH, device=DEVICE)[None] % (LENGTH // 2 + 1)}
    assert_as_close_as_eager(
        language_model(name), lambda m: with_gradients(m, m(tokens, use_cache=False, **given).logits[mask.bool()])
    )


@pytest.mark.parametrize(
    ("name", "cache"),
    [case(name, cache, is_quick=name == "gemma2") for name in CONFIGS for cache in ("static", "dynamic")],
)
def test_generation_from_a_left_padded_cache(name, cache):
    tokens, mask = batch("left")

    def run(model):
        def forced(index, so_far):
            return [int(tokens[index, len(so_far)])]

        options = {
            "output_logits": True,
            "return_dict_in_generate": True,
            "disable_compile": True,
            "eos_token_id": None,
        }
        out = model.generate(
            tokens[:, :-4],
            attention_mask=mask[:, :-4],
            max_new_tokens=4,
            cache_implementation=cache,
            prefix_allowed_tokens_fn=forced,
            **options,
        )
        return [torch.stack(out.logits)]

    assert_as_close_as_eager(language_model(name), run)


@pytest.mark.parametrize(
    ("name", "pages"), [case("llama", True, is_quick=True), case("llama", False), case("gemma2", False)]
)
def test_generate_batch_matches_generate(name, pages, monkeypatch):
    """Prompts are prefilled in chunks beside decodes, which read the pages themselves or gathered keys."""
    model = language_model(name).to(DEVICE, torch.float16).eval()
    model.set_attn_implementation("kiln")
    prompts = [torch.randint(1, 50, (1, length), device=DEVICE) for length in (3, LENGTH, LENGTH // 2)]
    greedy = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    wanted = [model.generate(prompt, generation_config=greedy)[0, -5:].tolist() for prompt in prompts]

    paged_calls, decode = [], flashkiln.transformers.decode_from_pages
    monkeypatch.setattr(flashkiln.transformers, "decode_from_pages", lambda *x: paged_calls.append(1) or decode(*x))
    if DEVICE == "cpu":  # transformers offers its page table only where there is a GPU
        setup = transformers.generation.continuous_batching.initialization
        monkeypatch.setattr(setup, "is_torch_xpu_available", lambda: True)
        # It also pads each step only there, for its CUDA graphs.
        runner = transformers.generation.continuous_batching.model_runner.ModelRunner
        monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    sizes = {"page_size": 16, "num_blocks": 64, "max_batch_tokens": 2 * LENGTH // 3}
    batching = transformers.ContinuousBatchingConfig(**sizes, max_blocks_per_request=None if pages else 0)
    results = model.generate_batch([prompt[0].tolist() for prompt in prompts], greedy, batching)
    assert [result.generated_tokens for result in results.values()] == wanted
    assert bool(paged_calls) == pages
    assert model.config._attn_implementation == "kiln"


def test_continuous_batching_refuses_a_model_that_needs_its_masks():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("doge", **TEXT))
    model.set_attn_implementation("kiln")
    with pytest.raises(ValueError, match="not supported for continuous batching"):
        model.init_continuous_batching()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forwards_layers_pack_their_mask_once(mode, monkeypatch):
    packings, pack_bits = [], flashkiln.transformers.pack_bits
    monkeypatch.setattr(flashkiln.transformers, "pack_bits", lambda x: packings.append(1) or pack_bits(x))
    q, k, v = (x.transpose(1, 2) for x in ramp(1, 8, DIM))
    with mode():
        mask = torch.ones(1, 1, 1, 8, dtype=torch.bool, device=DEVICE)
        for filled in (8, 3):  # the caller edits the mask between two forwards
            mask[..., filled:] = False
            for layer in (SimpleNamespace(layer_idx=index) for index in range(3)):
                assert rows(flashkiln.transformers.attend(layer, q, k, v, mask)[0]) == [(filled + 1) / 2]
    assert len(packings) == 2


@pytest.mark.parametrize("name", [case("gpt_oss"), case("doge", is_quick=True)])
def test_sinks_and_a_model_that_adds_to_its_mask(name):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": LENGTH // 3}
    config = transformers.AutoConfig.for_model(name, **TEXT, **(experts if name == "gpt_oss" else {}))
    model, (tokens, mask) = transformers.AutoModelForCausalLM.from_config(config), batch("left")
    model.set_experts_implementation("eager")
    assert_as_close_as_eager(
        model, lambda m: with_gradients(m, m(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()])
    )


@pytest.mark.parametrize("name", [case("t5")])
def test_a_learned_position_bias(name):
    config = transformers.AutoConfig.for_model(name, vocab_size=50, d_model=64, d_kv=DIM, d_ff=64, num_layers=2)
    model, (tokens, mask) = transformers.AutoModelForSeq2SeqLM.from_config(config), batch("right")
    given = {"attention_mask": mask, "decoder_input_ids": tokens[:, :9], "use_cache": False}
    assert_as_close_as_eager(model, lambda m: with_gradients(m, m(tokens, **given).logits))


@pytest.mark.parametrize("name", ["bloom", "mpnet"])
def test_a_model_with_attention_of_its_own_is_unchanged(name):
    def states(backend):
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(name, **SIZES, vocab_size=50)
        model = transformers.AutoModel.from_config(config, attn_implementation=backend).to(DEVICE).eval()
        return model(tokens, attention_mask=mask).last_hidden_state

    tokens, mask = batch("left")
    assert torch.equal(states("kiln"), states("eager"))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_padded_causal_mask_is_no_square(name):
    config = language_model(name).config  # the mask depends on the model's class, which this imports
    config._attn_implementation = "kiln"
    states = torch.zeros(2, LENGTH, 8, device=DEVICE)
    mask = transformers.masking_utils.create_causal_mask(config, states, batch("left")[1], None)
    assert mask.untyped_storage().nbytes() == 2 * 4 * -(-LENGTH // 32)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_mask_of_all_ones_makes_no_holes(padding, monkeypatch):
    calls, (tokens, mask), model = [], batch(padding), language_model("llama").to(DEVICE, torch.bfloat16)
    monkeypatch.setattr(flashkiln.transformers, "attention", lambda q, k, v, **features: calls.append(features) or q)
    model.set_attn_implementation("kiln")
    cache = transformers.DynamicCache()
    model(tokens[:, :-1], mask[:, :-1], None, cache)
    model(tokens[:, -1:], mask, None, cache)
    assert [features.get("valid_keys") is None for features in calls] == [padding == "none"] * 4


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("sinks", "each token"),
        ("indices", "keys"),
        ("block_indices", "keys"),
        ("block_table", "paged"),
        ("head_mask", "head_mask"),
    ],
)
def test_what_would_change_the_result_is_refused(option, reason):
    x = torch.zeros(1, 1, 8, DIM, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(NotImplementedError, match=reason):
        flashkiln.transformers.attend(torch.nn.Module(), x, x, x, None, **{option: x})


@pytest.mark.parametrize(("window", "left", "right"), [(3, 2, 2), ((1, 3), 1, 3)])
def test_an_encoders_window_needs_no_mask(window, left, right):
    q, k, v = (x.transpose(1, 2) for x in ramp(8, 8, DIM))
    out, _ = flashkiln.transformers.attend(torch.nn.Module(), q, k, v, None, is_causal=False, sliding_window=window)
    assert rows(out) == [(max(i - left, 0) + min(i + right, 7)) / 2 + 1 for i in range(8)]


def test_chosen_keys_count_where_the_model_leaves_them_out_of_its_mask(monkeypatch):
    monkeypatch.setattr(flashkiln.transformers, "_MASKS_CHOICES", False)
    q, k, v = (x.transpose(1, 2) for x in ramp(3, 3, DIM))
    mask = torch.ones(1, 1, 3, 3, dtype=torch.bool, device=DEVICE).tril()
    indices = torch.tensor([[[0, 2], [1, -1], [0, 1]]], device=DEVICE)
    assert rows(flashkiln.transformers.attend(torch.nn.Module(), q, k, v, mask, indices=indices)[0]) == [1, 2, 1.5]


def test_a_vision_transformer():
    side = 64 if DEVICE == "cuda" else 16
    config = transformers.ViTConfig(**SIZES, image_size=side, patch_size=4, num_labels=50, initializer_range=0.1)
    pixels = torch.randn(2, 3, side, side, device=DEVICE).bfloat16()
    model = transformers.ViTForImageClassification(config)
    assert_as_close_as_eager(model, lambda m: with_gradients(m, m(pixels.to(m.dtype)).logits))


def test_packed_lengths_keep_documents_apart():
    *_, model = variants(language_model("llama"))
    tokens, starts = batch("none")[0], torch.tensor([0, LENGTH, 2 * LENGTH], device=DEVICE)
    positions = torch.arange(LENGTH, device=DEVICE).repeat(1, 2)
    with torch.no_grad():
        packed = model(tokens.view(1, -1), position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
        torch.testing.assert_close(packed.view(2, LENGTH, -1), model(tokens).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize("name", [case(name) for name in CONFIGS])
def test_a_padded_model_compiles_whole(name):
    """A traced call cannot see whether its rows hold several documents, so it may run another kernel than an eager one.
    The two then differ by their rounding, and each is held to the accuracy rule."""
    exact, usual, model = variants(language_model(name))
    tokens, mask = batch("left")
    traced = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        runs = exact, usual, model, traced
        wanted, *others = (run(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()] for run in runs)
    for order in (2, torch.inf):
        plain_error, *errors = ((logits - wanted).flatten().norm(order) for logits in others)
        assert max(errors) <= 2 * plain_error


def test_an_fp32_model_is_refused_by_name():
    model = language_model("llama").to(DEVICE)
    model.set_attn_implementation("kiln")
    with pytest.raises(NotImplementedError, match=r"torch\.float32"):
        model(batch("none")[0])


@pytest.mark.skipif(
    not LONG or DEVICE == "cuda", reason="downloads GPT-2; needs FLASHKILN_TEST_LONG=1 and the emulator"
)
def test_pretrained_gpt2_is_as_close_to_fp32_as_with_sdpa():
    name = "openai-community/gpt2"
    prompt = "A kiln is an oven that hardens clay. Potters load it at night, and open it when it has"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")

    @torch.no_grad()
    def logits(dtype, backend):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=backend)
        return model(**tokens).logits.float()

    exact = logits(torch.float32, "eager")
    usual, ours = ((logits(torch.float16, backend) - exact).norm() for backend in ("sdpa", "kiln"))
    print(f"error of the logits: SDPA {usual / exact.norm():.2e}, flashkiln {ours / exact.norm():.2e}")
    assert ours <= 1.25 * usual  # the other layers' roundings differ by chance


@pytest.mark.parametrize("form", ["band", "booleans"])
def test_a_generating_layer_reads_its_own_tensors_and_length(form):
    def layer(keys):
        q, k, v = (torch.randn(2, 2, length, DIM, device=DEVICE).bfloat16() for length in (1, keys, keys))
        valid, sinks = torch.rand(2, 1, 1, keys, device=DEVICE) > 0.4, torch.randn(2, device=DEVICE)
        mask = flashkiln.pack_bits(valid).expand(-1, -1, keys, -1) if form == "band" else valid
        got, _ = flashkiln.transformers.attend(SimpleNamespace(layer_idx=0), q, k, v, mask, s_aux=sinks)
        inputs = [x.transpose(1, 2) for x in (q, k, v)]
        return got, flashkiln.attention(*inputs, causal=True, valid_keys=valid[:, 0, 0], sinks=sinks)

    for got, wanted in [layer(keys) for keys in (62, 62, 63, 63, 64, 65, 40, 62)]:
        torch.testing.assert_close(got, wanted)
