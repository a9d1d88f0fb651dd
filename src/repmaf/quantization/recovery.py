"""Learned accuracy recovery within a time limit, with its state saved for a later export."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.data.splits import Splits
from repmaf.errors import UnsupportedOperatorError
from repmaf.manifest.inputs import InputSpec
from repmaf.progress import Progress
from repmaf.quantization.divergence import Divergence
from repmaf.quantization.learning.resume_file import LearningPosition, LearningState, load_state
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.quantization.report import LearningReport

if TYPE_CHECKING:
    from repmaf.quantization.learning.trainer import QuantizationTrainer

_SAVE_INTERVAL_SECONDS = 20
# Of the time limit, for the last validation, the conversion and the accuracy gates.
_RESERVED_FRACTION = 0.15
_MAX_RESERVED_SECONDS = 90


@dataclass
class LearnedRecovery:
    """The `Learner` of an export.

    Attributes:
        path: The resume file.
        fingerprint: Identifies the float model, the calibration set and the constraints.
        minutes: The time limit, including the time of the exports that this one resumes.
        start_time: The monotonic time at which this export started to quantize.
        obstacle: The reason that nothing could be learned, if any.
    """

    quantizer: Quantizer
    splits: Splits
    spec: InputSpec
    divergence: Divergence
    path: Path
    fingerprint: str
    minutes: float
    start_time: float
    threads: int
    progress: Progress
    obstacle: str | None = None
    _trainer: "QuantizationTrainer | None" = field(default=None, init=False)
    _save_time: float = field(default_factory=time.monotonic, init=False)

    def __post_init__(self) -> None:
        self._state = load_state(self.path, self.fingerprint)
        self._resumed_position = self._state.position if self._state else None
        if self._resumed_position:
            self.start_time -= self._resumed_position.seconds
            self.progress.log(f"Resuming from {self.path}.")

    @cached_property
    def resumed_plan(self) -> QuantizationPlan | None:
        """The plan from which an earlier export started to learn, if there was one."""
        return self._resumed_position.to_plan() if self._resumed_position else None

    def iterate_plans(
        self, plan: QuantizationPlan, measure_divergence: Callable[[QuantizationPlan], float]
    ) -> Iterator[QuantizationPlan]:
        """Yield `plan` with parameters of decreasing divergence, until the time limit."""
        state = self._start_state(plan)
        if not find_spec("torch"):
            self.obstacle = "Learned accuracy recovery needs PyTorch, which is not installed."
            return
        from repmaf.quantization.learning.simulator import QuantizationSimulator
        from repmaf.quantization.learning.trainer import QuantizationTrainer

        try:
            simulator = QuantizationSimulator(
                self.quantizer, plan, self.spec, self.divergence.names
            )
        except UnsupportedOperatorError as error:
            self.obstacle = f"Nothing was learned: {error}"
            return
        self._trainer = QuantizationTrainer(
            simulator,
            state,
            self.splits,
            self.spec,
            self.divergence,
            self.progress,
            self._save_periodically,
        )
        seconds = 60 * self.minutes
        deadline = (
            self.start_time + seconds - min(_RESERVED_FRACTION * seconds, _MAX_RESERVED_SECONDS)
        )
        try:
            for learned in self._trainer.iterate_parameters(
                lambda learned: measure_divergence(replace(plan, learned=learned)),
                deadline,
                self.threads,
            ):
                yield replace(plan, learned=learned)
        except KeyboardInterrupt:
            self.save_state(plan)
            raise

    def save_state(self, plan: QuantizationPlan | None = None) -> None:
        """Write the resume file. If nothing has been learned, a later export starts from `plan`."""
        state = self._start_state(plan) if plan else self._state
        assert state is not None
        self._save_time = time.monotonic()
        state.position = state.position.copy_with(seconds=self._save_time - self.start_time)
        if self._trainer:
            state.current = self._trainer.get_state()
        state.save_file(self.path)

    @property
    def can_improve(self) -> bool:
        """Whether a longer time limit would train further."""
        return not (self.obstacle or (self._trainer and self._trainer.has_converged))

    def build_report(self) -> LearningReport | None:
        """Return the work so far, or None if there was none."""
        if not (self._state and self._trainer):
            return None
        return LearningReport(
            blocks=self._state.position.blocks,
            distillation_steps=self._state.position.steps,
            seconds=time.monotonic() - self.start_time,
            device=self._trainer.device.type,
        )

    def _start_state(self, plan: QuantizationPlan) -> LearningState:
        self._state = self._state or LearningState(
            LearningPosition.from_plan(plan, self.fingerprint)
        )
        return self._state

    def _save_periodically(self) -> None:
        if time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS:
            self.save_state()
