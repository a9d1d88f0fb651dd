"""NumPy utilities. Importing SciPy's softmax would slow the start of every `predict`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def build_object_array(items: Iterable[object]) -> NDArray[np.object_]:
    """Return a 1-D array of `items`, even if they are arrays of the same shape."""
    return np.fromiter(items, np.object_)


def log_softmax(x: NDArray[Any], axis: int) -> NDArray[Any]:
    """Return the logarithm of the softmax of `x` along `axis`, without overflow."""
    return np.asarray(x - np.logaddexp.reduce(x, axis, keepdims=True))


def softmax(x: NDArray[Any], axis: int) -> NDArray[Any]:
    """Return the softmax of `x` along `axis`."""
    return np.asarray(np.exp(log_softmax(x, axis)))
