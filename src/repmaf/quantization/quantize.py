"""Post-training quantization of a float model, from calibration to the accuracy gate."""

import hashlib
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import onnx_ir as ir

from repmaf.backends.onnx.artifact import hash_weights
from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.session import Session, SessionOptions
from repmaf.data.splits import Splits
from repmaf.errors import InputError, ParityError
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.gate import GateReport, require_sample_size
from repmaf.evaluation.tasks import TASKS
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Manifest, Quantization
from repmaf.manifest.tensors import Tensors
from repmaf.optimization.tuner import Tuner, TuningReport, TuningTarget
from repmaf.progress import Progress
from repmaf.quantization.calibration import count_samples, load_calibration_set
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.divergence import select_divergence
from repmaf.quantization.evaluation import PlanEvaluator, open_lowered_float_session
from repmaf.quantization.learning.resume_file import RESUME_SUFFIX
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.quantization.recovery import LearnedRecovery
from repmaf.quantization.report import Int8Report
from repmaf.quantization.search import PlanSearch
from repmaf.quantization.stored_outputs import compute_stored_outputs
from repmaf.types import IntegerForm
from repmaf.utils.text import format_truncated_list
from repmaf.verification.parity import ParityReference
from repmaf.verification.tolerance import (
    IMAGE_TOLERANCE_FACTOR,
    MAX_TOLERANCE,
    TOLERANCE_RULES,
    Tolerance,
)

_FAILURE_SUBJECT = "Nothing was written: INT8"


@dataclass(frozen=True)
class _AccuracyGate:
    """The test set with the float model as its reference, and the means to explain a failure."""

    evaluator: Evaluator
    labels: tuple[str, ...]
    max_drop: float
    search: PlanSearch
    plan: QuantizationPlan
    recovery: LearnedRecovery | None
    progress: Progress

    def evaluate_session(self, session: Session, description: str) -> GateReport:
        evaluation = self.evaluator.evaluate_session(session, self.progress, description)
        gate = evaluation.evaluate_accuracy_gate(self.labels, self.max_drop)
        if gate is None:
            raise InputError(
                f"{_FAILURE_SUBJECT} can't be checked on --data: {' '.join(evaluation.notes)}"
            )
        return gate

    def require_pass(self, report: Int8Report, subject: str) -> None:
        """Raise ParityError, with the layers responsible, unless the gate of `report` passed."""
        if report.gate.passed:
            return
        sentences = [report.gate.format_failure(subject)]
        if not report.gate.inconclusive:
            remedy = "Add --minutes N to learn the rounding and the ranges."
            if recovery := self.recovery:
                remedy = recovery.obstacle or "Further training didn't improve it."
                if recovery.can_improve:
                    recovery.save_state(self.plan)
                    remedy = f"The work is kept in {recovery.path}: repeat with more --minutes."
            layers = self.search.sensitive_layers or self.search.rank_layers_by_sensitivity(
                self.plan
            )
            sentences += [
                f"The most sensitive layers are {format_truncated_list(layers[:3])}.",
                remedy,
            ]
        raise ParityError(" ".join(sentences), report)


@dataclass(frozen=True)
class QuantizationResult:
    """An INT8 model that passed the accuracy gate on ONNX Runtime.

    Attributes:
        tuning: The comparison of the forms, if `form` was a `TuningTarget`.
        rounding_error: The relative error between two quantizations whose ranges differ by 1%.
    """

    model: ir.Model
    manifest: Manifest
    report: Int8Report
    tuning: TuningReport | None
    gate: _AccuracyGate
    rounding_error: float

    @property
    def conversion_tolerance(self) -> Tolerance:
        """The tolerance for another runtime, uncapped since the accuracy gate also runs on it."""
        value = replace(TOLERANCE_RULES["int8"], cap=MAX_TOLERANCE).compute_tolerance(
            self.rounding_error
        )
        return Tolerance(value, "from the model's own INT8 rounding error")

    def check_artifact_accuracy(self, session: Session) -> Int8Report:
        """Repeat the accuracy gate on `session`, whose runtime may round differently.

        Returns:
            The report, with the new gate result.

        Raises:
            ParityError: The gate fails.
        """
        gate = self.gate.evaluate_session(session, "Gate: the artifact")
        report = self.report.copy_with(gate=gate, passed=gate.passed)
        self.gate.require_pass(report, f"{_FAILURE_SUBJECT} on {session.runtime}")
        return report

    def remove_resume_file(self) -> None:
        """Delete the saved work of learning, once the artifact is written."""
        if self.gate.recovery:
            self.gate.recovery.path.unlink(missing_ok=True)


def quantize_model(
    model: ir.Model,
    manifest: Manifest,
    splits: Splits,
    config: QuantizationConfig,
    *,
    form: IntegerForm | TuningTarget,
    max_drop: float,
    minutes: float,
    output_path: Path,
    threads: int,
    progress: Progress,
) -> QuantizationResult:
    """Quantize a float model to INT8, with as much accuracy recovery as `max_drop` requires.

    Args:
        model: The FP32 model, which is not modified.
        manifest: The manifest of `model`.
        splits: The source of the calibration, validation and test sets.
        config: The constraints on the INT8 model.
        form: The initial form, or a target on which to select the fastest one.
        max_drop: The largest drop of the task's metric on the test set, in percentage points.
        minutes: The time limit for learning. 0 disables it.
        output_path: The artifact's path, next to which the work of learning is saved.
        threads: The thread count of every session.
        progress: Updated at each step.

    Returns:
        The Q/DQ model, with its manifest and report.

    Raises:
        InputError: An activation is not finite, or the resume file is from another export.
        ParityError: The accuracy gate fails or is inconclusive, a float rewrite is inexact, or an
            operator prevents a fully integer model.
    """
    start_time, spec = time.monotonic(), manifest.input
    metric = TASKS[manifest.task](manifest.outputs, manifest.postprocessing)
    require_sample_size(len(splits.test), max_drop, _FAILURE_SUBJECT)
    progress.update("INT8: calibrating", 0)
    calibration_set = load_calibration_set(splits, spec)
    fp32_tolerance = ParityReference.from_manifest(manifest).get_tolerance("fp32").value
    quantizer = Quantizer(
        model, calibration_set, config, threads, IMAGE_TOLERANCE_FACTOR * fp32_tolerance
    )
    if config.full_integer:
        _require_integer_operators(quantizer)
    tuning = None
    if isinstance(form, TuningTarget):
        form, tuning = _tune_form(quantizer, spec, form)

    divergence = select_divergence(quantizer.model, manifest)
    recovery = None
    if minutes:
        path = output_path.with_name(output_path.name + RESUME_SUFFIX)
        fingerprint = _compute_fingerprint(model, calibration_set, config)
        recovery = LearnedRecovery(
            quantizer,
            splits,
            spec,
            divergence,
            path,
            fingerprint,
            minutes,
            start_time,
            threads,
            progress,
        )
    reference = open_lowered_float_session(model, manifest, threads)
    validation = Evaluator(splits.validation, spec, metric, reference)
    search = PlanSearch(
        quantizer, PlanEvaluator(validation, threads, quantizer.model, divergence), progress
    )
    plan = search.find_plan(form, max_drop, recovery)
    learning = recovery.build_report() if recovery else None
    quantized = quantizer.build_model(plan)

    test = Evaluator(splits.test, spec, metric, reference)
    test.cache_reference_outputs(progress, "Gate: the float model")
    gate = _AccuracyGate(test, manifest.labels, max_drop, search, plan, recovery, progress)
    with OrtSession(serialize_model(quantized), threads) as session:
        gate_report = gate.evaluate_session(session, "Gate: the INT8 model")
    report = Int8Report(
        passed=gate_report.passed,
        form=plan.form,
        calibrator=plan.calibrator,
        calibrators=search.calibrator_divergences,
        calibration_images=count_samples(calibration_set),
        layers=quantizer.list_layer_transformations(plan),
        full_integer=config.full_integer,
        target=config.target,
        coverage=quantizer.measure_coverage(plan),
        learning=learning,
        splits=splits.build_report(),
        gate=gate_report,
    )
    gate.require_pass(report, _FAILURE_SUBJECT)

    outputs, rounding_error = compute_stored_outputs(
        quantizer, plan, manifest, SessionOptions(threads=threads)
    )
    quantization = Quantization(
        symmetric=config.scheme.symmetric,
        max_drop=max_drop,
        tolerance=TOLERANCE_RULES["int8"].compute_tolerance(rounding_error),
        outputs=outputs,
        **{name: value for name, value in report if name in Quantization.model_fields},
    )
    manifest = manifest.copy_with(precision="int8", quantization=quantization)
    return QuantizationResult(quantized, manifest, report, tuning, gate, rounding_error)


def _require_integer_operators(quantizer: Quantizer) -> None:
    operators = quantizer.measure_coverage().float_operators
    if names := [f"{x.operator} at {x.name}" for x in operators if x.reason == "no kernel"]:
        raise ParityError(
            f"Nothing was written: --full-integer has no integer form for "
            f"{format_truncated_list(names)}. "
            "Replace those layers, end the model before them with --outputs, or use --precision "
            "int8 alone, which keeps them in float."
        )


def _compute_fingerprint(
    model: ir.Model, calibration_set: list[Tensors], config: QuantizationConfig
) -> str:
    constraints = (
        sorted(config.scheme.operators),
        config.scheme.symmetric,
        config.scheme.has_integer_maps,
    )
    digest = hashlib.sha256(
        repr((*constraints, config.full_integer, config.has_reduced_weights)).encode()
    )
    digest.update(hash_weights(ir.to_proto(model)).encode())
    for batch in calibration_set:
        digest.update(b"".join(values.tobytes() for values in batch.values()))
    return digest.hexdigest()


def _tune_form(
    quantizer: Quantizer, spec: InputSpec, target: TuningTarget
) -> tuple[IntegerForm, TuningReport]:
    """Return "plain", or the form that is significantly faster on `target`, and the report.

    The tuner skips the parity check, since `quantizer` verifies each form in float and the accuracy
    gate verifies the quantized model.
    """
    plans = (quantizer.normalize_plan(QuantizationPlan(form)) for form in get_args(IntegerForm))
    models = {plan.form: quantizer.build_model(plan) for plan in dict.fromkeys(plans)}
    tuner: Tuner[IntegerForm] = Tuner(target, spec, lambda form: target.open_session(models[form]))
    baseline, *candidates = models
    form, speedup = tuner.select_fastest(baseline, candidates, target.batch_size, is_final=True)
    return form, tuner.build_report(speedup)
