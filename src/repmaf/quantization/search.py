"""The search for the fastest plan whose accuracy drop on the validation set is within the limit.

Accuracy recovery steps are tried in order of increasing cost, and only while they are needed:
equalization, no row pairing, center splitting, learning, and then mixed-precision fallback.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from repmaf.progress import Progress
from repmaf.quantization.calibration import CALIBRATORS
from repmaf.quantization.evaluation import PlanEvaluator
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.types import Calibrator, IntegerForm

# A recovery step is kept only if it reduces the divergence to below this fraction of its
# previous value.
_MAX_DIVERGENCE_RATIO = 0.9
_SENSITIVITY_FRACTION = 1 / 8  # Of the images for a divergence.
_MAX_IMBALANCES = (8.0, 3.0)


class Learner(Protocol):
    """A source of learned parameters, which may continue an earlier export."""

    @property
    def resumed_plan(self) -> QuantizationPlan | None:
        """The plan from which an earlier export started to learn, if there was one."""

    def iterate_plans(
        self, plan: QuantizationPlan, measure_divergence: Callable[[QuantizationPlan], float]
    ) -> Iterator[QuantizationPlan]:
        """Yield `plan` with parameters of decreasing divergence, until the time limit."""


class PlanSearch:
    """A greedy search over quantization plans.

    Attributes:
        calibrator_divergences: The divergence with each calibrator, before accuracy recovery.
        sensitive_layers: The layers in order of decreasing sensitivity. Empty unless the search
            reached the mixed-precision fallback.
    """

    def __init__(self, quantizer: Quantizer, evaluator: PlanEvaluator, progress: Progress) -> None:
        self.calibrator_divergences: dict[Calibrator, float] = {}
        self.sensitive_layers: list[str] = []
        self._quantizer = quantizer
        self._evaluator = evaluator
        self._progress = progress
        self._divergences: dict[QuantizationPlan, float] = {}

    def find_plan(
        self, form: IntegerForm, max_drop: float, learner: Learner | None = None
    ) -> QuantizationPlan:
        """Return the first plan whose accuracy drop is within `max_drop`, or the most accurate.

        The search starts from a plan with `form`.
        """
        best = learner.resumed_plan if learner else None
        for best in self._iterate_plans(form, learner):
            self._progress.update("INT8: measuring accuracy", 0.3)
            if self._evaluator.meets_accuracy_limit(self._quantizer.build_model(best), max_drop):
                break
        assert best is not None
        return best

    def rank_layers_by_sensitivity(self, plan: QuantizationPlan) -> list[str]:
        """Return the layers by decreasing divergence when `plan` quantizes only that layer."""
        layers = frozenset(self._quantizer.layers)
        divergences = {}
        for index, layer in enumerate(self._quantizer.layers):
            self._progress.update("INT8: measuring layer sensitivity", index / len(layers))
            others = layers - {layer}
            model = self._quantizer.build_model(
                replace(plan, form="plain", fallback_layers=others, learned=None)
            )
            divergences[layer] = self._evaluator.measure_divergence(model, _SENSITIVITY_FRACTION)
        return sorted(divergences, key=divergences.__getitem__, reverse=True)

    def _iterate_plans(
        self, form: IntegerForm, learner: Learner | None
    ) -> Iterator[QuantizationPlan]:
        """Yield plans of decreasing divergence, in order of increasing cost."""
        base = learner.resumed_plan if learner else None
        if base is None:
            for base in self._iterate_rewritten_plans(form):
                yield base
        assert base is not None
        plan = base
        for plan in learner.iterate_plans(base, self._measure_divergence) if learner else ():
            yield plan
        if not self._quantizer.config.full_integer:
            yield from self._iterate_fallback_plans(base, plan)

    def _iterate_rewritten_plans(self, form: IntegerForm) -> Iterator[QuantizationPlan]:
        self._progress.update("INT8: comparing calibrators", 0.1)
        initial = self._quantizer.normalize_plan(QuantizationPlan(form))
        self.calibrator_divergences = {
            name: self._measure_divergence(replace(initial, calibrator=name))
            for name in CALIBRATORS
        }
        plan = self._select_calibrator(initial)
        yield plan
        self._progress.update("INT8: recovering accuracy", 0.5)
        steps: list[Callable[[QuantizationPlan], QuantizationPlan]] = [self._enable_equalization]
        if self._quantizer.has_gated_activations():
            steps += (partial(self._enable_equalization, max_imbalance=x) for x in _MAX_IMBALANCES)
        for apply_step in (*steps, _disable_pairing, self._split_outlier_layers):
            candidate = apply_step(plan)
            if self._is_better_candidate(candidate, plan):
                plan = candidate
                yield plan

    def _iterate_fallback_plans(
        self, base: QuantizationPlan, plan: QuantizationPlan
    ) -> Iterator[QuantizationPlan]:
        """Yield `base` with ever more layers in float, wherever that improves on `plan`."""
        self.sensitive_layers = self.rank_layers_by_sensitivity(base)
        # With over half of its layers in float, the result would not be an INT8 model.
        for count in range(1, len(self.sensitive_layers) // 2 + 1):
            layers = frozenset(self.sensitive_layers[:count])
            candidate = replace(
                base, fallback_layers=layers, split_layers=base.split_layers - layers
            )
            if self._is_better_candidate(candidate, plan):
                plan = candidate
                yield plan

    def _enable_equalization(
        self, plan: QuantizationPlan, max_imbalance: float = math.inf
    ) -> QuantizationPlan:
        return self._select_calibrator(replace(plan, equalized=True, max_imbalance=max_imbalance))

    def _split_outlier_layers(self, plan: QuantizationPlan) -> QuantizationPlan:
        """Return `plan` with center splitting applied to the most sensitive outlier layers.

        It splits the fewest layers whose divergence is close to that of splitting every outlier.
        """
        outliers = frozenset(self._quantizer.outlier_layers)
        if not outliers:
            return plan
        # Equalization may only have compensated for the same outliers, so also try without it.
        base = min(
            dict.fromkeys([plan, replace(plan, equalized=False)]),
            key=lambda option: self._measure_divergence(replace(option, split_layers=outliers)),
        )
        all_split = replace(base, split_layers=outliers)
        if not self._is_better_candidate(all_split, plan):
            return plan
        ranking = [layer for layer in self.rank_layers_by_sensitivity(base) if layer in outliers]
        for exponent in range(len(ranking).bit_length() + 1):
            candidate = replace(base, split_layers=frozenset(ranking[: 2**exponent]))
            if not self._is_better_candidate(all_split, candidate):
                return candidate
        return all_split

    def _select_calibrator(self, plan: QuantizationPlan) -> QuantizationPlan:
        candidates = (replace(plan, calibrator=name) for name in CALIBRATORS)
        return min(candidates, key=self._measure_divergence)

    def _is_better_candidate(self, candidate: QuantizationPlan, baseline: QuantizationPlan) -> bool:
        if candidate == baseline:
            return False
        divergence = self._measure_divergence(candidate)
        return divergence < _MAX_DIVERGENCE_RATIO * self._measure_divergence(baseline)

    def _measure_divergence(self, plan: QuantizationPlan) -> float:
        if plan not in self._divergences:
            model = self._quantizer.build_model(plan)
            self._divergences[plan] = self._evaluator.measure_divergence(model)
        return self._divergences[plan]


def _disable_pairing(plan: QuantizationPlan) -> QuantizationPlan:
    return replace(plan, form="broadcast") if plan.form == "paired" else plan
