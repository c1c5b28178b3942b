"""Writes docs/features.md, by asking the generator which combinations its feature records accept.

Run it after a build: python docs/features.py
"""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSES = ("forward", "backward", "decode")
Fields = dict[str, str]  # of a spec's block, as Lua text

# What a problem can have beside the switches.
OTHERS: dict[str, Fields] = {
    "custom mask": {"mask": '"custom_causal"'},
    "mask function": {"mask": "function(b, h, q, k) return k <= q end", "within": '"causal"'},
    "score function": {"score": "function(s) return s * s end"},
    "FP8 K and V": {"k_dtype": '"e4m3"'},
    'precision "e4m3"': {"precision": '"e4m3"'},
    'precision "int8"': {"precision": '"int8"'},
    "head size 576/512": {"head_dim": "576", "v_head_dim": "512"},
}

INTRODUCTION = """# Which features combine

This page says which features of attention go together, in which passes, and on which GPUs. It is written by
[features.py](features.py) from the generator's own [records](../templates/features.lua), so do not edit it by hand.

To ask about one problem, give it to `flashkiln explain`. This command needs no GPU, and a refusal names its cause:

```text
flashkiln explain --target sm_80 --dtype bf16 --head-dim 128 --mask causal --cached --tree
```

The names in the table are the fields of a [spec](specs.md), and the [glossary](glossary.md) explains them. Grouped
query heads (GQA and MQA), causal masks and sliding windows go with every feature, except that a window does not go with
a custom mask or `block_sparse`. `tree` needs a causal mask or a window, `positions` a window or ALiBi, and `fp32_bias`
needs `bias`. `indices` goes with no mask, and `latent` and `scaled_rows` need [wide heads](latent.md).
"""


def ask(command: Path, *arguments: object) -> str:
    result = subprocess.run([command, *map(str, arguments)], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def block(fields: Fields) -> str:
    """A block that has these fields, and whatever else they need."""
    usual = {"target": '"sm_90a"', "dtype": '"fp16"', "head_dim": "32", "mask": '"window"'}
    if fields.keys() & {"latent", "scaled_rows"}:
        usual |= {"head_dim": "576", "v_head_dim": "512"} | ({"k_dtype": '"e4m3"'} if "scaled_rows" in fields else {})
    if "block_sparse" in fields:
        usual["mask"] = '"causal"'
    if "indices" in fields:
        usual["mask"] = '"none"'
    fields = usual | fields
    if "fp32_bias" in fields:
        fields["bias"] = "true"
    if "positions" in fields:
        fields["alibi"] = "true"
    return f"attention {{ {', '.join(f'{name} = {value}' for name, value in fields.items())} }}\n"


def accepted(command: Path, problems: list[Fields]) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.lua")
        spec.write_text("".join(map(block, problems)))
        output = ask(command, "generate", spec, "-o", Path(folder, "out"))
    refused = {int(line) for line in re.findall(r"spec\.lua:(\d+):", output)}
    return [line not in refused for line in range(1, len(problems) + 1)]


def find_switches(command: Path) -> list[str]:
    """A plain variant's descriptor has one line for each record that has a switch."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.lua").write_text(block({}))
        ask(command, "generate", Path(folder, "spec.lua"), "-o", Path(folder, "out"))
        return re.findall(r"^match (\w+) = 0$", next(Path(folder, "out").glob("*.launch")).read_text(), re.MULTILINE)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def page(command: Path) -> str:
    features = {f"`{name}`": {name: "true"} for name in find_switches(command)} | OTHERS
    targets = [line.split()[0] for line in ask(command, "targets").splitlines()[1:]]
    pairs = [(a, b) for a, b in itertools.combinations(features, 2) if not features[a].keys() & features[b].keys()]
    uses = list(itertools.product(features, PASSES))
    places = list(itertools.product(features, targets))
    problems = [features[a] | features[b] for a, b in pairs]
    problems += [features[name] | {"pass": f'"{pass_}"'} for name, pass_ in uses]
    problems += [features[name] | {"target": f'"{target}"'} for name, target in places]
    works = dict(zip(pairs + uses + places, accepted(command, problems), strict=True))

    def row(name: str) -> list[str]:
        foes = [other for other in features if not works.get((name, other), works.get((other, name), True))]
        lacking = [f"`{target}`" for target in targets if not works[name, target]]
        passes = ["yes" if works[name, pass_] else "no" for pass_ in PASSES]
        return [name, *passes, ", ".join(foes) or "-", "all but " + ", ".join(lacking) if lacking else "all"]

    header = ["Feature", *(name.capitalize() for name in PASSES), "Does not combine with", "Targets"]
    ending = (
        "The passes and the combinations are those of `sm_90a`, and the targets are those of the FP16 forward. The\n"
        "README lists each target's GPUs, and how far it has been tested: only an H100 has run the kernels.\n"
    )
    return "\n".join((INTRODUCTION, table(header, list(map(row, features))), ending))


if __name__ == "__main__":
    (ROOT / "docs" / "features.md").write_text(page(ROOT / "build" / "bin" / "flashkiln"))
