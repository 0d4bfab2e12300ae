"""Fused CPU kernels for the memory-bound layers, compiled on first use. Without a compiler, torch's own run instead."""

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
    """Whether a kernel can take this tensor. Tracers need torch's own operations."""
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
    return os.environ.get("EFFICIENTDET_KERNELS") != "0" and _library() is not None


def call(name: str, like: Tensor, *arguments: Tensor | int | float | None) -> None:
    """Run a kernel on data of `like`'s type. Tensors go as addresses, ints as int64 and floats as doubles."""
    converted = [
        ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor)
        else ctypes.c_double(a) if isinstance(a, float)
        else None if a is None
        else ctypes.c_int64(a)
        for a in arguments
    ]  # fmt: skip
    getattr(_library(), name)(like.dtype == torch.bfloat16, torch.get_num_threads(), *converted)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@cache
def _library() -> ctypes.CDLL | None:
    if platform.system() != "Linux":  # elsewhere, a second OpenMP runtime would fight torch's
        return None
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    try:
        if shutil.which(compiler[0]) is None:
            raise OSError(f"{compiler[0]} was not found")
        return ctypes.CDLL(str(_build(compiler)))
    except (OSError, InputError) as error:
        log.warning("The fast CPU kernels are off (%s). Results are the same, but slower; installing g++ helps.", error)
        return None


def _build(compiler: list[str]) -> Path:
    # Machines may share a home folder, so the name depends on what the processor can do.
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
            done = subprocess.run([*compiler, *_FLAGS, *sources, "-o", str(partial)], capture_output=True, text=True)
            if done.returncode:
                raise OSError(f"{compiler[0]} failed: {done.stderr.strip()[-300:]}")
            partial.replace(library)
    return library
