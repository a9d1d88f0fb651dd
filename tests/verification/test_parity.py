import numpy as np
import pytest

from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.reference import Reference, compute_signature
from repmaf.manifest.tensors import TensorSpec
from repmaf.verification.parity import ParityReference, check_parity, compute_relative_error
from support import PREPROCESSING, generate_noise

LOGITS = generate_noise(7, 5)
BLOCK_SIGNATURES = {"a": LOGITS, "b": LOGITS}


class FakeSession:
    """A session with one output per keyword, which is that function of the input."""

    runtime = device = "test"
    evidence = "run"

    def __init__(self, **functions):
        self.functions = functions

    def run(self, inputs):
        return {name: function(inputs["input"]) for name, function in self.functions.items()}


def check_session(session, block_signatures=None, reference=None):
    reference = reference or Reference(logits=LOGITS, blocks=BLOCK_SIGNATURES)
    input_spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING)
    expected = ParityReference(input_spec, reference, "test")
    vars(expected)["probes"] = {"input": LOGITS}
    return check_parity(session, expected, "fp32", block_signatures)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_relative_error_is_scale_invariant(scale):
    error = compute_relative_error(LOGITS * scale * 1.001, LOGITS * scale)
    assert error == pytest.approx(1e-3, rel=1e-3)


def test_relative_error_is_normalized_per_sample():
    expected = np.array([[1e6, 0], [1, 0], [1, 0]])
    actual = expected + np.array([[0], [0.1], [0]])
    assert compute_relative_error(actual, expected) == pytest.approx(0.1)


@pytest.mark.parametrize("actual", [LOGITS * np.nan, LOGITS * np.inf, LOGITS[:, :1]])
def test_relative_error_is_infinite_for_non_finite_values_or_wrong_shape(actual):
    assert compute_relative_error(actual, LOGITS) == np.inf


def test_check_parity_fails_on_fault_at_one_batch_size():
    session = FakeSession(logits=lambda batch: batch[::-1] if len(batch) == 2 else batch)
    report = check_session(session)
    assert not report.passed
    assert [size for size, error in report.batch_errors.items() if error] == [2]


def test_check_parity_fails_on_wrong_block_with_correct_logits():
    session = FakeSession(logits=np.copy)
    assert check_session(session, BLOCK_SIGNATURES).passed
    report = check_session(session, {"a": LOGITS, "b": LOGITS * 1.001})
    assert (report.passed, report.first_divergence) == (False, "b")


def test_check_parity_reports_head_if_only_logits_differ():
    report = check_session(FakeSession(logits=np.negative), BLOCK_SIGNATURES)
    assert report.first_divergence == "head"


def test_check_parity_matches_outputs_by_name():
    specs = TensorSpec(name="boxes", shape=(5,)), TensorSpec(name="scores", shape=(5,))
    reference = Reference(logits=np.hstack([LOGITS, -LOGITS]), blocks={}, outputs=specs)
    for outputs, expected in [
        ({"scores": np.negative, "boxes": np.copy}, True),
        ({"scores": np.copy, "boxes": np.negative}, False),
        ({"boxes": np.copy, "other": np.negative}, False),
    ]:
        assert check_session(FakeSession(**outputs), reference=reference).passed == expected


def test_signature_changes_when_pixels_move():
    feature_maps = generate_noise(2, 3, 6, 6)
    transposed = compute_signature(feature_maps.swapaxes(2, 3))
    assert compute_relative_error(transposed, compute_signature(feature_maps)) > 0.01
