"""Copies the Python files of a pinned conda-forge package into the current environment."""

import asyncio
import csv
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError

# Pinned because builds have different patches. No compiled file is installed, so it works on any platform and Python.
_CHANNEL, _VERSION, _BUILD = "conda-forge", "0.6", "cpu_py313hd98a614_16"
_SHA256 = "c847037a2ee76bdef83d349ad43c785117785f269878b4e4a73ed4d74aaaf202"
_HOOK_MODULE = "_detectron2_jit_script_hook"
_PROBED_MODULE = "detectron2.engine"  # imports every module that calls torch.jit.script


def require_detectron2() -> None:
    """Raises `UserError` unless Detectron2 can be imported."""
    if find_spec("detectron2") is None:
        raise UserError("Detectron2 is not installed, and has no release on PyPI. Run `detr2proj install-detectron2`.")
    try:
        import_module(_PROBED_MODULE)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import Detectron2: {error}. Run `detr2proj install-detectron2`.") from error


def install_detectron2() -> str:
    """Installs Detectron2 and its import hook if necessary, and returns a description of the action taken.

    No file of an existing Detectron2 installation is modified.
    """
    site_packages = Path(sysconfig.get_path("purelib"))
    if (spec := find_spec("detectron2")) is None:
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(_download_package(Path(directory, "package")))
            copy_package(Path(directory, "package"), site_packages)
        action = f"Installed Detectron2 {_VERSION} into {site_packages}, without its compiled extension."
    elif _find_import_error() is None:
        return f"Detectron2 is already installed, at {spec.origin}."
    else:
        action = f"Added an import hook that supplies torch.jit.script to the Detectron2 at {spec.origin}."
    shutil.copyfile(Path(__file__).with_name("jit_script_hook.py"), site_packages / f"{_HOOK_MODULE}.py")
    (site_packages / f"{_HOOK_MODULE}.pth").write_text(f"import {_HOOK_MODULE}; {_HOOK_MODULE}.register_hook()\n")
    if (error := _find_import_error()) is not None:
        raise UserError(
            f"Cannot import the installed Detectron2: {error}\nIts compiled extension works only with the torch "
            "that it was built for. Rebuild it, or run `pip uninstall detectron2` and rerun this command."
        )
    return action


def _find_import_error() -> str | None:
    """Imports Detectron2 in a subprocess, as .pth files load at start-up. Returns the last error line, or None."""
    result = subprocess.run([sys.executable, "-c", f"import {_PROBED_MODULE}"], capture_output=True, text=True)
    return f"exit status {result.returncode}\n{result.stderr}".strip().splitlines()[-1] if result.returncode else None


async def _download_package(destination: Path) -> None:
    from rattler import Client, Gateway
    from rattler.package_streaming import download_and_extract

    package = f"detectron2 =={_VERSION} {_BUILD}"
    try:
        ((record, *_),) = await Gateway().query([_CHANNEL], ["linux-64"], [package], recursive=False)
        sha256, _ = await download_and_extract(Client(), record.url, destination)
    except Exception as error:  # rattler's exceptions have no common base class
        raise UserError(f"Cannot download '{package}' from {_CHANNEL}: {error}") from error
    if sha256.hex() != _SHA256:
        raise UserError(f"'{package}' has SHA-256 {sha256.hex()}, but {_SHA256} is expected. Nothing was installed.")


def copy_package(extracted: Path, site_packages: Path) -> None:
    """Installs an extracted conda package, with the metadata that `pip uninstall detectron2` needs."""
    (source,) = extracted.glob("lib/python*/site-packages")
    metadata_name = f"detectron2-{_VERSION}.dist-info"
    # Staged on the same file system and renamed, so an interruption leaves no partial package.
    with tempfile.TemporaryDirectory(dir=site_packages) as directory:
        package, metadata = Path(directory, "detectron2"), Path(directory, metadata_name)
        shutil.copytree(source / "detectron2", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        shutil.copyfile(Path(__file__).with_name("extension_stub.py"), package / "_C.py")
        shutil.copytree(source / metadata_name / "licenses", metadata / "licenses")
        # The original METADATA pins code formatter versions from 2021. detr2proj declares the run-time dependencies.
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.4\nName: detectron2\nVersion: {_VERSION}\nLicense-Expression: Apache-2.0\n"
        )
        (metadata / "INSTALLER").write_text("detr2proj\n")
        with (metadata / "RECORD").open("w", newline="") as record:
            files = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
            csv.writer(record).writerows((file.as_posix(), "", "") for file in files)
        shutil.copytree(metadata, site_packages / metadata_name, dirs_exist_ok=True)
        package.rename(site_packages / "detectron2")
