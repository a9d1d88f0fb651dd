"""The latency of each block of a plain ONNX graph, which is partitioned by its weight names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby

import onnx

from repmaf.backends.onnx.session import OrtSession
from repmaf.manifest.tensors import Tensors, get_batch_size
from repmaf.reporting.schema import BlockTime
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import summarize_timing

# Captures a weight's module path up to the first numbered module and its numbered children, or
# else the outermost module.
_BLOCK_NAME_PATTERN = re.compile(r"network\.(?:module\.)?((?:\w+\.)+?\d+(?:\.\d+)*|\w+)\.")


def time_blocks(
    model: onnx.ModelProto, inputs: Tensors, threads: int, seconds: float
) -> tuple[BlockTime, ...]:
    """Time each block of `model` separately on ONNX Runtime, for about `seconds` in total."""
    activations = dict(inputs)
    with ExitStack() as stack:
        calls = {}
        for index, (name, subgraph) in enumerate(_partition_graph(model)):
            session = stack.enter_context(OrtSession(subgraph.SerializeToString(), threads))
            block_inputs = {value.name: activations[value.name] for value in subgraph.graph.input}
            activations |= session.run(block_inputs)
            calls[name, index] = partial(session.run, block_inputs)
        rounds = time_interleaved(calls, seconds)
    latencies: dict[str, float] = defaultdict(float)
    for (name, _), durations in rounds.items():
        latencies[name] += summarize_timing(durations, get_batch_size(inputs)).p50_ms
    total_latency = sum(latencies.values())
    return tuple(
        BlockTime(name=name, milliseconds=latency, percent=100 * latency / total_latency)
        for name, latency in latencies.items()
    )


def _partition_graph(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    """Yield the block name and a standalone model for each block's consecutive nodes."""
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    value_infos = {info.name: info for info in (*graph.input, *graph.value_info, *graph.output)}
    last_uses = {name: index for index, node in enumerate(graph.node) for name in node.input}
    last_uses |= {output.name: len(graph.node) for output in graph.output}
    start = 0
    for block_name, group in groupby(_iterate_block_names(graph)):
        stop = start + len(list(group))
        nodes = graph.node[start:stop]
        produced = dict.fromkeys(name for node in nodes for name in node.output)
        consumed = dict.fromkeys(
            name for node in nodes for name in node.input if name and name not in produced
        )
        subgraph = onnx.helper.make_graph(
            nodes,
            block_name,
            inputs=[value_infos[name] for name in consumed if name not in weights],
            outputs=[value_infos[name] for name in produced if last_uses.get(name, -1) >= stop],
            initializer=[weights[name] for name in consumed if name in weights],
        )
        submodel = onnx.ModelProto(
            graph=subgraph, ir_version=model.ir_version, opset_import=model.opset_import
        )
        yield block_name, submodel
        start = stop


def _iterate_block_names(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the block name of each node. A node without weights belongs to the preceding block."""
    names = [_find_block_name(node) for node in graph.node]
    current_name = next(filter(None, names), "whole model")
    for name in names:
        current_name = name or current_name
        yield current_name


def _find_block_name(node: onnx.NodeProto) -> str | None:
    match = next(filter(None, map(_BLOCK_NAME_PATTERN.match, node.input)), None)
    return match[1] if match else None
