"""Stand-ins for flash_attn and sageattention: after `install()`, `import flash_attn` gives flashkiln's functions."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .._narrow import Precision, read_precision
from .._routing import choice
from . import flash_attn

_VERSIONS = {
    "flash_attn": flash_attn.__version__,
    "flash_attn_3": "3.0.0+flashkiln",
    "sageattention": "2.2.0+flashkiln",
}


class _Distribution(importlib.metadata.Distribution):
    """A stand-in's package metadata, since libraries ask for the installed version before they import."""

    def __init__(self, package: str, modules: list[str]) -> None:
        self.package, self.modules = package, modules

    def read_text(self, filename: str) -> str | None:
        metadata = f"Name: {self.package}\nVersion: {_VERSIONS[self.package]}\n"
        return {"METADATA": metadata, "top_level.txt": "\n".join(self.modules)}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def __init__(self, distribution: _Distribution) -> None:
        self.distribution = distribution

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        """Report a module of the package that the stand-in lacks. Those that it has are in sys.modules already.

        An import of a missing module fails with the reason. A probe by `importlib.util.find_spec` must get None
        instead, and only the calling frame tells the two apart.
        """
        package = self.distribution.package
        if name.startswith(f"{package}.") and _is_ours(package):
            frame = sys._getframe(1).f_back
            if frame is not None and frame.f_code.co_name == "_find_and_load_unlocked":
                raise ModuleNotFoundError(f"No module named {name!r} in flashkiln's stand-in for {package}", name=name)

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        name = getattr(context, "name", None) or self.distribution.package
        return [self.distribution] if name.lower().replace("-", "_") == self.distribution.package else []


def _is_ours(name: str) -> bool:
    return getattr(sys.modules.get(name), "__name__", "").startswith(__name__)


def _modules_of(package: ModuleType) -> dict[str, ModuleType]:
    """Import a stand-in package and all its modules, and return them under the names of the real ones."""
    inner = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    return {name.removeprefix(f"{__name__}."): importlib.import_module(name) for name in (package.__name__, *inner)}


def install(
    *, precision: Precision = None, replace: bool = False, flash_attn_3: bool = False, sageattention: bool = False
) -> None:
    """Make `flash_attn` importable in this process. Call it before the model's code is imported.

    Args:
        precision: as `route_sdpa` takes it. Inside a `route_sdpa` block, that block's precision applies instead.
        replace: shadow the real packages, if they are installed.
        flash_attn_3: also offer FlashAttention 3, as `flash_attn_interface` and `flash_attn_3`. Code that finds it
            usually takes another path, which is why it is a choice.
        sageattention: also offer `sageattention`. Its functions quantise even if no precision is chosen.
    """
    read_precision(precision)
    wanted = {"flash_attn": _modules_of(flash_attn)}
    if flash_attn_3:
        modules = _modules_of(importlib.import_module(f"{__name__}.flash_attn_3"))
        wanted["flash_attn_3"] = modules | {"flash_attn_interface": modules["flash_attn_3.flash_attn_interface"]}
    if sageattention:
        wanted["sageattention"] = _modules_of(importlib.import_module(f"{__name__}.sageattention"))
    missing = [
        _Distribution(package, [name for name in modules if "." not in name])
        for package, modules in wanted.items()
        if not _is_ours(package)
    ]
    for name in (name for distribution in missing for name in distribution.modules):
        if sys.modules.get(name) is not None:
            raise RuntimeError(f"flashkiln: {name} is imported already; install the stand-in before that")
        if not replace and (real := importlib.util.find_spec(name)):
            raise RuntimeError(
                f"flashkiln: {name} is installed, at {real.origin}; replace=True or --replace shadows it"
            )
    for distribution in missing:
        sys.modules.update(wanted[distribution.package])
        sys.meta_path.insert(0, _Finder(distribution))
    choice.precision = precision
