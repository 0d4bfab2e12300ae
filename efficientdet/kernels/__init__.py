"""Fused CPU kernels for the memory-bound layers. This module compiles them on first use, and calls them.

Each kernel has a .cpp file and a Python wrapper of the same name. Its fallback in PyTorch operations, which runs on
other devices and when there is no compiler, is next to its caller in `efficientdet.model`.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from efficientdet.common.console import log
from efficientdet.common.files import cache_folder
from efficientdet.errors import InputError

SOURCES = Path(__file__).parent
_FLAGS = (
    "-O3",
    "-std=c++17",
    "-march=native",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-Wno-psabi",
)


def supports(x: Tensor) -> bool:
    """Return whether the kernels can run on `x`. They cannot while a tracer runs, which needs PyTorch operations."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
        and type(x) is Tensor
        and x.numel() > 0
        and not torch.jit.is_tracing()
        and available()
    )


def available() -> bool:
    """Return whether the kernels are enabled and could be compiled. The first call compiles them."""
    return os.environ.get("EFFICIENTDET_KERNELS") != "0" and _library() is not None


def call(name: str, like: Tensor, *arguments: Tensor | int | float | None) -> None:
    """Run a kernel.

    Args:
        name: The name of the C function.
        like: A tensor whose dtype, float32 or bfloat16, selects the variant of the kernel.
        *arguments: Tensors are passed as pointers, None as a null pointer, ints as int64 and floats as doubles.
    """
    getattr(_library(), name)(like.dtype == torch.bfloat16, torch.get_num_threads(), *map(_to_ctypes, arguments))


def channels_last(x: Tensor) -> Tensor:
    """Return the (N, C, H, W) tensor `x` in the memory format that the kernels expect."""
    return x.contiguous(memory_format=torch.channels_last)


def _to_ctypes(value: Tensor | int | float | None) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_int64(value)


@cache
def _library() -> ctypes.CDLL | None:
    if platform.system() != "Linux":  # Elsewhere, a second OpenMP runtime would conflict with PyTorch's.
        return None
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    try:
        if shutil.which(compiler[0]) is None:
            raise OSError(f"{compiler[0]} was not found")
        return ctypes.CDLL(str(_build(compiler)))
    except (OSError, InputError) as error:
        log.warning(
            "The fast CPU kernels are off (%s). The model runs more slowly, and --precision auto always chooses fp32 "
            "instead of bf16, so results can differ. Install g++ to enable them.",
            error,
        )
        return None


def _build(compiler: list[str]) -> Path:
    # Machines may share a home folder, so the file name depends on the CPU's instruction sets.
    features = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Feat"))]
    code = [file.read_text() for file in sorted(SOURCES.iterdir()) if file.suffix in (".cpp", ".h")]
    name = hashlib.sha256(repr((code, compiler, _FLAGS, features[:1], platform.libc_ver())).encode()).hexdigest()[:16]
    library = cache_folder(None, "kernels") / f"{name}.so"
    if library.exists():
        return library
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            sources = map(str, sorted(SOURCES.glob("*.cpp")))
            result = subprocess.run([*compiler, *_FLAGS, *sources, "-o", str(partial)], capture_output=True, text=True)
            if result.returncode:
                raise OSError(f"{compiler[0]} failed: {result.stderr.strip()[-300:]}")
            partial.replace(library)
    return library
