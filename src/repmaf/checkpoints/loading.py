"""The single entry point for loading every kind of checkpoint file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from repmaf.checkpoints.contents import CheckpointContents, index_contents
from repmaf.checkpoints.external import build_external_checkpoint, wrap_module
from repmaf.checkpoints.format import (
    Checkpoint,
    CheckpointHeader,
    get_weight_sets,
    is_repmaf_checkpoint,
    read_header,
)
from repmaf.checkpoints.pickled_modules import find_changed_attributes
from repmaf.checkpoints.published import load_published_network
from repmaf.checkpoints.state_dicts import (
    StateDict,
    WeightSelection,
    load_module_weights,
    load_network,
    select_weights,
)
from repmaf.checkpoints.tasks import apply_task
from repmaf.checkpoints.unpickling import read_tensors_file
from repmaf.data import cifar
from repmaf.data.labels import make_index_labels
from repmaf.data.preprocessing import Preprocessing
from repmaf.ensembles.adapter import build_ensemble
from repmaf.ensembles.spec import StoredExternalSpec
from repmaf.errors import InputError
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import Source
from repmaf.models import timm_models
from repmaf.models.adapter import SPEC_KEY
from repmaf.models.attributes import set_attributes
from repmaf.models.external_spec import TIMM_PREFIX
from repmaf.models.factory import build_module
from repmaf.models.network import Network
from repmaf.models.spec import ALL_ARCHITECTURES, ModelSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import Size, StrPath, Task
from repmaf.utils.files import hash_file
from repmaf.utils.text import format_truncated_list


def load_checkpoint(
    path: StrPath,
    *,
    arch: str | None = None,
    weights: str | None = None,
    model: str | None = None,
    model_args: Mapping[str, Any] | None = None,
    input_size: Size | None = None,
    task: Task | None = None,
) -> Checkpoint:
    """Load a checkpoint in repmaf's or the paper's format, a state dict, or a pickled module.

    No code that the file contains or names is ever run.

    Args:
        path: A file written by `torch.save` or by safetensors.
        arch: The built-in architecture, for a file whose keys match several.
        weights: The weights to load from a file with several: "ema", "raw", or their key.
        model: The external model to load the weights into: `timm:NAME`, `file.py:factory` or
            `package.module:factory`.
        model_args: The keyword arguments of `model`.
        input_size: The input height and width of `model`.
        task: Whether `model` is a classifier or a generic model.

    Returns:
        The unfused model in float32 and in eval mode, with its preprocessing and labels.

    Raises:
        InputError: If the file is corrupt or ambiguous, or its weights don't match the model.
    """
    path = Path(path)
    content: Any = read_tensors_file(path)
    header = read_header(content, path) if is_repmaf_checkpoint(content) else None
    with _add_path_to_errors(path):
        contents = index_contents(get_weight_sets(content) if header else content)
    if model or (header and isinstance(header.spec, StoredExternalSpec)):
        if arch:
            raise InputError("--arch is only for repmaf's own networks, not an external model.")
        spec = _resolve_external_spec(
            path, header, contents.tensors, model, model_args or {}, input_size
        )
        checkpoint, selection = _load_external_checkpoint(
            path, header, contents, spec, model or spec.name, weights, input_size
        )
    else:
        with _add_path_to_errors(path):
            checkpoint, selection = _load_network_checkpoint(header, contents, weights, arch)
    if header:
        checkpoint = replace(
            checkpoint,
            trained_preprocessing=header.preprocessing,
            held_out=header.held_out,
            explicit_labels=header.explicit_labels,
            trainer=content.get("trainer", {}),
        )
    if selection.alternatives:
        alternatives = ", ".join(selection.alternatives)
        note = f"Using the weights under {selection.name}. --weights can choose: {alternatives}."
        checkpoint = replace(checkpoint, notes=(note, *checkpoint.notes))
    source = Source(
        sha256=hash_file(path), architecture=checkpoint.model.name, weights=selection.name
    )
    return apply_task(replace(checkpoint, source=source), CheckpointOptions(task=task))


def wrap_network(network: Network) -> Checkpoint:
    """Return a checkpoint of `network` with default labels and preprocessing.

    The paper's code trains on CIFAR, so a network with 10 or 100 classes defaults to CIFAR's.
    """
    class_count = network.spec.classes
    missing = "The file has no labels, normalization or input size"
    remedy = "Export with --labels, --mean, --std or --input-size to set them."
    if class_count in cifar.LABELS:
        note = f"{missing}, so the defaults are CIFAR-{class_count}'s. {remedy}"
        preprocessing = cifar.PREPROCESSING[class_count]
        return Checkpoint(network, preprocessing, cifar.LABELS[class_count], notes=(note,))
    note = f"{missing}, so the defaults are class indices, unknown and 32x32. {remedy}"
    preprocessing = Preprocessing(size=cifar.SIZE)
    return Checkpoint(network, preprocessing, make_index_labels(class_count), notes=(note,))


def restore_network(weights: StateDict, arch: str | None) -> Network:
    """Build a network from the state dict `weights`, in repmaf's or the published key layout."""
    if SPEC_KEY in weights:
        return load_network(_decode_spec(weights[SPEC_KEY]), weights)
    if any(key.startswith("stem.") for key in weights):
        raise InputError(f"missing keys: {SPEC_KEY}, which stores the architecture.")
    return load_published_network(weights, arch)


def _load_network_checkpoint(
    header: CheckpointHeader | None,
    contents: CheckpointContents,
    weights: str | None,
    arch: str | None,
) -> tuple[Checkpoint, WeightSelection]:
    selection = select_weights(contents.tensors, weights)
    if selection.prefix in contents.modules:
        raise InputError(
            "it contains a pickled module, whose code repmaf doesn't run. Add --model with a "
            "factory that builds it, or save only its state_dict()."
        )
    if header and isinstance(header.spec, ModelSpec):
        network = load_network(header.spec, selection.weights)
        checkpoint = Checkpoint(network, header.preprocessing, header.labels)
    else:
        network = restore_network(selection.weights, arch)
        checkpoint = wrap_network(network)
    if arch is not None and ALL_ARCHITECTURES.get(arch) != network.spec.architecture:
        raise InputError(f"its architecture is {network.name}, but --arch is {arch}.")
    return checkpoint, selection


def _resolve_external_spec(
    path: Path,
    header: CheckpointHeader | None,
    tensors: StateDict,
    model: str | None,
    arguments: Mapping[str, Any],
    input_size: Size | None,
) -> StoredExternalSpec:
    """Merge `model` and `arguments` with the spec in `header`, if there is one.

    A file may name a timm model, but never user code.
    """
    if header is None:
        spec = StoredExternalSpec.from_options(model or "", arguments)
        if spec.is_timm:
            spec = timm_models.apply_input_size(spec, input_size)
            spec = timm_models.apply_stored_class_count(spec, tensors)
        return spec
    stored = header.spec
    if not isinstance(stored, StoredExternalSpec):
        raise InputError(
            f"{path} contains one of repmaf's own networks, not {model}. Remove --model."
        )
    if model is None and not stored.is_timm:
        raise InputError(
            f"{path} needs the code of {stored.name}, and repmaf imports code only from --model. "
            "Add --model with its path."
        )
    spec = StoredExternalSpec.from_options(model or stored.name, stored.arguments | dict(arguments))
    return spec.copy_with(ensemble=stored.ensemble, attributes=stored.attributes)


def _load_external_checkpoint(
    path: Path,
    header: CheckpointHeader | None,
    contents: CheckpointContents,
    spec: StoredExternalSpec,
    model: str,
    weights: str | None,
    input_size: Size | None,
) -> tuple[Checkpoint, WeightSelection]:
    # A header supplies timm's arguments, so an untrusted file determines the model's size.
    is_untrusted = header is not None and spec.is_timm
    with _limit_parameters(contents.tensors, path) if is_untrusted else nullcontext():
        module: nn.Module
        if spec.is_timm and spec.ensemble:
            module = build_ensemble(spec, spec.ensemble)
        else:
            module = build_module(model, spec)
    with _add_path_to_errors(path, f" into {_describe_module(model, module)}"):
        selection = select_weights(contents.tensors, weights, module.state_dict().keys())
        load_module_weights(module, selection.weights)
        attributes = find_changed_attributes(module, contents.modules, selection.prefix)
        set_attributes(module, attributes)
    spec = spec.copy_with(attributes=spec.attributes | attributes)
    if header:
        task: Task = "classify" if header.labels else "generic"
        adapter = wrap_module(module, spec).replace_task(task, Postprocessing())
        checkpoint = Checkpoint(adapter, header.preprocessing, header.labels)
    else:
        checkpoint = build_external_checkpoint(module, spec, input_size)
    if spec.attributes:
        names = format_truncated_list(spec.attributes)
        note = f"Using the checkpoint's values, not the model's, of {names}."
        checkpoint = replace(checkpoint, notes=(note, *checkpoint.notes))
    return checkpoint, selection


def _describe_module(model: str, module: nn.Module) -> str:
    """Return `model`, with the source location of the class of `module` if that is user code."""
    code = getattr(type(module).__init__, "__code__", None)
    if model.startswith(TIMM_PREFIX) or not code or type(module).__module__.startswith("torch."):
        return model
    return f"{model} ({code.co_filename}, line {code.co_firstlineno})"


def _decode_spec(encoded: Tensor) -> ModelSpec:
    try:
        # Rounded, since casting or averaging a state dict also changes this tensor.
        fields = json.loads(bytes(encoded.double().round().byte().tolist()))
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{SPEC_KEY}, which stores the architecture, is corrupt.") from None
    return ModelSpec.parse(fields, "model")


@contextmanager
def _limit_parameters(tensors: StateDict, path: Path) -> Iterator[None]:
    """Raise InputError if modules register more than about 4x the parameters in `tensors`.

    The hook runs before each parameter is initialized, so its memory is never touched.
    """
    remaining_values = 4 * sum(map(Tensor.numel, tensors.values())) + 2**22
    remaining_tensors = 4 * len(tensors) + 64

    def count_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
        nonlocal remaining_values, remaining_tensors
        remaining_values -= parameter.numel()
        remaining_tensors -= 1
        if min(remaining_values, remaining_tensors) < 0:
            raise InputError(
                f"{path} describes a model with over 4x as many parameters as it stores."
            )

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield


@contextmanager
def _add_path_to_errors(path: Path, destination: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Can't load {path}{destination}: {error}") from None
