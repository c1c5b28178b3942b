"""The real vLLM engine, on the emulator, against the greedy tokens of transformers. These tests are in the long run."""

import copy
import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import BUILD, DEVICE, LONG, ROOT, run

pytestmark = pytest.mark.skipif(
    not LONG or DEVICE == "cuda", reason="runs vLLM; needs FLASHKILN_TEST_LONG=1 and the emulator"
)

PYTHON = os.environ.get("FLASHKILN_TEST_VLLM", str(BUILD / "deps" / "vllm" / "bin" / "python"))
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALONE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}  # keeps vLLM off the network
TOKENS, CHUNK = 6, 24
TINY = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def generate(folder, batches, **engine):
    """Run the engine in a process that finds the backends by the entry point in pyproject.toml."""
    group, name, target = re.search(
        r'entry-points\."(.+)" = \{ (\w+) = "(.+)" \}', (ROOT / "pyproject.toml").read_text()
    ).groups()
    (records := folder / "plugins-1.dist-info").mkdir()
    (records / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    platform = "[vllm.platform_plugins]\nemulator = vllm_on_cpu:find_platform\n"
    (records / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n{platform}")
    engine = {"attention_backend": "FLASHKILN", "dtype": "bfloat16", "max_num_batched_tokens": CHUNK} | engine
    (folder / "job.json").write_text(json.dumps({"engine": engine, "batches": batches, "tokens": TOKENS}))
    env = {
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{folder}",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": str(folder),
        **ALONE,
    }
    run(PYTHON, Path(__file__).with_name("vllm_on_cpu.py"), folder / "job.json", folder / "result.json", env=env)
    return json.loads((folder / "result.json").read_text())


def greedy(model, batches):
    options = {"do_sample": False, "max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
    prompts = [torch.tensor([prompt]) for batch in batches for prompt in batch]
    return [model.generate(x, attention_mask=torch.ones_like(x), **options)[0, -TOKENS:].tolist() for x in prompts]


def sequences_of(calls):
    return [pair for call in calls for pair in zip(call["queries"], call["keys"], strict=True)]


def features_of(calls):
    return {name for call in calls for name in call["features"]}


@pytest.mark.parametrize(("cache", "stored"), [("auto", "torch.bfloat16"), ("fp8", "torch.float8_e4m3fn")])
def test_a_pretrained_model(cache, stored, tmp_path):
    days = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday. " * 2
    texts = [["The capital of France is Paris. The capital of Italy is", f"{days}Monday,"], [f"{days}1, 2, 3, 4,"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    batches = [tokenizer(batch).input_ids for batch in texts]
    result = generate(tmp_path, batches, model=PRETRAINED, kv_cache_dtype=cache)

    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    assert result["tokens"] == greedy(model, batches)
    assert result["cached"][2] >= 16, "the last prompt hits the prefix cache"
    assert any(1 in call["queries"] and max(call["queries"]) > 1 for call in result["calls"]), "a step is mixed"
    assert any(1 < queries < keys == len(batches[0][1]) for queries, keys in sequences_of(result["calls"])), "chunks"
    assert {call["dtype"] for call in result["calls"]} == {stored}


@torch.no_grad()
def clear_prompt(exact, rounded, length, prefix=()):
    """Draw prompts until the greedy tokens vary and none is a near tie, which any rounding could turn."""
    for _ in range(1000):
        prompt = [*prefix, *torch.randint(3, 128, (length,)).tolist()]
        (answer,) = greedy(exact, [[prompt]])
        tokens = torch.tensor([prompt + answer[:-1]])
        logits, rough = (model(tokens).logits[0, -TOKENS:] for model in (exact, rounded))
        best, second = logits.topk(2).values.T
        if len(set(answer)) > 2 and (best - second).min() > 2 * (logits - rough).abs().max():
            return prompt
    pytest.fail("every prompt has a near tie")


def tiny_model(folder, name, **sizes):
    """Save a random model. Return batches of prompts, of which the last shares a prefix, and their greedy tokens."""
    config = transformers.AutoConfig.for_model(name, **TINY, initializer_range=0.1, **sizes)
    rounded = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").bfloat16().eval()
    if config.tie_word_embeddings:  # or the model would only repeat its last token, whatever attention did
        for weight in (x for part, x in rounded.named_parameters() if "embed" in part):
            weight.data /= 8
    rounded.save_pretrained(folder)
    exact = copy.deepcopy(rounded).float()
    short, long = (clear_prompt(exact, rounded, length) for length in (5, 60))
    batches = [[short, long], [clear_prompt(exact, rounded, 7, long[:40])]]
    return batches, greedy(exact, batches)


def test_a_tiny_mla_model(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 32}
    dense = {"first_k_dense_replace": 2, "intermediate_size": 64, "num_key_value_heads": 4}
    batches, wanted = tiny_model(tmp_path / "model", "deepseek_v3", **sizes, **dense)
    backends = {"attention_backend": "FLASHKILN_MLA", "attention_config": {"mla_prefill_backend": "FLASHKILN"}}
    result = generate(tmp_path, batches, model=str(tmp_path / "model"), **backends)
    assert result["tokens"] == wanted
    assert result["cached"][2] == 32
    assert {"q_v", "kv_starts"} <= features_of(result["calls"]), "decodes, and the context of a chunk"


GEMMA = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "head_dim": 32, "num_key_value_heads": 1}
GEMMA |= {"query_pre_attn_scalar": 32, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("name", "sizes", "features"),
    [("gemma2", GEMMA, {"window", "soft_cap"}), ("bloom", {}, {"alibi_slopes"})],
)
def test_tiny_models_with_features(name, sizes, features, tmp_path):
    batches, wanted = tiny_model(tmp_path / "model", name, **sizes)
    result = generate(tmp_path, batches, model=str(tmp_path / "model"))
    assert result["tokens"] == wanted
    assert features <= features_of(result["calls"])


def test_a_spawned_process_can_read_the_backends_names(tmp_path):
    """It unpickles its configuration before it loads the plug-ins."""
    write = """import pickle, sys, flashkiln.vllm
flashkiln.vllm.register(), flashkiln.vllm.register()
from vllm.config import AttentionConfig
pickle.dump(AttentionConfig(backend="FLASHKILN_MLA", mla_prefill_backend="FLASHKILN"), open(sys.argv[1], "wb"))"""
    read = """import pickle, sys
config = pickle.load(open(sys.argv[1], "rb"))
print(config.backend.get_path(), config.mla_prefill_backend.get_path())"""
    run(PYTHON, "-c", write, tmp_path / "config", env=ALONE)
    paths = "flashkiln.vllm.mla.LatentBackend flashkiln.vllm.mla.PrefillBackend"
    assert paths in run(PYTHON, "-c", read, tmp_path / "config", env=ALONE)


def test_the_builder_finds_images_and_keeps_them_out_of_graphs():
    script = """import torch
from types import SimpleNamespace as Fields
from vllm.v1.attention.backend import CommonAttentionMetadata
from flashkiln.vllm.backend import Builder
for has_images in (False, True):
    print(Builder.get_cudagraph_support(Fields(model_config=Fields(is_mm_prefix_lm=has_images)), None).name, end=" ")
starts, lengths = torch.tensor([0, 1, 5]), torch.tensor([9, 6, 0])
step = CommonAttentionMetadata(starts, starts, lengths, 2, 5, 4, 9, torch.zeros(2, 1), torch.zeros(5),
                               seq_lens_cpu_upper_bound=lengths, mm_req_doc_ranges={0: [(1, 4)], 1: [(1, 4)]})
built = Builder(None, [], None, torch.device("cpu")).build(0, step)
print(built.images.before.tolist(), built.images.after.tolist(), built.seq_lens.tolist())"""
    wanted = "ALWAYS UNIFORM_SINGLE_TOKEN_DECODE [0, 1, 2, 3, 0] [0, 2, 1, 0, 0] [9, 6]"
    assert wanted in run(PYTHON, "-c", script, env=ALONE)
