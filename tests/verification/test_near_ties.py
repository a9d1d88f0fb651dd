"""Parity of outputs that argmax, top-k, a threshold or rounding makes discrete."""

import numpy as np
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.pytorch.session import TorchSession
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.verification.checkpoint_reference import compute_parity_reference
from repmaf.verification.parity import check_parity


def gather_top_rows(scores):
    rows = scores.flatten(2).transpose(1, 2)
    values, indices = rows[..., 0].topk(20)
    return torch.cat(
        [rows.gather(1, indices[..., None].expand(-1, -1, 4))[..., 1:], values[..., None]], 2
    )


DECISIONS = {
    "argmax": lambda scores: scores.argmax(1),
    "max_indices": lambda scores: torch.max(scores, dim=1, keepdim=True)[1],
    "top_indices": lambda scores: scores.flatten(1).topk(20).indices,
    "top_rows": gather_top_rows,
    "threshold": lambda scores: scores[:, 0] > scores[:, 1],
    "pixels": lambda scores: (scores.sigmoid() * 255).round().to(torch.uint8),
}


class DecisionModel(nn.Module):
    """Scores with a relative `noise`, followed by `decide`."""

    def __init__(self, decide, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.decide = decide
        self.noise = nn.Buffer(noise * (2 * torch.rand(4, 64, 64) - 1))

    def forward(self, x):
        scores = self.conv(x)
        return self.decide(scores + self.noise * scores.abs().amax((1, 2, 3), keepdim=True))


def open_model(decide, noise=0.0):
    return resolve_checkpoint(DecisionModel(decide, noise), CheckpointOptions(input_size=(64, 64)))


def compute_expected(checkpoint):
    input_spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
    return compute_parity_reference("ort", checkpoint, input_spec, 1)


def check_model(expected, checkpoint, precision):
    with TorchSession(checkpoint.model, 1) as session:
        return check_parity(session, expected, precision, batches=[2])


@pytest.mark.parametrize("name", DECISIONS)
def test_parity_allows_rounding_noise_and_rejects_larger_error(name):
    decide = DECISIONS[name]
    expected = compute_expected(open_model(decide))
    assert check_model(expected, open_model(decide, 2e-6), "fp32").passed
    rounded = check_model(expected, open_model(decide, 1e-3), "fp16")
    assert (rounded.passed, rounded.error > 0) == (True, True)
    assert not check_model(expected, open_model(decide, 2e-2), "fp32").passed
    assert not check_model(expected, open_model(decide, 0.3), "fp16").passed


def test_parity_rejects_adjacent_index_and_reports_tied_fraction():
    def select_large_index(scores):
        return scores.argmax(1) + 10**6

    expected = compute_expected(open_model(select_large_index))
    report = check_model(expected, open_model(lambda x: select_large_index(x) + 1), "fp32")
    assert (report.passed, report.error) == (False, 1)
    assert 0 < report.tied_fraction < 0.01


def test_continuous_use_of_max_and_comparison_has_no_margins():
    def apply_attention(scores):
        return torch.where(scores > 0, scores, 0.1 * scores) * scores.max(1, keepdim=True)[0]

    assert compute_expected(open_model(apply_attention)).reference.margins is None


def test_export_accepts_other_choice_among_exactly_tied_rows(tmp_path):
    class BrightestPixels(nn.Module):
        def forward(self, x):
            rows = x.flatten(2).transpose(1, 2)
            return rows.gather(1, rows[..., 0].topk(5).indices[..., None].expand(-1, -1, 3))

    options = {"input_size": (48, 64), "mean": (0, 0, 0), "std": (1, 1, 1)}
    assert repmaf.export(BrightestPixels(), tmp_path / "a.onnx", **options).parity.tied_fraction > 0


def test_parity_compares_sorted_score_of_tied_rows():
    def gather_tied_rows(scores, offset=0.0):
        rows = scores.flatten(2).transpose(1, 2) * torch.tensor([1e-5, 1, 1, 1]) + 1 + offset
        return rows.gather(1, rows[..., 0].topk(5).indices[..., None].expand(-1, -1, 4))

    expected = compute_expected(open_model(gather_tied_rows))
    report = check_model(expected, open_model(lambda x: gather_tied_rows(x, 0.01)), "fp32")
    assert (report.passed, report.tied_fraction) == (False, 0.75)


def test_exact_ties_have_zero_margin():
    expected = compute_expected(open_model(lambda scores: (scores * 0).argmax(1)))
    assert np.all(expected.reference.margins == 0)
