"""The MIL program of a PyTorch module, from coremltools' own front end."""

from typing import Any

import torch
from torch import nn

from repmaf.backends.coreml.artifact import import_coremltools, to_mil_name
from repmaf.backends.coreml.features import (
    get_feature_dtype,
    get_minimum_target,
    list_input_features,
)
from repmaf.backends.library_errors import translate_library_errors
from repmaf.manifest.schema import Manifest
from repmaf.utils.suppression import suppress_library_output


def convert_module(module: nn.Module, manifest: Manifest) -> Any:
    """Return the unoptimized FP32 program of `module`, with the names and shapes of `manifest`."""
    ct = import_coremltools()
    program = ct.convert(
        _capture_module(module, manifest),
        inputs=[feature.build_type() for feature in list_input_features(manifest)],
        outputs=[
            ct.TensorType(to_mil_name(output.name), dtype=get_feature_dtype(output.dtype))
            for output in manifest.outputs
        ],
        convert_to="milinternal",
        minimum_deployment_target=get_minimum_target(manifest),
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline(["common::update_output_dtypes"]),
    )
    # coremltools can't add a classifier's outputs to a program that declares their types.
    program.functions["main"].output_types = None
    return program


def _capture_module(module: nn.Module, manifest: Manifest) -> Any:
    # With one sample, torch.export would specialize the batch size to 1.
    batch_size = min(max(manifest.batches.listed), 2)
    inputs = tuple(map(torch.from_numpy, manifest.input.build_example_inputs(batch_size).values()))
    if manifest.input.kind == "image":
        inputs = (inputs[0].permute(0, 3, 1, 2).contiguous().float(),)
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, feature in zip(inputs, list_input_features(manifest), strict=True):
        shapes[tensor] = dict.fromkeys(feature.dynamic_axes, torch.export.Dim.DYNAMIC)
    with translate_library_errors("torch.export", "capture"), suppress_library_output("torch"):
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        return program.run_decompositions({})
