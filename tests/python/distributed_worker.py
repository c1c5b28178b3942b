"""One rank of test_distributed.py, under torchrun. It reads FOLDER/cases.pt, and writes FOLDER/RANKS-RANK.pt."""

import re
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import flashkiln
from flashkiln.distributed import attention, shard, unshard

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "context-parallel.md"


def run_example():
    """No kernel may be missing after the example's precompile."""
    compiling, rest = re.search(r"```python\n(.*?)(torch.manual_seed.*?)```", MANUAL.read_text(), re.DOTALL).groups()
    names = {}
    exec(compiling, names)
    flashkiln.allow_jit(False)
    exec(rest, names)
    flashkiln.allow_jit(True)
    return {name: names[name] for name in ("whole", "positions", "whole_out")}


def refusals(last_rank_only):
    """What each mistake raises."""
    q = torch.ones(1, 8, 2, 64, dtype=torch.bfloat16, device=flashkiln.DEVICE_TYPE)
    is_first = dist.get_rank() == 0
    mistakes = {
        "length": lambda: shard(q[:, :6]),
        "odd": lambda: attention(q[:, :7], q[:, :7], q[:, :7], causal=True),
        "cross": lambda: attention(q[:, :4], q, q, causal=True),
        "axes": lambda: attention(q[0], q[0], q[0]),
        "dtype": lambda: attention(q.float(), q, q),
        "heads": lambda: attention(q[:, :, :1], q, q),  # found with a transfer under way
        "keyword": lambda: attention(q, q, q, dropout=0.1),
        "shapes": lambda: attention(q[:, :7] if is_first else q, q, q, causal=True),
        "options": lambda: attention(q, q, q, causal=is_first),
        "learners": lambda: attention(q.clone().requires_grad_(is_first), q, q),
        "unshard odd": lambda: unshard(q[:, :7]),
        "unshard shapes": lambda: unshard(q[:, :4] if is_first else q),
        "unshard gradient": lambda: unshard(q.clone().requires_grad_()),
        "outsider": lambda: shard(q, group=last_rank_only),
    }
    raised = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
        except (ValueError, TypeError, NotImplementedError) as error:
            raised[name] = f"{type(error).__name__}: {error}"
    return raised


def train(inputs, d_out, d_lse, features, group):
    """O, the LSE and the three gradients, of the whole sequence."""
    inputs = [shard(x, group=group).requires_grad_() for x in inputs]
    out, lse = attention(*inputs, group=group, return_lse=True, **features)
    loss = (out.float() * shard(d_out, group=group)).sum()
    if d_lse is not None:
        loss += (lse * shard(d_lse, 2, group=group)).sum()
    loss.backward()
    results = out.detach(), lse.detach(), *(x.grad for x in inputs)
    return [unshard(x, dim, group=group).cpu() for x, dim in zip(results, (1, -1, 1, 1, 1), strict=True)]


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    halves = [dist.new_group(list(range(first, ranks, 2))) for first in (0, 1)]  # numbered unlike the world
    groups = {"all": None, "half": halves[rank % 2]}
    found = {"example": run_example(), "refusals": refusals(dist.new_group([ranks - 1]))}
    for name, (*case, group) in torch.load(folder / "cases.pt", weights_only=True).items():
        found[name] = train(*case, groups[group])
    torch.save(found, folder / f"{ranks}-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
