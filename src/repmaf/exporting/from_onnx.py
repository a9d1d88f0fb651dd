"""A source ONNX file, which has no manifest, as the source of an export."""

import math
from collections.abc import Iterator
from importlib.util import find_spec

import onnx_ir as ir

from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.errors import InputError
from repmaf.exporting.onnx_import import GraphImporter
from repmaf.exporting.settings import ExportSettings
from repmaf.exporting.sources import ExportSource, SourceGraph
from repmaf.fusion.onnx_candidates import has_fusion_candidates
from repmaf.fusion.report import FusionLog, FusionReport
from repmaf.graph.interface import add_image_normalization
from repmaf.graph.validation import validate_graph
from repmaf.manifest.inputs import DynamicSize, InputSpec
from repmaf.manifest.schema import Manifest, get_installed_versions
from repmaf.manifest.sizes import choose_other_sizes, list_requested_sizes
from repmaf.options.export import ExportOptions
from repmaf.verification.onnx_reference import compute_source_reference
from repmaf.verification.onnx_source import SourceModel
from repmaf.verification.parity import ParityReference
from repmaf.verification.tolerance import create_tolerance_override

_FIXED_BATCH_NOTE = "The graph is valid only for a batch size of 1, so the export has that limit."
_NO_FUSION_NOTE = "Parallel branches were not fused, since PyTorch is not installed."


class OnnxFileSource(ExportSource):
    """A source ONNX file. torch is imported only to fuse branches, or to add NMS."""

    def __init__(self, model: SourceModel) -> None:
        self.input_spec = model.inputs.spec
        self.data_paths = model.file.data_paths
        self._model = model

    def build_graph(self, settings: ExportSettings) -> SourceGraph:
        source = self._model
        options = settings.options
        threads = settings.threads
        input_spec = self.input_spec.copy_with(kind=settings.input_kind)
        if input_spec.kind == "image" and input_spec.preprocessing.mean is None:
            raise InputError(
                f"{source.file.path} doesn't record the normalization of its images. Add --mean "
                "R,G,B and --std R,G,B, or --input tensor."
            )
        options.progress.update("Fusing and exporting", 0)
        if options.is_size_dynamic:
            dynamic_size = _resolve_dynamic_size(source, options, threads)
            input_spec = input_spec.copy_with(dynamic_size=dynamic_size)
        manifest = build_source_manifest(source, input_spec, threads)
        expected = ParityReference.from_manifest(manifest)
        if settings.precision == "fp32":
            expected = expected.replace_tolerance(create_tolerance_override(options.tolerance))
        model, simplifier = GraphImporter(source, expected, threads).import_graph()
        if settings.precision != "fp32" and (subgraph_node := _find_control_flow(model)):
            raise InputError(
                f"{source.file.path} has control flow, in {subgraph_node.op_type} "
                f"{subgraph_node.name}, which only an FP32 export supports. Add --precision fp32."
            )

        notes = list(_describe_interface_changes(source, input_spec))
        if isinstance(model.graph.inputs[0].shape[0], int):  # type: ignore[index]
            notes.append(_FIXED_BATCH_NOTE)
        log = FusionLog()
        if has_fusion_candidates(model.graph):
            if find_spec("torch"):
                from repmaf.fusion.onnx_pass import fuse_onnx_graph  # Imports torch.

                log = fuse_onnx_graph(model, simplifier.annotate_shapes(model))
                simplifier.annotate_shapes(model)
            else:
                notes.append(_NO_FUSION_NOTE)
        fusion = _build_fusion_report(source.file.model, model, log)
        if input_spec.kind == "image":
            add_image_normalization(model, *input_spec.preprocessing.require_normalization())
        proto = ir.to_proto(model)
        validate_graph(proto, f"The graph of {source.file.path}")
        return SourceGraph(proto, manifest, fusion, notes=tuple(notes))


def build_source_manifest(source: SourceModel, input_spec: InputSpec, threads: int) -> Manifest:
    """Return the manifest of an FP32 ONNX export of `source`, with its reference."""
    return Manifest(
        format=GRAPH_BACKEND.name,
        precision="fp32",
        source=source.file.describe_source(),
        input=input_spec,
        task=source.task,
        postprocessing=source.postprocessing,
        labels=source.labels,
        explicit_labels=source.explicit_labels,
        tools=get_installed_versions("onnx", "onnxruntime"),
        reference=compute_source_reference(source, input_spec, threads),
    )


def _resolve_dynamic_size(source: SourceModel, options: ExportOptions, threads: int) -> DynamicSize:
    """Return the sizes to check, and the smallest multiple of the sides at which `source` runs."""
    spec = source.inputs.spec
    if not source.inputs.has_symbolic_size:
        raise InputError(
            f"{source.file.path} has a fixed height and width. For --dynamic-size, export it with "
            "symbolic ones, or export the checkpoint."
        )
    sizes = list_requested_sizes(options.sizes or (), spec.size)
    common_divisor = math.gcd(*spec.size, *(side for size in sizes for side in size))
    reason = ""
    with source.open_session(threads) as session:
        for multiple in (x for x in range(1, common_divisor + 1) if common_divisor % x == 0):
            other_sizes = tuple(sizes) or choose_other_sizes(spec.size, multiple)
            for height, width in (*other_sizes, tuple(x + multiple for x in spec.size)):
                try:
                    session.run(spec.replace_size((height, width)).build_example_inputs(1))
                except InputError as error:
                    reason = f"at {height}x{width}, {error}"
                    break
            else:
                return DynamicSize(sizes=other_sizes, multiple=multiple)
    raise InputError(f"--dynamic-size can't export {source.file.path}: {reason}")


def _find_control_flow(model: ir.Model) -> ir.Node | None:
    return next((node for node in model.graph if node.op_type in ("If", "Loop", "Scan")), None)


def _describe_interface_changes(source: SourceModel, input_spec: InputSpec) -> Iterator[str]:
    """Yield a note for each way in which code that runs the source file must change."""
    names = [*zip(source.inputs.names, input_spec.names, strict=True)]
    names += [] if source.postprocessing.nms else source.output_names.items()
    if renamed := [f"{old} is now {new}" for old, new in names if old != new]:
        yield f"Names: {', '.join(renamed)}."
    dtype = "uint8" if source.inputs.is_uint8 else "float32"
    layout = "NHWC" if source.inputs.is_nhwc else "NCHW"
    exported_form = "uint8 NHWC" if input_spec.kind == "image" else "float32 NCHW"
    if f"{dtype} {layout}" != exported_form:
        yield f"The input differs from the source file's, which is {dtype} {layout}."


def _build_fusion_report(before: ir.Model, after: ir.Model, log: FusionLog) -> FusionReport:
    return FusionReport(
        parameters_before=_count_parameters(before),
        parameters_after=_count_parameters(after),
        convolutions_before=_count_convolutions(before),
        convolutions_after=_count_convolutions(after),
        fused=log.fused,
        unfused=log.unfused,
    )


def _count_parameters(model: ir.Model) -> int:
    """Return the number of float values in the initializers and the Constant nodes of `model`."""
    outputs = (value for node in model.graph for value in node.outputs)
    values = (*model.graph.initializers.values(), *outputs)
    tensors = filter(None, map(ir.convenience.get_const_tensor, values))
    return sum(tensor.size for tensor in tensors if tensor.dtype.is_floating_point())


def _count_convolutions(model: ir.Model) -> int:
    return sum(node.op_type == "Conv" for node in model.graph.all_nodes())
