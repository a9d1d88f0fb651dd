import numpy as np
import pytest

from repmaf.evaluation.similarity import CosineSimilarity, OutputSimilarity
from repmaf.manifest.tensors import TensorSpec
from support import generate_noise


@pytest.mark.parametrize(
    ("actual", "expected", "score"),
    [
        ([3, 3], [1, 0], 100 / 2**0.5),
        ([0, 0], [0, 0], 100),
        ([0, 0], [1, 0], 0),
        ([np.nan, 0], [1, 0], 0),
    ],
)
def test_cosine_similarity_of_known_vectors(actual, expected, score):
    arrays = np.array([actual]), np.array([expected])
    assert CosineSimilarity().compute_score(*arrays) == pytest.approx(score)


def test_output_similarity_scores_each_output():
    specs = [TensorSpec(name="a", shape=(5,)), TensorSpec(name="b", shape=(), dtype="int64")]
    metric = OutputSimilarity(specs)
    signal = generate_noise(4, 5)
    actual = metric.compute_predictions({"a": 1.01 * signal, "b": np.array([0, 1, 2, 9])})
    expected = metric.compute_predictions({"a": signal, "b": np.arange(4)})
    scores = metric.estimate_scores(metric.compute_statistics(actual, expected))
    assert [(x.name, round(x.value, 2), x.unit) for x in scores] == [
        ("SQNR of a", 40, "dB"),
        ("agreement of b", 75, "%"),
    ]
