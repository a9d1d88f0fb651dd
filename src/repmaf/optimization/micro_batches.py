"""Micro-batching: a loop over parts of a large batch, so that the activations stay in cache."""

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder


def build_micro_batch_loop(body: ir.Graph, max_size: int) -> ir.Graph:
    """Return a graph that runs `body` on micro-batches of up to `max_size` samples.

    `body` becomes the body of the Loop, in place. The batch is split into the fewest equal
    micro-batches, and padded with its last sample. A runtime that knows the batch size can then
    infer every shape, which makes OpenVINO about 10% faster.
    """
    inputs, outputs = (
        [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in values]
        for values in (body.inputs, body.outputs)
    )
    graph = ir.Graph(inputs, [], nodes=[], opset_imports=body.opset_imports, name="chunks")
    builder = GraphBuilder(graph, "loop/")
    add_op = builder.add_op
    zero, one = np.array(0), np.array(1)
    batch_size = add_op("Shape", inputs[0], end=1)
    last_index = add_op("Sub", add_op("Squeeze", batch_size), one)
    trip_count = add_op("Add", add_op("Div", last_index, np.array(max_size)), one)
    micro_batch_size = add_op("Add", add_op("Div", last_index, trip_count), one)
    padded_size = add_op("Mul", trip_count, micro_batch_size)
    indices = add_op("Min", add_op("Range", zero, padded_size, one), last_index)
    shape = add_op("Concat", add_op("Unsqueeze", trip_count, [0]), [-1], axis=0)
    stacked_inputs = [
        add_op("Gather", value, add_op("Reshape", indices, shape), axis=0) for value in inputs
    ]

    _convert_to_loop_body(body, stacked_inputs)
    stacked_outputs = [
        ir.Value(name=f"loop/{output.name}/chunks", type=output.type) for output in outputs
    ]
    graph.append(ir.node("Loop", [trip_count, None], {"body": body}, outputs=stacked_outputs))
    for stacked, output in zip(stacked_outputs, outputs, strict=True):
        assert output.shape is not None
        padded = builder.add_reshape(stacked, -1, *ir.Shape(output.shape[1:]).numpy())
        slice_inputs = [padded, builder.add_constant([0]), batch_size]
        graph.append(ir.node("Slice", slice_inputs, outputs=[output]))
    graph.outputs.extend(outputs)
    return graph


def _convert_to_loop_body(body: ir.Graph, stacked_inputs: list[ir.Value]) -> None:
    """Make `body` read the micro-batch of `stacked_inputs` at the iteration index, in place."""
    index = ir.val("chunk/index", ir.DataType.INT64, [])
    condition = ir.val("chunk/going", ir.DataType.BOOL, [])
    builder = GraphBuilder(body, "chunk/")
    for value, stacked in zip(body.inputs, stacked_inputs, strict=True):
        value.replace_all_uses_with(builder.add_op("Gather", stacked, index, axis=0))
    for output in body.outputs:
        output.name = f"chunk/{output.name}"
        output.shape = None
    next_condition = builder.add_op("Identity", condition)
    next_condition.type = condition.type
    body.inputs[:] = [index, condition]
    body.outputs[:] = [next_condition, *body.outputs]
    body.sort()
