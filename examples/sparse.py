"""One layer of token-sparse latent attention, as DeepSeek V3.2 has it, from a paged cache of FP8 rows.

The model's indexer, which picks each query's keys, is replaced by a random choice.

    PYTHONPATH=build/python python examples/sparse.py
"""

import sys

import torch

import flashkiln

TOKENS, QUERIES, HEADS, CHOSEN, PAGE_SIZE = 300, 3, 16, 128, 64
LAYOUT = flashkiln.RowLayout()  # 512 E4M3 codes, four FP32 scales, and 64 rotary channels in BF16: 656 bytes

torch.manual_seed(0)
torch.set_default_device(flashkiln.DEVICE_TYPE)
cache = torch.zeros(8, PAGE_SIZE, 1, 656, dtype=torch.uint8)

# A slot is page * PAGE_SIZE + token. The engine decides where each token goes, and the call quantises it.
slots = torch.randperm(len(cache) * PAGE_SIZE, dtype=torch.int32)[:TOKENS]
keys = torch.randn(TOKENS, 1, LAYOUT.head_dim, dtype=torch.bfloat16)
values = keys[..., : LAYOUT.v_head_dim]
flashkiln.append_to_cache(cache, cache, keys, values, slots=slots, row_layout=LAYOUT)

# Each query has its own list of slots, which all its heads share. A list that is too short ends in -1.
q = torch.randn(QUERIES, HEADS, LAYOUT.head_dim, dtype=torch.bfloat16)
chosen = torch.rand(QUERIES, TOKENS).topk(CHOSEN).indices
indices = torch.nn.functional.pad(slots[chosen], (0, 20), value=-1)
out = flashkiln.attention(q, cache, cache, indices=indices, row_layout=LAYOUT)

scores = q.float() @ keys[chosen, 0].float().mT / LAYOUT.head_dim**0.5
expected = scores.softmax(-1) @ values[chosen, 0].float()
error = float((out - expected).norm() / expected.norm())
if error > 0.06 or flashkiln.cache_errors():
    sys.exit(f"the result is off by {error:.1%}")
print(f"The result matches dense attention on the chosen keys, within FP8's rounding: {error:.1%}")
