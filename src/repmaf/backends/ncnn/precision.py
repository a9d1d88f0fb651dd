"""Per-layer precision. ncnn uses FP16 if the CPU supports it, unless a layer's mask disables it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.backends.ncnn.param import Layer, format_layers
from repmaf.backends.ncnn.session import extract_blobs, load_net
from repmaf.graph.fp16_range import MAX_FP16_MAGNITUDE, MIN_FP16_MAGNITUDE
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import iterate_samples

MASK_KEY = "31"
_NO_FP16 = "3"
FP32_TAG, _FP16_TAG = bytes(4), (0x01306B47).to_bytes(4, "little")
_MIN_NORMAL_FP16 = 2.0**-14
_MAX_EXACT_FP16_INTEGER = 2**11
_NEAREST = "2"  # GridSample's sample type.


def force_fp32(layers: Iterable[Layer]) -> None:
    for layer in layers:
        layer.parameters[MASK_KEY] = _NO_FP16


def fits_fp16(values: NDArray[Any]) -> bool:
    peak = np.abs(values).max(initial=0)
    return bool(peak == 0 or MIN_FP16_MAGNITUDE <= peak <= MAX_FP16_MAGNITUDE)


def find_fp32_layers(
    layers: list[Layer], weights_path: Path, spec: InputSpec, weights: Iterable[NDArray[Any]]
) -> list[Layer]:
    """Return those of the FP32 `layers` with a value that FP16 can't hold, such as an index."""
    peaks: dict[str, list[float]] = defaultdict(list)
    fractional_blobs = set()
    names = [name for layer in layers for name in layer.outputs]
    samples = spec.generate_extreme_inputs()
    with load_net(format_layers(layers), weights_path, threads=1) as net:
        for sample in iterate_samples(samples):
            for name, blob in extract_blobs(net, spec, sample, names):
                values = np.array(blob)
                peaks[name].append(np.abs(values).max())
                if name not in fractional_blobs and (values != np.floor(values)).any():
                    fractional_blobs.add(name)
    out_of_range_blobs = {
        name
        for name in names
        if not fits_fp16(np.array(peaks[name]))
        or (name not in fractional_blobs and max(peaks[name]) > _MAX_EXACT_FP16_INTEGER)
    }
    out_of_range_blobs |= _find_index_blobs(layers, fractional_blobs)
    # pnnx renames the layers, so a weight's layer is identified by the weight's size.
    out_of_range_sizes = {weight.size for weight in weights if not fits_fp16(weight)}
    return [
        layer
        for layer in layers
        if not out_of_range_blobs.isdisjoint(layer.inputs + layer.outputs)
        or layer.weight_count in out_of_range_sizes
        or _has_out_of_range_scalar(layer)
    ]


def _find_index_blobs(layers: list[Layer], fractional_blobs: set[str]) -> set[str]:
    """Return the blobs from a gather's indices to the coordinates of its GridSample."""
    blobs = {
        x.inputs[1] for x in layers if x.type == "GridSample" and x.parameters["0"] == _NEAREST
    }
    for layer in reversed(layers):
        if not layer.weight_count and blobs & fractional_blobs & {*layer.outputs}:
            blobs.update(layer.inputs)
    return blobs


def _has_out_of_range_scalar(layer: Layer) -> bool:
    scalar = abs(float(layer.parameters.get("2", 0))) if layer.type == "BinaryOp" else 0
    return 0 < scalar < _MIN_NORMAL_FP16 or scalar > MAX_FP16_MAGNITUDE


def allow_fp16(layers: list[Layer], fp32_layers: Collection[Layer]) -> list[Layer]:
    """Enable FP16 in `layers` except `fp32_layers`, and return them with conversions inserted."""
    result = []
    fp16_blobs = set()
    for layer in layers:
        if layer in fp32_layers:
            for index, name in enumerate(layer.inputs):
                if name in fp16_blobs:
                    # ncnn passes an FP16 blob to a masked layer unconverted, and crashes. It does
                    # convert for an unmasked layer with no FP16 kernel, such as this identity.
                    layer.inputs[index] = f"{name}_fp32"
                    result.append(Layer("Power", f"to_fp32_{name}", [name], [f"{name}_fp32"]))
        else:
            del layer.parameters[MASK_KEY]
            if layer.type != "Input":
                fp16_blobs.update(layer.outputs)
        result.append(layer)
    return result


def store_weights_in_fp16(
    weights_path: Path, layers: Iterable[Layer], weights: Iterable[NDArray[Any]]
) -> None:
    """Convert each of `weights` that is within FP16's range, in the FP32 file `weights_path`.

    pnnx can convert only all of the weights or none.
    """
    content = weights_path.read_bytes()
    sizes = {layer.weight_count for layer in layers}
    for weight in weights:
        if weight.size in sizes and weight.any() and fits_fp16(weight):
            padding = bytes(2 * (weight.size % 2))  # Aligns to a multiple of 4 bytes.
            stored = _FP16_TAG + weight.astype(np.float16).tobytes() + padding
            content = content.replace(FP32_TAG + weight.tobytes(), stored)
    weights_path.write_bytes(content)
