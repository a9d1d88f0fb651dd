"""Export through pnnx to ncnn's .param and .bin files.

pnnx reads TorchScript, since its ONNX front end miscompiles ViT attention and skips ReduceMax.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from repmaf.backends.constraints import require_single_sample
from repmaf.backends.ncnn.artifact import get_weights_path, write_manifest
from repmaf.backends.ncnn.param import Layer, format_layers
from repmaf.errors import RuntimeUnavailableError
from repmaf.manifest.schema import Manifest, get_installed_versions

if TYPE_CHECKING:
    from torch import nn

resolve_batch_sizes = require_single_sample

_PASS_THROUGH_TYPES = ("Input", "Split")


def require_tools() -> None:
    if not (find_spec("pnnx") and find_spec("ncnn")):
        raise RuntimeUnavailableError("ncnn's tools are missing. Run `pip install ncnn pnnx`.")
    import torch

    if not hasattr(torch.jit, "trace"):
        raise RuntimeUnavailableError(
            f"pnnx reads TorchScript, which PyTorch {torch.__version__} can't trace. "
            'Run `pip install "torch<2.15"`.'
        )


def export_graph(graph: onnx.ModelProto, manifest: Manifest, path: Path, destination: Path) -> None:
    from repmaf.backends.ncnn import int8, precision, rules
    from repmaf.backends.ncnn.conversion import run_pnnx
    from repmaf.backends.ncnn.shapes import make_shapes_static
    from repmaf.backends.torch_graph.module import TorchGraph
    from repmaf.backends.torch_graph.preparation import prepare_graph

    graph, integer_weights = int8.remove_qdq(graph) if manifest.quantization else (graph, [])
    prepared = prepare_graph(graph, manifest.input, rules.RULES)
    rules.bypass_output_conversions(prepared)
    rules.require_float_blobs(prepared)
    module = TorchGraph(prepared, "ncnn")
    weights_path = get_weights_path(path)
    weights = [buffer.numpy() for buffer in module.buffers() if buffer.ndim > 1]
    is_fp16 = manifest.precision == "fp16"
    all_fit = all(map(precision.fits_fp16, weights))
    layers = run_pnnx(module, manifest.input, weights_path, fp16_weights=is_fp16 and all_fit)
    precision.force_fp32(layers)
    make_shapes_static(layers, weights_path, manifest.input)
    if integer_weights:
        int8.convert_layers_to_int8(layers, weights_path, integer_weights)
    if is_fp16:
        fp32_layers = precision.find_fp32_layers(layers, weights_path, manifest.input, weights)
        layers = precision.allow_fp16(layers, fp32_layers)
        if not all_fit:
            precision.store_weights_in_fp16(weights_path, layers, weights)
        names = tuple(layer.name for layer in fp32_layers if layer.type not in _PASS_THROUGH_TYPES)
        manifest = manifest.copy_with(kept_fp32=names)
    _write_param_and_manifest(layers, manifest, path)


def export_module(module: "nn.Module", manifest: Manifest, path: Path) -> None:
    """Write the stock conversion of `module`, which takes NCHW tensors and returns a tuple."""
    from repmaf.backends.ncnn.conversion import run_pnnx
    from repmaf.backends.ncnn.precision import force_fp32

    is_fp16 = manifest.precision == "fp16"
    layers = run_pnnx(module, manifest.input, get_weights_path(path), fp16_weights=is_fp16)
    if not is_fp16:
        force_fp32(layers)
    _write_param_and_manifest(layers, manifest, path)


def _write_param_and_manifest(layers: list[Layer], manifest: Manifest, path: Path) -> None:
    path.write_bytes(format_layers(layers).encode())
    tools = manifest.tools | get_installed_versions("pnnx")
    write_manifest(path, manifest.copy_with(tools=tools))
