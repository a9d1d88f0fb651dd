"""The files of a run directory, and the checks that prevent overwriting another run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.loading import load_checkpoint
from repmaf.errors import InputError
from repmaf.training.state import RunState
from repmaf.utils.files import translate_os_errors, validate_output_path

BEST_CHECKPOINT = "best.pth"
LAST_CHECKPOINT = "last.pth"
METRICS_CSV = "metrics.csv"
CURVES_PLOT = "curves.png"
CONFUSION_CSV = "confusion.csv"
CONFUSION_PLOT = "confusion.svg"
_OUTPUT_NAMES = (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    METRICS_CSV,
    CURVES_PLOT,
    CONFUSION_CSV,
    CONFUSION_PLOT,
)


class SavedRun(NamedTuple):
    """The last checkpoint of a run, and the run state that it stores."""

    checkpoint: Checkpoint
    state: RunState


def find_resumable_run(run_directory: Path, resume: bool, factory: str | None) -> SavedRun | None:
    """Return the run to resume, or None. Raise InputError if a new run would overwrite a file."""
    for name in _OUTPUT_NAMES:
        validate_output_path(run_directory / name)
    is_resumable = (run_directory / LAST_CHECKPOINT).exists()
    if resume and is_resumable:
        return read_run(run_directory, factory)
    for name in _OUTPUT_NAMES:
        if (run_directory / name).exists():
            remedy = "Pass --resume, or choose" if is_resumable else "Choose"
            raise InputError(
                f"{run_directory} already contains a run ({name}). {remedy} another --out."
            )
    return None


def read_run(run_directory: Path, factory: str | None = None) -> SavedRun:
    """Load `last.pth` from `run_directory`. `factory` builds a user-defined model."""
    path = run_directory / LAST_CHECKPOINT
    checkpoint = load_checkpoint(path, model=factory)
    if "learner" not in checkpoint.trainer:
        raise InputError(
            f"{path} has no trainer state, so it can't be resumed. "
            "Pass it as --init to start a new run from its weights."
        )
    state = RunState.parse(checkpoint.trainer.get("run"), f"trainer state in {path}")
    return SavedRun(checkpoint, state)


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Lock `run_directory` exclusively. The OS releases the lock if the process terminates."""
    lock = FileLock(run_directory / ".lock", timeout=0)
    with translate_os_errors("write", run_directory):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{run_directory} is locked by another run. Choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()
