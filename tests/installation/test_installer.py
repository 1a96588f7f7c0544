import csv
import os
import shutil
import subprocess
import sys

import pytest
import torch

import detr2proj
from detr2proj import UserError
from detr2proj.cli import main
from detr2proj.installation import extension_stub, installer


def test_wheel_includes_configs(tmp_path, request):
    source, project_paths = request.config.rootpath, ["detr2proj", "configs", "pyproject.toml", "README.md"]
    for name in project_paths:
        copy = shutil.copy if (source / name).is_file() else lambda a, b: shutil.copytree(a, b, symlinks=True)
        copy(source / name, tmp_path / name)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path], check=True)
    packaged_configs = sorted(path.name for path in (tmp_path / "site/detr2proj/configs").iterdir())
    assert packaged_configs == sorted(path.name for path in (source / "configs").iterdir())
    assert (tmp_path / "site/bin/detr2proj").exists()


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_version_flag_prints_package_version(capsys):
    for arguments in (["--version"], ["train", "--version"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        assert capsys.readouterr().out == f"detr2proj {detr2proj.__version__}\n"


def test_detectron2_imports_without_detr2proj_and_preserves_torch():
    code = """if True:
        import multiprocessing, sys, torch
        before = hasattr(torch.jit, "script")
        import detectron2.engine
        assert hasattr(torch.jit, "script") == before and "detr2proj" not in sys.modules
        process = multiprocessing.get_context("spawn").Process(target=exec, args=("import detectron2.engine",))
        process.start()
        process.join()
        sys.exit(process.exitcode)
    """
    result = run_python(code)
    assert result.returncode == 0, result.stderr


def test_command_runs_calling_script_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("print('earlier line')\nfrom detr2proj.cli import train\ntrain()\n")
    result = subprocess.run([sys.executable, script, "--config-file", "absent"], capture_output=True, text=True)
    assert result.stdout == "earlier line\n" and "no config file 'absent'" in result.stderr


def test_detectron2_import_error_names_install_command(tmp_path):
    (tmp_path / "detectron2").mkdir()
    (tmp_path / "detectron2/__init__.py").write_text("raise ImportError('undefined symbol')")
    result = run_python(
        "from detr2proj.cli import main; main(['demo'])", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert "undefined symbol. Run `detr2proj install-detectron2`" in result.stderr and "Traceback" not in result.stderr


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(installer.sysconfig, "get_path", lambda _: str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("errors", "message", "file_count"),
    [([None], "already installed", 0), (["no attribute 'script'", None], "Added an import hook", 2)],
)
def test_install_preserves_existing_detectron2(errors, message, file_count, site_packages, monkeypatch):
    monkeypatch.setattr(installer, "_find_import_error", iter(errors).__next__)
    assert message in installer.install_detectron2()
    assert [path.stem for path in site_packages.iterdir()] == ["_detectron2_jit_script_hook"] * file_count


def test_install_suggests_uninstall_for_incompatible_detectron2(site_packages, monkeypatch):
    monkeypatch.setattr(installer, "_find_import_error", lambda: "ImportError: undefined symbol")
    with pytest.raises(UserError, match="(?s)undefined symbol.*pip uninstall detectron2"):
        installer.install_detectron2()


def test_install_records_all_files_and_omits_extension(site_packages, monkeypatch):
    monkeypatch.setattr(installer, "find_spec", lambda _: None)
    monkeypatch.setattr(installer, "_find_import_error", lambda: None)
    assert "Installed Detectron2 0.6" in installer.install_detectron2()
    with (site_packages / "detectron2-0.6.dist-info/RECORD").open() as record:
        recorded = {site_packages / row[0] for row in csv.reader(record)}
    assert recorded == {path for path in site_packages.glob("detectron2*/**/*") if path.is_file()}
    assert {"LICENSE", "_C.py", "defaults.py"} <= {path.name for path in recorded}
    assert not any(path.suffix == ".so" for path in recorded)


def test_install_aborts_on_checksum_mismatch(site_packages, monkeypatch):
    monkeypatch.setattr(installer, "find_spec", lambda _: None)
    monkeypatch.setattr(installer, "_SHA256", "0" * 64)
    with pytest.raises(UserError, match="has SHA-256 c847"):
        installer.install_detectron2()
    assert not list(site_packages.iterdir())


def test_extension_stub_reports_missing_compiled_extension():
    with pytest.raises(AttributeError, match="box_iou_rotated needs Detectron2's compiled extension"):
        extension_stub.box_iou_rotated(torch.zeros(1, 5), torch.zeros(1, 5))
