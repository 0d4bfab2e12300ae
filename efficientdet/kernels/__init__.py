"""Fused CPU kernels for the memory-bound layers. This module compiles them on first use, and calls them.

Each kernel has a .cpp file and a Python wrapper of the same name. Its fallback in PyTorch operations, which runs on
other devices, on other instruction sets and without a compiler, is next to its caller in `efficientdet.model`.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from efficientdet.common.console import log
from efficientdet.kernels.build import BuildError, load_library

INSTRUCTION_SETS = ("AVX2", "AVX512")  # those on which the kernels were measured to be faster, as torch names them

_disabled = ContextVar("kernels_disabled", default=False)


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
    return not _disabled.get() and os.environ.get("EFFICIENTDET_KERNELS") != "0" and _library() is not None


def available_on(device: torch.device) -> bool:
    """Return whether a model on `device` can use the kernels. For a GPU, nothing is compiled."""
    return device.type == "cpu" and available()


def has_supported_cpu() -> bool:
    """Return whether torch uses one of `INSTRUCTION_SETS` on this CPU."""
    return torch.backends.cpu.get_cpu_capability() in INSTRUCTION_SETS


@contextmanager
def disabled() -> Iterator[None]:
    """Use PyTorch's operations in this thread, so that a short pass on the CPU neither compiles the kernels nor warns.

    With activation checkpointing, the backward pass must be inside the block too. This also works as a decorator.
    """
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)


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
    # On other systems, a second OpenMP runtime would conflict with PyTorch's.
    if platform.system() != "Linux" or not has_supported_cpu():
        return None
    try:
        return load_library()
    except BuildError as error:
        log.warning(
            "The fast CPU kernels are off: %s The model runs more slowly without them, and --precision auto always "
            "chooses fp32 instead of bf16, so results can differ.",
            error,
        )
        return None
