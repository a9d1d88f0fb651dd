"""The manifest schema: an artifact's inputs, its source, and its expected outputs."""

import json
import math
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from repmaf.data.holdout import HeldOutLimits
from repmaf.errors import InputError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.reference import Reference
from repmaf.manifest.tensors import TensorSpec, build_logits_spec
from repmaf.types import (
    MAX_BATCH,
    Calibrator,
    Evidence,
    FloatReason,
    IntegerForm,
    LayerTransformation,
    LoweringName,
    Precision,
    Target,
    Task,
)
from repmaf.utils.records import Record
from repmaf.version import __version__

MANIFEST_KEY = "repmaf.manifest"
MANIFEST_VERSION: Final = 2
MAX_VALUES = 2**29  # The limit for one sample's outputs, and for one chunk's inputs.

LibraryName = Literal["tensorrt", "tensorrt_rtx"]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH)]


class Source(Record):
    """The identity of the source checkpoint, without its path."""

    sha256: str = ""  # Empty for a model that is not identified by a file.
    architecture: str = ""
    weights: str = ""  # The selected network, if the file contains several.


class Lowering(Record):
    """The exact graph rewrites that were applied to an artifact."""

    # Keyed by stage name, which has the form channels x height x width.
    convolutions: dict[str, LoweringName] = Field(default_factory=dict)
    # The micro-batch size, into which a larger batch is split.
    chunk: BatchSize | None = None


class FloatOperator(Record):
    """A layer of an INT8 artifact that computes in float, or the other operators of one type."""

    name: str  # The layer, or the first layer that such an operator follows.
    operator: str
    count: int
    multiplications: float  # The percentage of the model's.
    reason: FloatReason


class IntegerCoverage(Record):
    """The percentage of the multiplications that are in integers, and the float operators."""

    multiplications: float
    float_operators: tuple[FloatOperator, ...]


class Quantization(Record):
    """The quantization settings of an INT8 artifact, and its expected outputs."""

    symmetric: bool  # Signed activations and float biases, as TensorRT and Core ML need.
    form: IntegerForm
    calibrator: Calibrator
    layers: dict[str, tuple[LayerTransformation, ...]]
    max_drop: float
    full_integer: bool = False
    target: Target | None = None
    coverage: IntegerCoverage | None = None  # None in manifest format 1.
    outputs: Reference  # Recorded from the artifact itself at export.
    runtime: str = ""  # The recording runtime's name, version and architecture.
    kernels_sha256: str = ""  # Identifies the CPU, on which the outputs must match exactly.
    tolerance: PositiveFloat  # The tolerance on any other runtime or CPU.


class BatchSizeSpec(Record):
    """The batch sizes that an artifact takes: any, those listed, or any up to the largest."""

    listed: tuple[BatchSize, ...] = ()  # Always includes 1.
    largest: BatchSize | None = None
    optimum: BatchSize | None = None

    def get_largest_batch_size(self, size: int) -> int:
        """Return the largest supported batch size that doesn't exceed `size`."""
        if self.listed:
            return max((listed for listed in self.listed if listed <= size), default=1)
        return min(size, self.largest or size)

    def __str__(self) -> str:
        if self.listed:
            return ", ".join(map(str, self.listed))
        return f"1 to {self.largest}, fastest at {self.optimum}" if self.largest else "any"


class Engine(Record):
    """The library and GPU for which a TensorRT engine was built."""

    library: LibraryName
    version: str
    gpu: str


class Manifest(Record):
    version: Literal[1, 2] = MANIFEST_VERSION
    format: str  # A name in the backend registry.
    precision: Precision
    source: Source
    input: InputSpec
    task: Task = "classify"
    postprocessing: Postprocessing = Postprocessing()
    labels: tuple[str, ...]  # The classes of a classifier, a segmenter or a detector.
    # Whether the labels came from --labels, so indices are not placeholders.
    explicit_labels: bool = False
    held_out: HeldOutLimits = ()
    batches: BatchSizeSpec = BatchSizeSpec()
    lowering: Lowering = Lowering()
    kept_fp32: tuple[str, ...] = ()  # The layers with values outside FP16's range.
    # The error in simulated FP16 arithmetic.
    fp16_error: Annotated[float, Field(ge=0)] | None = None
    # Applies on Arm. If True, `fp16_error` includes the accumulation error.
    accumulates_in_fp16: bool = False
    quantization: Quantization | None = None
    tolerance: PositiveFloat | None = None  # The value of --tolerance.
    evidence: Evidence = "run"  # The evidence at the time of export.
    engine: Engine | None = None
    weights_sha256: str = ""  # Empty in an ONNX or LiteRT file of format 1.
    # Set for a format that stores its layers and their constants in a separate file.
    layers_sha256: str = ""
    tools: dict[str, str]
    reference: Reference

    @model_validator(mode="before")
    @classmethod
    def _migrate_task(cls, fields: Any) -> Any:
        """Add `task` to a manifest that predates it, in which only a classifier has labels."""
        if isinstance(fields, dict) and "task" not in fields:
            return {**fields, "task": "classify" if fields.get("labels") else "generic"}
        return fields

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.reference.outputs or (build_logits_spec(self.labels),)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.precision == "int8") != (self.quantization is not None):
            raise ValueError(
                f"precision is {self.precision}, but quantization must be set only for int8"
            )
        shape = self.reference.logits.shape
        column_count = sum(x.sketch_width for x in self.reference.outputs) or len(self.labels)
        if column_count != shape[1]:
            raise ValueError(
                f"the outputs need {column_count} columns, but reference.logits has {shape[1]}"
            )
        if len(self.reference.other_sizes) != len(self.input.sizes) - 1:
            raise ValueError(
                f"reference.other_sizes has {len(self.reference.other_sizes)} entries, but "
                f"input.dynamic_size has {len(self.input.sizes) - 1} sizes"
            )
        if (self.task == "detect") != (self.postprocessing.box_layout is not None):
            raise ValueError(f"task is {self.task}, but box_layout must be set only for detect")
        if len(self.held_out) not in (0, len(self.labels)):
            raise ValueError(
                f"held_out has {len(self.held_out)} entries, but labels has {len(self.labels)}"
            )
        value_counts = {
            "one sample's outputs": sum(math.prod(output.shape) for output in self.outputs),
            "one chunk's inputs": (self.lowering.chunk or 1) * self.input.value_count,
        }
        for subject, count in value_counts.items():
            if count > MAX_VALUES:
                raise ValueError(
                    f"{subject} have {count:,} values, and the limit is {MAX_VALUES:,}"
                )
        if self.quantization and self.quantization.outputs.logits.shape != shape:
            raise ValueError(
                f"quantization.outputs.logits has shape {self.quantization.outputs.logits.shape}, "
                f"but reference.logits has shape {shape}"
            )
        return self


def parse_manifest(text: str | bytes, path: Path) -> Manifest:
    """Parse the JSON `text` from the artifact at `path`, or raise InputError."""
    try:
        fields = json.loads(text)
    except (RecursionError, ValueError):
        raise InputError(f"The manifest in {path} is corrupt. Export it again.") from None
    if isinstance(fields, dict) and fields.get("version") not in (1, MANIFEST_VERSION):
        raise InputError(
            f"{path} has manifest version {fields.get('version')}, but this version of repmaf "
            f"reads up to version {MANIFEST_VERSION}. Upgrade repmaf."
        )
    return Manifest.parse(fields, f"manifest in {path}")


def get_installed_versions(*packages: str) -> dict[str, str]:
    """Return the version of repmaf, and of each of `packages` that is installed."""
    return {"repmaf": __version__} | {
        package: distribution.version
        for package in packages
        for distribution in metadata.distributions(name=package)
    }
