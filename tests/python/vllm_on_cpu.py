"""Runs the real vLLM engine on the CPU, with flashkiln's backends in the emulator. test_vllm_engine.py starts it.

vLLM's CPU platform allows only its own attention, and its model runner needs a few compiled operators that the wheel
for GPUs lacks. This module is a platform plug-in that takes the chosen backend, and has those operators in Python.

usage: vllm_on_cpu.py JOB.json RESULT.json
"""

import itertools
import json
import sys
from pathlib import Path

import torch


def find_platform():
    return "vllm_on_cpu.Platform"


def __getattr__(name):
    """vLLM imports this module while it looks for a platform, which is too early to import one."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        import_kernels = register_triton_kernel_overrides = classmethod(lambda _: None)
        uses_standalone_cpu_model_runner = classmethod(lambda _: True)

        @classmethod
        def check_and_update_config(cls, config):
            config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
            config.scheduler_config.async_scheduling = False
            cls.mla_prefill = config.attention_config.mla_prefill_backend

        @classmethod
        def get_attn_backend_cls(cls, selected, attn_selector_config, num_heads=None):
            given = attn_selector_config._asdict()
            if reasons := selected.get_class().validate_configuration(device_capability=None, **given):
                raise ValueError(reasons)
            return selected.get_path()

        @classmethod
        def get_mla_prefill_backend_cls(cls, _config):
            return cls.mla_prefill.get_class()

    return Platform


# ---- The model runner's operators. `requests` has each sequence's row in the runner's tables.


def spans(requests, starts):
    return zip(requests.tolist(), itertools.pairwise(starts.tolist()), strict=False)


def gather_block_table_cpu(table, gathered, requests, counts, _rows):
    for row, request in enumerate(requests.tolist()):
        gathered[row, : counts[request]] = table[request, : counts[request]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, page_size, is_enabled, padding):
    slots.fill_(padding)
    for request, (start, end) in spans(requests, starts) if is_enabled else ():
        slots[start:end] = table[request, positions[start:end] // page_size] * page_size
        slots[start:end] += positions[start:end] % page_size


def prepare_prefill_inputs_cpu(tokens, _next_tokens, requests, starts, all_tokens, prompt_lengths, computed):
    for request, (start, end) in spans(requests, starts):
        if computed[request] < prompt_lengths[request]:
            tokens[start:end] = all_tokens[request, computed[request] :][: end - start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, (start, end)) in enumerate(spans(requests, starts)):
        lengths[row] = computed[request] + end - start
        positions[start:end] = torch.arange(computed[request], lengths[row])


def combine_sampled_and_draft_tokens_cpu(tokens, requests, sampled, starts, lengths, prompt_lengths, *_):
    for row, (request, (_, end)) in enumerate(spans(requests, starts)):
        if lengths[row] > prompt_lengths[request]:
            tokens[end - 1] = sampled[request].item()
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last_sampled, _bins, sampled, counts, _rejected, starts, all_tokens, totals):
    for row, (request, (start, end)) in enumerate(spans(requests, starts)):
        computed[request] += end - start
        if counts[row]:
            last_sampled[request] = all_tokens[request, totals[request]] = sampled[row, 0]
            totals[request] += 1


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(1)


def main(job):
    """Generate for each batch of prompts in turn. Return the tokens, and what the engine asked of the backends."""
    import vllm
    from vllm import _cpu_ops

    for name, operator in list(globals().items()):
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, operator)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None

    from flashkiln.vllm import _layer, mla, register

    if "attention_config" in job["engine"]:  # which LLM reads before it loads the plug-ins
        register()
    calls, attention = [], _layer.attention

    def recorded(q, k, v, **given):
        keys = given["kv_lengths"] if "kv_lengths" in given else given.get("kv_starts", given["q_starts"]).diff()
        features = [name for name, x in given.items() if x is not None and x is not False]
        sizes = {"queries": given["q_starts"].diff().tolist(), "keys": keys.tolist()}
        calls.append({**sizes, "dtype": str(k.dtype), "features": features})
        return attention(q, k, v, **given)

    _layer.attention = mla.attention = recorded
    engine = vllm.LLM(
        **job["engine"],
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        kv_cache_memory_bytes=32 << 20,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=4,
        block_size=16,
    )
    greedy, outputs = vllm.SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True), []
    for prompts in job["batches"]:
        outputs += engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return {"tokens": tokens, "cached": [output.num_cached_tokens for output in outputs], "calls": calls}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
