"""Validation of ONNX graphs against the specification."""

import textwrap

import onnx

from repmaf.errors import InputError

_MAX_REASON_LENGTH = 400


def validate_graph(model: onnx.ModelProto, description: str) -> None:
    """Raise InputError unless `model` passes ONNX's checker and strict shape inference.

    ONNX Runtime tolerates a declared shape that contradicts the inferred one, but other runtimes
    then compute a different result. `description` names the graph, as in "The FP16 graph".
    """
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        reason = textwrap.shorten(str(error), _MAX_REASON_LENGTH)
        raise InputError(f"{description} is not valid ONNX: {reason}") from None
