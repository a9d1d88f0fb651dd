from unittest.mock import Mock

import numpy as np
import pytest

from repmaf import InputError
from repmaf.data.directories import ImageFiles
from repmaf.evaluation import evaluator as evaluator_module
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.similarity import CosineSimilarity
from repmaf.evaluation.user_metric import UserMetric
from repmaf.manifest.inputs import InputSpec
from support import PREPROCESSING

INPUT_SPEC = InputSpec(kind="image", preprocessing=PREPROCESSING)


def create_constant_session(value):
    return Mock(run=Mock(side_effect=lambda x: {"y": np.full((len(x["input"]), 2), value)}))


@pytest.fixture
def files(image_directory):
    return ImageFiles("images", sorted(image_directory.glob("*/*.png")), None)


@pytest.fixture
def score_with(files, tmp_path):
    def compute_scores(code):
        (tmp_path / "own.py").write_text(code)
        metric = UserMetric(f"{tmp_path}/own.py:score")
        metric.require_arguments(has_targets=False, has_reference=True)
        reference = create_constant_session(3.0)
        evaluator = Evaluator(files, INPUT_SPEC, CosineSimilarity(), reference, user_metric=metric)
        return evaluator.evaluate_session(create_constant_session(1.0)).user_scores

    return compute_scores


def test_user_metric_scores_both_models_and_gives_drop(score_with):
    (score,) = score_with("def score(outputs, scale=2): return scale * outputs['y'][0]")
    assert (score.name, score.value, score.reference.value, score.drop.value) == ("score", 2, 6, 4)


def test_user_metric_with_reference_parameter_scores_only_candidate(score_with):
    code = "def score(reference, prediction):\n y = reference['y']\n y -= prediction\n return y[0]"
    (score,) = score_with(code)
    assert (score.value, score.reference, score.drop) == (2, None, None)


def test_user_metric_returns_named_scores_and_skips_none(score_with):
    code = (
        "def score(image): return {'index': int(image.stem), 'red': 'red' in image.parts or None}"
    )
    assert {x.name: x.value for x in score_with(code)} == {"index": 2, "red": 1}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def score(image):\n return 1 / 0", r"for .*0\.png: .*own\.py, line 2: ZeroDivisionError"),
        ("def score(outputs): return outputs", r"it returned array\(\[1"),
        ("def score(image): return '1'", "it returned '1'"),
        ("def score(image): return float('inf')", "it returned inf"),
        ("def score(y_true, y_pred): pass", "the parameter 'y_true'"),
        ("def score(target): pass", "there is no ground truth"),
        ("def scores(image): pass", "Did you mean scores?"),
        ("score = 3", "not a callable"),
        ("def score(", "line 1: SyntaxError"),
    ],
)
def test_user_metric_error_names_cause(code, message, score_with):
    with pytest.raises(InputError, match=message):
        score_with(code)


@pytest.mark.parametrize(("budget", "expected_count"), [(2**20, 15), (16 * 4, 4 + 15)])
def test_evaluator_caches_reference_outputs_within_budget(
    budget, expected_count, files, monkeypatch
):
    monkeypatch.setattr(evaluator_module, "_MAX_CACHE_BYTES", budget)
    reference = create_constant_session(3.0)
    evaluator = Evaluator(files, INPUT_SPEC, CosineSimilarity(), reference)
    evaluator.cache_reference_outputs()
    assert evaluator.evaluate_session(create_constant_session(-1.0)).scores[0].value == -100
    assert sum(len(x.args[0]["input"]) for x in reference.run.call_args_list) == expected_count
