"""The state of learned accuracy recovery, saved next to the output so that an export can resume."""

import io
import math
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from repmaf.errors import InputError
from repmaf.quantization.plan import QuantizationPlan
from repmaf.types import Calibrator, IntegerForm
from repmaf.utils.files import translate_os_errors, write_atomically
from repmaf.utils.records import Record

RESUME_SUFFIX = ".resume"
_HEADER_KEY = "header"

State = dict[str, NDArray[Any]]  # The state dict of a `QuantizationSimulator`.


class LearningPosition(Record):
    """The plan that is being learned, and the work so far."""

    format: Literal["repmaf-int8-1"] = "repmaf-int8-1"
    fingerprint: str  # Identifies the float model, the calibration set and the constraints.
    form: IntegerForm
    calibrator: Calibrator
    equalized: bool
    max_imbalance: float | None
    split_layers: tuple[str, ...]
    seconds: float = 0
    blocks: int = 0
    is_reconstructed: bool = False
    rounds: int = 0  # The finished rounds of distillation.
    failed_rounds: int = 0  # Those that didn't lower the divergence.
    round_steps: int = 0  # The finished steps of the current round.
    steps: int = 0

    @classmethod
    def from_plan(cls, plan: QuantizationPlan, fingerprint: str) -> "LearningPosition":
        """Return the position before any learning for `plan`."""
        return cls(
            fingerprint=fingerprint,
            form=plan.form,
            calibrator=plan.calibrator,
            equalized=plan.equalized,
            max_imbalance=plan.max_imbalance if math.isfinite(plan.max_imbalance) else None,
            split_layers=tuple(sorted(plan.split_layers)),
        )

    def to_plan(self) -> QuantizationPlan:
        """Return the plan with calibrated parameters."""
        imbalance = self.max_imbalance or math.inf
        layers = frozenset(self.split_layers)
        return QuantizationPlan(self.form, self.calibrator, self.equalized, imbalance, layers)


@dataclass
class LearningState:
    """A position, the current parameters and the best ones. Both are empty before any learning."""

    position: LearningPosition
    current: State = field(default_factory=dict)
    best: State = field(default_factory=dict)

    def save_file(self, path: Path) -> None:
        """Write the state to `path` atomically."""
        arrays: dict[str, Any] = {_HEADER_KEY: np.array(self.position.model_dump_json())}
        for prefix, state in (("current", self.current), ("best", self.best)):
            arrays |= {f"{prefix}/{name}": values for name, values in state.items()}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_atomically(path, buffer.getbuffer())


def load_state(path: Path, fingerprint: str) -> LearningState | None:
    """Return the state at `path`, or None if there is no such file.

    Raises:
        InputError: If the file is not a resume file, or has another `fingerprint`.
    """
    if not path.exists():
        return None
    try:
        with translate_os_errors("read", path), np.load(path) as arrays:
            position = LearningPosition.model_validate_json(arrays[_HEADER_KEY].item())
            current, best = (
                {x.removeprefix(prefix): arrays[x] for x in arrays if x.startswith(prefix)}
                for prefix in ("current/", "best/")
            )
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not an INT8 resume file. Remove it or change --output."
        ) from None
    if position.fingerprint != fingerprint:
        raise InputError(
            f"{path} is from an unfinished export with another model, data or options. Repeat "
            "that command, delete the file, or change --output."
        )
    return LearningState(position, current, best)
