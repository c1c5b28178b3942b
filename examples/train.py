"""Train a small transformer twice from the same start, with flashkiln and with eager attention, and compare the losses.

Its text is made up: each sequence is a random phrase of 16 tokens, over and over, which only attention can learn.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import flashkiln

VOCABULARY, WIDTH, HEADS, PHRASE = 32, 128, 2, 16
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # all [batch, token, head, channel]


def eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhc,bkhc->bhqk", q, k) * q.size(3) ** -0.5
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("bhqk,bkhc->bqhc", scores.masked_fill(hidden, -torch.inf).softmax(3), v)


class Block(nn.Module):
    def __init__(self, attend: Attention) -> None:
        super().__init__()
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).bfloat16().unflatten(2, (3, HEADS, -1)).unbind(2)
        x = x + self.from_heads(self.attend(q, k, v).flatten(2).float())
        result: Tensor = x + self.mlp(x)
        return result


def train(attend: Attention, device: str, steps: int, batch: int, length: int) -> Tensor:
    torch.manual_seed(0)
    tokens, positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
    body = nn.Sequential(Block(attend), Block(attend), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    optimiser = torch.optim.AdamW(nn.ModuleList([tokens, positions, body]).to(device).parameters(), lr=2e-3)
    losses = []
    for _ in range(steps):
        text = torch.randint(VOCABULARY, (batch, PHRASE)).repeat(1, length // PHRASE + 1)[:, : length + 1].to(device)
        logits = body(tokens(text[:, :-1]) + positions.weight)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), text[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 200), ("batch", 16), ("length", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    device = flashkiln.DEVICE_TYPE
    ours, theirs = (
        train(attend, device, **sizes) for attend in (partial(flashkiln.flash_attn_func, causal=True), eager)
    )
    for step in (*range(0, len(ours) - 1, 20), len(ours) - 1):
        print(f"step {step + 1:3}: flashkiln {ours[step]:.4f}, eager {theirs[step]:.4f}")
    gap = float((ours - theirs).abs().max())
    agree = gap < 0.02 * float(theirs[0])
    print(f"the losses {'agree' if agree else 'differ'}: at most {gap:.4f} apart")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
