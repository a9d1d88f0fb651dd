"""Selecting one model's weights from a trainer's file, and validating and loading them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from repmaf.errors import InputError
from repmaf.models.adapter import SPEC_KEY
from repmaf.models.network import Network, build_meta_network
from repmaf.models.spec import ModelSpec
from repmaf.utils.text import format_truncated_list

StateDict = dict[str, Tensor]

BATCH_COUNT_KEY = "num_batches_tracked"
# The stem's weight, in the published key layout or in repmaf's. Group 1 is the network's prefix.
_STEM_KEY = re.compile(r"(.*\.|)(?:block0\.(?:conv|bn)|stem\.unit(?:\.conv|\.bn)?)\.weight")
_EMA_NAME = re.compile(r"(?<![a-zA-Z])(ema|swa|averaged?|shadow)(?![a-z])|EMA|Ema(?![a-z])")


@dataclass(frozen=True)
class WeightSelection:
    """One of the state dicts in a file."""

    weights: StateDict  # `prefix` is removed from its keys.
    name: str  # Its --weights value. Empty if it is the only state dict and --weights is unset.
    alternatives: list[str]
    prefix: str


def select_weights(
    tensors: StateDict, choice: str | None, model_keys: Collection[str] | None = None
) -> WeightSelection:
    """Select the state dict in `tensors` that `choice` names. By default, prefer EMA weights.

    `model_keys` are the state-dict keys of an external model, or None for a built-in network.
    """
    prefixes = _find_prefixes(tensors, model_keys)
    prefix_by_name = {prefix.rstrip(".") or "top-level": prefix for prefix in prefixes}
    ema_names = [name for name in prefix_by_name if _EMA_NAME.search(name)]
    if choice is None and not ema_names:
        _reject_unloadable_ema_weights(tensors, prefixes, model_keys or ())
    matches = {
        None: ema_names or list(prefix_by_name),
        "ema": ema_names,
        "raw": [name for name in prefix_by_name if name not in ema_names],
    }.get(choice, [name for name in prefix_by_name if name == choice])
    if len(matches) != 1:
        problem = "it contains several networks" if matches else f"it has no {choice} weights"
        raise InputError(f"{problem}. Pass --weights with one of: {', '.join(prefix_by_name)}.")
    (name,) = matches
    prefix = prefix_by_name[name]
    nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    weights = {
        key.removeprefix(prefix): value
        for key, value in tensors.items()
        if key.startswith(prefix) and not key.startswith(nested)
    }
    alternatives = [other for other in prefix_by_name if other != name]
    return WeightSelection(weights, name if alternatives or choice else "", alternatives, prefix)


def load_network(
    spec: ModelSpec, weights: Mapping[str, Tensor], to_stored_key: Callable[[str], str] = str
) -> Network:
    """Build the network of `spec` in eval mode, and load `weights` strictly.

    `to_stored_key` maps each of the network's keys to its key in `weights`, which errors name.
    """
    network = build_meta_network(spec)
    expected = network.state_dict()
    del expected[SPEC_KEY]
    keys = {to_stored_key(key): key for key in expected}
    _validate_keys(keys, weights)
    state_dict = {SPEC_KEY: torch.empty(0)}
    for stored_key, key in keys.items():
        if key.endswith(BATCH_COUNT_KEY):
            state_dict[key] = torch.tensor(read_batch_count(weights.get(stored_key)) or 0)
        else:
            state_dict[key] = _convert_weight(stored_key, weights[stored_key], expected[key].shape)
    network.load_state_dict(state_dict, assign=True)
    return network.eval()


@torch.no_grad()
def load_module_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights` into `module`, or raise InputError unless the keys and shapes match."""
    expected = {key: x for key, x in module.state_dict().items() if not key.endswith(SPEC_KEY)}
    _reject_fused_weights(expected, weights)
    _validate_keys(expected, weights)
    for key, tensor in expected.items():
        if key.endswith(BATCH_COUNT_KEY):
            tensor.fill_(read_batch_count(weights.get(key)) or 0)
        elif tensor.is_floating_point() and tensor.isfinite().all():
            tensor.copy_(_convert_weight(key, weights[key], tensor.shape))
        else:  # Indices, or a mask that contains infinities.
            _validate_shape(key, weights[key], tensor.shape)
            tensor.copy_(weights[key])


def read_batch_count(tensor: Tensor | None) -> int | None:
    """Return the BN batch count in `tensor`, or None if missing or invalid, as on FP16 overflow."""
    if tensor is None or tensor.numel() != 1 or tensor.is_complex():
        return None
    count = tensor.item()
    return int(count) if 0 <= count < 2**62 else None


def _find_prefixes(tensors: StateDict, model_keys: Collection[str] | None) -> list[str]:
    """Return the key prefix of each candidate state dict, or raise InputError if there is none."""
    if model_keys is None:
        prefixes = sorted({match[1] for key in tensors if (match := _STEM_KEY.fullmatch(key))})
        problem = "no RepMAF-family network found (for a model of your own, add --model)"
    else:
        prefixes = _find_best_matching_prefixes(tensors, model_keys)
        problem = f"it has none of the model's keys, such as {format_truncated_list(model_keys, 2)}"
    if prefixes:
        return prefixes
    _reject_fused_weights(model_keys or (), tensors)
    if not tensors:
        raise InputError(f"{problem}: it has no tensors.")
    raise InputError(f"{problem}: it has keys such as {format_truncated_list(tensors, 2)}.")


def _find_best_matching_prefixes(tensors: StateDict, model_keys: Collection[str]) -> list[str]:
    """Return the prefixes under which `tensors` has the largest number of `model_keys`."""
    expected_keys = {key for key in model_keys if not key.endswith(BATCH_COUNT_KEY)}
    match_counts = Counter[str]()
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        match_counts.update(key[:start] for start in starts if key[start:] in expected_keys)
    max_count = max(match_counts.values(), default=0)
    return sorted(prefix for prefix, count in match_counts.items() if count == max_count)


def _reject_unloadable_ema_weights(
    tensors: StateDict, prefixes: Collection[str], model_keys: Collection[str]
) -> None:
    """Raise InputError if `tensors` has EMA weights that are not under any of `prefixes`."""
    # The model itself may have a layer with a name such as "ema".
    layer_keys = {prefix + key for prefix in prefixes for key in model_keys}
    for key in tensors:
        if _EMA_NAME.search(key) and "n_averaged" not in key and key not in layer_keys:
            raise InputError(
                f"its EMA weights ({key}) are not a state dict. Copy them into the model and "
                "save that, or pass --weights raw."
            )


def _reject_fused_weights(keys: Collection[str], weights: Mapping[str, Tensor]) -> None:
    """Raise InputError if `weights` has convolution biases in place of BN layers in `keys`."""
    expected_count = sum(key.endswith("running_var") for key in keys)
    actual_count = sum(key.endswith("running_var") for key in weights)
    kernels = (key for key, x in weights.items() if x.ndim == 4 and key.endswith("weight"))
    biases = (key.removesuffix("weight") + "bias" for key in kernels)
    new_biases = [key for key in biases if key in weights and key not in keys]
    if actual_count < expected_count and new_biases:
        raise InputError(
            f"its weights are fused, and the model is not: it has {actual_count} of the model's "
            f"{expected_count} BN layers, and convolution biases such as {new_biases[0]}. Use the "
            "checkpoint from before fusion, or make --model build the fused form, as with "
            "--model-arg deploy=True."
        )


def _validate_keys(expected: Collection[str], actual: Collection[str]) -> None:
    # Batch counts don't affect the output, and exporters often omit them.
    missing = [key for key in expected if key not in actual and not key.endswith(BATCH_COUNT_KEY)]
    if missing:
        raise InputError(f"missing keys: {format_truncated_list(missing)}.")
    unexpected = [key for key in actual if key not in expected and not key.endswith(SPEC_KEY)]
    if unexpected:
        raise InputError(f"unexpected keys: {format_truncated_list(unexpected)}.")


def _validate_shape(key: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise InputError(f"{key} has shape {list(tensor.shape)}, where {list(shape)} is expected.")


def _convert_weight(key: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    """Return a contiguous float32 copy of `tensor`, after validating its shape and values."""
    _validate_shape(key, tensor, shape)
    if not tensor.is_floating_point():
        raise InputError(f"{key} has dtype {tensor.dtype}, where a floating-point one is expected.")
    values = tensor.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if not values.isfinite().all():
        raise InputError(
            f"{key} contains NaN or infinity. Use a checkpoint from before training diverged."
        )
    if key.endswith("running_var") and (values < 0).any():
        raise InputError(f"{key} contains a negative variance.")
    return values
