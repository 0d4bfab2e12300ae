"""Everything that depends on the device type. No other module calls `torch.cuda`."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Protocol, TypeVar

import psutil
import torch

from efficientdet.common import nvidia
from efficientdet.common.console import format_count, warn_once
from efficientdet.errors import InputError

AUTOCAST_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU = torch.device("cpu")
# torch skips each of cuDNN's algorithms that runs out of memory, and at the end says only that none is left.
_NO_ALGORITHM_PHRASES = ("unable to find an engine", "unable to find a valid cudnn algorithm")


class Movable(Protocol):
    """A batch that `prefetch_to_device` can move."""

    def to(self, device: torch.device) -> Any:
        """Return the batch on `device`."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return every tensor of the batch, by name."""


BatchT = TypeVar("BatchT", bound=Movable)


def accelerator() -> str | None:
    """Return the type of this machine's accelerator, such as `cuda` or `mps`, or None. ROCm is also `cuda`."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device else None


def accelerator_count() -> int:
    """Return the number of GPUs or other accelerators in this machine."""
    return torch.accelerator.device_count() if accelerator() else 0


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Return the device of the process `local_rank`. Local rank 0 gets `name`, such as `auto` or `cuda:1`."""
    device_type, _, first_index = name.partition(":")
    if device_type == "auto":
        device_type = _best_device_type()
    if device_type == "cpu":
        return CPU
    if device_type != accelerator():
        problem = _undetected_gpu_problem() if device_type == "cuda" else None
        if problem:
            raise InputError(problem)
        available = " or ".join(filter(None, [accelerator(), "cpu"]))
        raise InputError(
            f"Device {name!r} is not available in this build of torch ({torch.__version__}). Use --device {available}."
        )
    index = int(first_index or 0) + local_rank
    if index >= accelerator_count():
        raise InputError(f"There is no {device_type}:{index}: this machine has {accelerator_count()}. Lower --devices.")
    problem = _architecture_problem(index) if device_type == "cuda" else None
    if problem:
        raise InputError(problem)
    return torch.device(device_type, index)


def _best_device_type() -> str:
    """Return the accelerator's type, or `cpu`. An NVIDIA GPU that torch cannot use gets a warning."""
    device_type = accelerator()
    if device_type is None:
        problem = _undetected_gpu_problem()
    elif device_type == "cuda" and all(map(_architecture_problem, range(accelerator_count()))):
        problem = _architecture_problem(0)
    else:
        return device_type
    if problem:
        warn_once(f"{problem}\nThe CPU is used instead. --device cpu hides this warning.")
    return "cpu"


@cache
def _undetected_gpu_problem() -> str | None:
    """Explain why torch does not see this machine's NVIDIA GPU, if there is one."""
    gpu = nvidia.find_gpu()
    if gpu is None:
        return None
    cause = f"cannot start CUDA {torch.version.cuda} on it" if torch.version.cuda else "was built without CUDA"
    return f"This machine has a GPU ({gpu.name}), but torch {torch.__version__} {cause}. {gpu.install_advice()}"


def _architecture_problem(index: int) -> str | None:
    """Explain why torch sees the GPU `index` but cannot run on it. Its first operation would fail."""
    architectures = [] if torch.version.hip else torch.cuda.get_arch_list()
    if not architectures:
        return None
    gpu = nvidia.NvidiaGpu(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
    if nvidia.runs_on(architectures, gpu.capability):
        return None
    return (
        f"torch {torch.__version__} has no code for cuda:{index} ({gpu.name}), which has compute capability "
        f"{gpu.capability[0]}.{gpu.capability[1]}. {gpu.install_advice()}"
    )


def set_device(device: torch.device) -> None:
    """Make `device` the current device of this process, and tune cuDNN for batches of a fixed shape."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device)


def describe_device(device: torch.device) -> str:
    """Return the name of `device` for messages, with the GPU model or the number of CPU threads."""
    if device.type == "cpu":
        return f"CPU, {format_count(torch.get_num_threads(), 'thread')}"
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def fastest_precision(device: torch.device, cpu_kernels: bool) -> str:
    """Return the fastest safe precision on `device`. `cpu_kernels` says whether our CPU kernels are available."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    # Without our CPU kernels, bf16 slows the depthwise convolutions as much as it speeds up the matrix products.
    return "bf16" if device.type == "cpu" and cpu_kernels and _cpu_has_native_bf16() else "fp32"


def _cpu_has_native_bf16() -> bool:
    """torch and oneDNN can each be restricted to an older instruction set, on which they would emulate bf16."""
    return (
        torch.cpu._is_avx512_bf16_supported()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    """Return the context for mixed precision on `device`. It does nothing if `precision` is `fp32`."""
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, AUTOCAST_DTYPES[precision])


class _Tf32Switch:
    """TF32 is one setting for the whole process. So the first thread turns it off, and the last one restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._saved: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_users:
                # The older `allow_tf32` cannot be read once a program has used `fp32_precision`.
                backends: Any = torch.backends
                operators = backends.cudnn.conv, backends.cuda.matmul
                self._saved = [(operator, operator.fp32_precision) for operator in operators]
                for operator in operators:
                    operator.fp32_precision = "ieee"
            self._num_users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_users -= 1
            if not self._num_users:
                for operator, precision in self._saved:
                    operator.fp32_precision = precision


_NO_TF32 = _Tf32Switch()


def true_fp32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which fp32 on `device` is exact. Since Ampere, CUDA's default is TF32, with 10 bits."""
    return _NO_TF32 if device.type == "cuda" else nullcontext()


@contextmanager
def inference_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Like `autocast` of `device` and `precision`, but without TF32, which only training may use."""
    with true_fp32(device), autocast(device, precision):
        yield


def distributed_backend(device: torch.device) -> str:
    """Return the `torch.distributed` backend for `device`."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and torch.distributed.is_nccl_available() else "gloo"


def supports_fused_optimizer(device: torch.device) -> bool:
    """Return whether optimizers accept `fused=True` on `device`."""
    return device.type in ("cpu", "cuda", "mps", "xpu")


def is_deterministic(device: torch.device) -> bool:
    """Return whether the same step on `device` always gives the same bits."""
    return device.type == "cpu"


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether `torch.compile` can use CUDA graphs on `device`."""
    return device.type == "cuda"


def supports_pin_memory(device: torch.device) -> bool:
    """Return whether pinned memory speeds up copies to `device`."""
    return device.type not in ("cpu", "mps")


def synchronize(device: torch.device) -> None:
    """Wait until all queued work on `device` has finished."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a lack of memory, on any device."""
    phrases = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "failed to allocate memory",
        "_alloc_failed",
        *_NO_ALGORITHM_PHRASES,
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error).lower() for phrase in phrases
    )


def out_of_memory_caveat(error: BaseException) -> str:
    """Return a sentence to append to the advice, if `error` may have another cause than a lack of memory."""
    if not any(phrase in str(error).lower() for phrase in _NO_ALGORITHM_PHRASES):
        return ""
    return " cuDNN said only that it found no algorithm. If the GPU has free memory, reinstall torch instead."


def reset_peak_memory(device: torch.device) -> None:
    """Measure the peak memory of `device` anew. For each new shape, cuDNN tries workspaces as large as what is free."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory_mb(device: torch.device) -> float:
    """Return this process's peak memory in MiB: allocated tensors if `device` is CUDA, else resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def peak_memory_fraction(device: torch.device) -> float | None:
    """Return the largest fraction of the memory of `device` that this process has used, or None if that is unknown."""
    if device.type != "cuda":
        return None
    return torch.cuda.max_memory_allocated(device) / torch.cuda.get_device_properties(device).total_memory


def get_rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Return the random number generator states of the CPU and of `device`, as uint8 tensors by device type."""
    device_state = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **device_state}


def set_rng_state(device: torch.device, state: dict[str, torch.Tensor]) -> None:
    """Restore a `state` from `get_rng_state`. It may come from another type of device than `device`."""
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def prefetch_to_device(device: torch.device, batches: Iterable[BatchT]) -> Iterator[BatchT]:
    """Yield each of `batches` on `device`. On CUDA, the copy has its own stream, so it overlaps with computation."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    copy_stream = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            moved = batch.to(device)
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        for tensor in moved.tensors().values():
            tensor.record_stream(compute_stream)
        yield moved
