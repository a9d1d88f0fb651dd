"""Tracing a checkpoint to ONNX, and its stock exports. This module imports torch."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import torch

from repmaf.backends.onnx.artifact import embed_manifest
from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.backends.runtimes import get_default_runtime
from repmaf.backends.spec import BackendSpec
from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.errors import InputError
from repmaf.exporting.settings import ExportSettings
from repmaf.exporting.sources import ExportSource, SourceGraph
from repmaf.exporting.traced_model import TracedModel
from repmaf.exporting.tracing import StockConversionWrapper, trace_to_onnx
from repmaf.fusion.dynamic_size import resolve_dynamic_sizes
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import DynamicSize, InputSpec
from repmaf.manifest.schema import Manifest, get_installed_versions
from repmaf.manifest.sizes import list_requested_sizes
from repmaf.manifest.tensors import TensorSpec
from repmaf.options.export import ExportOptions
from repmaf.types import Precision, Size
from repmaf.utils.files import write_atomically
from repmaf.verification.checkpoint_reference import compute_gpu_reference
from repmaf.verification.torch_reference import compute_reference


class CheckpointSource(ExportSource):
    """A checkpoint file, a named model or a module in memory, as `options` describe it."""

    def __init__(self, options: ExportOptions) -> None:
        checkpoint = resolve_checkpoint(
            options.source, options.to_checkpoint_options(), options.example
        )
        self.input_spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
        self._checkpoint = checkpoint

    def build_graph(self, settings: ExportSettings) -> SourceGraph:
        checkpoint = self._checkpoint
        input_spec = self.input_spec.copy_with(kind=settings.input_kind)
        if input_spec.kind == "image":
            input_spec.preprocessing.require_normalization()
        settings.options.progress.update("Fusing and exporting", 0)
        if settings.options.is_size_dynamic:
            input_spec = _add_dynamic_size(checkpoint, input_spec, settings.options.sizes or ())
        model = TracedModel(checkpoint, input_spec)
        manifest = _build_manifest(checkpoint, input_spec, model.output_specs, settings.threads)
        proto = model.trace_graph()
        runtime = get_default_runtime(settings.backend.name)
        gpu_reference = compute_gpu_reference(
            runtime, checkpoint, input_spec, settings.threads, manifest.reference
        )
        return SourceGraph(proto, manifest, model.fusion, gpu_reference, checkpoint.notes, model)


def _add_dynamic_size(
    checkpoint: Checkpoint, input_spec: InputSpec, requested_sizes: Sequence[Size]
) -> InputSpec:
    """Return `input_spec` with the sizes at which the graph of `checkpoint` is valid."""
    example = input_spec.to_tensor_input().build_example_inputs(2).values()
    if not any(values.ndim == 4 for values in example):
        raise InputError(
            "--dynamic-size requires an input of shape [batch, channels, height, width]."
        )
    other_sizes = list_requested_sizes(requested_sizes, input_spec.size)
    sizes, multiple = resolve_dynamic_sizes(
        checkpoint.model.get_root_module(), list(map(torch.from_numpy, example)), other_sizes
    )
    return input_spec.copy_with(dynamic_size=DynamicSize(sizes=sizes, multiple=multiple))


def trace_checkpoint(
    checkpoint: Checkpoint, input_spec: InputSpec, threads: int
) -> tuple[onnx.ModelProto, Manifest, FusionReport]:
    """Fuse `checkpoint`, and return its FP32 graph, the graph's manifest and the fusion report."""
    model = TracedModel(checkpoint, input_spec)
    manifest = _build_manifest(checkpoint, input_spec, model.output_specs, threads)
    return model.trace_graph(), manifest, model.fusion


def write_stock_onnx(
    checkpoint: Checkpoint, input_spec: InputSpec, threads: int, path: Path
) -> None:
    """Write the baseline export of `checkpoint` to `path`: branch fusion, torch.onnx, onnxsim."""
    output_specs = checkpoint.model.get_output_specs(checkpoint.preprocessing)
    manifest = _build_manifest(checkpoint, input_spec, output_specs, threads)
    output_names = [output.name for output in manifest.outputs]
    proto = trace_to_onnx(checkpoint.model.build_stock_form(), input_spec, output_names)
    embed_manifest(proto, manifest)
    write_atomically(path, proto.SerializeToString())


def write_stock_conversion(
    checkpoint: Checkpoint,
    manifest: Manifest,
    backend: BackendSpec,
    precision: Precision,
    path: Path,
) -> None:
    """Write the stock form of `checkpoint` with a converter that reads PyTorch modules.

    `manifest` is that of any export of `checkpoint`, and provides the inputs and the reference.
    """
    exporter = backend.module_exporter
    exporter.require_tools()
    module = StockConversionWrapper(
        checkpoint.model.build_stock_form(), manifest.input, len(manifest.outputs)
    )
    manifest = manifest.copy_with(
        format=backend.name,
        precision=precision,
        batches=exporter.resolve_batch_sizes("tensor", (), None, len(manifest.input.names)),
        quantization=None,
        kept_fp32=(),
    )
    exporter.export_module(module, manifest, path)


def _build_manifest(
    checkpoint: Checkpoint,
    input_spec: InputSpec,
    output_specs: tuple[TensorSpec, ...],
    threads: int,
) -> Manifest:
    model = checkpoint.model
    return Manifest(
        format=GRAPH_BACKEND.name,
        precision="fp32",
        source=checkpoint.source,
        input=input_spec,
        task=model.task,
        postprocessing=model.postprocessing,
        labels=checkpoint.labels,
        explicit_labels=checkpoint.explicit_labels,
        held_out=checkpoint.held_out,
        tools=get_installed_versions("torch", "onnx", "onnxscript", "onnxsim", "onnxruntime"),
        reference=compute_reference(model, input_spec, output_specs, threads),
    )
