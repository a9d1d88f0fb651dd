"""Fault models, and their injection into an artifact's bytes with updated hashes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from repmaf.backends.artifacts import read_manifest, store_manifest
from sections.mutation_models import TaskModel

Rng = np.random.Generator
Replacement = tuple[np.ndarray, np.ndarray]  # A stored array, and its faulty values.


def _sample_magnitude(rng: Rng) -> float:
    """Return a signed log-uniform value, so that many faults change about 1% of the predictions."""
    return float(rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 0))


def _choose_branch(model: TaskModel, rng: Rng) -> nn.Sequential:
    return model.blocks[rng.integers(len(model.blocks))].branches[rng.integers(2)]


def _choose_layer(model: TaskModel, rng: Rng, index: int) -> nn.Module:
    """Return the head, or a branch's convolution (`index` 0) or BN (1)."""
    return model.head if rng.random() < 0.25 else _choose_branch(model, rng)[index]


def perturb_weights(model: TaskModel, rng: Rng) -> None:
    weight = _choose_layer(model, rng, 0).weight
    target = weight if rng.random() < 0.5 else weight[rng.integers(len(weight))]
    target += (
        torch.from_numpy(rng.normal(size=target.shape)) * weight.std() * _sample_magnitude(rng)
    )


def shift_bias(model: TaskModel, rng: Rng) -> None:
    bias = _choose_layer(model, rng, 1).bias
    bias[rng.integers(len(bias))] += 3 * _sample_magnitude(rng)


def drop_branch(model: TaskModel, rng: Rng) -> None:
    for parameter in _choose_branch(model, rng)[1].parameters():
        parameter.zero_()


def change_bn_eps(model: TaskModel, rng: Rng) -> None:
    eps = rng.choice([1e-3, 1e-2, 1e-1])
    root = model if rng.random() < 0.5 else _choose_branch(model, rng)
    for module in root.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = float(eps)


def swap_channels(model: TaskModel, rng: Rng) -> None:
    weight = _choose_layer(model, rng, 0).weight.transpose(0, int(rng.integers(2)))
    pair = rng.choice(len(weight), 2, replace=False)
    weight[pair] = weight[pair[::-1].copy()]


MODEL_FAULTS: dict[str, Callable[[TaskModel, Rng], None]] = {
    "weights": perturb_weights,
    "biases": shift_bias,
    "dropped branch": drop_branch,
    "BN eps": change_bn_eps,
    "swapped channels": swap_channels,
}
SCALE_FAULT = "quantization scales"


def sample_fault(
    kind: str, model: TaskModel, graph: onnx.ModelProto, rng: Rng
) -> list[Replacement]:
    """Return the changes that a random fault makes to the constants of `model`'s ONNX `graph`."""
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.graph.initializer}
    dequantize_inputs = [x.input for x in graph.graph.node if x.op_type == "DequantizeLinear"]
    if kind == SCALE_FAULT:
        names = sorted({x[1] for x in dequantize_inputs if constants[x[2]].dtype != np.int32})
        scale = constants[rng.choice(names)]
        is_changed = rng.random(scale.shape) < rng.choice([0.2, 1]) if scale.ndim else True
        return [(scale, scale * 4 ** (is_changed * _sample_magnitude(rng)))]
    mutant = copy.deepcopy(model)
    with torch.no_grad():
        MODEL_FAULTS[kind](mutant, rng)
    scales = {x[0]: constants[x[1]] for x in dequantize_inputs if x[0] in constants}
    layer_weights = [x.input[1:] for x in graph.graph.node if x.op_type in ("Conv", "Gemm")]
    producer_inputs = {x.output[0]: x.input[0] for x in graph.graph.node}
    names = [producer_inputs.get(name, name) for weights in layer_weights for name in weights]
    replacements = []
    for name, correct, faulty in zip(
        names, model.compute_fused_arrays(), mutant.compute_fused_arrays(), strict=True
    ):
        stored = constants[name]
        difference = faulty - correct
        if name in scales:
            limit = np.iinfo(stored.dtype).max
            quantized = stored + np.rint(difference.T / scales[name]).T
            replacements.append((stored, quantized.clip(-limit, limit)))
        else:
            replacements.append((stored, stored + difference))
    return [(old, new) for old, new in replacements if (old != new).any()]


def inject_fault(artifact: Path, replacements: Sequence[Replacement]) -> bool:
    """Replace arrays in an artifact and update its hashes. Return whether all were found."""
    manifest = read_manifest(artifact)
    files = [x for x in artifact.parent.rglob("*") if x.is_file() and x.suffix != ".json"]
    contents = {path: path.read_bytes() for path in files}
    for old, new in replacements:
        matches = (
            (path, old_bytes, new_bytes)
            for old_bytes, new_bytes in zip(
                _iterate_encodings(old, old.dtype), _iterate_encodings(new, old.dtype), strict=True
            )
            for path in files
            if old_bytes in contents[path]
        )
        match = next(matches, None)
        if match is None:
            return False
        path, old_bytes, new_bytes = match
        contents[path] = contents[path].replace(old_bytes, new_bytes)
    for path, content in contents.items():
        path.write_bytes(content)
    store_manifest(artifact, manifest)
    return bool(replacements)


def _iterate_encodings(values: np.ndarray, dtype: np.dtype) -> Iterator[bytes]:
    """Yield the bytes of an array in each layout and precision that a format stores."""
    values = np.asarray(values).astype(dtype)
    layouts = [values, values.transpose(0, 2, 3, 1)] if values.ndim == 4 else [values]
    for layout in layouts:
        yield layout.tobytes()
        if dtype == np.float32 and values.ndim:
            yield layout.astype(np.float16).tobytes()
            # pnnx rounds ties away from zero, and flushes subnormal values.
            rounded = ((layout.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
            yield (rounded * (np.abs(rounded) >= 2**-14)).astype(np.float16).tobytes()
