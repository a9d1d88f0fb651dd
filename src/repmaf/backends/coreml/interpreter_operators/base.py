"""The types and the check that the operator modules share."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Operator = Callable[..., Any]


def require_support(condition: object, feature: str) -> None:
    """Raise NotImplementedError, naming `feature`, unless `condition` is true."""
    if not condition:
        raise NotImplementedError(feature)
