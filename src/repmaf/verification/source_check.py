"""Checking that an artifact was exported from the checkpoint that is passed to `verify`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repmaf.backends.session import Session
from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.resolution import (
    has_different_normalization,
    resolve_artifact_source,
    resolve_source_as_trained,
)
from repmaf.data.directories import ImageFiles
from repmaf.data.labels import require_same_order
from repmaf.errors import InputError
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import Metric, Predictions
from repmaf.manifest.reference import Floats
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.progress import Progress
from repmaf.verification.accuracy import PROGRESS_DESCRIPTION
from repmaf.verification.checkpoint_reference import (
    compute_parity_reference,
    open_reference_session,
)
from repmaf.verification.near_ties import compute_margins
from repmaf.verification.parity import ParityReference, explain_source_mismatch


@dataclass(frozen=True)
class SourceCheck:
    """A loaded checkpoint, its parity reference, and any mismatch with the artifact."""

    checkpoint: Checkpoint  # With the artifact's input size.
    trained_checkpoint: Checkpoint | None  # With its training preprocessing, if that differs.
    expected: ParityReference
    has_different_hash: bool
    failure: str | None
    notes: tuple[str, ...]
    runtime: str
    threads: int

    def open_session(self) -> Session:
        """Open the unfused checkpoint in float32."""
        return open_reference_session(self.runtime, self.checkpoint, self.threads)

    def compute_margins(
        self, samples: Sequence[Tensors], specs: Sequence[TensorSpec], periods: Sequence[int]
    ) -> tuple[Floats | None, bool]:
        """Return the margins of the checkpoint's near-ties on `samples`, as `MarginFunction`."""
        with open_reference_session(self.runtime, self.checkpoint, self.threads) as session:
            return compute_margins(session, samples, specs, periods)

    def compute_trained_predictions(
        self, files: ImageFiles, metric: Metric, progress: Progress
    ) -> Predictions | None:
        """Return the predictions of `trained_checkpoint` for `files`, or None if it is not set."""
        checkpoint = self.trained_checkpoint
        if checkpoint is None:
            return None
        input_spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
        evaluator = Evaluator(files, input_spec, metric)
        with open_reference_session(self.runtime, checkpoint, self.threads) as session:
            return evaluator.compute_predictions(session, progress, PROGRESS_DESCRIPTION)


def check_source(
    artifact_path: Path,
    manifest: Manifest,
    checkpoint_path: Path | None,
    options: CheckpointOptions,
    runtime: str,
    threads: int,
) -> SourceCheck:
    """Load the source checkpoint, and compare it with `manifest`.

    If `checkpoint_path` is None, the model is loaded from `options.model` alone.
    """
    checkpoint = resolve_artifact_source(checkpoint_path, manifest, options)
    name = str(checkpoint_path or options.model)
    expected = compute_parity_reference(
        runtime, checkpoint, manifest.input, threads, manifest.reference
    )
    failure = _explain_mismatch(artifact_path, manifest, checkpoint, name, expected)
    notes = []
    has_different_hash = manifest.source.sha256 not in ("", checkpoint.source.sha256)
    if has_different_hash:
        notes.append(f"{name} is not the file that was exported: its hash differs.")
    trained_checkpoint = None
    trained = checkpoint.trained_preprocessing
    is_changed = trained and trained.mean and trained != manifest.input.preprocessing
    if checkpoint_path and is_changed and manifest.task == "classify":
        trained_checkpoint = resolve_source_as_trained(checkpoint_path, manifest, options)
        notes.append(f"{name} is scored with its own preprocessing, which is not the artifact's.")
    return SourceCheck(
        checkpoint=checkpoint,
        trained_checkpoint=trained_checkpoint,
        expected=expected,
        has_different_hash=has_different_hash,
        failure=failure,
        notes=tuple(notes),
        runtime=runtime,
        threads=threads,
    )


def _explain_mismatch(
    artifact_path: Path,
    manifest: Manifest,
    checkpoint: Checkpoint,
    checkpoint_name: str,
    expected: ParityReference,
) -> str | None:
    """Return the error message if the weights, normalization or label order differ, or None."""
    if failure := explain_source_mismatch(artifact_path, manifest, checkpoint_name, expected):
        return failure
    if has_different_normalization(checkpoint, manifest.input.preprocessing):
        return (
            f"{artifact_path} has a different mean or std than {checkpoint_name} was trained with. "
            "Export it without --mean and --std or, if they are intended, also pass them to verify."
        )
    if checkpoint.has_stored_labels:
        try:
            require_same_order(manifest.labels, checkpoint.labels, artifact_path)
        except InputError as label_error:
            return f"{label_error} Export it again."
    return None
