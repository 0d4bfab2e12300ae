"""A simulated CUDA device, built on private APIs of torch.

Its tensors say that they are on cuda:0, and keep their values in CPU tensors. So torch and the package take their CUDA
branches, including CUDA's autocast rules, and the results are real. As a GPU does, it refuses to mix its tensors with
the CPU's. It counts operations and synchronizations, and can be made to compute wrongly.

It has no timing, streams, pinned memory, cuDNN, NCCL or CUDA graphs.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # It reads torch.cuda when it is imported, so that must happen before `install`.
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from efficientdet.common import device as devices

GPU = torch.device("cuda", 0)
AMPERE = (8, 6)  # has bf16
TURING = (7, 5)  # has only fp16
MEMORY_BYTES = 16 * 2**30

_NO_KERNEL = {"detach", "lift_fresh", "_unsafe_view", "_local_scalar_dense", "record_stream"}
# The host must wait for these, because it needs a value or the size of the result.
_BLOCKING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "nms"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Activity:
    """What the device has done, by the name of the operation."""

    operations: Counter = field(default_factory=Counter)
    synchronizations: Counter = field(default_factory=Counter)
    fault: Callable | None = None  # gets the name and the result of each operation, and returns the result to use
    peak_bytes: int = 0

    def clear(self):
        self.operations.clear()
        self.synchronizations.clear()


activity = Activity()


class GpuTensor(Tensor):
    """A tensor on the simulated device. `host_values` is the CPU tensor behind it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=GPU, **layout)
        tensor.host_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.host_values!r})"

    def __deepcopy__(self, memo):
        with _disable_current_modes():
            duplicate = GpuTensor(self.host_values.clone())
        return torch.nn.Parameter(duplicate, self.requires_grad) if isinstance(self, torch.nn.Parameter) else duplicate

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def _replace_data(self, other):
        Tensor.data.__set__(self, other)
        self.host_values = other.host_values

    data = property(Tensor.detach, _replace_data)


class _InterceptFactories(TorchDispatchMode):
    """Operations such as `torch.zeros(device="cuda")` have no GpuTensor among their arguments."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _dispatch(operation, args, kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    reads_gpu = any(isinstance(tensor, GpuTensor) for tensor in tensors)
    writes_gpu = next((leaf.type == "cuda" for leaf in leaves if isinstance(leaf, torch.device)), reads_gpu)
    if not (reads_gpu or writes_gpu):
        return operation(*args, **kwargs)
    if _is_composite(operation):  # In inference mode, operations such as `to` and `conv2d` arrive whole.
        with _InterceptFactories():
            return operation.decompose(*args, **kwargs)

    name = operation.overloadpacket.__name__
    _count(operation, name, args, kwargs, tensors, writes_gpu)
    host_args, host_kwargs = pytree.tree_unflatten([getattr(leaf, "host_values", leaf) for leaf in leaves], structure)
    if kwargs.get("device") is not None:
        host_kwargs["device"] = devices.CPU
    with torch._C._DisableAutocast():
        result = operation(*host_args, **host_kwargs)
        if activity.fault:
            result = activity.fault(name, result)

    mutated = {id(getattr(t, "host_values", t)): t for t in tensors} if operation._schema.is_mutable else {}

    def to_gpu(values):
        if id(values) in mutated:
            return _with_current_layout(mutated[id(values)])
        if not writes_gpu:
            return values
        # A view of a normal tensor is a normal tensor, even in inference mode.
        with torch.inference_mode(False) if operation.is_view and not args[0].is_inference() else nullcontext():
            return GpuTensor(values)

    return pytree.tree_map_only(Tensor, to_gpu, result)


def _is_composite(operation):
    has_kernel = operation.has_kernel_for_dispatch_key
    return has_kernel(torch._C.DispatchKey.CompositeImplicitAutograd) and not has_kernel(torch._C.DispatchKey.CPU)


def _count(operation, name, args, kwargs, tensors, writes_gpu):
    """Record the operation, and raise CUDA's error if it mixes devices."""
    if name == "_to_copy":
        blocks = isinstance(args[0], GpuTensor) != writes_gpu and not kwargs.get("non_blocking")
    elif name == "copy_":
        blocks = isinstance(args[0], GpuTensor) != isinstance(args[1], GpuTensor) and not any(args[2:])
    elif name in _INDEXING and isinstance(args[0], GpuTensor):
        blocks = any(index.dtype == torch.bool or index.is_cpu for index in args[1] if index is not None)
    elif any(tensor.is_cpu and tensor.ndim and tensor.numel() for tensor in tensors):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device, but found {GPU} and cpu")
    else:
        blocks = name in _BLOCKING
    if blocks:
        activity.synchronizations[name] += 1
    if not (operation.is_view or name in _NO_KERNEL or "empty" in name):
        activity.operations[name] += 1


def _with_current_layout(tensor):
    """An in-place operation such as `squeeze_` changes the shape of the values, and the wrapper has to follow."""
    values = getattr(tensor, "host_values", tensor)
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(values.shape, values.stride())
    return tensor


def install(driver):
    """Prepare torch in this process for the simulation. `driver` is the library that driver.c gives."""
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(device="cuda")` then copies with an operation.
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    for module in ("torch.utils._foreach_utils", "torch.optim.optimizer"):
        import_module(module)._foreach_supported_types.append(GpuTensor)
    torch._has_compatible_shallow_copy_type = lambda old, new: isinstance(old, GpuTensor) == isinstance(new, GpuTensor)
    ctypes.c_int.in_dll(driver, "simulated_device_count").value = 8  # as many as torch's fake device guard claims


@contextmanager
def simulate(capability=AMPERE, fault=None):
    """Give this process a GPU of the compute `capability`. See `Activity` for `fault`."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {
        torch.cuda: {
            "is_available": lambda: False,  # torch's own optional uses of CUDA, such as pinning, stay off.
            "_lazy_init": lambda: None,
            "set_device": lambda device: None,
            "current_device": lambda: 0,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
            "get_device_name": lambda device=None: "Simulated GPU",
            "get_device_capability": lambda device=None: capability,
            "get_device_properties": lambda device=None: SimpleNamespace(total_memory=MEMORY_BYTES),
            "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
            "max_memory_allocated": lambda device=None: activity.peak_bytes,
            "reset_peak_memory_stats": lambda device=None: setattr(activity, "peak_bytes", MEMORY_BYTES // 8),
            "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
            "set_rng_state": lambda state, device=None: None,
            "Stream": lambda device=None: stream,
            "current_stream": lambda device=None: stream,
            "stream": nullcontext,
        },
        torch.cuda.amp.common: {"amp_definitely_not_available": lambda: False},
        torch.accelerator: {
            "is_available": lambda: False,
            "synchronize": lambda device=None: activity.synchronizations.update(["synchronize"]),
        },
        Tensor: {"is_pinned": lambda tensor: True},  # as the data loader's batches would be
        devices: {"accelerator": lambda: "cuda", "accelerator_count": lambda: 1},
    }
    activity.clear()
    activity.fault = fault
    activity.peak_bytes = MEMORY_BYTES  # as after cuDNN has tried its algorithms
    with ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        with _InterceptFactories():
            yield activity
