"""Resolving a command's source and options to a checkpoint.

This module imports torch, so a command imports it only when it needs a checkpoint.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from repmaf.checkpoints.external import build_external_checkpoint, build_named_checkpoint
from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.loading import load_checkpoint, wrap_network
from repmaf.checkpoints.tasks import apply_task, count_classes
from repmaf.data.labels import make_index_labels
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.manifest.schema import Manifest, Source
from repmaf.models.example_inputs import infer_input_signature
from repmaf.models.external_spec import TIMM_PREFIX, ExternalModelSpec
from repmaf.models.network import Network, build_model
from repmaf.models.spec import CUSTOM_ARCHITECTURE
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import StrPath
from repmaf.utils.files import hash_file, read_header_bytes

_NORMALIZATION_TOLERANCE = 0.005  # Accepts a mean or std that is rounded to two decimals.


def resolve_checkpoint(
    source: StrPath | Checkpoint | nn.Module | None,
    options: CheckpointOptions,
    example: object = None,
) -> Checkpoint:
    """Return the checkpoint of `source`, with the task, preprocessing and labels of `options`.

    Args:
        source: A file, a model in memory, or None to build the model that `options` name.
        options: The options for loading `source`, and the overrides of its stored values.
        example: The example inputs of a model in memory.

    Raises:
        InputError: If the source can't be loaded, or the options don't apply to it.
    """
    if isinstance(source, Checkpoint | nn.Module):
        if options.model:
            raise InputError(
                "The source is a model in memory, so --model has no effect. Remove it."
            )
        checkpoint = _wrap_in_memory_source(source, options, example)
    elif example is not None:
        raise InputError("`example` requires a model in memory. For this source, use --input-size.")
    elif source is not None:
        checkpoint = load_checkpoint(
            source,
            arch=options.arch,
            weights=options.weights,
            model=options.model,
            model_args=options.model_kwargs,
            input_size=options.input_size,
        )
    elif options.model is None:
        raise InputError("No model was given. Pass a checkpoint, or name a model with --model.")
    elif options.arch or options.weights:
        raise InputError("--arch and --weights require a checkpoint, but none was given.")
    else:
        checkpoint = build_named_checkpoint(options.model, options.model_kwargs, options.input_size)
    return apply_task(_override_preprocessing(checkpoint, options), options)


def resolve_artifact_source(
    path: Path | None, manifest: Manifest, options: CheckpointOptions
) -> Checkpoint:
    """Load the source of an artifact from `path`, with the export options in `manifest`."""
    options = _apply_manifest_options(path, manifest, options)
    if not manifest.input.tensors:
        options = options.copy_with(input_size=manifest.input.preprocessing.size)
    return resolve_checkpoint(path, options)


def resolve_source_as_trained(
    path: Path, manifest: Manifest, options: CheckpointOptions
) -> Checkpoint:
    """Load the source of an artifact with the preprocessing and labels recorded in `path`."""
    options = _apply_manifest_options(path, manifest, options)
    return resolve_checkpoint(
        path,
        options.copy_with(
            input_size=None, resize=None, fill=None, mean=None, std=None, labels=None
        ),
    )


def build_seeded_checkpoint(options: CheckpointOptions) -> Checkpoint:
    """Build an untrained built-in network, for a benchmark that was given no model."""
    name = options.arch or "repmaf-v2"
    note = f"No model was given, so this is {name} with seeded, untrained weights."
    return replace(resolve_checkpoint(build_model(name), options), notes=(note,))


def has_different_normalization(checkpoint: Checkpoint, preprocessing: Preprocessing) -> bool:
    """Return whether the mean or std of `preprocessing` differs from `checkpoint`'s stored one."""
    recorded = checkpoint.preprocessing
    if not (checkpoint.has_header and recorded.mean and preprocessing.mean):
        return False
    return not np.allclose(
        recorded.require_normalization(),
        preprocessing.require_normalization(),
        rtol=0,
        atol=_NORMALIZATION_TOLERANCE,
    )


def _apply_manifest_options(
    path: Path | None, manifest: Manifest, options: CheckpointOptions
) -> CheckpointOptions:
    """Fill the unset `options` from `manifest`, and raise InputError if the others conflict."""
    options = options.to_checkpoint_options()
    source = manifest.source
    preprocessing = manifest.input.preprocessing
    overrides = options.input_size, options.mean, options.std, options.resize, options.fill
    if preprocessing.apply_options(*overrides) != preprocessing:
        raise InputError(
            "--input-size, --resize, --fill, --mean or --std differs from the value that the "
            "artifact was exported with. Remove it, or export again."
        )
    if path is not None and read_header_bytes(path) and hash_file(path) == source.sha256:
        is_built_in = ":" not in source.architecture and source.architecture != CUSTOM_ARCHITECTURE
        if is_built_in and not options.arch and not options.model:
            options = options.copy_with(arch=source.architecture)
        if source.weights and not options.weights:
            options = options.copy_with(weights=source.weights)
    if options.task not in (None, manifest.task):
        raise InputError(
            f"The artifact was exported with --task {manifest.task}, not {options.task}."
        )
    postprocessing = manifest.postprocessing
    nms = postprocessing.nms
    options = options.copy_with(
        task=manifest.task,
        outputs=[
            name if name == new else f"{name}={new}" for name, new in postprocessing.names.items()
        ]
        or None,
        box_layout=postprocessing.box_layout,
        nms=nms and nms.max_boxes,
        nms_iou=nms and nms.iou_threshold,
    )
    if manifest.task == "detect":  # Otherwise, the default letterbox would apply.
        options = options.copy_with(resize=preprocessing.resize, fill=preprocessing.fill)
    if options.model is None and source.architecture.startswith(TIMM_PREFIX):
        options = options.copy_with(model=source.architecture)
    return options


def _wrap_in_memory_source(
    source: Checkpoint | nn.Module, options: CheckpointOptions, example: object
) -> Checkpoint:
    if isinstance(source, Checkpoint):
        checkpoint = source
    elif isinstance(source, Network):
        checkpoint = wrap_network(source)
        if size := infer_input_signature(example).image_size:
            fields = {**dict(checkpoint.preprocessing), "size": size}
            checkpoint = replace(checkpoint, preprocessing=Preprocessing.parse(fields, "example"))
    else:
        # Only the class name is recorded, since the caller may have modified a timm model.
        spec = ExternalModelSpec(name=type(source).__name__)
        checkpoint = build_external_checkpoint(source, spec, options.input_size, example)
    # The weights may have changed since they were loaded, so no file hash is recorded.
    return replace(checkpoint, source=Source(architecture=checkpoint.model.name))


def _override_preprocessing(checkpoint: Checkpoint, options: CheckpointOptions) -> Checkpoint:
    original = checkpoint.preprocessing
    preprocessing = original.apply_options(*options.preprocessing_overrides)
    notes = list(checkpoint.notes)
    if has_different_normalization(checkpoint, preprocessing):
        notes.append("--mean and --std are not those that the checkpoint was trained with.")
    if checkpoint.has_header:
        notes += _describe_resize_changes(original, preprocessing)
    checkpoint = replace(checkpoint, preprocessing=preprocessing, notes=tuple(notes))
    if preprocessing.size == original.size or checkpoint.model.task != "classify":
        return checkpoint
    # An external model's output shape may depend on the input size.
    class_count = count_classes(checkpoint.model, preprocessing)
    if class_count == len(checkpoint.labels):
        return checkpoint
    if not class_count:
        return apply_task(checkpoint, CheckpointOptions(task="generic"))
    return replace(checkpoint, labels=make_index_labels(class_count))


def _describe_resize_changes(trained: Preprocessing, requested: Preprocessing) -> Iterator[str]:
    advice = "Accuracy may drop: measure it with `repmaf verify --data`."
    if requested.size != trained.size:
        actual, expected = ("x".join(map(str, x.size)) for x in (requested, trained))
        yield f"The input size is {actual}, but the checkpoint's is {expected}. {advice}"
    if (requested.resize, requested.crop_share) != (trained.resize, trained.crop_share):
        yield (
            f"--resize gives {requested.resize_description}, but the checkpoint has "
            f"{trained.resize_description}. {advice}"
        )
