"""Everything that depends on the kind of device. No other module names CUDA."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import psutil
import torch

from efficientdet.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")


def accelerator() -> str | None:
    """The kind of accelerator that this machine can use. ROCm goes by `cuda`."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def accelerator_count() -> int:
    return torch.accelerator.device_count() if accelerator() else 0


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """The device of this machine's `local_rank`-th process, counting from the one that `name` gives."""
    kind, _, first = name.partition(":")
    if kind == "auto":
        kind = accelerator() or "cpu"
    if kind == "cpu":
        return CPU
    if kind != accelerator():
        usable = " or ".join(filter(None, [accelerator(), "cpu"]))
        raise InputError(
            f"Device {name!r} is not available to this torch ({torch.__version__}). Use --device {usable}."
        )
    index = int(first or 0) + local_rank
    if index >= accelerator_count():
        raise InputError(f"There is no {kind}:{index}: this machine has {accelerator_count()}. Lower --devices.")
    return torch.device(kind, index)


def set_device(device: torch.device) -> None:
    """Make `device` this process's own, for training on batches of one shape."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU, {torch.get_num_threads()} threads"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def fastest_precision(device: torch.device, cpu_kernels: bool) -> str:
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    # torch's own depthwise convolutions lose in bf16 what its products gain.
    return "bf16" if device.type == "cpu" and cpu_kernels and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, PRECISIONS[precision])


def distributed_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"


def supports_fused_optimizer(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def supports_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def supports_pin_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error).lower() for w in words)


def peak_memory_mb(device: torch.device) -> float:
    """The most that this process has held: on a CUDA device its tensors, elsewhere its resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def get_rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **own}


def set_rng_state(device: torch.device, state: dict[str, torch.Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


class Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...

    def tensors(self) -> Iterable[torch.Tensor]: ...


M = TypeVar("M", bound=Movable)


def prefetch_to_device(device: torch.device, batches: Iterable[M]) -> Iterator[M]:
    """Each batch on the device. On CUDA the copy has a stream of its own, and so overlaps the work that is queued."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    copying = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copying):
            moved = batch.to(device)
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        for tensor in moved.tensors():
            tensor.record_stream(computing)
        yield moved
