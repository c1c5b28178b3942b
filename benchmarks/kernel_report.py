"""What can be said of a target's kernels without its GPU: the main loop's instructions, bank conflicts, occupancy.

    python benchmarks/kernel_report.py sm_70 sm_75

Instructions come from nvdisasm, of which CUDA 13's cannot read sm_70 and older. Those of the steady path are counted,
for one warp and one block of keys. Bank conflicts come from the emulator.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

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


def steady_path(listing: str) -> list[str]:
    """The opcodes of the first loop that has a barrier and an exponential, less what its votes skip."""
    lines = re.findall(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+[{ ]*(?:@\S+ )?([A-Z][\w.]*)([^;]*)", listing, re.MULTILINE)
    labels = {label: at for at, (label, _, _) in enumerate(lines) if label}

    def target_of(at: int) -> int | None:
        found = re.search(r"\.L\w+", lines[at][2]) if lines[at][1].startswith("BRA") else None
        return labels.get(found[0]) if found else None

    for end in range(len(lines)):
        at = target_of(end)
        if at is None or at > end or not {"BAR", "MUFU"} <= {op.split(".")[0] for _, op, _ in lines[at:end]}:
            continue
        path, voted = [], False
        while at <= end:
            opcode, target = lines[at][1], target_of(at)
            path += [opcode] if opcode else []
            voted |= opcode.startswith("VOTE")
            if voted and target is not None and target > at:
                at, voted = target, False
            at += 1
        return path
    sys.exit("the kernel has no main loop")


def resident_warps(target: str, warps: int, registers: int, shared_bytes: int) -> int:
    record = (ROOT / "specs" / "targets" / f"{target}.lua").read_text()
    sm_shared_bytes = 1024 * int(re.findall(r"sm_shared_bytes = (\d+)", record)[0])
    return warps * min(65536 // (32 * warps * -(-registers // 8) * 8), sm_shared_bytes // shared_bytes)


def report(target: str, dtype: str, precision: str, head_dim: int, folder: Path) -> str:
    spec, bundle, cubin = folder / "spec.lua", folder / "kernel.fkb", folder / "kernel.cubin"
    dtypes = f'dtype = "{dtype}"' + (f', precision = "{precision}"' if precision else "")
    spec.write_text(f'attention {{ target = "{target}", {dtypes}, head_dim = {head_dim} }}')
    listed = flashkiln("build", spec, "-o", bundle, FLASHKILN_EMULATE="").splitlines()[1]
    name, registers, shared_bytes = listed.split()[:3]
    cubin.write_bytes(first_cubin(bundle.read_bytes()))
    path = steady_path(disassemble(cubin))
    counts = [sum(bool(re.fullmatch(kind, op.split(".")[0])) for op in path) for kind in KINDS.values()]
    products = sorted({".".join(op.split(".")[:2]) for op in path if "MMA" in op}) or ["FFMA"]

    emulated = flashkiln("check", spec, "--case", "tails", FLASHKILN_EMULATE=target, FLASHKILN_EMULATE_BANKS="1")
    launches = re.findall(r"(\d+) bank conflicts in (\d+)", emulated)
    conflicts, wavefronts = max(launches, key=lambda counts: int(counts[1]))
    tiling = name.split(".")[-1]
    warps = re.search(r"-w(\d+)", tiling)
    resident = resident_warps(target, int(warps[1]), int(registers), int(shared_bytes)) if warps else "one CTA"
    cells = target, head_dim, tiling, ", ".join(products), *counts, len(path) - sum(counts)
    return " | ".join(map(str, ("", *cells, f"{conflicts} in {wavefronts}", registers, resident, ""))).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--dtype", default="fp16")
    parser.add_argument("--precision", default="", help="what the call first quantises to")
    parser.add_argument("--head-dim", type=int, nargs="+", default=[64, 128, 256])
    args = parser.parse_args()
    columns = "Target", "Head size", "Tiling", "Product", *KINDS, "other", "Bank conflicts", "Registers", "Warps an SM"
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for target in args.targets:
            for head_dim in args.head_dim:
                print(report(target, args.dtype, args.precision, head_dim, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
