"""LiteRT and ncnn, each compared with its stock conversion."""

import repmaf
from repmaf.backends.registry import BACKENDS
from repmaf.cli.formatting import format_interval
from sections.inputs import THREADS, Inputs, Rows, format_speedup, format_throughput
from sections.timm_models import save_seeded_model


def measure_mobile_runtimes(inputs: Inputs) -> Rows:
    """Yield the error, throughput and speedup of each model on each runtime."""
    yield "model", "runtime", "error", "images/s", "over stock"
    for name, weights, model in [
        ("full", inputs.full_checkpoint, None),
        ("narrow", inputs.narrow_checkpoint, None),
        ("`mobileone_s0`", save_seeded_model(inputs, "mobileone_s0")[1], "timm:mobileone_s0"),
    ]:
        plain = repmaf.export(weights, inputs.work_directory / "mobile.onnx", model=model).path
        for format in ("litert", "ncnn"):
            path = plain.with_suffix(BACKENDS[format].suffixes[0])
            repmaf.export(plain, path, format=format)
            options = {"checkpoint": weights, "factory": model, "threads": THREADS, "seconds": 3}
            measurement, _ = repmaf.bench(path, compare=True, **options).measurements
            speed = format_throughput(measurement), format_speedup(measurement.speedup)
            yield name, f"`{format}`", f"{measurement.parity.error:.1e}", *speed


def measure_litert_int8(inputs: Inputs) -> Rows:
    """Yield the accuracy of the full model in INT8 on LiteRT."""
    yield "images", "top-1", "the checkpoint's", "points lost"
    path = inputs.work_directory / "int8.tflite"
    repmaf.export(inputs.plain_onnx, path, format="litert", precision="int8", data=inputs.data)
    gate = repmaf.verify(path, checkpoint=inputs.full_checkpoint, data=inputs.data).accuracy.gate
    yield (
        f"{gate.images:,}",
        f"{gate.after:.2f}%",
        f"{gate.before:.2f}%",
        format_interval(gate.drop, ".2f"),
    )


SECTIONS = {"mobile": measure_mobile_runtimes, "litert_int8": measure_litert_int8}
