"""Reads the format that `torch.save` wrote before torch 1.6, which `weights_only=True` no longer accepts.

The file contains five pickles: a magic number, a version, system information, the contents, and a list of storage keys.
Each storage follows in that order, as an 8-byte element count and little-endian data.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC_PREFIX = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the globals in `allowed`, so the file can call nothing else."""

    def __init__(self, file: BinaryIO, allowed: Mapping[str, Any], storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")  # NumPy requires this encoding for files from Python 2
        self.allowed = {"collections.OrderedDict": OrderedDict, "_codecs.encode": str.encode, **allowed}
        self.storages, self.file_size = storages, os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if f"{module}.{name}" not in self.allowed:
            raise pickle.UnpicklingError(f"{module}.{name} is not an allowed global")
        return self.allowed[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> Tensor:
        if identifier[0] != "storage" or identifier[5] is not None:
            raise pickle.UnpicklingError("the file contains a module or a view of a storage")
        _, dtype, key, _, element_count, _ = identifier
        if key not in self.storages:
            if sum(storage.nbytes for storage in self.storages.values()) + element_count > self.file_size:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


def read_legacy_checkpoint(file: BinaryIO, safe_globals: Mapping[str, Any]) -> Any:
    """Returns the contents of `file`, which may construct only tensors and `safe_globals` (keyed by qualified name)."""

    def rebuild_tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
        return storage.as_strided(shape, strides, offset)

    allowed = {
        **safe_globals,
        "torch._utils._rebuild_tensor": rebuild_tensor,
        "torch._utils._rebuild_tensor_v2": rebuild_tensor,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
    }
    storages: dict[str, Tensor] = {}
    *_, contents, keys = (RestrictedUnpickler(file, allowed, storages).load() for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise ValueError("the list of storages does not match the contents")
    for storage in map(storages.__getitem__, keys):
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (element_count, byte_count) != (storage.numel(), storage.nbytes):
            raise EOFError("a storage is truncated")
    return contents
