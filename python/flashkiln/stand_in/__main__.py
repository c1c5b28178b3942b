"""Runs a script, unedited, with flashkiln in place of flash_attn and of PyTorch's scaled_dot_product_attention.

example: python -m flashkiln.stand_in --precision e4m3 generate.py --task t2v-A14B
"""

import argparse
import runpy
import sys
from pathlib import Path

from .. import route_sdpa
from . import install


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m flashkiln.stand_in", description=__doc__, formatter_class=formatter)
    parser.add_argument("--precision", help="such as e4m3 or mxfp8; or int8,e4m3 for Q K' and P V")
    parser.add_argument("--replace", action="store_true", help="shadow the real packages")
    parser.add_argument("--flash-attn-3", action="store_true", help="also offer FlashAttention 3's interface")
    parser.add_argument("--sageattention", action="store_true", help="also offer sageattention")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's")
    given = parser.parse_args()
    precision = tuple(given.precision.split(",")) if "," in (given.precision or "") else given.precision
    if not given.script.is_file():
        parser.error(f"{given.script} is not a file")
    sys.path[0], sys.argv = str(given.script.resolve().parent), [str(given.script), *given.arguments]
    packages = {"flash_attn_3": given.flash_attn_3, "sageattention": given.sageattention}
    try:
        install(precision=precision, replace=given.replace, **packages)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error).removeprefix("flashkiln: "))
    with route_sdpa(precision):
        runpy.run_path(str(given.script), run_name="__main__")


if __name__ == "__main__":
    main()
