"""flashkiln.h through ctypes, and the process's one runtime."""

import ctypes
import logging
import os
import struct
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

from _flashkiln_native import PREFIX, nvrtc_folders

INVALID, UNSUPPORTED = 1, 2
FP16, BF16, FP32, E4M3, E5M2, MXFP8, NVFP4, INT8, INT4 = range(1, 10)
FORWARD, BACKWARD, DECODE, APPEND, MERGE, PREPARE_MASK = range(6)
MASK_NONE, MASK_CAUSAL, MASK_WINDOW, MASK_CUSTOM, MASK_CUSTOM_CAUSAL = range(5)
INPUT_AXES = 4
DIAGONALS = {"top_left": 0, "bottom_right": 1}


_PROBLEM_NUMBERS = """device pass_ dtype out_dtype head_dim v_head_dim heads kv_heads batch q_len kv_len
    mask diagonal causal_offset deterministic batch_invariant spare_sms workspace_limit
    window_left window_right packed soft_cap alibi sinks dropout accumulate
    cached holes positions tree bias fp32_bias mask_block k_dtype v_dtype precision v_precision
    latent indices scaled_rows functions block_sparse block_queries block_keys layout_heads list_length
    exact_sizes"""


class Problem(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("variant", c_char_p), *((name, c_int64) for name in _PROBLEM_NUMBERS.split()))


class JitOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_char_p) for name in ("cache_dir", "overrides", "nvrtc_dir")),
        ("cache_limit", c_int64),
    )


# fk_args: size, stream, workspace and state; lengths and scale; five tensors of a pointer and three strides.
# Packing it is several times quicker than filling a Structure, so the parts that repeat are packed once.
LENGTHS_AND_SCALE = struct.Struct("3qd")
STRIDES = struct.Struct("3q")
ARGS = struct.Struct(f"6Q{LENGTHS_AND_SCALE.size}s" + f"Q{STRIDES.size}s" * 5)
# What may follow: the features, and then the backward's five tensors and the sinks' gradient.
FEATURES = struct.Struct(f"2QdQ{STRIDES.size}sQdQ")
GRADIENTS = struct.Struct(f"Q{STRIDES.size}s" * 5 + "Q")
INPUTS = struct.Struct("2Q")  # the functions' inputs and their count
# An fk_input that is a tensor, and one that is a scalar.
INPUT = struct.Struct(f"QdQ{2 * INPUT_AXES}qQ")
SCALAR_INPUT = struct.Struct(f"Qd{INPUT.size - 16}x")


class CTensor(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("data", "batch_stride", "token_stride", "head_stride"))


def _fields(numbers: str, tensors: str = "") -> list[tuple[str, type]]:
    """Pointers are numbers too."""
    return [*((name, c_int64) for name in numbers.split()), *((name, CTensor) for name in tensors.split())]


class Serving(ctypes.Structure):
    """What may follow those: the cache, the masks and the bias."""

    _fields_ = (
        *_fields("kv_lengths kv_added left_pads page_table page_table_stride page_size pages errors"),
        *_fields("valid_keys valid_keys_stride positions positions_stride tree tree_stride", "bias d_bias"),
        *_fields("mask mask_bytes mask_batch mask_heads"),
    )


class Scales(ctypes.Structure):
    """What follows the helper passes' fields."""

    _fields_ = (*_fields("", "q_descale k_descale v_descale q_scales k_scales v_scales"), *_fields("tiled_scales"))


class Latent(ctypes.Structure):
    """What follows the scales."""

    _fields_ = (
        *_fields("", "q_v"),
        *_fields("indices indices_stride", "k_tail"),
        *_fields("tail_dim scale_block scale_bytes"),
    )


class Layout(ctypes.Structure):
    """What follows the functions' inputs."""

    _fields_ = (*_fields("", "layout layout_counts"), *_fields("block_lengths block_lengths_stride"))


class HelperArgs(ctypes.Structure):
    """All of fk_args, with names for what the helper passes read."""

    _fields_ = (
        *_fields("size stream workspace workspace_bytes state state_bytes batch q_len kv_len scale", "q k v o lse"),
        *_fields("q_starts"),
        ("unread", ctypes.c_char * (FEATURES.size - 8 + GRADIENTS.size)),
        ("serving", Serving),
        *_fields("", "mask_source new_k new_v rotated_q"),
        *_fields("slots new_positions rotary_cos rotary_sin rotary_dtype rotary_len rotary_dim rotary_interleaved"),
        *_fields("", "other_o other_lse"),
        ("scales", Scales),
        ("latent", Latent),
        *_fields("inputs input_count"),
        ("blocks", Layout),
    )


LogCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)

library = ctypes.CDLL(str(PREFIX / "lib" / "libflashkiln_jit.so"))
for _name, _result, _arguments in (
    ("fk_version", c_char_p, ()),
    ("fk_device_type", c_char_p, ()),
    ("fk_last_error", c_char_p, ()),
    ("fk_runtime_create", c_int, (POINTER(c_void_p),)),
    ("fk_set_log", None, (c_void_p, LogCallback, c_void_p)),
    ("fk_jit_enable", c_int, (c_void_p, POINTER(JitOptions))),
    ("fk_jit_precompile", c_int, (c_void_p, POINTER(Problem), c_size_t)),
    ("fk_jit_allow", c_int, (c_void_p, c_int)),
    ("fk_load_tuning", c_int, (c_void_p, c_char_p)),
    ("fk_load_bundle", c_int, (c_void_p, c_char_p)),
    ("fk_define_functions", c_int, (c_void_p, c_char_p, POINTER(c_int64))),
    ("fk_supports", c_int, (c_void_p, POINTER(Problem))),
    ("fk_device_alloc", c_int, (c_int64, c_size_t, POINTER(c_void_p))),
    ("fk_device_copy", c_int, (c_int64, c_void_p, c_void_p, c_size_t)),
    ("fk_plan_create", c_int, (c_void_p, POINTER(Problem), POINTER(c_void_p))),
    ("fk_plan_destroy", None, (c_void_p,)),
    ("fk_plan_variant", c_char_p, (c_void_p,)),
    ("fk_plan_workspace_bytes", c_size_t, (c_void_p,)),
    ("fk_plan_state_bytes", c_size_t, (c_void_p,)),
    ("fk_run", c_int, (c_void_p, c_char_p)),
):
    getattr(library, _name).restype = _result
    getattr(library, _name).argtypes = _arguments

VERSION: str = library.fk_version().decode()
DEVICE_TYPE: str = library.fk_device_type().decode()


def check(status: int) -> None:
    if status:
        error = {INVALID: ValueError, UNSUPPORTED: NotImplementedError}.get(status, RuntimeError)
        raise error(f"flashkiln: {library.fk_last_error().decode(errors='replace')}")


logger = logging.getLogger("flashkiln")
if os.environ.get("FLASHKILN_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("flashkiln: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)


def _log(_user: int, level: int, message: bytes) -> None:
    logger.log(logging.WARNING if level == 1 else logging.INFO, "%s", message.decode(errors="replace"))


# Never destroyed: a CUDA graph may launch its kernels until the process ends.
runtime = c_void_p()
_log_callback = LogCallback(_log)
check(library.fk_runtime_create(byref(runtime)))
library.fk_set_log(runtime, _log_callback, None)
check(library.fk_jit_enable(runtime, JitOptions(ctypes.sizeof(JitOptions), nvrtc_dir=os.fsencode(nvrtc_folders()))))


def define_functions(text: str) -> int:
    functions = c_int64()
    check(library.fk_define_functions(runtime, text.encode(), byref(functions)))
    return functions.value


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.handle = c_void_p()
        self._destroy = library.fk_plan_destroy
        problem.size = ctypes.sizeof(problem)
        check(library.fk_plan_create(runtime, problem, byref(self.handle)))
        self.variant: str = library.fk_plan_variant(self.handle).decode()
        self.workspace_bytes: int = library.fk_plan_workspace_bytes(self.handle)
        self.state_bytes: int = library.fk_plan_state_bytes(self.handle)

    def __del__(self) -> None:
        self._destroy(self.handle)
