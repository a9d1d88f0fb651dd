"""Reading a torch or safetensors file without running any code from it.

`torch.load(weights_only=True)` rejects a file for one unknown class. Here its container is read
directly, and each object of an unknown class becomes an inert `Stub`.
"""

import io
import reprlib
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from repmaf.checkpoints.inert_pickle import Global, InertUnpickler, to_key
from repmaf.errors import InputError
from repmaf.utils.files import read_header_bytes

_MAX_COMPRESSION_RATIO = 20  # torch.save doesn't compress at all.
_REMEDY = "Save only the weights, in the code that wrote it: torch.save(model.state_dict(), FILE)."
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def read_tensors_file(path: Path) -> object:
    """Return the content of `path` as tensors, plain values, containers and inert stubs."""
    header = read_header_bytes(path)
    is_safetensors = header[8:9] == b"{"
    if not is_safetensors and not header.startswith((b"PK", b"\x80")):
        raise InputError(f"{path} is not a PyTorch or safetensors checkpoint.")
    try:
        if is_safetensors:
            return safetensors.torch.load(path.read_bytes())
        return _read_zip_file(path) if header.startswith(b"PK") else _read_legacy_file(path)
    except InputError:
        raise
    except Exception:  # A corrupt pickle can raise any exception.
        raise InputError(
            f"{path} is truncated or corrupt, or is not a checkpoint. Copy or download it again."
        ) from None


def _read_zip_file(path: Path) -> object:
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
    if unpacked_bytes > _MAX_COMPRESSION_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {_MAX_COMPRESSION_RATIO} times its size, but a "
            "checkpoint is not compressed."
        )
    with path.open("rb") as file:
        reader: Any = torch.PyTorchFileReader(file)
        if reader.has_record("constants.pkl"):
            raise InputError(f"{path} is a TorchScript program, which could run code. {_REMEDY}")
        byte_order = reader.get_record("byteorder") if reader.has_record("byteorder") else b"little"
        storages = _StorageTable(unpacked_bytes)
        content = _unpickle_object(io.BytesIO(reader.get_record("data.pkl")), storages)
        for key in storages.tensors:
            storages.read_storage(
                key, io.BytesIO(reader.get_record(f"data/{key}")), byte_order.decode()
            )
    return content


def _read_legacy_file(path: Path) -> object:
    """Read `path` in the format before PyTorch 1.6: five pickles, followed by the storages."""
    file = io.BytesIO(path.read_bytes())
    storages = _StorageTable(len(file.getvalue()))
    magic_number = _unpickle_object(file, storages)
    if not isinstance(magic_number, int) or magic_number != torch.serialization.MAGIC_NUMBER:
        raise InputError(f"{path} is a pickle that torch.save didn't write. {_REMEDY}")
    _version, _system, content, keys = (_unpickle_object(file, storages) for _ in range(4))
    if sorted(keys) != sorted(storages.tensors):
        raise ValueError(f"the file has storage keys {keys}, not {list(storages.tensors)}")
    for key in keys:
        file.seek(8, io.SEEK_CUR)  # The element count.
        storages.read_storage(key, file, "little")
    return content


class _StorageTable:
    """The flat storages that back a file's tensors. They are filled after unpickling."""

    def __init__(self, max_bytes: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._remaining_bytes = max_bytes

    def load_persistent_storage(self, identifier: Any) -> Any:
        match identifier:
            # The legacy format appends the class's source code.
            case ("module", Global() as module_class, *_):
                return module_class
            case ("storage", Global(name), str(key), _, int(count), *view) if not any(view):
                if key not in self.tensors:
                    self.tensors[key] = self._allocate_storage(name.rpartition(".")[2], count)
                return self.tensors[key]
        raise ValueError(
            f"the persistent ID {reprlib.repr(identifier)} is not a module or a storage"
        )

    def read_storage(self, key: str, file: io.BytesIO, byte_order: str) -> None:
        tensor = self.tensors[key]
        if tensor.numel() and file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
            raise ValueError(f"storage {key} is truncated")
        if byte_order != sys.byteorder:
            tensor.untyped_storage().byteswap(tensor.dtype)  # type: ignore[no-untyped-call]

    def _allocate_storage(self, class_name: str, count: int) -> Tensor:
        dtype = torch.uint8  # Untyped, or quantized: a quantized tensor stays a stub.
        if class_name != "UntypedStorage" and not class_name.startswith("Q"):
            dtype = torch.serialization.StorageType(class_name).dtype  # type: ignore[no-untyped-call]
        self._remaining_bytes -= count * dtype.itemsize
        if self._remaining_bytes < 0:
            raise ValueError("the storages are larger than the file")
        return torch.empty(count, dtype=dtype, device="cpu")


def _unpickle_object(file: IO[bytes], storages: _StorageTable) -> Any:
    def rebuild_subclass(function: Any, _type: Any, arguments: Any, _state: Any) -> Any:
        return unpickler.construct_object(function, arguments)

    constructors = _CONSTRUCTORS | {"torch._tensor._rebuild_from_type_v2": rebuild_subclass}
    unpickler = InertUnpickler(constructors, storages.load_persistent_storage)
    return unpickler.read_pickle(file)


def _rebuild_tensor(storage: Tensor, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
    match rest:
        case (_requires_grad, _hooks, Global(dtype), *_):
            storage = storage.view(_DTYPES[dtype])
        case (_requires_grad, _hooks, {"neg": True}):  # A lazily negated view.
            return torch._neg_view(storage.as_strided(size, stride, offset))
    return storage.as_strided(size, stride, offset)  # as_strided checks the bounds.


def _build_dict(pairs: Any = ()) -> dict[Any, Any]:
    pairs = pairs.items() if isinstance(pairs, dict) else pairs
    return {to_key(key): value for key, value in pairs}


def _get_first_argument(first: Any, *_rest: Any) -> Any:
    return first


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _get_first_argument,
    "torch._utils._rebuild_parameter_with_state": _get_first_argument,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _get_first_argument,
    "torch.Size": _get_first_argument,
    "collections.OrderedDict": _build_dict,
    "collections.Counter": _build_dict,
    "builtins.set": lambda values=(): set(map(to_key, values)),
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),  # Protocol 2's bytes.
}
