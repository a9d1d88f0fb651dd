"""The state of a compression search, saved periodically to a `.resume` file."""

import io
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from repmaf.checkpoints.loading import restore_network
from repmaf.checkpoints.unpickling import read_tensors_file
from repmaf.compression.schema import CompressionCandidate
from repmaf.errors import InputError
from repmaf.models.network import Network
from repmaf.utils.files import write_atomically

RESUME_SUFFIX = ".resume"
# The keys of `ResumeState.teacher_logits`, as `.resume` files store them.
TRAIN_SPLIT = "fitting"
VALIDATION_SPLIT = "choice"
TEST_SPLIT = "report"

_FORMAT = "repmaf-compression-1"
_SAVE_INTERVAL_SECONDS = 20


@dataclass
class SearchRound:
    """One student, and the progress of its distillation and evaluation."""

    student: Network
    planned_seconds: float
    elapsed_seconds: float = 0.0
    image_count: int = 0
    candidate: CompressionCandidate | None = None  # Set once the student has been evaluated.
    int8_model: bytes = b""  # Serialized ONNX.


@dataclass
class ResumeState:
    """The teacher's logits and the rounds of a search, and the file at `path` that stores them."""

    path: Path
    fingerprint: str  # Identifies the checkpoint, data and options that the state depends on.
    start_time: float  # Monotonic time, minus the duration of earlier invocations.
    teacher_logits: dict[str, NDArray[Any]] = field(default_factory=dict)
    rounds: list[SearchRound] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _last_save_time: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        """The duration of the search so far, over all invocations."""
        return time.monotonic() - self.start_time

    def load_state_if_present(self) -> bool:
        """Load the state from `path`, and return whether that file exists.

        Raises:
            InputError: If the file is not a resume file, or has another fingerprint.
        """
        if not self.path.exists():
            return False
        content: Any = read_tensors_file(self.path)
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise InputError(
                f"{self.path} is not a compression resume file. Remove it or change --output."
            )
        if content["key"] != self.fingerprint:
            raise InputError(
                f"{self.path} is from an interrupted run with another checkpoint, data or options. "
                "Repeat that command, delete the file, or change --output."
            )
        self.start_time -= content["elapsed"]
        self.notes = list(content.get("notes", ()))
        self.teacher_logits = {split: logits.numpy() for split, logits in content["logits"].items()}
        self.rounds = [_decode_round(*fields) for fields in content["rounds"]]
        return True

    def save_file(self) -> None:
        """Write the state to `path` atomically."""
        logits = {split: torch.from_numpy(values) for split, values in self.teacher_logits.items()}
        content = {
            "format": _FORMAT,
            "key": self.fingerprint,
            "elapsed": self.elapsed_seconds,
            "notes": self.notes,
            "logits": logits,
            "rounds": [_encode_round(search_round) for search_round in self.rounds],
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_atomically(self.path, buffer.getbuffer())
        self._last_save_time = time.monotonic()

    def save_state_periodically(self) -> None:
        """Write the state if the save interval has passed since the last write."""
        if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
            self.save_file()


def _encode_round(search_round: SearchRound) -> tuple[Any, ...]:
    return (
        search_round.student.state_dict(),
        search_round.candidate.model_dump() if search_round.candidate else None,
        search_round.int8_model.decode("latin-1"),
        search_round.planned_seconds,
        search_round.elapsed_seconds,
        search_round.image_count,
    )


def _decode_round(
    weights: Any,
    candidate: Any,
    int8_model: str,
    planned_seconds: float,
    elapsed_seconds: float,
    image_count: int,
) -> SearchRound:
    return SearchRound(
        restore_network(weights, None),
        planned_seconds,
        elapsed_seconds,
        image_count,
        CompressionCandidate.model_validate(candidate) if candidate else None,
        int8_model.encode("latin-1"),
    )
