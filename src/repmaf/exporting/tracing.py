"""Tracing a fused model to one ONNX graph of standard operators."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from repmaf.backends.library_errors import translate_library_errors
from repmaf.exporting.nms import translate_nms_mask
from repmaf.exporting.substitutions import OperatorSubstitution
from repmaf.graph.opset import IR_VERSION, OPSET
from repmaf.graph.pooling import normalize_ceil_mode, uses_ceil_mode
from repmaf.graph.validation import validate_graph
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import OUTPUT_NAME, select_samples
from repmaf.models.adapter import ModelAdapter
from repmaf.utils.suppression import suppress_library_output
from repmaf.utils.user_code import translate_user_errors


class _TracingWrapper(nn.Module):
    """A wrapper that also returns each block's output, so that the graph names those tensors."""

    def __init__(self, model: ModelAdapter, input_spec: InputSpec) -> None:
        super().__init__()
        self.network = model  # This attribute's name is the prefix of the ONNX weight names.
        self.takes_images = input_spec.kind == "image"
        if self.takes_images:
            mean, std = input_spec.preprocessing.require_normalization()
            self.mean = nn.Buffer(255 * torch.tensor(mean).view(3, 1, 1))
            self.std = nn.Buffer(255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.takes_images:
            # Normalization is not folded into the stem, whose zero padding applies after the mean
            # is subtracted. The cast is first, since it is TensorRT's only operation on uint8.
            inputs = [(inputs[0].float().permute(0, 3, 1, 2).contiguous() - self.mean) / self.std]
        return self.network.trace_outputs(*inputs)


class _OnnxTracingWrapper(_TracingWrapper):
    """A wrapper that also substitutes the operators that have no exact ONNX translation."""

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        with OperatorSubstitution():
            return super().forward(inputs)


class StockConversionWrapper(nn.Module):
    """A wrapper for PyTorch converters, which maps NCHW tensors to a tuple of the outputs only."""

    def __init__(self, model: ModelAdapter, input_spec: InputSpec, output_count: int) -> None:
        super().__init__()
        self.traced = _TracingWrapper(model, input_spec)
        self.output_count = output_count
        self.to("cpu", torch.float32).eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = (inputs[0].permute(0, 2, 3, 1),) if self.traced.takes_images else inputs
        return tuple(self.traced(list(inputs))[-self.output_count :])


def trace_to_onnx(
    model: ModelAdapter, input_spec: InputSpec, output_names: Sequence[str] = (OUTPUT_NAME,)
) -> onnx.ModelProto:
    """Return the simplified ONNX graph of `model`, with a dynamic batch axis.

    `model` must be a fused copy, since it is moved to the CPU and to FP32 in place. The output of
    each block keeps the block's name, as an intermediate value.
    """
    traced = export_with_block_outputs(model, input_spec, output_names)
    # The metadata contains stack traces, and therefore the user's paths.
    ClearMetadataAndDocStringPass()(traced)
    traced.ir_version = IR_VERSION
    normalize_ceil_mode(traced)
    proto = _simplify_graph(traced)
    block_outputs = slice(-len(output_names))
    proto.graph.value_info.extend(proto.graph.output[block_outputs])
    del proto.graph.output[block_outputs]
    del proto.metadata_props[:]
    validate_graph(proto, "The exported graph")
    return proto


def export_with_block_outputs(
    model: ModelAdapter, input_spec: InputSpec, output_names: Sequence[str]
) -> ir.Model:
    # With one sample, torch.export would specialize the batch size to 1.
    example_inputs = select_samples(input_spec.generate_probes(), slice(2))
    dynamic_shapes = [
        {0: "batch", **dict(zip(axes, ("height", "width"), strict=False))}
        for _, axes in input_spec.list_sample_shapes()
    ]
    with (
        translate_user_errors("write the model as ONNX"),
        suppress_library_output("torch"),
        suppress_library_output("torch.onnx"),
    ):
        program = torch.onnx.export(
            _OnnxTracingWrapper(model, input_spec).to("cpu", torch.float32).eval(),
            (list(map(torch.from_numpy, example_inputs.values())),),
            input_names=list(example_inputs),
            output_names=[*model.block_names, *output_names],
            dynamic_shapes=(dynamic_shapes,),
            opset_version=OPSET,
            dynamo=True,
            custom_translation_table={torch.ops.repmaf.nms_mask.default: translate_nms_mask},
            verbose=False,
        )
    assert program is not None
    traced: ir.Model = program.model
    return traced


def _simplify_graph(model: ir.Model) -> onnx.ModelProto:
    import onnxsim  # Imported here, since timing a checkpoint on PyTorch does not require it.

    # Fusing a Pad into a pool with ceil_mode changes the pool's last window.
    skipped = ["fuse_pad_into_pool"] if any(map(uses_ceil_mode, model.graph)) else None
    with translate_library_errors("onnxsim", "simplify"):
        proto: onnx.ModelProto = onnxsim.simplify(
            ir.to_proto(model), skipped_optimizers=skipped, certify=False
        )[0]
    return proto
