"""Where the native files and NVRTC are. It stands outside the package, so that the command starts without PyTorch."""

import os
import signal
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# The folder of bin/ and lib/: inside the package in a wheel, and above python/ in a build tree.
PREFIX = _HERE / "flashkiln" if (_HERE / "flashkiln" / "lib").is_dir() else _HERE.parent


def nvrtc_folders() -> str:
    """Where NVIDIA's wheels for CUDA 13 and 12, PyTorch's own and conda put NVRTC, as a list with ':'."""
    packages = "nvidia/cu13", "nvidia/cuda_nvrtc", "torch"
    folders = [*(Path(root, package, "lib") for root in sys.path for package in packages), Path(sys.prefix, "lib")]
    return ":".join(str(folder) for folder in folders if os.path.isdir(folder))


def run_command() -> None:
    """Become the native command, which then finds the NVRTC that Python would."""
    command = PREFIX / "bin" / "flashkiln"
    folders = ":".join(filter(None, (os.environ.get("FLASHKILN_NVRTC_DIRS"), nvrtc_folders())))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(command, [str(command), *sys.argv[1:]], os.environ | {"FLASHKILN_NVRTC_DIRS": folders})
    except OSError as error:
        sys.exit(f"flashkiln: cannot run {command}: {error.strerror}")
