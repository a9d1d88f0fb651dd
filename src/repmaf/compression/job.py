"""A resumable compression run: the search, the final accuracy gate and the report."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
import torch

from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.pytorch.session import TorchSession
from repmaf.backends.session import Session
from repmaf.checkpoints.format import Checkpoint
from repmaf.compression.candidate_evaluator import CandidateEvaluator
from repmaf.compression.distillation import DistillationDataset
from repmaf.compression.latency import LatencyPredictor
from repmaf.compression.resume_state import (
    RESUME_SUFFIX,
    TEST_SPLIT,
    TRAIN_SPLIT,
    VALIDATION_SPLIT,
    ResumeState,
    SearchRound,
)
from repmaf.compression.schema import CompressReport
from repmaf.compression.search import CompressionSearch
from repmaf.compression.teacher import Teacher, build_teacher_evaluator
from repmaf.data.splits import Splits
from repmaf.errors import InterruptedRunError, ParityError
from repmaf.evaluation.gate import GateReport
from repmaf.evaluation.metrics import get_logits
from repmaf.manifest.probes import NOISE_PROBES
from repmaf.manifest.schema import Manifest
from repmaf.progress import Progress
from repmaf.quantization.calibration import load_calibration_set
from repmaf.quantization.evaluation import open_lowered_float_session


@dataclass(frozen=True)
class CompressionJob:
    """The validated inputs of `compress`. `checkpoint` and `onnx_model` are the teacher."""

    checkpoint: Checkpoint
    onnx_model: ir.Model
    manifest: Manifest
    splits: Splits
    output_path: Path
    budget_seconds: float
    max_drop: float
    flip: bool
    threads: int
    device: torch.device
    start_time: float
    export_seconds: float
    progress: Progress

    def run_to_completion(self) -> CompressReport:
        """Run or resume the search, and write the selected student to `output_path`.

        Raises:
            ParityError: If no student passes the accuracy gate.
            InterruptedRunError: On a keyboard interrupt before any student can be selected.
        """
        state = self._load_resume_state()
        notes = self.checkpoint.notes
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            self._build_search(state).run_rounds()
        except KeyboardInterrupt:
            state.save_file()
            remedy = f"The same command resumes from {state.path}."
            if not _select_round(state.rounds, self.max_drop):
                raise InterruptedRunError(
                    f"Interrupted before any candidate passed. {remedy}"
                ) from None
            return self._finish_run(state, (*notes, f"The search was interrupted. {remedy}"))
        finally:
            torch.set_num_threads(previous_threads)
        try:
            report = self._finish_run(state, notes)
        except ParityError:
            state.save_file()  # A run with a larger --max-drop resumes from this file.
            raise
        state.path.unlink(missing_ok=True)
        return report

    def _load_resume_state(self) -> ResumeState:
        path = Path(f"{self.output_path}{RESUME_SUFFIX}")
        state = ResumeState(path, self._compute_fingerprint(), self.start_time)
        if state.load_state_if_present():
            self.progress.log(f"Resuming from {path}.")
        for search_round in state.rounds:
            if search_round.candidate:  # `max_drop` may differ from that of the stored run.
                search_round.candidate = search_round.candidate.apply_drop_limit(self.max_drop)
        return state

    def _compute_fingerprint(self) -> str:
        """Hash the teacher's logits on the noise probes, a sample of the data, and `flip`."""
        # Resume files store the fingerprint, so changing its computation invalidates them.
        with TorchSession(self.checkpoint.model, self.threads, torch.float64) as session:
            logits = get_logits(session.run(self.manifest.input.generate_probes(NOISE_PROBES)))
        digest = hashlib.sha256(logits.astype("float32").round(3).tobytes())
        digest.update(self.splits.validation.pixels.tobytes())
        digest.update(next(self.splits.iterate_training_batches(64)).pixels.tobytes())
        return f"{digest.hexdigest()} {self.splits.train_count} {self.flip}"

    def _build_search(self, state: ResumeState) -> CompressionSearch:
        """Cache the teacher's logits, fit the latency model, and return the search."""
        input_spec = self.manifest.input
        preprocessing = input_spec.preprocessing
        network = self.checkpoint.model.require_prunable_network()
        with self._open_teacher_session() as session:
            teacher = Teacher(session, input_spec, state, self.budget_seconds, self.progress)
            pixels = teacher.cache_logits(self.splits)
        state.save_file()
        dataset = DistillationDataset(
            pixels, state.teacher_logits[TRAIN_SPLIT], preprocessing, self.flip, self.device
        )
        latency_predictor = LatencyPredictor(network.spec, preprocessing.size, self.threads)
        evaluator = CandidateEvaluator(
            self.onnx_model,
            input_spec,
            load_calibration_set(self.splits, input_spec),
            self.splits.validation,
            state.teacher_logits[VALIDATION_SPLIT],
            self.max_drop,
            self.threads,
        )
        return CompressionSearch(
            teacher=network,
            dataset=dataset,
            evaluator=evaluator,
            predict_latency=latency_predictor.predict_latency,
            state=state,
            budget_seconds=self.budget_seconds,
            export_seconds=self.export_seconds,
            progress=self.progress,
        )

    def _open_teacher_session(self) -> Session:
        if self.device.type == "cuda":
            from repmaf.backends.pytorch.cuda_session import CudaReferenceSession

            return CudaReferenceSession(self.checkpoint.model, self.threads)
        return open_lowered_float_session(self.onnx_model, self.manifest, self.threads)

    def _finish_run(self, state: ResumeState, notes: tuple[str, ...]) -> CompressReport:
        """Write the selected student if it passes the accuracy gate, or raise ParityError."""
        selected = _select_round(state.rounds, self.max_drop)
        gate = self._evaluate_on_test_set(selected, state) if selected else None
        passed = gate is not None and gate.passed
        if selected and passed:
            student = selected.student.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            replace(self.checkpoint, model=student, trainer={}).save(self.output_path)
        report = CompressReport(
            passed=passed,
            path=self.output_path if passed else None,
            chosen=selected.candidate if selected else None,
            candidates=tuple(entry.candidate for entry in state.rounds if entry.candidate),
            gate=gate,
            splits=self.splits.build_report(),
            training_images=len(state.teacher_logits[TRAIN_SPLIT]),
            device=torch.cuda.get_device_name() if self.device.type == "cuda" else "the CPU",
            seconds=state.elapsed_seconds,
            notes=(*notes, *state.notes),
        )
        if not passed:
            raise ParityError(self._format_failure(gate, state.path), report)
        return report

    def _evaluate_on_test_set(self, search_round: SearchRound, state: ResumeState) -> GateReport:
        evaluator = build_teacher_evaluator(
            self.splits.test, self.manifest.input, state.teacher_logits[TEST_SPLIT]
        )
        with OrtSession(search_round.int8_model, self.threads) as session:
            predictions = evaluator.compute_predictions(session)
        return evaluator.evaluate_accuracy_gate(predictions, self.checkpoint.labels, self.max_drop)

    def _format_failure(self, gate: GateReport | None, resume_path: Path) -> str:
        if gate:
            failure = gate.format_failure("Nothing was written: the selected candidate")
            return f"{failure} Increase --max-drop to resume from {resume_path}."
        return (
            "Nothing was written: no candidate is both faster than the checkpoint and within "
            f"--max-drop {self.max_drop:g}. Increase --minutes or --max-drop to resume from "
            f"{resume_path}."
        )


def _select_round(rounds: list[SearchRound], max_drop: float) -> SearchRound | None:
    """Return the fastest of `rounds` that passed, or else the most accurate within `max_drop`.

    Only students that are faster than the teacher are considered.
    """
    faster = [
        (search_round.candidate, search_round)
        for search_round in rounds
        if search_round.candidate and search_round.candidate.speedup > 1
    ]
    if passed := [pair for pair in faster if pair[0].passed]:
        return max(passed, key=lambda pair: pair[0].speedup)[1]
    within_limit = [pair for pair in faster if pair[0].drop.value <= max_drop]
    return min(within_limit, key=lambda pair: pair[0].drop.value)[1] if within_limit else None
