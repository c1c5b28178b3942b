"""Kernels run on a Hopper GPU if there is one, and else in the emulator, which then plays three GPUs."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.setdefault("FLASHKILN_TEST_BUILD", str(ROOT / "build")))

if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0) or os.environ.get("FLASHKILN_EMULATE"):
    os.environ["FLASHKILN_EMULATE"] = "sm_90a:3,sm_90a:7,sm_80"
torch.set_num_threads(1)  # the other cores run other tests, and idle threads spin
os.environ["OMP_NUM_THREADS"] = "1"
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("FLASHKILN_CACHE_DIR", _cache.name)
os.environ["XDG_DATA_HOME"] = _cache.name  # away from the tables that the developer has tuned
os.environ["PYTHONPATH"] = str(BUILD / "python")
sys.path.insert(0, os.environ["PYTHONPATH"])


def pytest_addoption(parser):
    parser.addoption("--record-probes", metavar="FILE", help="write this GPU's results of the instruction probes")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ.get("FLASHKILN_EMULATE"):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


def pytest_runtest_teardown():
    torch.cuda.empty_cache()  # the workers share one GPU, and would fill it if each kept the most that it ever used


def pytest_unconfigure():
    _cache.cleanup()
