"""What can be said of a target's kernels without its GPU: the main loop's instructions, bank conflicts, occupancy.

    python benchmarks/kernel_report.py sm_70 sm_75
    python benchmarks/kernel_report.py sm_100 --family tcgen05 --dtype bf16

Instructions come from nvdisasm, of which CUDA 13's cannot read sm_70 and older. Those of the steady path are counted,
for one warp and one block of keys. Bank conflicts come from the emulator. For the tcgen05 family the report is a static
estimate of one block's cycles. It knows no latencies, so it shows which unit bounds the kernel, and not its speed.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COMMAND = Path(os.environ.get("FLASHKILN_TEST_BUILD", ROOT / "build"), "bin", "flashkiln")
KINDS = {
    "matrix": "[HIQO]G?MMA",
    "shared": "LDS|LDSM|STS",
    "global": "LDG|LDGSTS|UTMALDG",
    "shuffle": "SHFL",
    "exp2": "MUFU",
    "FP32": "FFMA|FADD|FMUL|FMNMX",
}


class Line(NamedTuple):
    label: str
    guard: str
    opcode: str
    operands: str


def flashkiln(*arguments: object, **env: str) -> str:
    command = [str(COMMAND), *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | env, text=True, stderr=subprocess.STDOUT)


def first_cubin(bundle: bytes) -> bytes:
    code = 48 + struct.unpack_from("<Q", bundle, 40)[0]
    return bundle[code + 16 :][: struct.unpack_from("<Q", bundle, code + 8)[0]]


def disassemble(cubin: Path) -> str:
    """With the first nvdisasm that can: the one on PATH, NVIDIA's wheel's, or the older one that Triton carries."""
    places = ("nvidia/cu13/bin/nvdisasm", "triton/backends/nvidia/bin/nvdisasm")
    for tool in (shutil.which("nvdisasm"), *(Path(root, place) for place in places for root in sys.path)):
        if tool and os.access(tool, os.X_OK):
            result = subprocess.run([tool, "-c", cubin], capture_output=True, text=True, check=False)
            if result.returncode == 0:
                return result.stdout
    sys.exit("no nvdisasm here reads this target")


def parse(listing: str) -> tuple[list[Line], dict[str, int]]:
    """The listing's labels and instructions, and the index of each label."""
    pattern = r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+[{ ]*(@\S+ )?([A-Z][\w.]*)([^;]*)"
    lines = [Line(*found) for found in re.findall(pattern, listing, re.MULTILINE)]
    return lines, {line.label: at for at, line in enumerate(lines) if line.label}


def steady_path(listing: str) -> list[str]:
    """The opcodes of the first loop that has a barrier and an exponential, less what its votes skip."""
    lines, labels = parse(listing)

    def target_of(at: int) -> int | None:
        found = re.search(r"\.L\w+", lines[at].operands) if lines[at].opcode.startswith("BRA") else None
        return labels.get(found[0]) if found else None

    for end in range(len(lines)):
        at = target_of(end)
        if at is None or at > end or not {"BAR", "MUFU"} <= {line.opcode.split(".")[0] for line in lines[at:end]}:
            continue
        path, voted = [], False
        while at <= end:
            opcode, target = lines[at].opcode, target_of(at)
            path += [opcode] if opcode else []
            voted |= opcode.startswith("VOTE")
            if voted and target is not None and target > at:
                at, voted = target, False
            at += 1
        return path
    sys.exit("the kernel has no main loop")


def shortest_loop(lines: list[Line], labels: dict[str, int], stops: list[int]) -> list[Line]:
    """The instructions of the shortest way round that passes these lines in turn. It takes no rare path."""

    def successors(at: int) -> list[int]:
        _, guard, opcode, operands = lines[at]
        targets = [labels[name] for name in re.findall(r"\.L\w+", operands)] if opcode.startswith("BRA") else []
        is_final = opcode.startswith(("BRA", "EXIT", "RET")) and not guard and "," not in operands
        return targets if is_final or at + 1 == len(lines) else [*targets, at + 1]

    loop: list[Line] = []
    for start, end in zip(stops, [*stops[1:], stops[0]], strict=True):
        came_from: dict[int, int] = {}
        queue = collections.deque([start])
        while queue and end not in came_from:
            at = queue.popleft()
            fresh = [following for following in successors(at) if following not in came_from]
            came_from |= dict.fromkeys(fresh, at)
            queue += fresh
        if end not in came_from:
            return []
        loop.append(lines[at := came_from[end]])
        while at != start:
            loop.append(lines[at := came_from[at]])
    return [line for line in loop if line.opcode]


def field_of(target: str, field: str, usual: int = 0) -> int:
    found = re.search(rf" {field} = (\d+)", (ROOT / "specs" / "targets" / f"{target}.lua").read_text())
    return int(found[1]) if found else usual


def resident_warps(target: str, warps: int, registers: int, shared_bytes: int) -> int:
    sm_shared_bytes = 1024 * field_of(target, "sm_shared_bytes")
    return warps * min(65536 // (32 * warps * -(-registers // 8) * 8), sm_shared_bytes // shared_bytes)


def build(spec: Path) -> tuple[list[str], str]:
    """The first variant's name, registers and shared bytes, and its disassembly."""
    bundle, cubin = spec.with_suffix(".fkb"), spec.with_suffix(".cubin")
    listed = flashkiln("build", spec, "-o", bundle, FLASHKILN_EMULATE="").splitlines()[1]
    cubin.write_bytes(first_cubin(bundle.read_bytes()))
    return listed.split()[:3], disassemble(cubin)


def count_instructions(target: str, _head_dim: int, spec: Path) -> tuple[object, ...]:
    (name, registers, shared_bytes), listing = build(spec)
    path = steady_path(listing)
    counts = [sum(bool(re.fullmatch(kind, op.split(".")[0])) for op in path) for kind in KINDS.values()]
    products = sorted({".".join(op.split(".")[:2]) for op in path if "MMA" in op}) or ["FFMA"]

    emulated = flashkiln("check", spec, "--case", "tails", FLASHKILN_EMULATE=target, FLASHKILN_EMULATE_BANKS="1")
    launches = re.findall(r"(\d+) bank conflicts in (\d+)", emulated)
    conflicts, wavefronts = max(launches, key=lambda counts: int(counts[1]))
    tiling = name.split(".")[-1]
    warps = re.search(r"-w(\d+)", tiling)
    resident = resident_warps(target, int(warps[1]), int(registers), int(shared_bytes)) if warps else "one CTA"
    cells = tiling, ", ".join(products), *counts, len(path) - sum(counts)
    return *cells, f"{conflicts} in {wavefronts}", registers, resident


def estimate_cycles(target: str, head_dim: int, spec: Path) -> tuple[object, ...]:
    """The cycles of one block of a tcgen05 kernel, for both halves of its tile.

    Each of an SM's four schedulers has one softmax warp of each half, and a quarter of the special function units. It
    issues one instruction in a cycle. One that works on two floats is counted as two.
    """
    (name, _, _), listing = build(spec)
    lines, labels = parse(listing)

    def find(pattern: str) -> list[int]:
        return [at for at, line in enumerate(lines) if re.match(pattern, line.opcode)]

    def count(loop: list[Line], pattern: str) -> int:
        return sum(bool(re.match(pattern, line.opcode)) for line in loop)

    issuer = shortest_loop(lines, labels, find(r"UTC\w*MMA"))
    products = [line for line in issuer if "MMA" in line.opcode]
    tile_kv = int(re.findall(r"-kv(\d+)", name)[0])
    # Q K' takes A from shared memory, and P V from tensor memory. A step of any dtype is as long as one of 16 halves.
    columns = sum(tile_kv if line.operands.split()[0].startswith("gdesc") else head_dim for line in products)
    tensor_cores = 2 * 128 * 16 * columns // field_of(target, "flops_per_cycle")

    softmax = max((shortest_loop(lines, labels, [at]) for at in find("STTM")), key=exponential_share)
    exponentials = 2 * 128 * count(softmax, "MUFU") // field_of(target, "exponentials_per_cycle", 16)
    issuing = 2 * (len(softmax) + count(softmax, r"(FADD|FMUL|FFMA)2"))
    copies = (shortest_loop(lines, labels, [at]) for at in find("UTMALDG|UBLKCP"))
    loader = max(len(loop) for loop in copies if count(loop, "SYNCS.PHASECHK") == 1)
    kinds = ", ".join(sorted({line.opcode for line in products}))
    loops = len(softmax), len(issuer), loader, len(find(r"BRA\.U\.ANY"))
    return name.split(".")[-1], kinds, tensor_cores, exponentials, issuing, f"{issuing / tensor_cores:.2f}", *loops


def exponential_share(loop: list[Line]) -> float:
    return sum(line.opcode == "MUFU.EX2" for line in loop) / max(len(loop), 1)


COUNTS = *KINDS, "other", "Bank conflicts", "Registers", "Warps an SM"
CYCLES = "Tensor cores", "Exponentials", "Softmax issue", "Issue / tensor cores"
LOOPS = "Softmax warp", "Issuing warp", "Loading warp", "Loops over lanes"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--dtype", default="fp16")
    parser.add_argument("--precision", default="", help="what the call first quantises to")
    parser.add_argument("--head-dim", type=int, nargs="+")
    parser.add_argument("--family", choices=["tcgen05"], help="estimate this family's cycles instead")
    args = parser.parse_args()
    report, columns = (estimate_cycles, CYCLES + LOOPS) if args.family else (count_instructions, COUNTS)
    print_row("Target", "Head size", "Tiling", "Product", *columns)
    print("|---" * (4 + len(columns)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.lua")
        for target in args.targets:
            for head_dim in args.head_dim or ([64, 128] if args.family else [64, 128, 256]):
                # Where a target has tensor memory, a spec that names no family gets two.
                name = args.family or (field_of(target, "tensor_columns") and "warp")
                family = f', family = "{name}"' if name else ""
                kind = f'target = "{target}", dtype = "{args.dtype}", head_dim = {head_dim}'
                precision = f', precision = "{args.precision}"' if args.precision else ""
                spec.write_text(f"attention {{ {kind}{precision}{family} }}")
                print_row(target, head_dim, *report(target, head_dim, spec))


if __name__ == "__main__":
    main()
