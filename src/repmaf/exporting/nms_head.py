"""Appending the traced NMS of `models.nms` to an ONNX graph. This module imports torch."""

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from repmaf.exporting.nms import translate_nms_mask
from repmaf.graph.interface import rename_interface
from repmaf.graph.opset import IR_VERSION, OPSET
from repmaf.manifest.postprocessing import CANDIDATES_NAME, DETECTIONS_NAME, NmsSpec
from repmaf.models.nms import apply_nms
from repmaf.types import BoxLayout
from repmaf.utils.suppression import suppress_library_output

_PREFIX = "nms/"
_RAW_OUTPUT_NAME = f"{_PREFIX}raw_output"


class _NmsHead(nn.Module):
    def __init__(self, layout: BoxLayout, spec: NmsSpec) -> None:
        super().__init__()
        self.layout = layout
        self.spec = spec

    def forward(self, output: Tensor) -> list[Tensor]:
        return list(apply_nms(output, self.layout, self.spec).values())


def trace_nms_head(sample_shape: tuple[int, ...], layout: BoxLayout, spec: NmsSpec) -> ir.Model:
    """Return the NMS of a raw output of `sample_shape`, with a dynamic batch size and box count."""
    box_axis = 2 if layout == "yolov8" else 1
    with suppress_library_output("torch"), suppress_library_output("torch.onnx"):
        program = torch.onnx.export(
            _NmsHead(layout, spec).eval(),
            (torch.zeros(2, *sample_shape),),
            input_names=["input"],
            output_names=[DETECTIONS_NAME, CANDIDATES_NAME],
            dynamic_shapes=({0: "batch", box_axis: "boxes"},),
            opset_version=OPSET,
            dynamo=True,
            custom_translation_table={torch.ops.repmaf.nms_mask.default: translate_nms_mask},
            verbose=False,
        )
    assert program is not None
    head: ir.Model = program.model
    ClearMetadataAndDocStringPass()(head)  # It contains stack traces, and therefore paths.
    head.ir_version = IR_VERSION
    for node in head.graph:
        for value in node.outputs:
            value.metadata_props.clear()
    return head


def append_nms_head(model: ir.Model, head: ir.Model) -> ir.Model:
    """Return `model` followed by `head`, which reads its first output and replaces every output."""
    model = model.clone()
    input_names = [str(value.name) for value in model.graph.inputs]
    rename_interface(model, input_names, {str(model.graph.outputs[0].name): _RAW_OUTPUT_NAME})
    prefixed_head = onnx.compose.add_prefix_graph(ir.to_proto(head.graph), _PREFIX)
    proto = ir.to_proto(model)
    connection = _RAW_OUTPUT_NAME, prefixed_head.input[0].name
    proto.graph.CopyFrom(onnx.compose.merge_graphs(proto.graph, prefixed_head, [connection]))
    merged = ir.from_proto(proto)
    names = {f"{_PREFIX}{name}": name for name in (DETECTIONS_NAME, CANDIDATES_NAME)}
    rename_interface(merged, input_names, names)
    return merged
