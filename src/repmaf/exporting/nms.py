"""The ONNX form of the operator `repmaf::nms_mask`."""

from typing import Any

from onnxscript import opset18

op: Any = opset18  # Its signatures reject the union type that Constant returns.


def translate_nms_mask(boxes: Any, scores: Any, max_boxes: int, iou_threshold: float) -> Any:
    """Emit NonMaxSuppression, and scatter its result into a mask of static shape.

    Only the values between NonMaxSuppression and ScatterND have a data-dependent shape.
    """
    selected = op.NonMaxSuppression(
        boxes,
        op.Unsqueeze(scores, op.Constant(value_ints=[1])),
        op.Constant(value_ints=[max_boxes]),
        op.Constant(value_floats=[iou_threshold]),
    )
    indices = op.Gather(selected, op.Constant(value_ints=[0, 2]), axis=1)  # Sample and box.
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(indices, end=1))
    return op.ScatterND(op.Mul(scores, op.Constant(value_float=0.0)), indices, ones)
