"""Writes a folder with prebuilt kernels and their `forward`, which Hugging Face's `kernels` library loads.

It needs no GPU.

example: python -m flashkiln.hub -o my-attention --targets sm_80 sm_90a --head-dims 64 128
"""

import argparse
import base64
import hashlib
import json
import platform
import re
import shutil
import tempfile
from pathlib import Path

from _flashkiln_native import PREFIX

from .._command import run_for_json
from ._tiling import USUAL_TILING, USUAL_TILING_MOST_CHANNELS

TARGETS = "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120", "compute_80"
# The `kernels` library takes this build with any version of PyTorch and of CUDA, and the folder depends on neither.
BUILD = Path("build", "torch-cuda")


def _lua_list(items: list[str] | list[int]) -> str:
    return "{ " + ", ".join(json.dumps(item, ensure_ascii=False) for item in items) + " }"


def _spec(targets: list[str], dtypes: list[str], head_dims: list[int]) -> str:
    """Return a spec of the default kernels, and of the usual tiling wherever a call can force it."""
    kinds = f'target = {_lua_list(targets)}, dtype = {_lua_list(dtypes)}, mask = {{ "none", "causal" }}'
    spec = f"attention {{ {kinds}, head_dim = {_lua_list(head_dims)} }}\n"
    if narrow := [size for size in head_dims if size <= USUAL_TILING_MOST_CHANNELS]:
        queries, keys, threads = USUAL_TILING
        tiling = f'family = "warp", tile = {{ q = {queries}, kv = {keys} }}, warps = {threads // 32}'
        spec += f"attention {{ {kinds}, head_dim = {_lua_list(narrow)}, {tiling} }}\n"
    return spec


def _architecture(target: str) -> str:
    """Return the `kernels` library's name for a descriptor's target, such as 9.0a for sm_90a."""
    return re.sub(r"\w+_(\d+)(\d)", r"\1.\2", target) + ("+PTX" if target.startswith("compute") else "")


def _metadata(build: Path, targets: set[str]) -> dict[str, object]:
    """The id must differ from any other build's, and the library compares each file with its digest."""
    digests = {path.name: hashlib.sha256(path.read_bytes()).digest() for path in sorted(build.iterdir())}
    files = {name: base64.b64encode(digest).decode() for name, digest in digests.items()}
    return {
        "name": "flashkiln",
        "id": f"_flashkiln_cuda_{hashlib.sha256(b''.join(digests.values())).hexdigest()[:16]}",
        "version": 1,
        "license": "",
        "python-depends": [],
        "backend": {"type": "cuda", "archs": sorted(map(_architecture, targets))},
        "digest": {"algorithm": "sha256", "files": files},
    }


def _write_build(build: Path, spec: str, jobs: int) -> int:
    """Fill an empty folder, and return the number of its variants."""
    (build / "kernels.lua").write_text(spec)
    report = run_for_json("build", build / "kernels.lua", "-o", build / "kernels.fkb", "--jobs", jobs, quiet=False)
    if "error" in report:
        raise SystemExit(1)  # the command has said why
    here = Path(__file__).parent
    shutil.copyfile(here / "_binding.py", build / "__init__.py")
    shutil.copyfile(here / "_tiling.py", build / "_tiling.py")
    shutil.copyfile(PREFIX / "lib" / "libflashkiln.so", build / f"libflashkiln-{platform.machine()}.so")
    metadata = _metadata(build, {variant["target"] for variant in report["variants"]})
    (build / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    return len(report["variants"])


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m flashkiln.hub", description=__doc__, formatter_class=formatter)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--targets", nargs="+", default=TARGETS, help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--dtypes", nargs="+", default=("fp16", "bf16"), choices=("fp16", "bf16"), help="default: both")
    parser.add_argument("--head-dims", nargs="+", type=int, default=(64, 128, 256), help="default: 64 128 256")
    parser.add_argument("-j", "--jobs", type=int, default=0, help="compile this many at once (default: every core)")
    parser.add_argument("--force", action="store_true", help=f"replace the folder's {BUILD}")
    given = parser.parse_args()
    build = given.output / BUILD
    if build.exists() and not given.force:
        parser.error(f"{build} exists; choose another folder, or pass --force")
    try:
        build.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=given.output) as scratch:  # so that a failure leaves the old build whole
            (fresh := Path(scratch, "new")).mkdir()
            count = _write_build(fresh, _spec(given.targets, given.dtypes, given.head_dims), given.jobs)
            if build.exists():
                build.rename(Path(scratch, "old"))
            fresh.rename(build)
    except OSError as error:
        raise SystemExit(f"flashkiln: cannot write {build}: {error}") from None
    print(f"wrote {build}, with {count} kernels")


if __name__ == "__main__":
    main()
