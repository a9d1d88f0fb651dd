"""ncnn files on the oldest supported ncnn, and in FP16 arithmetic on an emulated Arm64."""

import os
import re
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.ncnn.param import parse_layers
from repmaf.verification.parity import ParityReference, compute_relative_error
from support import ROOT, get_environment_path, require_format, run_artifact, run_peer_python

_RUN_NCNN = """
import sys, ncnn, numpy as np
outputs = []
with ncnn.Net() as net:
    net.opt.num_threads = 1
    assert not (net.load_param(sys.argv[1]) or net.load_model(sys.argv[1][:-5] + "bin"))
    for sample in np.load("inputs.npy"):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample).clone())
            outputs.append(np.array(extractor.extract("out0")[1]).ravel())
np.save("outputs.npy", outputs)
print(ncnn.__version__)
"""


@pytest.fixture(scope="module", autouse=True)
def _require_ncnn():
    require_format("ncnn")


def run_on_arm64(version, path, batch, directory):
    root = get_environment_path("arm64")
    np.save(directory / "inputs.npy", batch)
    command = "qemu-aarch64", "-cpu", "cortex-a76", "-L", root, root / "usr/bin/python3"
    variables = {"PYTHONPATH": f"{root / version}:{root / 'packages'}", "PYTHONHOME": f"{root}/usr"}
    subprocess.run(
        [*command, "-c", _RUN_NCNN, path],
        cwd=directory,
        env=os.environ | variables,
        check=True,
        timeout=120,
    )
    return np.load(directory / "outputs.npy")


def compute_error(actual, expected):
    return (np.abs(actual - expected).max(1) / np.abs(expected).max(1)).max()


def get_masks(path):
    return [(layer.type, layer.parameters.get("31")) for layer in parse_layers(path.read_text())]


class SequenceFirst(nn.Module):
    """pnnx gives this a Reshape of the batch axis, and one that reads another blob's shape."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 1), nn.Linear(8, 5)

    def forward(self, image):
        features = self.conv(image)
        pooled = features.mean((2, 3), keepdim=True).expand_as(features)
        tokens = torch.cat([pooled, features], 1).flatten(2).permute(2, 0, 1)
        return self.linear(tokens).permute(1, 0, 2).flatten(1)


@pytest.mark.parametrize("model", ["fp32", "fp16", pytest.param("tokens", marks=pytest.mark.slow)])
def test_file_has_static_shapes_and_runs_on_oldest_allowed_ncnn(model, build_artifact, tmp_path):
    if model == "tokens":
        options = {"format": "ncnn", "example": torch.randn(1, 3, 6, 8)}
        path = repmaf.export(SequenceFirst(), tmp_path / "a.param", **options).path
    else:
        path = build_artifact("ncnn", model)
    reshapes = [layer for layer in parse_layers(path.read_text()) if layer.type == "Reshape"]
    assert reshapes
    assert {key for layer in reshapes for key in layer.parameters} <= {"0", "1", "2", "11", "31"}
    np.save(tmp_path / "inputs.npy", batch := read_manifest(path).input.generate_probes()["input"])
    process = run_peer_python("ncnn-oldest", "-c", _RUN_NCNN, path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert compute_error(np.load(tmp_path / "outputs.npy"), run_artifact(path, batch)) < 1e-4
    for project in (ROOT, ROOT / "device"):
        minimums = re.findall(r'"ncnn>=([\d.]+)"', (project / "pyproject.toml").read_text())
        assert minimums == process.stdout.split()


def test_batch_axis_reshape_on_older_ncnn_raises_instead_of_crashing(monkeypatch, tmp_path):
    from repmaf.backends.ncnn import session as ncnn_session

    monkeypatch.setattr(ncnn_session.ncnn, "Mat", object)
    with pytest.raises(repmaf.RuntimeUnavailableError, match="upgrade ncnn"):
        ncnn_session.load_net(
            "7767517\n1 1\nReshape a 1 1 0 1 12=0 13=233\n", tmp_path / "a.bin", 1
        )


def test_fp32_file_masks_fp16_in_every_layer(build_artifact):
    assert {mask for _, mask in get_masks(build_artifact("ncnn"))} == {"3"}


def test_fp16_file_masks_no_layer(build_artifact):
    assert not any(mask for _, mask in get_masks(build_artifact("ncnn", "fp16")))


def test_reported_fp16_error_is_close_to_arm64(build_artifact, tmp_path):
    path = build_artifact("ncnn", "fp16")
    parity_reference, parity = (
        ParityReference.from_manifest(read_manifest(path)),
        repmaf.verify(path).parity,
    )
    actual = run_on_arm64("ncnn-latest", path, parity_reference.probes["input"], tmp_path)
    error = compute_relative_error(actual, parity_reference.reference.logits)
    assert parity.batch_errors[1] < error < parity.tolerance
    assert 1 / 3 < parity.error / error < 3


@pytest.fixture(scope="module")
def overflowing_export(tmp_path_factory):
    """The second convolution's output exceeds FP16's range, and the third scales it back."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.Conv2d(16, 8, 1), nn.Conv2d(8, 24, 1), nn.Conv2d(24, 32, 3)]
    with torch.no_grad():
        layers[1].weight *= 1e6
        layers[2].weight /= 1e6
    model = nn.Sequential(*(x for conv in layers for x in (conv, nn.ReLU())), nn.Flatten())
    path, example = tmp_path_factory.mktemp("overflow") / "a.param", torch.randn(2, 3, 8, 8)
    report = repmaf.export(model, path, example=example, format="ncnn", precision="fp16")
    return report, example.numpy(), model(example).detach().numpy()


def test_only_overflowing_layers_stay_in_fp32_and_are_reported(overflowing_export):
    report = overflowing_export[0]
    layers = parse_layers(report.path.read_text())
    convolutions = [layer for layer in layers if layer.type == "Convolution"]
    assert [layer.parameters.get("31") for layer in convolutions] == [None, "3", "3", None]
    assert report.kept_fp32 == (convolutions[1].name, convolutions[2].name)
    fp32_bytes = 4 * sum(layer.weight_count for layer in convolutions)
    assert report.path.with_suffix(".bin").stat().st_size < 0.6 * fp32_bytes


@pytest.mark.parametrize("version", ["ncnn-latest", "ncnn-oldest"])
def test_mixed_precision_file_runs_on_arm64(overflowing_export, version, tmp_path):
    report, batch, expected = overflowing_export
    error = compute_error(run_on_arm64(version, report.path, batch, tmp_path), expected)
    assert 1e-4 < error < 1e-2
