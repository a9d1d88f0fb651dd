"""Quantization plans, and the quantizer that builds the INT8 model of a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx import FULL_RANGE_KEY
from repmaf.backends.onnx.session import OrtSession
from repmaf.errors import InputError, ParityError
from repmaf.graph.builder import run_cleanup_passes
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.schema import IntegerCoverage
from repmaf.manifest.tensors import Tensors
from repmaf.quantization import center_splitting, equalization, forms
from repmaf.quantization.calibration import (
    ActivationStatistics,
    collect_statistics,
    iterate_activations,
)
from repmaf.quantization.canonicalization import canonicalize_model
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.coverage import find_minor_layers, measure_coverage
from repmaf.quantization.divergence import list_continuous_values
from repmaf.quantization.gating import find_activation_floors
from repmaf.quantization.layers import find_layers, get_layer_name
from repmaf.quantization.parameters import ParameterCalibrator, QuantizationParameters
from repmaf.quantization.qdq import finalize_qdq, insert_qdq
from repmaf.quantization.regions import IntegerRegions, find_integer_regions
from repmaf.types import Calibrator, IntegerForm, LayerTransformation
from repmaf.verification.parity import compute_relative_error
from repmaf.verification.tolerance import TOLERANCE_RULES


@dataclass(frozen=True)
class QuantizationPlan:
    """The choices that determine an INT8 model.

    Attributes:
        form: The set of graph rewrites that reduce latency.
        calibrator: The method that chooses the activation ranges.
        equalized: Whether cross-layer equalization is applied.
        max_imbalance: The imbalance above which it also covers hard-swish and SiLU.
        split_layers: The layers whose center taps become a separate convolution.
        fallback_layers: The layers that stay in float, as a mixed-precision fallback.
        learned: The parameters that replace the calibrated ones.
    """

    form: IntegerForm
    calibrator: Calibrator = "mse"
    equalized: bool = False
    max_imbalance: float = math.inf
    split_layers: frozenset[str] = frozenset()
    fallback_layers: frozenset[str] = frozenset()
    learned: QuantizationParameters | None = None


@dataclass(frozen=True)
class _Rewrites:
    """The float rewrites of a plan. Plans with equal rewrites share one calibration run."""

    max_imbalance: float | None = None  # None without equalization.
    split_layers: frozenset[str] = frozenset()
    paired_layers: frozenset[str] = frozenset()
    broadcast: bool = False


@dataclass(frozen=True)
class _CalibratedModel:
    """A rewritten float model, its activation statistics, and the layers that were rewritten."""

    model: ir.Model
    statistics: dict[str, ActivationStatistics]
    calibrator: ParameterCalibrator
    transformed_layers: dict[LayerTransformation, frozenset[str]]


class Quantizer:
    """A builder of the INT8 models of one float model, with cached calibration statistics.

    Args:
        model: The float model, which is not modified.
        calibration_set: Batches of inputs.
        config: The constraints on the INT8 model.
        threads: The thread count for calibration.
        tolerance: The largest relative error that the float rewrites may cause.

    Attributes:
        model: The canonical form of the float model.
        layers: The names of the layers to quantize, in graph order.
        outlier_layers: The names in `layers` that have outlier center taps.

    Raises:
        InputError: The model has no layer to quantize.
    """

    def __init__(
        self,
        model: ir.Model,
        calibration_set: Sequence[Tensors],
        config: QuantizationConfig,
        threads: int,
        tolerance: float = TOLERANCE_RULES["fp32"].cap,
    ) -> None:
        self.config = config
        self.model = canonicalize_model(model.clone(), config)
        self._original = model
        self._calibration_set = calibration_set
        self._threads = threads
        self._tolerance = tolerance
        graph = self.model.graph
        self._minor_layers = frozenset() if config.full_integer else find_minor_layers(self.model)
        names = dict.fromkeys(map(get_layer_name, find_layers(graph)))
        self.layers = [name for name in names if name not in self._minor_layers]
        if not self.layers:
            raise InputError("The model has no convolution or linear layer for INT8 to quantize.")
        self.outlier_layers = center_splitting.find_center_outlier_layers(graph)
        self._pairable_layers = frozenset(forms.find_pairable_layers(graph))
        self._get_calibrated_model = lru_cache(maxsize=4)(self._rewrite_and_calibrate_graph)

    def build_model(self, plan: QuantizationPlan, range_factor: float = 1.0) -> ir.Model:
        """Return the Q/DQ model of `plan`, with every activation range scaled by `range_factor`.

        A `range_factor` near 1 produces an equivalent model with different rounding errors.

        Raises:
            InputError: An activation is not finite on the calibration set.
            ParityError: A rewrite changes the float model's outputs by more than the tolerance.
        """
        model = finalize_qdq(self.build_annotated_model(plan, range_factor))
        if not self.config.has_reduced_weights:
            model.metadata_props[FULL_RANGE_KEY] = "true"
        return model

    def build_annotated_model(self, plan: QuantizationPlan, range_factor: float = 1.0) -> ir.Model:
        """Return the model of `build_model` before `finalize_qdq`."""
        model = self.get_float_model(plan).clone()
        regions = self._find_regions(model, plan.fallback_layers)
        parameters = self.get_parameters(plan).scale_ranges(range_factor)
        symmetric = self.config.scheme.symmetric
        return insert_qdq(model, regions, parameters, symmetric, plan.form != "plain")

    def get_float_model(self, plan: QuantizationPlan) -> ir.Model:
        """Return the float model with the rewrites of `plan`. It must not be modified."""
        return self._get_calibrated_model(self._select_rewrites(plan)).model

    def get_parameters(self, plan: QuantizationPlan) -> QuantizationParameters:
        """Return the learned parameters of `plan`, or else its calibrated ones."""
        calibrated = self._get_calibrated_model(self._select_rewrites(plan))
        regions = self._find_regions(calibrated.model, plan.fallback_layers)
        return plan.learned or calibrated.calibrator.compute_parameters(regions, plan.calibrator)

    def measure_coverage(self, plan: QuantizationPlan | None = None) -> IntegerCoverage:
        """Return the integer coverage of `plan` or, with no calibration, of the canonical model."""
        model = self.get_float_model(plan) if plan else self.model
        return measure_coverage(
            model, self._find_regions(model, plan.fallback_layers if plan else frozenset())
        )

    def list_layer_transformations(
        self, plan: QuantizationPlan
    ) -> dict[str, tuple[LayerTransformation, ...]]:
        """Return the transformations that `plan` applies to each layer."""
        transformed_layers = self._get_calibrated_model(
            self._select_rewrites(plan)
        ).transformed_layers
        transformations: dict[str, tuple[LayerTransformation, ...]] = {}
        for layer in self.layers:
            if layer in plan.fallback_layers:
                transformations[layer] = ("kept in float",)
            else:
                rewrites = (name for name, layers in transformed_layers.items() if layer in layers)
                transformations[layer] = (*rewrites, "bias corrected")
        return transformations

    def measure_overshoots(self, plan: QuantizationPlan, samples: Sequence[Tensors]) -> list[float]:
        """Return, for each sample, the largest ratio of an activation to its calibration peak."""
        calibrated = self._get_calibrated_model(self._select_rewrites(plan))
        model, statistics = calibrated.model, calibrated.statistics
        limits = [x.peaks.max() or np.inf for x in statistics.values()]
        floors = find_activation_floors(model.graph)
        peaks = [
            [np.abs(activation).max() for activation in activations.values()]
            for activations in iterate_activations(
                model, statistics, samples, self._threads, floors
            )
        ]
        return list(np.divide(peaks, limits).max(axis=1))

    def normalize_plan(self, plan: QuantizationPlan) -> QuantizationPlan:
        """Return `plan`, with the equivalent form "broadcast" if "paired" pairs no layer."""
        if plan.form == "paired" and not self._select_rewrites(plan).paired_layers:
            return replace(plan, form="broadcast")
        return plan

    def has_gated_activations(self) -> bool:
        """Return whether the model has hard-swish or SiLU, which `max_imbalance` applies to."""
        return bool(find_activation_floors(self.model.graph))

    def _find_regions(self, model: ir.Model, fallback_layers: frozenset[str]) -> IntegerRegions:
        return find_integer_regions(model.graph, self.config, fallback_layers, self._minor_layers)

    def _select_rewrites(self, plan: QuantizationPlan) -> _Rewrites:
        pairable_layers = self._pairable_layers - plan.fallback_layers - plan.split_layers
        return _Rewrites(
            max_imbalance=plan.max_imbalance if plan.equalized else None,
            split_layers=plan.split_layers,
            paired_layers=pairable_layers if plan.form == "paired" else frozenset(),
            broadcast=plan.form != "plain",
        )

    def _rewrite_and_calibrate_graph(self, rewrites: _Rewrites) -> _CalibratedModel:
        model = self.model.clone()
        graph = model.graph
        equalized_layers: set[str] = set()
        if rewrites.max_imbalance is not None:
            statistics = self._get_calibrated_model(_Rewrites()).statistics
            equalized_layers = equalization.equalize_layers(
                graph, statistics, rewrites.max_imbalance
            )
            canonicalize_model(run_cleanup_passes(model), self.config)
        is_reduced = self.config.has_reduced_weights
        center_splitting.split_center_taps(graph, rewrites.split_layers, is_reduced)
        forms.pair_rows(graph, rewrites.paired_layers)
        if rewrites.broadcast:
            forms.replace_upsampling_with_broadcast(graph)
        self._require_equivalence(run_cleanup_passes(model))
        names = [str(x.name) for x in self._find_regions(model, frozenset()).list_activations()]
        floors = find_activation_floors(graph)
        statistics = collect_statistics(model, names, self._calibration_set, self._threads, floors)
        return _CalibratedModel(
            model,
            statistics,
            ParameterCalibrator(statistics, self.config),
            {
                "equalised": frozenset(equalized_layers),
                "centre split": rewrites.split_layers,
                "rows paired": rewrites.paired_layers,
            },
        )

    def _require_equivalence(self, rewritten: ir.Model) -> None:
        error = max(map(compute_relative_error, self._run_first_batch(rewritten), self._expected))
        if error > self._tolerance:
            raise ParityError(
                f"Nothing was written: a rewrite for INT8 changed the float model (relative error "
                f"{error:.1e}, tolerance {self._tolerance:.2g}). Use --form plain or "
                "--precision fp16."
            )

    @cached_property
    def _expected(self) -> list[NDArray[Any]]:
        """The float outputs. A model that orders values is compared after canonicalization."""
        names = set(ir.convenience.create_value_mapping(self._original.graph))
        is_comparable = names.issuperset(list_continuous_values(self.model.graph))
        return self._run_first_batch(self._original if is_comparable else self.model)

    def _run_first_batch(self, model: ir.Model) -> list[NDArray[Any]]:
        names = list_continuous_values(self.model.graph)
        with OrtSession(serialize_model(model, names), self._threads) as session:
            return [x.reshape(len(x), -1) for x in session.run(self._calibration_set[0]).values()]
