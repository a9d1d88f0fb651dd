"""The matrices of Winograd's F(m, 3), by the Toom-Cook construction.

For m outputs of a 3-tap correlation g over m + 2 inputs d:

    y = A ((G g) * (B d))

G and the transpose of A evaluate polynomials at m + 1 points and at infinity. B is the transpose
of the interpolation that inverts that evaluation. In two dimensions each matrix becomes its
Kronecker square.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# For F(4, 3) these points have a smaller rounding error than the usual 0, 1, -1, 2, -2.
_INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2), 5: (0, 1, -1, 0.5, -2, -0.5)}


@dataclass(frozen=True)
class Transforms:
    """The input, kernel and output transforms of F(m, 3)."""

    input: Matrix  # B
    kernel: Matrix  # G
    output: Matrix  # A


@cache
def compute_transforms(tile_size: int) -> Transforms:
    """Return the transforms of F(`tile_size`, 3)."""
    points = np.array(_INTERPOLATION_POINTS[tile_size], np.float64)

    def build_evaluation_matrix(term_count: int) -> Matrix:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    # Lagrange's denominators are folded into G, so that B is exactly representable in binary.
    denominators = [np.prod(point - points[points != point]) for point in points]
    scale = np.array([*denominators, 1])[:, None]
    interpolation = np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T * scale
    return Transforms(
        input=interpolation.round(9),
        kernel=build_evaluation_matrix(3) / scale,
        output=build_evaluation_matrix(tile_size).T,
    )
