"""The training schedule: its length, the completed fraction, and progressive resizing."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from repmaf.training.data_loader import TrainDataLoader

_DEFAULT_EPOCHS = 32
_DEFAULT_EPOCHS_WITH_TIME_LIMIT = 150
_MIN_DEFAULT_STEPS = 300
_MIN_IMAGES_FOR_RESIZING = 30_000  # Over all epochs.
_MIN_RESIZED_SIDE = 16


@dataclass(frozen=True)
class _ResizingPhase:
    """An image scale, and the fractions of the steps and of the time at which it ends."""

    scale: float
    end_step_fraction: float
    end_time_fraction: float


_FULL_SIZE_PHASES = (_ResizingPhase(1, 1, 1),)
_PROGRESSIVE_PHASES = (
    _ResizingPhase(0.5, 0.16, 0.07),
    _ResizingPhase(0.75, 0.42, 0.3),
    _ResizingPhase(1, 1, 1),
)


def should_use_progressive_resizing(data_loader: TrainDataLoader) -> bool:
    """Return whether the run processes enough images to benefit from progressive resizing."""
    schedule = Schedule(data_loader, progressive_resizing=False)
    return schedule.step_count * data_loader.batch_size > _MIN_IMAGES_FOR_RESIZING


class Schedule:
    """The step limit, the time limit and the image size phases of a run."""

    def __init__(self, data_loader: TrainDataLoader, progressive_resizing: bool) -> None:
        recipe = data_loader.recipe
        default_epochs = _DEFAULT_EPOCHS_WITH_TIME_LIMIT if recipe.minutes else _DEFAULT_EPOCHS
        min_epochs = math.ceil(_MIN_DEFAULT_STEPS / data_loader.steps_per_epoch)
        self.epoch_count = recipe.epochs or max(default_epochs, min_epochs)
        self.step_count = self.epoch_count * data_loader.steps_per_epoch
        self._max_seconds = 60 * (recipe.minutes or math.inf)
        self._phases = _PROGRESSIVE_PHASES if progressive_resizing else _FULL_SIZE_PHASES
        self._step_fractions = [0, *(phase.end_step_fraction for phase in self._phases)]
        self._time_fractions = [0, *(phase.end_time_fraction for phase in self._phases)]

    def compute_fraction(self, step: int, seconds: float) -> float:
        """Return the completed fraction by `step` or by `seconds`, whichever is larger."""
        time_fraction = seconds / self._max_seconds
        fraction_by_time = np.interp(time_fraction, self._time_fractions, self._step_fractions)
        return float(max(min(step / self.step_count, 1), fraction_by_time))

    def estimate_remaining_seconds(
        self, start_fraction: float, end_fraction: float, seconds: float
    ) -> float:
        """Return the estimated remaining time of the run.

        `seconds` is the time that elapsed between `start_fraction` and `end_fraction`.
        """
        start_time, end_time = np.interp(
            [start_fraction, end_fraction], self._step_fractions, self._time_fractions
        )
        return float(seconds * (1 - end_time) / (end_time - start_time))

    def resize_inputs(self, inputs: Tensor, fraction: float) -> Tensor:
        """Downscale NCHW `inputs` to the image size of the phase that contains `fraction`."""
        scale = next(phase.scale for phase in self._phases if fraction < phase.end_step_fraction)
        size = [round(side * scale) for side in inputs.shape[2:]]
        if scale == 1 or min(size) < _MIN_RESIZED_SIDE:
            return inputs
        resized: Tensor = functional.interpolate(inputs, size, mode="bilinear", antialias=True)
        return resized


class DurationEstimator:
    """An estimator that reports the remaining time once, early in a run."""

    _SKIPPED_STEPS = 5  # The first steps include compilation and kernel selection.
    _MEASURED_SECONDS = 15.0

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._step_count = 0
        self._start: tuple[float, float] | None = None

    def record_step(self, fraction: float, seconds: float) -> str | None:
        """Return the estimate's message if this step completes the measurement, or else None."""
        self._step_count += 1
        if self._step_count == self._SKIPPED_STEPS:
            self._start = fraction, seconds
        if self._start is None:
            return None
        start_fraction, start_seconds = self._start
        elapsed = seconds - start_seconds
        if elapsed < self._MEASURED_SECONDS or fraction <= start_fraction:
            return None
        self._start = None
        minutes = self._schedule.estimate_remaining_seconds(start_fraction, fraction, elapsed) / 60
        duration = f"{minutes / 60:.1f} h" if minutes > 90 else f"{math.ceil(minutes)} min"
        return f"Estimated time remaining: {duration}. --minutes N fits the schedule to a limit."
