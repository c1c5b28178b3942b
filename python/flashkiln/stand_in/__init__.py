"""Answers `import flash_attn` with flashkiln, on request."""

import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from typing import Any

from .._narrow import Precision, read_precision
from .._routing import choice
from . import flash_attn

_MODULES = ("", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary")
_RECORDS = {"METADATA": f"Name: flash_attn\nVersion: {flash_attn.__version__}\n", "top_level.txt": "flash_attn\n"}


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask for the installed version before they import."""

    def read_text(self, filename: str) -> str | None:
        return _RECORDS.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        name = getattr(context, "name", None) or "flash_attn"
        return [_Distribution()] if name.lower().replace("-", "_") == "flash_attn" else []


def install(*, precision: Precision = None, replace: bool = False) -> None:
    """Make `flash_attn` importable in this process. Call it before the model's code is imported.

    Args:
        precision: as `route_sdpa` takes it, which overrides this one.
        replace: shadow a real flash_attn, if one is installed.
    """
    read_precision(precision)
    if sys.modules.get("flash_attn") is not flash_attn:
        if sys.modules.get("flash_attn") is not None:
            raise RuntimeError("flashkiln: flash_attn is imported already; install the stand-in before that")
        if not replace and (real := importlib.util.find_spec("flash_attn")):
            raise RuntimeError(
                f"flashkiln: flash_attn is installed, at {real.origin}; replace=True or --replace shadows it"
            )
        for name in _MODULES:
            sys.modules["flash_attn" + name] = importlib.import_module(flash_attn.__name__ + name)
        sys.meta_path.insert(0, _Finder())
    choice.precision = precision
