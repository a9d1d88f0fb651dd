"""Comparison of quantized candidates with the float model on the validation set."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.session import SessionOptions
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import TOP1, Predictions, get_logits
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.schema import Lowering, Manifest
from repmaf.optimization.lowering import lower_model
from repmaf.optimization.stages import find_stages
from repmaf.quantization.divergence import Divergence
from repmaf.utils.numerics import softmax
from repmaf.verification.onnx_parity import check_onnx_parity

# With fewer channels, Winograd's transforms cost more than its matrix product saves.
_MIN_WINOGRAD_CHANNELS = 128
_SUBSET_SIZE = 512  # The image count for a divergence, and per step of the sequential test.
_DENSE_SUBSET_SIZE = 128
_MAX_EXPECTED_BYTES = 2**28


def open_lowered_float_session(model: ir.Model, manifest: Manifest, threads: int) -> OrtSession:
    """Open a session of the float `model` that is optimized for a large dataset.

    Stages with at least `_MIN_WINOGRAD_CHANNELS` are lowered if the result passes the parity check.
    """
    keys = [stage.key for stage in find_stages(model) if stage.channels >= _MIN_WINOGRAD_CHANNELS]
    if keys:
        lowering = Lowering(convolutions=dict.fromkeys(keys, "winograd4"))
        lowered = lower_model(model, lowering, manifest.reference.blocks)
        if check_onnx_parity(
            ir.to_proto(lowered), manifest, SessionOptions(threads=threads)
        ).passed:
            model = lowered
    return OrtSession(serialize_model(model), threads)


class PlanEvaluator:
    """An evaluator of a quantized model's divergence and accuracy drop, for the plan search.

    Args:
        evaluator: The validation set, with the float model as the reference.
        threads: The thread count of each session.
        float_model: The canonical float model.
        divergence: The values to compare, and their distance.
    """

    def __init__(
        self, evaluator: Evaluator, threads: int, float_model: ir.Model, divergence: Divergence
    ) -> None:
        self.evaluator = evaluator
        self.threads = threads
        self.divergence = divergence
        self._float_model = float_model
        self._image_count = _DENSE_SUBSET_SIZE if divergence.is_dense else _SUBSET_SIZE

    def measure_divergence(self, model: ir.Model, fraction: float = 1) -> float:
        """Return the divergence of `model` on a `fraction` of a subset, with NaN as infinity."""
        batches = self._iterate_outputs(model, math.ceil(fraction * self._image_count))
        total = count = 0
        for actual, expected in zip(batches, self._expected_batches, strict=False):
            size = len(actual[0])
            with np.errstate(all="ignore"):
                total += size * self.divergence.function(
                    np, [x.astype(np.float64) for x in actual], [x[:size] for x in expected]
                )
            count += size
        return float(np.nan_to_num(total / count, nan=np.inf))

    @cached_property
    def _expected_batches(self) -> list[list[NDArray[Any]]]:
        batches, byte_count = [], 0
        for batch in self._iterate_outputs(self._float_model, self._image_count):
            batches.append(batch)
            if (byte_count := byte_count + sum(x.nbytes for x in batch)) > _MAX_EXPECTED_BYTES:
                break
        return batches

    def _iterate_outputs(self, model: ir.Model, count: int) -> Iterator[list[NDArray[Any]]]:
        with OrtSession(serialize_model(model, self.divergence.names), self.threads) as session:
            for outputs in self.evaluator.iterate_outputs(session, stop=count):
                yield list(outputs.values())

    def meets_accuracy_limit(self, model: ir.Model, max_drop: float) -> bool:
        """Return whether the accuracy drop of `model` is within `max_drop` points, with a margin.

        For top-1 the test is sequential: it stops once the confidence interval excludes `max_drop`.
        """
        subsets = []
        with OrtSession(serialize_model(model), self.threads) as session:
            if self.evaluator.metric is not TOP1:
                self.evaluator.cache_reference_outputs()
                gate = self.evaluator.evaluate_session(session).evaluate_accuracy_gate((), max_drop)
                return gate is None or gate.drop.is_within_limit(max_drop, standard_errors=1)
            for start in range(0, len(self.evaluator), _SUBSET_SIZE):
                stop = start + _SUBSET_SIZE
                subsets.append(self.evaluator.compute_predictions(session, start=start, stop=stop))
                predictions = np.concatenate(subsets)
                drop = self.evaluator.estimate_drop(predictions)
                if not drop.low <= max_drop <= drop.high:
                    break
        return (
            drop.is_within_limit(max_drop, standard_errors=1)
            and self._compute_expected_drop(predictions) <= max_drop / 2
        )

    def _compute_expected_drop(self, predictions: Predictions) -> float:
        """Return the expected drop of `predictions` in points, under the reference's probabilities.

        On few images, changed predictions can cancel by chance in the measured drop. They can't
        cancel in the expected drop, whose terms are all nonnegative.
        """
        outputs = self.evaluator.compute_reference_outputs(stop=len(predictions))
        probabilities = softmax(get_logits(outputs), axis=1)
        predicted = probabilities[np.arange(len(predictions)), predictions]
        return float(100 * (probabilities.max(1) - predicted).mean())
