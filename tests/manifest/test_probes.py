import hashlib

import numpy as np
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.pytorch.session import TorchSession
from repmaf.data.preprocessing import Preprocessing
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.probes import NATURAL_PROBES, NOISE_PROBES, generate_images
from repmaf.manifest.reference import Reference
from repmaf.manifest.tensors import iterate_samples
from repmaf.verification.instrumentation import measure_batch_norm_deviation
from support import build_reference


@pytest.mark.parametrize(
    ("probe_set", "expected"),
    [(NOISE_PROBES, "f46672477a646897"), (NATURAL_PROBES, "272a84d980eb34f1")],
)
def test_probe_images_match_recorded_hashes(probe_set, expected):
    images = generate_images(probe_set, (37, 50))
    assert hashlib.sha256(images.tobytes()).hexdigest()[:16] == expected


def test_reference_without_probe_set_uses_noise():
    assert Reference(logits=np.zeros((7, 1)), blocks={}).probes == NOISE_PROBES


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1), (-128, 128), (0, 2**-7)])
def test_probes_follow_example_value_range(low, high):
    example = torch.empty(1, 3, 16, 16).uniform_(low, high)
    _, parity_reference = build_reference(nn.Conv2d(3, 2, 1), example)
    assert low <= parity_reference.probes["input"].min() < low + 0.2 * (high - low)
    assert high - 0.2 * (high - low) < parity_reference.probes["input"].max() <= high


@pytest.mark.parametrize(("mean", "std"), [(0.9, 0.05), (0.3, 0.15)])
def test_probes_follow_normalization_statistics(mean, std):
    preprocessing = Preprocessing(size=(32, 32), mean=(mean,) * 3, std=(std,) * 3)
    probes = InputSpec(kind="tensor", preprocessing=preprocessing).generate_probes()["input"]
    assert abs(probes.mean()) < 0.3
    assert 0.6 < probes.std() < 1.2


def test_probe_contrast_is_lowered_to_batch_norm_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1.0))
    model(0.3 * torch.randn(8, 3, 16, 16))
    checkpoint, parity_reference = build_reference(model, torch.zeros(1, 3, 16, 16))
    with TorchSession(checkpoint.model, 1) as session:
        lowered, full = (
            np.median([measure_batch_norm_deviation(session, x) for x in iterate_samples(probes)])
            for probes in (parity_reference.probes, parity_reference.input.generate_probes())
        )
    assert lowered < 1.6 < full


def test_export_rejects_model_with_nan_outputs(tmp_path):
    model = nn.Conv2d(3, 2, 1)
    model.bias.data[0] = torch.nan
    with pytest.raises(repmaf.InputError, match="PyTorch model returns NaN"):
        repmaf.export(model, tmp_path / "a.onnx", input_size=(8, 8))
