"""Static shapes for ncnn's Reshape layers. Older versions of ncnn crash on pnnx's batch axis."""

import re
from pathlib import Path

from repmaf.backends.ncnn.param import Layer, format_layers
from repmaf.backends.ncnn.precision import MASK_KEY
from repmaf.backends.ncnn.session import extract_blobs, load_net
from repmaf.manifest.inputs import InputSpec

_EXPRESSION_KEY, _BATCH_AXIS_KEYS = "6", ("12", "13")
_BATCH_SIZE = re.compile(r',(0n|1)"$')  # An expression's last size: the input's batch size, or 1.
_SIZE_KEYS = {"w": "0", "h": "1", "d": "11", "c": "2"}
_AXES_BY_RANK = {1: "w", 2: "wh", 3: "whc", 4: "whdc"}


def make_shapes_static(layers: list[Layer], weights_path: Path, spec: InputSpec) -> None:
    """Replace each shape expression or batch axis in `layers` with the measured shape, in place.

    A model that runs a layer on a batch larger than 1 has no static form, and is left unchanged.
    One with a dynamic size keeps its expressions.
    """
    reshapes = [layer for layer in layers if layer.type == "Reshape"]
    batched = [layer for layer in reshapes if layer.parameters.keys() & _BATCH_AXIS_KEYS]
    dynamic = [x for x in reshapes if x in batched or _EXPRESSION_KEY in x.parameters]
    if not dynamic:
        return
    # Remove the batch axis, so that an older ncnn can also measure the shapes.
    if all(map(_preserves_batch_size, batched)):
        for layer in batched:
            expression = _BATCH_SIZE.sub('"', layer.parameters[_EXPRESSION_KEY])
            layer.parameters[_EXPRESSION_KEY] = re.sub(r"\b\dn\b", "1", expression)
            for key in _BATCH_AXIS_KEYS:
                del layer.parameters[key]
    if spec.dynamic_size:
        return
    names = [name for layer in dynamic for name in (layer.inputs[0], *layer.outputs)]
    with load_net(format_layers(layers), weights_path, threads=1) as net:
        blobs = dict(extract_blobs(net, spec, spec.build_example_inputs(1), names))
    if any(getattr(blob, "n", 1) > 1 for blob in blobs.values()):
        return
    for layer in dynamic:
        blob = blobs[layer.outputs[0]]
        shape = {_SIZE_KEYS[axis]: str(getattr(blob, axis)) for axis in _AXES_BY_RANK[blob.dims]}
        layer.parameters = shape | {MASK_KEY: layer.parameters[MASK_KEY]}
        del layer.inputs[1:]  # The other inputs only supplied shapes to the expression.


def _preserves_batch_size(reshape: Layer) -> bool:
    batch_axes = [reshape.parameters.get(key) for key in _BATCH_AXIS_KEYS]
    expression = reshape.parameters.get(_EXPRESSION_KEY, "")
    return batch_axes == ["0", "0"] and bool(_BATCH_SIZE.search(expression))
