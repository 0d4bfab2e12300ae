"""Reading the format that `torch.save` wrote before torch 1.6, which YAED's released checkpoints have.

In torch 2.16, `torch.load` opens it only with `weights_only=False`, which lets a file run code. The format is five
pickles (a magic number, a version, system information, the contents and the keys of their storages), and then each
storage as its length and its little-endian data.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def load_legacy_format(file: BinaryIO, placeholders: Mapping[str, type]) -> Any:
    """Return the contents of the open `file`, with its tensors on the CPU.

    Args:
        file: A file in the legacy format, at its start.
        placeholders: The class that replaces each of these pickled names. Any other unknown name is refused.
    """
    storages: dict[str, Tensor] = {}
    *_, contents, keys = (_Unpickler(file, placeholders, storages).load() for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("the list of storages is wrong")
    for storage in map(storages.__getitem__, keys):
        length, data = file.read(8), file.read(storage.nbytes)
        if (length, len(data)) != (len(storage).to_bytes(8, "little"), storage.nbytes):
            raise pickle.UnpicklingError("a storage is truncated")
        storage.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return contents


class _Unpickler(pickle.Unpickler):
    """Builds only containers and tensors. A tensor is a view of one of `storages`, which are filled afterward."""

    def __init__(self, file: BinaryIO, placeholders: Mapping[str, type], storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self._storages = storages
        self._bytes_left = os.fstat(file.fileno()).st_size
        self._allowed: dict[str, Any] = {
            **placeholders,
            **{f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()},
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda x, offset, size, stride, *_: x.as_strided(size, stride, offset),
            "torch._utils._rebuild_parameter": lambda x, *_: x,
        }

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return self._allowed[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, length, view = pid
        if key not in self._storages:
            self._bytes_left -= length * dtype.itemsize
            if self._bytes_left < 0 or view is not None:  # Only files from before torch 0.4.1 have storage views.
                raise pickle.UnpicklingError("a storage does not fit the file")
            self._storages[key] = torch.zeros(length, dtype=dtype)
        return self._storages[key]
