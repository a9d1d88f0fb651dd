"""The stock INT8 quantizers for ONNX files, configured as their documentation advises."""

import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from repmaf.manifest.tensors import Tensors, iterate_samples
from repmaf.timing.machine import is_x86_without_vnni
from repmaf.utils.suppression import suppress_library_output


def quantize_with_ort(source: Path, calibration_batches: Sequence[Tensors]) -> list[Path]:
    """Quantize `source` with ONNX Runtime's static quantizer."""
    from onnxruntime import quantization

    path = source.with_suffix(".ort.onnx")
    remaining_batches = iter(calibration_batches)

    class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Tensors | None:
            return next(remaining_batches, None)

    with suppress_library_output(logging.root.name):
        quantization.quantize_static(
            source,
            path,
            CalibrationReader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=is_x86_without_vnni(),  # Prevents saturation.
        )
    return [path]


def quantize_with_nncf(source: Path, calibration_batches: Sequence[Tensors]) -> list[Path]:
    """Quantize `source` with NNCF, to OpenVINO's own format."""
    path = source.with_suffix(".nncf.xml")
    samples = [sample for batch in calibration_batches for sample in iterate_samples(batch)]
    with suppress_library_output("nncf"), redirect_stdout(StringIO()):  # NNCF prints progress bars.
        import nncf
        import openvino

        model = openvino.Core().read_model(source)
        quantized = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples))
        openvino.save_model(quantized, path, compress_to_fp16=False)
    return [path, path.with_suffix(".bin")]
