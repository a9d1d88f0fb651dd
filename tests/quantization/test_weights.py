import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.signal import correlate

from repmaf.quantization.weights import compute_min_scales, quantize_weight
from support import generate_noise


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 9), *[st.sampled_from([1, 2, 3, 5])] * 2),
    st.floats(1, 1e4),
    st.integers(0, 3),
    st.integers(0, 999),
)
def test_quantize_weight_keeps_every_pair_sum_within_int16(
    shape, outlier_factor, outlier_count, seed
):
    weight = generate_noise(*shape, seed=seed)
    weight.flat[np.random.default_rng(seed).integers(weight.size, size=outlier_count)] *= (
        outlier_factor
    )
    scales = compute_min_scales(weight)
    quantized = quantize_weight(weight, scales).astype(int).reshape(len(weight), -1)
    assert 255 * np.sort(np.abs(quantized))[:, -2:].sum(1).max() <= 2**15 - 1
    assert np.abs(quantized - weight.reshape(quantized.shape) / scales[:, None]).max() < 4


def test_quantize_weight_does_not_halve_range_of_single_outlier():
    weight = generate_noise(1, 8, 3, 3)
    weight[0, 0, 1, 1] = 100
    assert quantize_weight(weight, compute_min_scales(weight)).max() > 120


def test_quantize_weight_has_lower_output_error_than_round_to_nearest():
    weight = generate_noise(1, 64, 3, 3)
    feature_maps = gaussian_filter(generate_noise(64, 40, 40, seed=1), (0, 1.5, 1.5))
    scales = np.array([0.5])

    def compute_output_error(quantized):
        return correlate(feature_maps, (quantized * scales - weight)[0], "valid").std()

    assert compute_output_error(quantize_weight(weight, scales)) < 0.7 * compute_output_error(
        np.rint(weight / scales)
    )
