"""Option values and limits that the command line shares with the layers below it."""

import os
from typing import Literal

StrPath = str | os.PathLike[str]
Size = tuple[int, int]  # height, width
RGB = tuple[float, float, float]

Precision = Literal["fp32", "fp16", "int8"]
# No artifact is stored in BF16, but some runtimes can run an FP32 artifact in BF16.
RunPrecision = Literal["fp32", "fp16", "int8", "bf16"]
InputKind = Literal["tensor", "image"]
# What a model's first output means. A generic model only has output tensors.
Task = Literal["classify", "segment", "detect", "embed", "generic"]
# The order of a detector's output, named after the first model that had it. Boxes are in pixels.
#   yolov5:  [boxes, 5 + classes], with center, size, objectness and class scores
#   yolov8:  [4 + classes, boxes], with center, size and class scores
#   yolov10: [boxes, 6], with corners, score and class index, which need no NMS
BoxLayout = Literal["yolov5", "yolov8", "yolov10"]
Resize = Literal["stretch", "pad", "crop"]
ComputeUnits = Literal["all", "cpu", "cpu-gpu", "cpu-ne"]
# How an artifact's outputs were obtained.
Evidence = Literal["run", "interpreted", "built, not run"]
LoweringName = Literal[
    "winograd5", "winograd4", "winograd4-gather", "winograd2", "winograd2-gather", "winograd4-lines"
]
Calibrator = Literal["minmax", "percentile", "mse"]
# The structure of an INT8 graph: as traced, with Resize as a broadcast, or also with 1D Winograd.
IntegerForm = Literal["plain", "broadcast", "paired"]
LayerTransformation = Literal[
    "equalised", "centre split", "rows paired", "bias corrected", "kept in float"
]
# The processors that an INT8 file is for. By default, it is correct on all of them.
Target = Literal["arm64", "x86", "npu"]
# The reason that an operator of an INT8 model is not an integer one. See docs/int8.md.
FloatReason = Literal["fallback", "minor", "no kernel", "float input", "output", "joins outputs"]
Deviation = Literal["synchronous", "asynchronous"]
Distilled = Literal["paths", "stream"]

DEFAULT_MAX_DROP = 0.5
DEFAULT_FULL_INTEGER_MINUTES = 10
DEFAULT_IOU_THRESHOLD = 0.7
LETTERBOX_FILL = 114  # The gray level that YOLO detectors are trained with.
MAX_BOXES = 1000
MAX_SIZES = 16
MIN_SIDE = 4
MAX_SIDE = 2048
MAX_BATCH = 4096
MAX_THREADS = 1024
