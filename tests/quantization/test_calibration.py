import numpy as np

from repmaf.quantization.calibration import CALIBRATORS, ActivationStatistics
from support import generate_noise


def test_calibrators_clip_rare_outlier_by_different_amounts():
    sample = np.append(np.abs(generate_noise(10**6)), 200)
    statistics = ActivationStatistics(
        np.zeros(1), np.array([200.0]), np.ones(1), sample, np.ones(1)
    )
    highs = {name: compute_range(statistics)[1] for name, compute_range in CALIBRATORS.items()}
    assert 3 < highs["percentile"] < 5 < highs["mse"] < highs["minmax"] == 200
