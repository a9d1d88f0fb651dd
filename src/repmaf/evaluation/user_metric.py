"""The user's own metric: a function of one image, which --metric names."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from repmaf.errors import InputError
from repmaf.evaluation.bootstrap import BootstrapEstimator, Scorer, Weights, sum_over_images
from repmaf.evaluation.metrics import Statistics
from repmaf.utils.user_code import import_factory, translate_user_errors

_PARAMETER_NAMES = ("outputs", "prediction", "image", "target", "reference")


class UserMetric(BootstrapEstimator):
    """The mean over the images of each number that a user's function returns.

    Args:
        specification: The function, as `file.py:function` or `package.module:function`.

    Raises:
        InputError: If the function can't be imported, or has a parameter that repmaf can't supply.
    """

    def __init__(self, specification: str) -> None:
        usage = "--metric takes file.py:function or package.module:function"
        self._action = f"compute --metric {specification}"
        with import_factory(specification, usage) as function, translate_user_errors(self._action):
            self._function: Callable[..., Any] = function
            parameters = inspect.signature(function).parameters.values()
        self.name = specification.rpartition(":")[2]
        self._parameter_names = [x.name for x in parameters if x.name in _PARAMETER_NAMES]
        unknown_names = [
            x.name
            for x in parameters
            if x.name not in _PARAMETER_NAMES
            and x.default is x.empty
            and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        if unknown_names or not self._parameter_names:
            problem = f"the parameter {unknown_names[0]!r}" if unknown_names else "no parameter"
            raise InputError(
                f"--metric {specification} has {problem} to pass a value to. Name its parameters "
                f"from: {', '.join(_PARAMETER_NAMES)}."
            )

    @property
    def uses_reference(self) -> bool:
        """Whether the function compares with the reference, which therefore isn't scored itself."""
        return "reference" in self._parameter_names

    def require_arguments(self, has_targets: bool, has_reference: bool) -> None:
        """Raise InputError if the function takes ground truth or a reference, and there is none."""
        if "target" in self._parameter_names and not has_targets:
            raise InputError(
                f"Can't {self._action}: it takes `target`, but there is no ground truth. Add "
                "--masks or --annotations or, for a classifier, use class directories."
            )
        if self.uses_reference and not has_reference:
            raise InputError(
                f"Can't {self._action}: it takes `reference`, but there is no float model. "
                "Add --checkpoint or --model."
            )

    def get_unit(self, score_name: str) -> str:
        return ""

    def score_image(self, **arguments: Any) -> dict[str, float]:
        """Call the function with those of `arguments` that it takes, and return its scores.

        Raises:
            InputError: If it raises an exception, or returns neither numbers nor None.
        """
        action = f"{self._action} for {arguments['image']}"
        with translate_user_errors(action, self._function):
            result = self._function(
                **{x: _copy_arrays(arguments[x]) for x in self._parameter_names}
            )
        values = result if isinstance(result, Mapping) else {self.name: result}
        scores = {}
        for name, value in values.items():
            if value is None:
                continue
            try:
                scores[str(name)] = math.nan if isinstance(value, str) else float(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                scores[str(name)] = math.nan
            if not math.isfinite(scores[str(name)]):
                raise InputError(
                    f"Can't {action}: it returned {repr(value)[:60]}. Return a finite number, a "
                    "dict of them, or None to skip the image."
                )
        return scores

    def build_scorer(self, statistics: Statistics) -> Scorer:
        names = list(dict.fromkeys(name for scores in statistics for name in scores))
        values = np.array([[x.get(name, 0) for name in names] for x in statistics], np.float64)
        counts = np.array([[name in x for name in names] for x in statistics], np.float64)

        def compute_scores(weights: Weights | None) -> dict[str, float]:
            means = sum_over_images(values, weights) / sum_over_images(counts, weights)
            return dict(zip(names, means, strict=True))

        return compute_scores


def _copy_arrays(value: Any) -> Any:
    """Return a copy of `value` that the user's function may modify."""
    if isinstance(value, Mapping):
        return {name: _copy_arrays(item) for name, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
