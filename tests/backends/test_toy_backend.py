"""Adding a format takes one directory and one registry row."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, run_python

REGISTRY_START = "_BACKEND_SPECS: tuple[BackendSpec, ...] = (\n"
REGISTRY_ROW = '    import_object("repmaf.backends.toy:BACKEND"),\n'


@pytest.fixture(scope="module")
def toy_environment(tmp_path_factory):
    """The environment variables for a copy of the package that has the toy backend."""
    source_directory = tmp_path_factory.mktemp("toy")
    package = shutil.copytree(ROOT / "src/repmaf", source_directory / "repmaf")
    shutil.copytree(Path(__file__).with_name("toy_backend"), package / "backends/toy")
    registry_path = package / "backends/registry.py"
    text = registry_path.read_text()
    assert REGISTRY_START in text
    registry_path.write_text(text.replace(REGISTRY_START, REGISTRY_START + REGISTRY_ROW))
    python_path = filter(None, [str(source_directory), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(python_path), "REPMAF_RUNTIMES": "toy"}


def test_toy_backend_passes_contract_suite(toy_environment, tmp_path):
    suite = Path(__file__).with_name("test_contract.py")
    options = "-p", "no:cacheprovider", "--basetemp", tmp_path, "-k", "repmaf-v2 and not strided"
    process = run_python("-m", "pytest", suite, *options, env=toy_environment, cwd=ROOT)
    assert process.returncode == 0, process.stdout
    assert re.search(r"= 6 passed, \d+ deselected", process.stdout), process.stdout


def test_toy_backend_registers_export_subcommand(toy_environment, plain_onnx, tmp_path):
    arguments = "-m", "repmaf", "export", "toy", plain_onnx, "-o", tmp_path / "model.toy"
    process = run_python(*arguments, env=toy_environment)
    assert process.returncode == 0, process.stderr
    assert "Toy 1.0" in process.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"model.toy", "model.toy.json"}
