"""Converting the graph of a source ONNX file to the form of a traced checkpoint.

That form has repmaf's input and output names, NCHW inputs, the pinned opset, a dynamic batch axis,
folded constants and the shape of each value.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.onnx.session import OrtSession
from repmaf.errors import InputError
from repmaf.graph import interface
from repmaf.graph.opset import OPSET, convert_to_pinned_opset
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.optimization.dynamic_batch import make_batch_dynamic
from repmaf.optimization.simplification import BATCH_DIMENSION, GraphSimplifier
from repmaf.verification.onnx_source import SourceModel
from repmaf.verification.parity import ParityReference, measure_probe_errors

_SIZE_DIMENSIONS = ("height", "width")
_MAX_ERROR_RATIO = 2  # Of the errors at two batch sizes, if both are rounding errors.


def adapt_interface(
    source: SourceModel, input_spec: InputSpec, batch_size: int | None, keeps_input: bool = False
) -> ir.Model:
    """Return the graph of `source` with repmaf's input and output names, and nothing else changed.

    Args:
        source: The file.
        input_spec: The names and shapes of the inputs.
        batch_size: The batch size, or None for a symbolic one.
        keeps_input: Whether the input already has the layout and type of `input_spec`. Otherwise,
            it becomes a float32 NCHW tensor.
    """
    model = source.file.model.clone()
    interface.rename_interface(model, input_spec.names, source.output_names)
    if not keeps_input:
        input_spec = input_spec.to_tensor_input()
        if source.inputs.is_uint8:
            interface.convert_input_to_float(model)
        if source.inputs.is_nhwc:
            interface.convert_input_to_nchw(model)
    _set_input_shapes(model, input_spec, batch_size)
    return model


class GraphImporter:
    """The conversion of one source file.

    Args:
        source: The file.
        expected: Its reference, whose input spec has the sizes that the graph must support.
        threads: The thread count of the sessions.
    """

    def __init__(self, source: SourceModel, expected: ParityReference, threads: int) -> None:
        self._source = source
        self._expected = expected
        self._input_spec = expected.input.to_tensor_input()
        self._threads = threads

    def import_graph(self) -> tuple[ir.Model, GraphSimplifier]:
        """Return the converted graph, and the simplifier for its batch sizes.

        The batch axis is dynamic only if the samples stay independent. Otherwise, its size is 1.

        Raises:
            InputError: If the opset can't be converted, or the batch size is fixed above 1 and
                can't be changed.
        """
        simplifier = self._create_simplifier(None)
        for build_candidate in self._iterate_dynamic_candidates():
            with suppress(InputError):  # The candidate fails on a batch of another size.
                model = self._append_nms(simplifier.simplify_model(build_candidate()), simplifier)
                if self._is_batch_invariant(model):
                    return model, simplifier
        model = self._fixed_batch_model
        if (batch_size := self._source.inputs.batch_size or 1) > 1:
            raise InputError(
                f"{self._source.file.path} has a fixed batch size of {batch_size}, and its graph "
                "is not valid for another. Export it with a batch size of 1, or a dynamic one."
            )
        simplifier = self._create_simplifier(1)
        return self._append_nms(model, simplifier), simplifier

    def _iterate_dynamic_candidates(self) -> Iterator[Callable[[], ir.Model]]:
        batch_size = self._source.inputs.batch_size
        if batch_size is None:
            model = self._convert_opset(None)
            yield lambda: model
        # A file that declares a symbolic batch size may still have a constant 1 in a Reshape.
        fixed_model = self._fixed_batch_model
        yield lambda: make_batch_dynamic(fixed_model, batch_size or 1)

    @cached_property
    def _fixed_batch_model(self) -> ir.Model:
        batch_size = self._source.inputs.batch_size or 1
        return self._create_simplifier(batch_size).simplify_model(self._convert_opset(batch_size))

    def _convert_opset(self, batch_size: int | None) -> ir.Model:
        model = adapt_interface(self._source, self._input_spec, batch_size)
        with translate_library_errors("ONNX", f"convert to opset {OPSET}"):
            return convert_to_pinned_opset(model)

    def _create_simplifier(self, batch_size: int | None) -> GraphSimplifier:
        spec = self._input_spec
        samples = [spec.build_example_inputs(x) for x in ((batch_size,) if batch_size else (1, 2))]
        samples += [
            spec.replace_size(size).build_example_inputs(batch_size or 1) for size in spec.sizes[1:]
        ]
        return GraphSimplifier(samples, self._threads)

    def _append_nms(self, model: ir.Model, simplifier: GraphSimplifier) -> ir.Model:
        postprocessing = self._source.postprocessing
        if not (postprocessing.nms and postprocessing.box_layout):
            return model
        from repmaf.exporting.nms_head import append_nms_head, trace_nms_head  # Imports torch.

        shape = simplifier.annotate_shapes(model)[model.graph.outputs[0]]
        head = trace_nms_head(shape[1:], postprocessing.box_layout, postprocessing.nms)
        return simplifier.simplify_model(append_nms_head(model, head))

    def _is_batch_invariant(self, model: ir.Model) -> bool:
        """Return whether `model` is as close to the reference at batch size 2 as at batch size 1.

        A difference at both has another cause, which the export's own parity check reports.
        """
        if not all(x.shape and x.shape[0] == BATCH_DIMENSION for x in model.graph.outputs):
            return False
        expected = replace(self._expected, input=self._input_spec)
        with OrtSession(serialize_model(model), self._threads) as session:
            error = max(measure_probe_errors(session, expected, [2])[2])
            if error <= expected.get_tolerance("fp32").value:
                return True
            single_error = max(measure_probe_errors(session, expected, [1])[1])
        return math.isfinite(error) and error <= _MAX_ERROR_RATIO * single_error


def _set_input_shapes(model: ir.Model, input_spec: InputSpec, batch_size: int | None) -> None:
    shapes = input_spec.list_sample_shapes()
    for value, (shape, dynamic_axes) in zip(model.graph.inputs, shapes, strict=True):
        names = dict(zip(dynamic_axes, _SIZE_DIMENSIONS, strict=False))
        dimensions = (names.get(axis, size) for axis, size in enumerate(shape, 1))
        value.shape = ir.Shape([batch_size or BATCH_DIMENSION, *dimensions])
