"""Finding, reading and writing weight files."""

import argparse
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import UnreadableCheckpoint, UserError
from .legacy import MAGIC_PREFIX, RestrictedUnpickler, read_legacy_checkpoint

# Official checkpoints also store arguments and statistics. These constructors run no code from the file.
_NUMPY_CONSTRUCTORS: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_SAFE_GLOBALS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    **{
        f"numpy.dtypes.{dtype_class.__name__}": dtype_class
        for dtype_class in (type(np.dtype(code)) for code in "?bBhiIlfde")
    },
    **{f"numpy.{package}.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0] for package in ("core", "_core")},
    **{
        f"numpy.{package}.multiarray.{function.__name__}": function
        for function in _NUMPY_CONSTRUCTORS
        for package in ("core", "_core")
    },
}
_READ_ERRORS = (
    RuntimeError,
    OSError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    SafetensorError,
    zipfile.BadZipFile,
)


class _Placeholder:
    """Replaces the omegaconf containers in detrex's optimiser state, which is never used."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


_PLACEHOLDER_NAMES = re.compile(
    r"omegaconf\.|typing\.Any$|collections\.defaultdict$|builtins\.(list|dict|int|long|object|str)$"
)
_INDEX_SUFFIX = ".index.json"
_WEIGHT_FILES = tuple(
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX_SUFFIX)
)


def locate_file(source: str, names: Sequence[str] = _WEIGHT_FILES) -> Path:
    """Returns `source` if it is a file, or the first of `names` in the directory or `hf://owner/name[@revision]`."""
    if source.startswith("hf://"):
        return _download_from_hub(source, names)
    PathManager.set_logging(False)  # as add_detr_config does, but a checkpoint may be read before any config
    try:
        path = Path(PathManager.get_local_path(source)).expanduser()
    except OSError as error:
        raise UserError(f"Cannot download '{source}': {error}") from error
    if path.is_dir():
        path = next(filter(Path.is_file, (path / name for name in names)), path / names[0])
    if not path.is_file():
        raise UserError(
            f"There is no file '{path}'. Set MODEL.WEIGHTS to a checkpoint, "
            "a directory saved by transformers, or hf://owner/name."
        )
    return path


def _download_from_hub(source: str, names: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = source.removeprefix("hf://").partition("@")
    try:
        for name in names[:-1]:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(repository, name, revision=revision or None))
        return Path(hf_hub_download(repository, names[-1], revision=revision or None))
    except Exception as error:  # the hub client raises hub, HTTP transport and built-in exceptions
        raise UserError(
            f"Cannot download {names[0]} from '{source}' ({type(error).__name__}). "
            "Check the repository name and the network connection, or set MODEL.WEIGHTS to a file."
        ) from error


def read_sibling_json(source: str, name: str) -> Any:
    """Returns the JSON file `name` in the directory or repository of the weights `source`, or None if it is absent."""
    if source.startswith("hf://"):
        from huggingface_hub.errors import EntryNotFoundError

        try:
            path = locate_file(source, [name])
        except UserError as error:
            if isinstance(error.__cause__, EntryNotFoundError):
                return None
            raise
    else:
        path = locate_file(source).with_name(name)
    return json.loads(path.read_bytes()) if path.exists() else None


def read_source(source: str) -> Any:
    """Returns the contents of the file that `source` names, merging all shards."""
    path = locate_file(source)
    if not path.name.endswith(_INDEX_SUFFIX):
        return read_file(path)
    shard_names = sorted({Path(name).name for name in json.loads(path.read_bytes())["weight_map"].values()})
    directory = source if source.startswith("hf://") else str(path.parent)
    return {key: tensor for name in shard_names for key, tensor in read_file(locate_file(directory, [name])).items()}


def read_file(path: Path) -> Any:
    """Deserialises `path` without executing code from it."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            if file.peek().startswith(MAGIC_PREFIX):
                return read_legacy_checkpoint(file, _SAFE_GLOBALS)
            if path.suffix == ".pkl" and not zipfile.is_zipfile(path):  # Detectron2's NumPy arrays
                return RestrictedUnpickler(file, _SAFE_GLOBALS, {}).load()
        _verify_checksums(path)
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        allowed = _SAFE_GLOBALS | dict.fromkeys(filter(_PLACEHOLDER_NAMES.match, unsafe_globals), _Placeholder)
        with torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UnreadableCheckpoint(
            f"'{path}' is not a PyTorch checkpoint, or contains objects that are unsafe to unpickle. If you trust "
            "it, load it yourself and save only the weights: torch.save({'model': state_dict}, path)."
        ) from error
    except _READ_ERRORS as error:
        raise UnreadableCheckpoint(
            f"Cannot load '{path}': the file is truncated or is not a PyTorch or safetensors checkpoint."
        ) from error


def _verify_checksums(path: Path) -> None:
    """Verifies the CRC-32 values in `path`, which `torch.load` ignores. All are 0 if `torch.save` disabled CRCs."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise UnreadableCheckpoint(f"'{path}' is corrupt: the checksum of its record '{name}' does not match.")


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Writes a temporary file and renames it to `path`, so that an interruption leaves the previous file intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise UserError(
            f"Cannot write '{path}': {error.__context__ or error}. Earlier checkpoints are unchanged, "
            "and --resume continues from the last one."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)
