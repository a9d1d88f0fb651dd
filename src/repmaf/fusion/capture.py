"""Capture of any model as a functional graph of ATen operators, with no in-place mutation."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from repmaf.errors import InputError
from repmaf.fusion.guards import InputShape, get_input_shape, resize_example, validate_batch_guards
from repmaf.utils.module_copy import copy_module
from repmaf.utils.suppression import suppress_library_output
from repmaf.utils.user_code import translate_user_errors

aten = torch.ops.aten
_WARM_UP_SIDES = (2, 8, 16, 32, 64, 128)
_COPY_OPERATORS = (
    aten.alias.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.detach.default,
)


def capture_graph(
    model: nn.Module, example: Sequence[Tensor], is_size_dynamic: bool = False
) -> fx.GraphModule:
    """Trace a CPU copy of `model` in eval mode on `example`, with a dynamic batch size."""
    model = prepare_for_tracing(model, example, is_size_dynamic)
    shape = get_input_shape(example)
    trace = partial(trace_model, model, example, is_size_dynamic=is_size_dynamic)
    traced = trace(shape)
    validate_batch_guards(traced, trace, shape.size)
    if is_size_dynamic:
        _use_example_sizes(traced.graph)
    return traced


def prepare_for_tracing(
    model: nn.Module, example: Sequence[Tensor], is_size_dynamic: bool
) -> nn.Module:
    """Return a CPU copy of `model` in eval mode, which has run on one sample."""
    with translate_user_errors("copy the model"):
        model = copy_module(model).cpu().eval()
    # A cache that is keyed by the input's shape would add a guard on its batch size. After a run
    # with one sample it adds none, because tracing assumes at least two.
    samples = [tuple(x[[0]].cpu().contiguous() for x in example)]
    if is_size_dynamic:  # Likewise, the smallest size that runs is below those that are validated.
        shapes = (InputShape(1, (side, side)) for side in _WARM_UP_SIDES)
        samples[:0] = (tuple(x.zero_() for x in resize_example(example, shape)) for shape in shapes)
    for sample in samples:
        with suppress(InputError), translate_user_errors("run the model"), torch.no_grad():
            model(*sample)
            break
    return model


def trace_model(
    model: nn.Module, example: Sequence[Tensor], shape: InputShape, is_size_dynamic: bool
) -> fx.GraphModule:
    """Trace `model` on inputs of `shape`, without validating the guards."""
    with (
        translate_user_errors("export the model", model.forward),
        suppress_library_output("torch"),
        torch.no_grad(),
    ):
        inputs = resize_example(example, shape)
        dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for x in inputs:
            axes = (0, 2, 3) if is_size_dynamic and x.shape[2:] == shape.size else (0,)
            # AUTO allows a size to be specialized, which then shows as a violated guard.
            dynamic_shapes[x] = {axis: Dim.AUTO if axis else Dim.DYNAMIC for axis in axes}
        program = torch.export.export(copy_module(model), inputs, dynamic_shapes=dynamic_shapes)
        program = program.run_decompositions({})
    if mutated_buffers := list(program.graph_signature.buffers_to_mutate.values()):
        raise InputError(
            f"Can't export the model: forward() mutates its buffer {mutated_buffers[0]}."
        )
    # Guards that pass `validate_batch_guards` need no runtime assertion.
    program._guards_code = []
    program.range_constraints.clear()
    traced: fx.GraphModule = program.module()
    _simplify_graph(traced.graph)
    return traced


def finalize_graph(traced: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """Return a module on `device` with the graph of `traced` and only the weights that it uses."""
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    return fx.GraphModule(traced, traced.graph, "Fused").to(device).eval()


def _use_example_sizes(graph: fx.Graph) -> None:
    """Record each feature map at the example's size, since fusion matches only static shapes.

    The graph still computes any size. A pool with `ceil_mode` is linear only at some sizes.
    """
    for node in graph.nodes:
        value = node.meta.get("val")
        is_feature_map = isinstance(value, Tensor) and value.ndim == 4
        if not is_feature_map or free_unbacked_symbols(value):
            continue
        if node.target is aten.avg_pool2d.default and node.args[4:5] == (True,):
            continue
        sizes = (x if isinstance(x, int) else x.node.hint for x in value.shape[1:])
        node.meta["val"] = value.new_empty((value.shape[0], *sizes))


def _simplify_graph(graph: fx.Graph) -> None:
    """Remove the no-op nodes of `graph`, and canonicalize its views and batch normalizations."""
    depends_on_strides = any(node.target is aten.as_strided.default for node in graph.nodes)
    for node in list(graph.nodes):
        source = node.args[0] if node.args else None
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # A view may depend on a copy that is removed here.
        elif not isinstance(source, fx.Node):
            continue
        elif (
            node.target in _COPY_OPERATORS or _is_addition_of_zero(node)
        ) and not depends_on_strides:
            node.replace_all_uses_with(source)
        elif node.target is operator.getitem and _is_batch_norm(source) and node.args[1] == 0:
            *tensors, momentum, eps = source.args
            node.target = aten.batch_norm.default
            node.args = (*tensors, False, momentum, eps, True)
    graph.eliminate_dead_code()


def _is_addition_of_zero(node: fx.Node) -> bool:
    """Return whether `node` adds the integer 0, as Python's `sum` does to its first term."""
    is_zero = node.target is aten.add.Tensor and type(node.args[1]) is int and not node.args[1]
    return is_zero and node.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype


def _is_batch_norm(node: fx.Node) -> bool:
    return node.target is aten._native_batch_norm_legit_no_training.default
