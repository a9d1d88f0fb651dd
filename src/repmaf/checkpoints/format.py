"""A model with its preprocessing and labels, and the versioned file format that stores one."""

import io
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Discriminator, Tag

from repmaf.data.holdout import HeldOutLimits
from repmaf.data.labels import make_index_labels
from repmaf.data.preprocessing import Preprocessing
from repmaf.ensembles.spec import StoredExternalSpec
from repmaf.errors import InputError
from repmaf.manifest.schema import Source
from repmaf.models.adapter import ModelAdapter
from repmaf.models.spec import ModelSpec
from repmaf.types import StrPath
from repmaf.utils.files import write_atomically
from repmaf.utils.records import Record

FORMAT_NAME = "repmaf-checkpoint"
FORMAT_VERSION = 1


def _get_spec_tag(spec: object) -> str:
    is_network = isinstance(spec, ModelSpec) or (isinstance(spec, dict) and "architecture" in spec)
    return "network" if is_network else "model"


class CheckpointHeader(Record):
    """The fields of a checkpoint file other than its weights and its training state."""

    spec: Annotated[
        Annotated[ModelSpec, Tag("network")] | Annotated[StoredExternalSpec, Tag("model")],
        Discriminator(_get_spec_tag),
    ]
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    held_out: HeldOutLimits = ()
    explicit_labels: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A model with its preprocessing, labels and provenance.

    Attributes:
        model: The unfused model.
        preprocessing: The input size, resize mode and normalization.
        labels: The class names. Empty if the task has no classes.
        held_out: The images of the training directory that were held out for validation.
        trainer: The state for resuming training, if any.
        raw: The weights without averaging, which are also saved if `model` has their EMA.
        source: The provenance that a manifest records.
        notes: The assumptions and choices that loading made, to show to the user.
        trained_preprocessing: The preprocessing that the file records, before any override.
        explicit_labels: Whether the labels came from --labels, so indices are not placeholders.
    """

    model: ModelAdapter
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    held_out: HeldOutLimits = ()
    trainer: Mapping[str, Any] = field(default_factory=dict)
    raw: ModelAdapter | None = None
    source: Source = field(default_factory=Source)
    notes: tuple[str, ...] = ()
    trained_preprocessing: Preprocessing | None = None
    explicit_labels: bool = False

    @property
    def has_header(self) -> bool:
        """Whether the file records the preprocessing and labels, so they are not defaults."""
        return self.trained_preprocessing is not None

    @property
    def has_stored_labels(self) -> bool:
        """Whether the file records class names, and not only placeholder indices."""
        is_placeholder = (
            self.labels == make_index_labels(len(self.labels)) and not self.explicit_labels
        )
        return self.has_header and not is_placeholder

    def save(self, path: StrPath) -> None:
        """Write this checkpoint atomically to `path`, in repmaf's format."""
        spec = self.model.get_stored_spec()
        header = CheckpointHeader(
            spec=spec,
            preprocessing=self.preprocessing,
            labels=self.labels if self.model.task == "classify" else (),  # They imply that task.
            held_out=self.held_out,
            explicit_labels=self.explicit_labels,
        )
        content: dict[str, Any] = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            **header.model_dump(mode="json"),
            "weights": self.model.get_stored_weights(),
            "trainer": dict(self.trainer),
        }
        if attributes := spec.get("attributes"):  # They may be tensors, so the dump omits them.
            content["spec"]["attributes"] = attributes
        if self.raw is not None:
            content["raw_weights"] = self.raw.get_stored_weights()
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_atomically(Path(path), buffer.getbuffer())


def get_weight_sets(content: Mapping[str, Any]) -> object:
    """Return the state dict in `content` or, if it has two, a dict with keys "ema" and "raw"."""
    if "raw_weights" in content:
        return {"ema": content.get("weights"), "raw": content["raw_weights"]}
    return content.get("weights")


def is_repmaf_checkpoint(content: object) -> bool:
    return isinstance(content, dict) and reprlib.repr(content.get("format")) == repr(FORMAT_NAME)


def read_header(content: Mapping[str, Any], path: Path) -> CheckpointHeader:
    """Validate and return the header of `content`, which was read from `path`."""
    version = reprlib.repr(content.get("version"))  # Bounded in size for any value.
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has checkpoint format {version}, but this version of repmaf reads "
            f"format {FORMAT_VERSION}. Upgrade repmaf."
        )
    fields = {name: content[name] for name in CheckpointHeader.model_fields if name in content}
    header = CheckpointHeader.parse(fields, str(path))
    label_count = len(header.labels)
    if len(header.held_out) not in (0, label_count):
        raise InputError(
            f"{path} has {len(header.held_out)} held_out entries for {label_count} labels."
        )
    if isinstance(header.spec, ModelSpec) and label_count != header.spec.classes:
        raise InputError(f"{path} has {label_count} labels for {header.spec.classes} classes.")
    return header
