"""A source ONNX file as the stock baseline of `bench`."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from repmaf.backends.onnx.artifact import embed_manifest
from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.errors import InputError
from repmaf.exporting.onnx_import import adapt_interface
from repmaf.graph.interface import add_image_normalization
from repmaf.manifest.schema import Manifest
from repmaf.utils.files import write_atomically
from repmaf.verification.onnx_source import SourceModel


def write_source_baseline(source: SourceModel, manifest: Manifest, path: Path) -> None:
    """Write the graph of `source` to `path`, with only its inputs and outputs changed.

    `manifest` is that of any export of `source`, and provides those and the reference.
    """
    input_spec = manifest.input.copy_with(dynamic_size=None)
    takes_pixels = input_spec.kind == "image"
    keeps_input = takes_pixels and source.inputs.is_uint8 and source.inputs.is_nhwc
    model = adapt_interface(source, input_spec, find_fixed_batch_size(source), keeps_input)
    if takes_pixels and not keeps_input:
        add_image_normalization(model, *input_spec.preprocessing.require_normalization())
    ShapeInferencePass(strict_mode=False)(model)
    proto = ir.to_proto(model)
    stock_manifest = Manifest(
        format=GRAPH_BACKEND.name,
        precision="fp32",
        source=manifest.source,
        input=input_spec,
        task=manifest.task,
        postprocessing=manifest.postprocessing,
        labels=manifest.labels,
        tools=manifest.tools,
        reference=manifest.reference.copy_with(blocks={}, other_sizes=()),
    )
    embed_manifest(proto, stock_manifest)
    write_atomically(path, proto.SerializeToString())


def find_fixed_batch_size(source: SourceModel) -> int | None:
    """Return the declared batch size of `source`, or 1 if it is symbolic but a batch of 2 fails."""
    if source.inputs.batch_size:
        return source.inputs.batch_size
    model = replace(source, inputs=replace(source.inputs, batch_size=2))
    try:
        with model.open_session(1) as session:
            session.run(source.inputs.spec.build_example_inputs(2))
    except InputError:
        return 1
    return None
