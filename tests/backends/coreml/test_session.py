"""The macOS session, with Core ML mocked by the interpreter."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, create_autospec

import numpy as np
import pytest

import repmaf
from repmaf.backends.coreml.artifact import import_coremltools
from repmaf.backends.coreml.interpreter import InterpreterSession
from support import require_format


def test_session_passes_images_and_reports_operator_placement(checkpoint, tmp_path, monkeypatch):
    require_format("coreml")
    ct = import_coremltools()
    path = repmaf.export(checkpoint, tmp_path / "model.mlpackage", format="coreml").path
    interpreter, plans, devices = (
        InterpreterSession(path),
        ct.models.compute_plan,
        ct.models.compute_device,
    )
    placements = {
        "const": None,
        "ios16.conv": devices.MLNeuralEngineComputeDevice,
        "ios16.relu": devices.MLNeuralEngineComputeDevice,
        "classify": devices.MLCPUComputeDevice,
    }
    operations = [
        plans.MLModelStructureProgramOperation({}, name, [], [], None) for name in placements
    ]
    function = plans.MLModelStructureProgramFunction(
        [], plans.MLModelStructureProgramBlock([], operations, [])
    )

    def get_device_usage(operation):
        kind = placements[operation.operator_name]
        return kind and plans.MLComputePlanDeviceUsage(object.__new__(kind), [])

    model, plan = create_autospec(ct.models.MLModel), create_autospec(plans.MLComputePlan)
    model.return_value.predict.side_effect = lambda data: interpreter.predict_outputs(
        {"input": np.asarray(data["input"])[None]}
    )
    loaded = plan.load_from_path.return_value = plan.return_value
    loaded.model_structure = SimpleNamespace(
        program=plans.MLModelStructureProgram({"main": function})
    )
    loaded.get_compute_device_usage_for_mlprogram_operation.side_effect = get_device_usage

    def open_package(package_path, **options):
        Path(package_path, "Manifest.json").write_text("{}")  # MLModel rewrites this file too.
        return DEFAULT

    model.side_effect = open_package
    package_manifest = (path / "Manifest.json").read_bytes()
    monkeypatch.setattr(ct.models, "MLModel", model)
    monkeypatch.setattr(plans, "MLComputePlan", plan)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.mac_ver", lambda: ("15.1", "", ""))

    parity = repmaf.verify(path, compute_units="cpu-ne").parity
    assert parity.device == "Neural Engine: 1 conv, 1 relu; GPU: nothing; CPU: 1 classify"
    assert (path / "Manifest.json").read_bytes() == package_manifest
    assert model.call_args.kwargs["compute_units"] == ct.ComputeUnit.CPU_AND_NE
    model.return_value.get_compiled_model_path.side_effect = Exception("could not compile")
    with pytest.raises(repmaf.RuntimeUnavailableError, match="could not compile"):
        repmaf.verify(path)
