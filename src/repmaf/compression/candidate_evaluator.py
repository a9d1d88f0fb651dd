"""Evaluation of a student in the form that is deployed: exported to ONNX and quantized to INT8."""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx.session import OrtSession
from repmaf.compression.distillation import DistillationDataset
from repmaf.compression.network_config import describe_network
from repmaf.compression.resume_state import SearchRound
from repmaf.compression.schema import CompressionCandidate
from repmaf.compression.teacher import build_teacher_evaluator
from repmaf.data.images import ImageArray
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.intervals import PairedDrop
from repmaf.exporting.tracing import trace_to_onnx
from repmaf.fusion.fusing import count_parameters
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import OUTPUT_NAME, Tensors
from repmaf.models.network import Network
from repmaf.progress import SILENT
from repmaf.quantization.config import QuantizationConfig, select_local_form
from repmaf.quantization.divergence import Divergence
from repmaf.quantization.evaluation import PlanEvaluator
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.quantization.search import PlanSearch
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import estimate_speedup
from repmaf.types import DEFAULT_MAX_DROP

_TIMED_BATCH_SIZES = (1, 16)
_TIMING_SECONDS = 0.4


class CandidateEvaluator:
    """An evaluator of each student's accuracy and INT8 latency, relative to the teacher.

    Args:
        teacher: The teacher's FP32 ONNX model.
        input_spec: The input spec of the teacher and of every student.
        calibration_set: The batches that calibrate quantization.
        validation_set: The images on which accuracy is measured.
        teacher_logits: The teacher's logits for the prefix of `validation_set` to evaluate on.
        max_drop: The largest acceptable accuracy drop, in percentage points.
        threads: The number of CPU threads.
    """

    def __init__(
        self,
        teacher: ir.Model,
        input_spec: InputSpec,
        calibration_set: Sequence[Tensors],
        validation_set: ImageArray,
        teacher_logits: NDArray[Any],
        max_drop: float,
        threads: int,
    ) -> None:
        self.image_count = len(teacher_logits)
        self.max_drop = max_drop
        self._input_spec = input_spec
        self._calibration_set = calibration_set
        self._images = validation_set[: self.image_count]
        self._threads = threads
        self._evaluator = build_teacher_evaluator(validation_set, input_spec, teacher_logits)
        # The INT8 teacher is only timed, so one calibration batch is sufficient.
        quantizer = Quantizer(teacher, calibration_set[:1], QuantizationConfig(), threads)
        int8_teacher = quantizer.build_model(QuantizationPlan(select_local_form()))
        self._teacher_session = OrtSession(serialize_model(int8_teacher), threads)

    def estimate_accuracy_drop(self, student: Network, dataset: DistillationDataset) -> PairedDrop:
        """Return the accuracy drop of the unquantized `student`, run on `dataset.device`."""
        outputs = {OUTPUT_NAME: dataset.compute_outputs(student, self._images.pixels)}
        return self._evaluator.estimate_drop(self._evaluator.metric.compute_predictions(outputs))

    def evaluate_round(self, search_round: SearchRound) -> CompressionCandidate:
        """Quantize and evaluate the student of `search_round`.

        The INT8 model and the returned candidate are also stored in `search_round`.
        """
        student = search_round.student
        int8_model = self._quantize_student(student)
        with OrtSession(int8_model, self._threads) as session:
            predictions = self._evaluator.compute_predictions(session)
        speedups = (self._measure_speedup(int8_model, size) for size in _TIMED_BATCH_SIZES)
        candidate = CompressionCandidate(
            shape=describe_network(student),
            parameters=count_parameters(student),
            int8_bytes=len(int8_model),
            seconds=search_round.elapsed_seconds,
            images=search_round.image_count,
            speedup=geometric_mean(speedups),
            drop=self._evaluator.estimate_drop(predictions),
        )
        search_round.int8_model = int8_model
        search_round.candidate = candidate.apply_drop_limit(self.max_drop)
        return search_round.candidate

    def _quantize_student(self, student: Network) -> bytes:
        """Return the serialized INT8 model of `student`, with accuracy recovery as in an export."""
        proto = trace_to_onnx(student.fuse()[0], self._input_spec)
        quantizer = Quantizer(
            ir.from_proto(proto), self._calibration_set, QuantizationConfig(), self._threads
        )
        with OrtSession(proto.SerializeToString(), self._threads) as float_session:
            evaluator = Evaluator(
                self._images, self._input_spec, self._evaluator.metric, float_session
            )
            search = PlanSearch(
                quantizer,
                PlanEvaluator(evaluator, self._threads, quantizer.model, Divergence()),
                SILENT,
            )
            plan = search.find_plan(select_local_form(), max(DEFAULT_MAX_DROP, self.max_drop / 2))
        return serialize_model(quantizer.build_model(plan))

    def _measure_speedup(self, model: bytes, batch_size: int) -> float:
        inputs = self._input_spec.build_example_inputs(batch_size)
        sessions = OrtSession(model, self._threads), self._teacher_session
        calls = {session: partial(session.run, inputs) for session in sessions}
        return estimate_speedup(*time_interleaved(calls, _TIMING_SECONDS).values()).value
