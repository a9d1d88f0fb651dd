"""The check on images of outputs that argmax, top-k or NMS makes discrete."""

import numpy as np
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.pytorch.session import TorchSession
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.verification.image_parity import ImageParityCheck
from repmaf.verification.near_ties import compute_margins
from task_support import INPUT_OPTIONS, INPUT_SIZE, get_factory, index_scores, write_scenes

TOLERANCE = 5e-5


class Decisions(nn.Module):
    """An argmax mask and the top rows of scores that have a relative `noise`."""

    def __init__(self, noise=0.0):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.noise = nn.Buffer(1 + noise * torch.rand(3, *INPUT_SIZE, generator=generator))
        self.fields = nn.Buffer(torch.rand(2, *INPUT_SIZE, generator=generator))

    def forward(self, x):
        scores = x * self.noise
        rows = torch.cat([scores[:, :1], 0 * x[:, :2] + self.fields], 1).flatten(2).transpose(1, 2)
        indices = rows[..., 0].topk(5).indices
        return {
            "mask": scores.argmax(1),
            "rows": rows.gather(1, indices[..., None].expand(-1, -1, 3)),
        }


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    output = tmp_path_factory.mktemp("decisions") / "a.onnx"
    return read_manifest(repmaf.export(Decisions(), output, **INPUT_OPTIONS).path)


def open_session(noise):
    checkpoint = resolve_checkpoint(Decisions(noise), CheckpointOptions(**INPUT_OPTIONS))
    return TorchSession(checkpoint.model, 1)


@pytest.mark.parametrize("name", ["mask", "rows"])
@pytest.mark.parametrize(("noise", "is_within_tolerance"), [(2e-6, True), (0.05, False)])
def test_discrete_output_may_differ_only_at_near_ties(name, noise, is_within_tolerance, manifest):
    pixels = np.random.default_rng(0).integers(0, 128, (6, *INPUT_SIZE, 3), np.uint8)
    pixels[:, 0, :8, 0] = 255, 220, 190, 160, 160, 160, 160, 160  # Three rows are not tied.
    inputs = manifest.input.prepare_inputs(pixels)
    check = ImageParityCheck(manifest, TOLERANCE)
    with open_session(0) as reference, open_session(noise) as session:
        expected = reference.run(inputs)
        actual = expected | {name: session.run(inputs)[name]}
        assert np.abs(actual[name] - expected[name]).max() > 0.1  # 8-bit pixels have exact ties.
        check.check_outputs(pixels, actual, expected)
        check.check_near_ties(lambda *arguments: compute_margins(reference, *arguments))
    assert (check.error <= TOLERANCE) == is_within_tolerance


@pytest.mark.slow
def test_verify_scores_artifact_with_nms(tmp_path):
    scenes = write_scenes(tmp_path)
    model = get_factory("detect")
    options = {"model": model, "task": "detect", "nms": 5, **INPUT_OPTIONS}
    artifact = repmaf.export(output=tmp_path / "a.onnx", **options).path
    report = repmaf.verify(artifact, model=model, data=scenes, annotations=scenes / "coco.json")
    scores = index_scores(report.accuracy.scores)
    assert (scores["mAP50-95"].value, scores["matched boxes"].value) == pytest.approx((100, 100))
    with pytest.raises(repmaf.InputError, match="--iou has no effect"):
        repmaf.predict(artifact, scenes / "images", iou=0.5)
