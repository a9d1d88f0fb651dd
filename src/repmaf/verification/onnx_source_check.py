"""Comparing an artifact with the ONNX file that is passed to `verify` or `bench` as its source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repmaf.backends.onnx.source_file import SourceFile, load_source_file
from repmaf.backends.session import Session
from repmaf.data.directories import ImageFiles
from repmaf.errors import InputError
from repmaf.evaluation.metrics import Metric
from repmaf.graph.protos import get_metadata
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.reference import Floats
from repmaf.manifest.schema import MANIFEST_KEY, Manifest, parse_manifest
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.progress import Progress
from repmaf.utils.text import format_truncated_list
from repmaf.verification.onnx_reference import compute_source_margins, recompute_source_reference
from repmaf.verification.onnx_source import SourceModel, resolve_source_model
from repmaf.verification.parity import ParityReference, describe_origin, explain_source_mismatch


@dataclass(frozen=True)
class OnnxSourceCheck:
    """A loaded ONNX file, its parity reference, and any mismatch with the artifact."""

    model: SourceModel
    expected: ParityReference
    has_different_hash: bool
    failure: str | None
    notes: tuple[str, ...]
    threads: int

    def open_session(self) -> Session:
        """Open the file on ONNX Runtime without graph optimizations."""
        return self.model.open_session(self.threads)

    def compute_margins(
        self, samples: Sequence[Tensors], specs: Sequence[TensorSpec], periods: Sequence[int]
    ) -> tuple[Floats | None, bool]:
        """Return the margins of the file's near-ties on `samples`, as `MarginFunction`."""
        return compute_source_margins(self.model, self.threads, samples, specs, periods)

    def compute_trained_predictions(
        self, files: ImageFiles, metric: Metric, progress: Progress
    ) -> None:
        """Return None, since an ONNX file records no preprocessing of its own."""


def check_onnx_source(
    artifact_path: Path, manifest: Manifest, path: Path, options: CheckpointOptions, threads: int
) -> OnnxSourceCheck:
    """Load an ONNX file with the settings of an artifact, and compare it with `manifest`.

    Args:
        artifact_path: The artifact.
        manifest: The artifact's manifest.
        path: The file that it was exported from, or an FP32 export of the same model.
        options: The checkpoint options, which must be unset.
        threads: The thread count of ONNX Runtime.

    Raises:
        InputError: If an option is set, or the file has other inputs or outputs than the artifact.
    """
    options.require_unset_options(f"{path} is an ONNX file, which takes the artifact's settings")
    file = load_source_file(path)
    source = file.describe_source()
    postprocessing = manifest.postprocessing
    if text := get_metadata(file.proto).get(MANIFEST_KEY):  # An export has its postprocessing.
        source = parse_manifest(text, path).source
        postprocessing = Postprocessing()
    model = _adapt_to_artifact(file, manifest, postprocessing, threads)
    reference = recompute_source_reference(model, manifest.input, manifest.reference, threads)
    expected = ParityReference(manifest.input, reference, describe_origin(reference))
    failure = explain_source_mismatch(artifact_path, manifest, str(path), expected)
    has_different_hash = manifest.source.sha256 not in ("", source.sha256)
    notes = [f"{path} is not the file that was exported: its hash differs."]
    return OnnxSourceCheck(
        model,
        expected,
        has_different_hash,
        failure,
        tuple(notes if has_different_hash else ()),
        threads,
    )


def _adapt_to_artifact(
    file: SourceFile, manifest: Manifest, postprocessing: Postprocessing, threads: int
) -> SourceModel:
    input_spec = manifest.input.to_tensor_input()
    options = CheckpointOptions(
        input_size=input_spec.size, outputs=list(postprocessing.names) or None
    )
    model = resolve_source_model(file, options, threads)
    inputs = [(x.shape, x.dtype) for x in model.inputs.spec.tensors]
    if inputs != [(x.shape, x.dtype) for x in input_spec.tensors]:
        raise InputError(f"{file.path} has other inputs than the artifact, so it isn't its source.")
    names = [output.name for output in manifest.outputs]
    if not postprocessing.nms and len(names) != len(model.output_names):
        raise InputError(
            f"{file.path} isn't the artifact's source: it returns "
            f"{format_truncated_list(list(model.output_names))}, but the artifact returns "
            f"{format_truncated_list(names)}."
        )
    return replace(
        model,
        inputs=replace(model.inputs, spec=input_spec),
        output_names=dict(zip(model.output_names, names, strict=False)),
        postprocessing=postprocessing,
    )
