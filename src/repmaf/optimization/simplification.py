"""Simplification of a graph from another exporter to the form that passes and converters expect.

ONNX's shape inference stops at most shape arithmetic, so shapes are measured by running the graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from repmaf.backends.onnx.session import OrtSession, translate_ort_errors
from repmaf.graph.attributes import decode_window_axes, encode_pads
from repmaf.graph.builder import GraphBuilder, replace_value, run_cleanup_passes
from repmaf.graph.dataflow import analyze_dataflow
from repmaf.graph.opset import IR_VERSION, OPSET
from repmaf.graph.pooling import normalize_ceil_mode
from repmaf.manifest.tensors import Tensors, get_batch_size
from repmaf.utils.files import create_temporary_directory

BATCH_DIMENSION = "batch"
# Fusing a Pad into a pool changes the border of a MaxPool, and the last window with ceil_mode.
_DISABLED_OPTIMIZERS = ("Pad_Fusion",)
_WINDOW_OPERATORS = ("AveragePool", "Conv", "MaxPool")

Shapes = dict[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class GraphSimplifier:
    """The passes that run a graph on sample inputs.

    Attributes:
        samples: One input batch for each batch size and image size that the graph must support.
            Two batch sizes stand for any.
        threads: The thread count of the sessions.
    """

    samples: Sequence[Tensors]
    threads: int

    def simplify_model(self, model: ir.Model) -> ir.Model:
        """Return `model` with its constants folded and its no-ops removed, and with every shape.

        Args:
            model: A model of the pinned opset. It is modified.

        Raises:
            InputError: If the model fails on one of `samples`.
        """
        _expand_variadic_sums(model)
        self.annotate_shapes(model)
        _resolve_auto_pads(model)
        normalize_ceil_mode(model)
        model = _optimize_with_ort(model)
        self.annotate_shapes(model)
        return model

    def annotate_shapes(self, model: ir.Model) -> Shapes:
        """Set the type and shape of each value of `model`, and fold its shape arithmetic, in place.

        Returns:
            The shapes for the first of `samples`, except those that depend on the data.
        """
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        _clear_shapes(model)
        passes.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
        _clear_shapes(model)
        dataflow = analyze_dataflow(model.graph)
        values = [x for node in model.graph for x in node.outputs if _is_tensor(x)]
        foldable = [x for x in values if x not in dataflow.activations and not x.is_graph_output()]
        shapes, contents = self._measure_values(model, values, foldable)
        for value in values:
            is_data_dependent = value in dataflow.shape_causes
            value.shape = self._merge_shapes(shapes[value], is_data_dependent)
        # A few image sizes don't show that an expression such as height // 32 is constant.
        has_dynamic_size = len({_get_sample_shapes(x) for x in self.samples}) > 1
        for value, (first, *others) in contents.items():
            is_invariant = all(np.array_equal(first, other) for other in others)
            if is_invariant and not (has_dynamic_size and value in dataflow.shape_values):
                _fold_value(model.graph, value, first)
        if not has_dynamic_size:
            _fold_reshape_targets(model.graph)
        run_cleanup_passes(model)
        input_shapes = {x: self.samples[0][str(x.name)].shape for x in model.graph.inputs}
        return input_shapes | {x: shapes[x][0] for x in values if x not in dataflow.shape_causes}

    def _measure_values(
        self, model: ir.Model, values: Sequence[ir.Value], foldable: Sequence[ir.Value]
    ) -> tuple[dict[ir.Value, list[tuple[int, ...]]], dict[ir.Value, list[NDArray[Any]]]]:
        """Return the shapes of `values` and the contents of `foldable`, for each sample."""
        proto = ir.to_proto(model)
        shape_names = {value: f"{value.name}/measured_shape" for value in values}
        for value, name in shape_names.items():
            proto.graph.node.append(onnx.helper.make_node("Shape", [str(value.name)], [name]))
        output_names = [*shape_names.values(), *(value.name for value in foldable)]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
        with OrtSession(proto.SerializeToString(), self.threads, optimize=False) as session:
            runs = [session.run(sample) for sample in self.samples]
        return (
            {x: [tuple(run[name].tolist()) for run in runs] for x, name in shape_names.items()},
            {x: [run[str(x.name)] for run in runs] for x in foldable},
        )

    def _merge_shapes(
        self, shapes: Sequence[tuple[int, ...]], is_data_dependent: bool
    ) -> ir.Shape | None:
        """Return the shape that has the value in `shapes` for each of `samples`."""
        if len(set(map(len, shapes))) > 1:
            return None
        if is_data_dependent:
            return ir.Shape([None] * len(shapes[0]))
        batch_sizes = list(map(get_batch_size, self.samples))
        dimensions: list[int | str | None] = []
        for sizes in zip(*shapes, strict=True):
            factor = sizes[0] // batch_sizes[0]
            if len(set(sizes)) == 1:
                dimensions.append(sizes[0])
            elif list(sizes) == [factor * batch_size for batch_size in batch_sizes]:
                dimensions.append(BATCH_DIMENSION if factor == 1 else f"{factor}*{BATCH_DIMENSION}")
            else:
                dimensions.append(None)
        return ir.Shape(dimensions)


def _is_tensor(value: ir.Value) -> bool:
    return bool(value.name) and isinstance(value.type, ir.TensorType)


def _get_sample_shapes(inputs: Mapping[str, NDArray[Any]]) -> tuple[tuple[int, ...], ...]:
    return tuple(values.shape[1:] for values in inputs.values())


def _clear_shapes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None


def _fold_value(graph: ir.Graph, value: ir.Value, array: NDArray[Any]) -> None:
    """Replace the node output `value` with an initializer of the same name."""
    name = value.name
    value.name = f"{name}/folded"
    tensor = ir.tensor(array, name=name)
    constant = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(constant)
    value.replace_all_uses_with(constant)


def _fold_reshape_targets(graph: ir.Graph) -> None:
    """Give each Reshape whose result has at most one symbolic dimension a constant target shape."""
    builder = GraphBuilder(graph, _generate_prefix(graph, "shape"))
    for node in graph:
        shape = node.outputs[0].shape
        if node.op_type == "Reshape" and shape is not None:
            target = [size if isinstance(size, int) else -1 for size in shape]
            if target.count(-1) <= 1 and 0 not in target:
                node.replace_input_with(1, builder.add_constant(target))


def _generate_prefix(graph: ir.Graph, stem: str) -> str:
    """Return `stem` and slashes, so that no initializer of an earlier pass has that prefix."""
    prefix = f"{stem}/"
    while any(name.startswith(prefix) for name in graph.initializers):
        prefix += "/"
    return prefix


def _expand_variadic_sums(model: ir.Model) -> None:
    """Replace each Sum with binary additions."""
    builder = GraphBuilder(model.graph, "sum/")
    for node in [node for node in model.graph if node.op_type == "Sum"]:
        total, *others = filter(None, node.inputs)
        for term in others[:-1]:
            total = builder.add_op("Add", total, term)
        # Not from the builder, which would share one node between two equal sums.
        last = ir.node("Add" if others else "Identity", [total, *others[-1:]], name=node.name)
        model.graph.append(last)
        replace_value(node.outputs[0], last.outputs[0])
    run_cleanup_passes(model)


def _resolve_auto_pads(model: ir.Model) -> None:
    """Replace `auto_pad` with explicit `pads`, unless those depend on a symbolic size."""
    for node in model.graph:
        mode = node.attributes.get_string("auto_pad", "NOTSET")
        if node.op_type not in _WINDOW_OPERATORS or mode == "NOTSET":
            continue
        source, *weights = node.inputs
        assert source is not None
        assert source.shape is not None
        sizes = list(source.shape)[2:]
        if weights and weights[0] is not None and weights[0].shape is not None:
            kernel_shape = ir.Shape(weights[0].shape[2:]).numpy()
            node.attributes.add(ir.AttrInt64s("kernel_shape", kernel_shape))
        axes = []
        for axis, size in zip(decode_window_axes(node, len(sizes)), sizes, strict=True):
            if mode == "VALID":
                axes.append(axis)
            elif isinstance(size, int) or axis.stride == 1:
                remainder = (size - 1) % axis.stride if isinstance(size, int) else 0
                total = max(axis.dilation * (axis.kernel_size - 1) - remainder, 0)
                pad_begin = total // 2 if mode == "SAME_UPPER" else total - total // 2
                axes.append(replace(axis, pad_begin=pad_begin, pad_end=total - pad_begin))
        if len(axes) == len(sizes):
            del node.attributes["auto_pad"]
            node.attributes.add(ir.AttrInt64s("pads", encode_pads(axes)))


def _optimize_with_ort(model: ir.Model) -> ir.Model:
    """Return `model` after ONNX Runtime's basic optimizations, which keep standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Errors are also raised as exceptions.
    with create_temporary_directory() as directory, translate_ort_errors("optimize"):
        path = directory / "optimized.onnx"
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(
            ir.to_proto(model).SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=_DISABLED_OPTIMIZERS,
        )
        optimized = ir.from_proto(onnx.load_model_from_string(path.read_bytes()))
    optimized.ir_version = IR_VERSION
    optimized.opset_imports.clear()
    optimized.opset_imports[""] = OPSET
    optimized.graph.sort()
    return optimized
