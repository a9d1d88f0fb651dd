"""Export through litert-torch to one LiteRT file, which is NHWC at batch 1."""

import io
import shlex
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from repmaf.backends.constraints import require_single_sample
from repmaf.backends.library_errors import translate_library_errors
from repmaf.errors import RuntimeUnavailableError
from repmaf.manifest.schema import Manifest, get_installed_versions
from repmaf.utils.suppression import capture_native_stderr, suppress_library_output

if TYPE_CHECKING:
    from torch import nn

resolve_batch_sizes = require_single_sample

# Installed with --no-deps: a dependency pins typing-extensions below pydantic's minimum version.
CONVERTER_REQUIREMENTS = ("litert-torch==0.10.*", "litert-converter==0.5.*")


def require_tools() -> None:
    if not find_spec("litert_torch"):
        raise RuntimeUnavailableError(
            "LiteRT's converter is missing. On x86-64 Linux or an Apple silicon Mac, run "
            '`pip install "repmaf[litert]"` and then '
            f"`pip install --no-deps {shlex.join(CONVERTER_REQUIREMENTS)}`."
        )


def export_graph(graph: onnx.ModelProto, manifest: Manifest, path: Path, destination: Path) -> None:
    from repmaf.backends.litert import builtin_operators
    from repmaf.backends.litert.rules import RULES
    from repmaf.backends.torch_graph.module import TorchGraph
    from repmaf.backends.torch_graph.preparation import prepare_graph
    from repmaf.backends.torch_graph.quantization import duplicate_dequantizations

    prepared = prepare_graph(graph, manifest.input, RULES)
    duplicate_dequantizations(prepared)
    export_module(TorchGraph(prepared, "LiteRT", builtin_operators.TRANSLATIONS), manifest, path)


def export_module(module: "nn.Module", manifest: Manifest, path: Path) -> None:
    """Convert `module`, which maps NCHW tensors to a tuple, and write it to `path`."""
    from repmaf.backends.litert.postprocessing import postprocess_model
    from repmaf.backends.torch_graph.module import Uint8InputWrapper, build_example_inputs

    example = build_example_inputs(manifest.input)
    feature_map_inputs = [index for index, x in enumerate(example) if x.ndim == 4]
    feature_map_outputs = [index for index, x in enumerate(manifest.outputs) if len(x.shape) == 3]
    example = [x.permute(0, 2, 3, 1).contiguous() if x.ndim == 4 else x for x in example]
    with (
        translate_library_errors("litert-torch", "convert"),
        capture_native_stderr(),
        suppress_library_output("torch"),
        redirect_stdout(io.StringIO()),
    ):
        import litert_torch
        from litert_torch.quantize import pt2e_quantizer, quant_config

        quantization_config = None
        if manifest.quantization:  # This only declares that the graph has Q/DQ nodes.
            static_config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
            quantization_config = quant_config.QuantConfig(
                pt2e_quantizer=pt2e_quantizer.PT2EQuantizer().set_global(static_config)
            )
        nhwc_module = litert_torch.to_channel_last_io(
            module, args=feature_map_inputs, outputs=feature_map_outputs
        )
        if manifest.quantization and manifest.quantization.full_integer:
            example = [x.float() for x in example]  # The converter makes it an int8 input.
        elif manifest.input.kind == "image":
            nhwc_module = Uint8InputWrapper(nhwc_module)
        converted = litert_torch.convert(
            nhwc_module.eval(),
            tuple(example),
            quant_config=quantization_config,
            enable_x64=_has_int64(manifest),
        )
        content = converted.model_content()
    tools = manifest.tools | get_installed_versions("litert-torch", "litert-converter")
    path.write_bytes(postprocess_model(content, manifest.copy_with(tools=tools)))


def _has_int64(manifest: Manifest) -> bool:
    return any(x.dtype == "int64" for x in (*manifest.input.tensors, *manifest.outputs))
