import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repmaf.optimization.transforms import compute_transforms


@pytest.mark.parametrize("tile_size", [2, 4, 5])
@given(seed=st.integers(0, 2**32))
def test_transforms_match_direct_correlation(tile_size, seed):
    generator = np.random.default_rng(seed)
    matrices = compute_transforms(tile_size)
    taps = generator.standard_normal(3)
    inputs = generator.standard_normal(tile_size + 2)
    outputs = matrices.output @ ((matrices.kernel @ taps) * (matrices.input @ inputs))
    np.testing.assert_allclose(outputs, np.correlate(inputs, taps), atol=1e-12)
