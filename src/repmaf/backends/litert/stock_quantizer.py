"""The stock INT8 quantizer for LiteRT files."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from repmaf.backends.litert.session import to_channels_last
from repmaf.manifest.tensors import Tensors, iterate_samples
from repmaf.utils.suppression import capture_native_stderr, suppress_library_output


def quantize_with_ai_edge(source: Path, calibration_batches: Sequence[Tensors]) -> list[Path]:
    """Quantize `source` with AI Edge Quantizer's static recipe, with float inputs and outputs."""
    samples = [
        {name: x if x.dtype == np.uint8 else to_channels_last(x) for name, x in sample.items()}
        for batch in calibration_batches
        for sample in iterate_samples(batch)
    ]
    with suppress_library_output("absl"), capture_native_stderr(), redirect_stdout(StringIO()):
        from ai_edge_quantizer import quantizer, recipe

        tool = quantizer.Quantizer(source.read_bytes(), recipe.static_wi8_ai8())
        for operation in ("INPUT", "OUTPUT"):
            tool.update_quantization_recipe(".*", operation, algorithm_key="no_quantize")
        quantized = tool.quantize(tool.calibrate({"serving_default": samples}))
    path = source.with_suffix(".int8.tflite")
    # A large model has its buffers after the FlatBuffer, where the manifest isn't looked for.
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(quantized.quantized_model))
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    return [path]
