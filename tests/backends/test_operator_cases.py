"""The tiny models of `cases/operators.py` in REPMAF_TEST_DATA, each of which broke an exporter."""

import runpy

import pytest
import torch
from sections.outcomes import check_export, compute_expected_outputs

from repmaf.backends.registry import BACKENDS
from support import require_format

DATA_DEPENDENT_CASES = "nms", "score_threshold"
MIN_SUCCESS_FRACTION = 0.95
TOLERANCE = 2e-5


def check_operator_case(definitions, name, format, directory):
    """Export the case `name` of `definitions`, and compare it with PyTorch on a new input."""
    torch.manual_seed(0)
    model = definitions[f"build_{name}"]().eval()
    bounds = definitions["INPUT_RANGES"].get(name, (-2, 2))
    example, batch = torch.empty(4, *definitions["INPUT_SHAPES"][name]).uniform_(*bounds).split(2)
    expected = compute_expected_outputs(model, batch)
    path = directory / name
    return check_export(model, path, format, batch, expected, TOLERANCE, example=example)


@pytest.mark.slow
@pytest.mark.parametrize("format", BACKENDS)
def test_operator_cases_are_right_or_rejected(format, reference_directory, tmp_path):
    require_format(format)
    definitions = runpy.run_path(str(reference_directory.parent / "cases/operators.py"))
    outcomes = {
        name: check_operator_case(definitions, name, format, tmp_path)
        for name in definitions["INPUT_SHAPES"]
    }
    for name in DATA_DEPENDENT_CASES:
        outcome = outcomes.pop(name)
        assert outcome.status == "rejected", name
        assert "--nms" in outcome.message
    failures = {name: outcome for name, outcome in outcomes.items() if not outcome.succeeded}
    assert {outcome.status for outcome in failures.values()} <= {"rejected"}, failures
    assert 1 - len(failures) / len(outcomes) >= MIN_SUCCESS_FRACTION, failures
