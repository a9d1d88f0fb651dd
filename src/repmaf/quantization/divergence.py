"""The distance between a quantized model's outputs and the float model's, for each task.

It ranks plans with far fewer images than the task's metric needs, and is the loss of distillation.
So each function takes NumPy arrays or PyTorch tensors, and `xp` is their module.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from repmaf.manifest.postprocessing import BOX_SIZE
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import OUTPUT_NAME
from repmaf.quantization.affine import get_sole_consumer
from repmaf.quantization.layers import find_layers
from repmaf.quantization.regions import CLIPPING_OPERATORS

_EPSILON = 1e-12
_ORDERING_OPERATORS = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK")

DivergenceFunction = Callable[[Any, Sequence[Any], Sequence[Any]], Any]  # xp, actual, expected


def compute_kl_divergence(xp: Any, actual: Sequence[Any], expected: Sequence[Any]) -> Any:
    """Return the mean KL(expected || actual) of logits on axis 1. One channel is a binary logit."""
    log_p, log_q = (_log_softmax(xp, outputs[0]) for outputs in (expected, actual))
    return (xp.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()


def _log_softmax(xp: Any, logits: Any) -> Any:
    if logits.shape[1] == 1:
        logits = xp.concatenate([logits, xp.zeros_like(logits)], axis=1)
    shifted = logits - xp.amax(logits, axis=1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))


def compute_cosine_distance(xp: Any, actual: Sequence[Any], expected: Sequence[Any]) -> Any:
    """Return the mean of 1 minus the cosine between the embeddings in the first outputs."""
    x, y = (outputs[0].reshape(len(outputs[0]), -1) for outputs in (actual, expected))
    norms = xp.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1) + _EPSILON)
    return (1 - (x * y).sum(axis=1) / norms).mean()


def compute_relative_noise(xp: Any, actual: Sequence[Any], expected: Sequence[Any]) -> Any:
    """Return the mean over the outputs of the error's energy divided by the signal's."""
    pairs = zip(actual, expected, strict=True)
    return sum(((x - y) ** 2).mean() / ((y**2).mean() + _EPSILON) for x, y in pairs) / len(actual)


def _compute_detection_error(
    xp: Any, actual: Sequence[Any], expected: Sequence[Any], has_objectness: bool
) -> Any:
    """Return the squared error of the scores and of the relative box offsets, per detection."""
    x, y = (z[0] if has_objectness else z[0].swapaxes(1, 2) for z in (actual, expected))
    scores, expected_scores = x[..., BOX_SIZE:], y[..., BOX_SIZE:]
    if has_objectness:
        scores, expected_scores = (z[..., 1:] * z[..., :1] for z in (scores, expected_scores))
    weights = abs(xp.amax(expected_scores, axis=-1))
    squared_sizes = (y[..., 2:BOX_SIZE] ** 2).mean(axis=-1) + 1
    box_errors = ((x - y)[..., :BOX_SIZE] ** 2).sum(axis=-1) / squared_sizes
    total = ((scores - expected_scores) ** 2).sum() + (weights * box_errors).sum()
    return total / (weights.sum() + _EPSILON)


@dataclass(frozen=True)
class Divergence:
    """The names of the values to compare, and the function of them. The default is a classifier's.

    Attributes:
        is_dense: Whether one image gives many values, so that few images are enough.
    """

    names: tuple[str, ...] = (OUTPUT_NAME,)
    function: DivergenceFunction = compute_kl_divergence
    is_dense: bool = False


def select_divergence(model: ir.Model, manifest: Manifest) -> Divergence:
    """Return the divergence for the task of the canonical float `model`."""
    outputs = tuple(str(value.name) for value in model.graph.outputs)
    if manifest.task == "classify":
        return Divergence(outputs)
    if (names := list_continuous_values(model.graph)) != outputs:
        return Divergence(names, compute_relative_noise, is_dense=True)
    layout = manifest.postprocessing.box_layout
    if layout in ("yolov5", "yolov8"):
        function = partial(_compute_detection_error, has_objectness=layout == "yolov5")
        return Divergence(names[:1], function, is_dense=True)
    if manifest.task == "segment":
        return Divergence(names[:1], compute_kl_divergence, is_dense=True)
    if manifest.task == "embed":
        return Divergence(names[:1], compute_cosine_distance)
    return Divergence(names, compute_relative_noise, is_dense=True)


def list_continuous_values(graph: ir.Graph) -> tuple[str, ...]:
    """Return the names of the outputs or, if one is discrete, of the last layers' results.

    The output of an argmax, a top-k or NMS can change completely with a small error.
    """
    is_ordered = any(node.op_type in _ORDERING_OPERATORS for node in graph)
    if not is_ordered and all(value.dtype == ir.DataType.FLOAT for value in graph.outputs):
        return tuple(str(value.name) for value in graph.outputs)
    layers, inner_nodes, names = set(find_layers(graph)), set(), []
    for node in reversed(graph):
        if any(x in inner_nodes or x in layers for x in node.successors()):
            inner_nodes.add(node)
        elif node in layers:
            consumer = get_sole_consumer(node.outputs[0])
            last = consumer if consumer and consumer.op_type in CLIPPING_OPERATORS else node
            names.append(str(last.outputs[0].name))
    return tuple(names)
