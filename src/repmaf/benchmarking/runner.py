"""Verifying and evaluating candidates, and timing them in interleaved rounds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from repmaf.backends.artifacts import read_manifest
from repmaf.backends.registry import get_runtime
from repmaf.backends.runtimes import open_session
from repmaf.backends.session import GpuSession, Session
from repmaf.benchmarking.candidates import BenchmarkCandidate
from repmaf.benchmarking.footprint import Footprint, FootprintJob, measure_footprint
from repmaf.evaluation.evaluation import Evaluation
from repmaf.evaluation.evaluator import Evaluator
from repmaf.manifest.tensors import Tensors, get_batch_size
from repmaf.progress import Progress
from repmaf.timing.clock import RoundDurations, time_interleaved
from repmaf.verification.artifacts import check_artifact
from repmaf.verification.parity import ParityReference, ParityReport, check_parity

# A GPU runtime first compiles and records a CUDA graph. Parity must cover the replay that is timed.
_CALLS_BEFORE_REPLAY = 2
_MAX_INTERPRETED_IMAGES = 200  # An interpreter is too slow for a whole test set.


class TimedCall(NamedTuple):
    """A candidate, and whether its timing includes the copies between the host and a GPU."""

    candidate: BenchmarkCandidate
    host_copies: bool = True


@dataclass(frozen=True)
class BenchmarkResult:
    """The results of one interleaved run at one batch size."""

    rounds: dict[TimedCall, RoundDurations]
    # Only for candidates that have a parity reference.
    parities: dict[BenchmarkCandidate, ParityReport]


@dataclass(frozen=True)
class BenchmarkRunner:
    """The runner that verifies, evaluates and times the candidates of `bench` and `report`.

    Attributes:
        evaluator: The evaluator of the test set. None if no scores are required.
        seconds: The timing duration for each candidate.
        progress: Receives the progress of evaluation and timing.
        evaluations: Each candidate's scores on the test set, computed once.
    """

    evaluator: Evaluator | None
    seconds: float
    progress: Progress
    evaluations: dict[BenchmarkCandidate, Evaluation] = field(default_factory=dict, init=False)

    def verify_artifact(self, candidate: BenchmarkCandidate) -> ParityReport:
        """Check the artifact of `candidate` against its manifest, and compute its scores.

        Raises:
            ParityError: If the check fails.
        """
        manifest = read_manifest(candidate.path)
        expected = ParityReference.from_manifest(manifest)
        parity = check_artifact(
            candidate.path, manifest, candidate.runtime, candidate.options, expected
        ).require_passed_check("The artifact")
        with open_candidate_session(candidate) as session:
            self._cache_evaluation(candidate, session)
        return parity

    def measure_footprints(
        self, candidates: Sequence[BenchmarkCandidate], batch_size: int
    ) -> dict[BenchmarkCandidate, Footprint]:
        """Measure the load time and peak memory of each candidate, in its own subprocess."""
        return {
            candidate: measure_footprint(
                FootprintJob(
                    runtime=candidate.runtime,
                    path=candidate.path,
                    input_spec=candidate.input_spec,
                    batch_size=batch_size,
                    options=candidate.options,
                )
            )
            for candidate in candidates
        }

    def time_candidates(
        self, candidates: Sequence[BenchmarkCandidate], batch_size: int, *, on_device: bool = False
    ) -> BenchmarkResult:
        """Open, check and evaluate each candidate, and then time all in interleaved rounds.

        With `on_device`, a GPU candidate is also timed with its tensors in device memory.

        Raises:
            ParityError: If a candidate differs from its parity reference. Nothing is timed.
        """
        input_specs = {candidate.input_spec for candidate in candidates}
        example_inputs = {spec: spec.build_example_inputs(batch_size) for spec in input_specs}
        parities = {}
        calls: dict[TimedCall, Callable[[], object]] = {}
        with ExitStack() as stack:
            for candidate in candidates:
                inputs = example_inputs[candidate.input_spec]
                session = stack.enter_context(open_candidate_session(candidate))
                if candidate.parity_reference:
                    parities[candidate] = _require_parity(candidate, session, inputs)
                self._cache_evaluation(candidate, session)
                calls[TimedCall(candidate)] = partial(session.run, inputs)
                if on_device and isinstance(session, GpuSession):
                    calls[TimedCall(candidate, host_copies=False)] = session.bind_on_device(inputs)
            seconds = self.seconds * len(calls)
            rounds = time_interleaved(calls, seconds, self.progress) if calls else {}
        return BenchmarkResult(rounds, parities)

    def _cache_evaluation(self, candidate: BenchmarkCandidate, session: Session) -> None:
        if self.evaluator is None or candidate in self.evaluations:
            return
        is_interpreted = get_runtime(candidate.runtime).evidence != "run"
        self.evaluations[candidate] = self.evaluator.evaluate_session(
            session,
            self.progress,
            f"Scoring {candidate.name}",
            stop=_MAX_INTERPRETED_IMAGES if is_interpreted else None,
            input_spec=candidate.input_spec,
        )


def open_candidate_session(candidate: BenchmarkCandidate) -> Session:
    """Load the file of `candidate` on its runtime."""
    return open_session(candidate.runtime, candidate.path, candidate.options)


def _require_parity(
    candidate: BenchmarkCandidate, session: Session, inputs: Tensors
) -> ParityReport:
    """Check the parity of `session` at the batch size of `inputs`, or raise ParityError."""
    assert candidate.parity_reference is not None
    if isinstance(session, GpuSession):
        for _ in range(_CALLS_BEFORE_REPLAY):
            session.run(inputs)
    report = check_parity(
        session,
        candidate.parity_reference,
        candidate.options.precision,
        batches=[get_batch_size(inputs)],
    )
    return report.require_passed_check(f"Nothing was timed: the {candidate.name} model")
