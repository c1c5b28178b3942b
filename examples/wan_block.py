"""Times one block of Wan 2.2's 14B transformer from diffusers, with PyTorch's attention and with flashkiln's.

The weights are random. The default grid is that of 81 frames at 832 x 480, and 21 45 80 is that of 1280 x 720.

    PYTHONPATH=build/python python examples/wan_block.py
"""

import argparse
import statistics
import time

import torch
from diffusers import WanTransformer3DModel

import flashkiln.diffusers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52], help="tokens along time, height and width")
parser.add_argument("--heads", type=int, default=40)
parser.add_argument("--head-dim", type=int, default=128)
parser.add_argument("--repeats", type=int, default=7)
parser.add_argument("--precisions", nargs="+", default=["bf16", "int8,e4m3", "e4m3"])
args = parser.parse_args()

torch.manual_seed(0)
torch.set_grad_enabled(False)
(frames, rows, columns), width = args.grid, args.heads * args.head_dim
with torch.device(flashkiln.DEVICE_TYPE):
    sizes = {"num_attention_heads": args.heads, "attention_head_dim": args.head_dim, "ffn_dim": width * 27 // 10}
    model = WanTransformer3DModel(num_layers=1, **sizes)
    rotary = model.rope(torch.empty(1, 1, frames, 2 * rows, 2 * columns))  # a token is a patch of 2 x 2
    video, prompt, modulation = (torch.randn(1, n, width).bfloat16() for n in (frames * rows * columns, 512, 6))
block = model.blocks[0].bfloat16()


def seconds_of_a_call() -> float:
    start = time.perf_counter()
    block(video, prompt, modulation, rotary)[0, 0, 0].item()  # reading an element waits for the GPU
    return time.perf_counter() - start


def measure() -> tuple[float, torch.Tensor]:
    """Return the block's milliseconds, and the result of its self-attention alone."""
    attended = block.attn1(video, None, None, rotary).flatten().float()
    seconds_of_a_call()  # the first call compiles the kernels
    return 1e3 * statistics.median(seconds_of_a_call() for _ in range(args.repeats)), attended


usual, expected = measure()
print(f"{video.size(1)} tokens, {args.heads} heads of {args.head_dim}\n{'SDPA':10} {usual:7.1f} ms")
for name in args.precisions:
    flashkiln.diffusers.switch(model, tuple(name.split(",")) if "," in name else name)
    taken, attended = measure()
    cosine = torch.cosine_similarity(attended, expected, dim=0)
    print(f"{name:10} {taken:7.1f} ms, {usual / taken:.2f}x, self-attention's cosine {cosine:.5f}")
