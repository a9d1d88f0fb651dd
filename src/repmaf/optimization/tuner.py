"""The tuner, which times candidates on this machine and verifies their parity.

The caller supplies the candidates, of any type, and a function that opens a session for one.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import onnx_ir as ir

from repmaf.backends.runtimes import open_session
from repmaf.backends.session import Session, SessionOptions
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import Estimate, estimate_speedup
from repmaf.utils.records import Record

SECONDS_PER_CANDIDATE = 0.5  # The timing budget during a search.
FINAL_SECONDS = 4.0  # The timing budget of a comparison whose speedup is reported.

Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class TuningTarget:
    """The runtime, batch size and session options to tune for."""

    runtime: str
    batch_size: int
    options: SessionOptions

    def open_session(self, model: ir.Model) -> Session:
        """Open `model` on the target's runtime, which must read ONNX."""
        return open_session(self.runtime, serialize_model(model), self.options)


class TuningReport(Record):
    """The target, cost and result of a tuning run."""

    runtime: str
    batch: int
    threads: int
    candidates: int
    seconds: float
    speedup: Estimate | None  # Over the plain model. None if no candidate was faster.


class Tuner(Generic[Candidate]):
    """A selector of the fastest candidate that passes parity.

    Args:
        target: The runtime, batch size and session options to tune for.
        input_spec: The input specification that all candidates share.
        open_session: Opens a session for a candidate.
        passes_parity: Returns whether a candidate's outputs are correct. It is called only for a
            candidate that would be selected. Omit it if the caller verifies the selection.
    """

    def __init__(
        self,
        target: TuningTarget,
        input_spec: InputSpec,
        open_session: Callable[[Candidate], Session],
        passes_parity: Callable[[Candidate], bool] = lambda candidate: True,
    ) -> None:
        self._target = target
        self._input_spec = input_spec
        self._open_session = open_session
        self._passes_parity = passes_parity
        self._candidate_count = 0
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the tuner was created."""
        return time.monotonic() - self._start_time

    def measure_speedups(
        self, baseline: Candidate, candidates: Sequence[Candidate], batch_size: int, seconds: float
    ) -> list[Estimate]:
        """Return the speedup of each candidate over `baseline`, timed for `seconds` in total."""
        inputs = self._input_spec.build_example_inputs(batch_size)
        with ExitStack() as stack:
            calls = {}
            for index, candidate in enumerate((baseline, *candidates)):
                session = stack.enter_context(self._open_session(candidate))
                calls[index] = partial(session.run, inputs)
            baseline_rounds, *candidate_rounds = time_interleaved(calls, seconds).values()
        return [estimate_speedup(rounds, baseline_rounds) for rounds in candidate_rounds]

    def select_fastest(
        self,
        baseline: Candidate,
        candidates: Sequence[Candidate],
        batch_size: int,
        *,
        is_final: bool = False,
        requires_significance: bool = True,
    ) -> tuple[Candidate, Estimate | None]:
        """Select the fastest of `candidates` that is faster than `baseline` and passes parity.

        Args:
            baseline: The current selection, which is assumed to be correct.
            candidates: The alternatives.
            batch_size: The batch size to time.
            is_final: Whether to time for `FINAL_SECONDS`, since the speedup will be reported.
            requires_significance: Whether the speedup's whole confidence interval must exceed 1.
                Otherwise its point estimate must.

        Returns:
            The selected candidate and its speedup, or `baseline` and None if there is no such
            candidate.
        """
        if not candidates:
            return baseline, None
        self._candidate_count += len(candidates)
        seconds = FINAL_SECONDS if is_final else SECONDS_PER_CANDIDATE * (len(candidates) + 1)
        speedups = self.measure_speedups(baseline, candidates, batch_size, seconds)
        results = zip(candidates, speedups, strict=True)
        for candidate, speedup in sorted(results, key=lambda result: -result[1].value):
            is_faster = (speedup.low if requires_significance else speedup.value) > 1
            if is_faster and self._passes_parity(candidate):
                return candidate, speedup
        return baseline, None

    def validate_speedup(self, baseline: Candidate, candidate: Candidate) -> Estimate | None:
        """Return the speedup of `candidate` at the target's batch size, or None if insignificant.

        It is measured again, since the earlier measurements have selection bias.
        """
        batch_size = self._target.batch_size
        (speedup,) = self.measure_speedups(baseline, [candidate], batch_size, FINAL_SECONDS)
        if speedup.low <= 1 < speedup.high:  # A longer measurement narrows the interval.
            (speedup,) = self.measure_speedups(baseline, [candidate], batch_size, 4 * FINAL_SECONDS)
        return speedup if speedup.low > 1 else None

    def build_report(self, speedup: Estimate | None) -> TuningReport:
        """Return the report of the comparisons so far, with `speedup` as their result."""
        return TuningReport(
            runtime=self._target.runtime,
            batch=self._target.batch_size,
            threads=self._target.options.threads,
            candidates=self._candidate_count,
            seconds=self.elapsed_seconds,
            speedup=speedup,
        )
