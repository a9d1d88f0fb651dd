"""The PyTorch side of an export: the fused model, and the source of each value of its graph."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import onnx
import torch
from torch import fx, nn

from repmaf.checkpoints.format import Checkpoint
from repmaf.errors import InputError, UnsupportedOperatorError
from repmaf.exporting.tracing import (
    StockConversionWrapper,
    export_with_block_outputs,
    trace_to_onnx,
)
from repmaf.fusion.operations import get_module_name
from repmaf.manifest.inputs import InputSpec

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_INTERNAL_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_MISSING_OPERATOR = re.compile(r"No ONNX function found for <OpOverload\(op='([\w.]+)'")
_LOCATION_PREFIX = "location: "
_STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"


class TracedModel:
    """A checkpoint's fused model, for the inputs of `input_spec`.

    Attributes:
        output_specs: The model's outputs.
        fusion: The report of its fusion.
    """

    def __init__(self, checkpoint: Checkpoint, input_spec: InputSpec) -> None:
        self._unfused = checkpoint.model
        self._input_spec = input_spec
        self.output_specs = checkpoint.model.get_output_specs(checkpoint.preprocessing)
        self._fused, self.fusion = checkpoint.model.fuse(
            checkpoint.preprocessing, is_size_dynamic=input_spec.dynamic_size is not None
        )

    def trace_graph(self) -> onnx.ModelProto:
        """Return the FP32 ONNX graph."""
        try:
            return trace_to_onnx(self._fused, self._input_spec, [x.name for x in self.output_specs])
        except InputError as error:
            if not (match := _MISSING_OPERATOR.search(str(error))):
                raise
            graph_module = self._fused.get_root_module()
            nodes = graph_module.graph.nodes if isinstance(graph_module, fx.GraphModule) else ()
            node = _find_operator(nodes, match[1])
            location = _format_location(node) if node else "the model"
            cause = f"torch.onnx has no translation of {match[1]}"
            raise UnsupportedOperatorError(cause).add_location(location, "ONNX") from None

    def iterate_modules(self) -> Iterator[nn.Module]:
        """Yield the fused and then the stock form, for a converter that reads PyTorch modules."""
        yield StockConversionWrapper(self._fused, self._input_spec, len(self.output_specs))
        stock_form = self._unfused.build_stock_form()
        yield StockConversionWrapper(stock_form, self._input_spec, len(self.output_specs))

    def locate_value(self, value_name: str) -> str | None:
        """Return the user's module, file and line that compute `value_name`, if they are known.

        The graph is traced again, since an export discards its stack traces.
        """
        graph_module = self._fused.get_root_module()
        if not isinstance(graph_module, fx.GraphModule):
            return None
        # An interpreter passes each node's stack trace on to the operators that it runs.
        for node in graph_module.graph.nodes:
            node.stack_trace = _LOCATION_PREFIX + _format_location(node)
        run_graph = fx.traceback.preserve_node_meta()(fx.Interpreter(graph_module).run)
        graph_module.forward = run_graph
        try:
            output_names = [x.name for x in self.output_specs]
            traced = export_with_block_outputs(self._fused, self._input_spec, output_names)
        finally:
            del graph_module.forward
        producers = {value.name: node for node in traced.graph for value in node.outputs}
        # A pass derives the names of new values from the original's, with slashes.
        for name in (value_name, *value_name.split("/")):
            metadata = producers[name].metadata_props if name in producers else {}
            if (stack_trace := metadata.get(_STACK_TRACE_KEY, "")).startswith(_LOCATION_PREFIX):
                return stack_trace.removeprefix(_LOCATION_PREFIX)
        return None


def _find_operator(nodes: Iterable[fx.Node], name: str) -> fx.Node | None:
    """Return the first call of `name` or, since that may be part of a decomposition, of a variant.

    The name of a variant, such as aten.i0 for prims.bessel_i0, shares a word with `name`.
    """
    calls = {x: str(x.target) for x in nodes if isinstance(x.target, torch._ops.OpOverload)}
    words = set(name.partition(".")[2].split("_")) - {""}
    exact = (x for x, target in calls.items() if target.startswith(f"{name}."))
    variants = (x for x, target in calls.items() if words & set(target.split(".")[1].split("_")))
    return next(chain(exact, variants), None)


def _format_location(node: fx.Node) -> str:
    """Return the module of `node`, with the innermost file and line that are not in PyTorch."""
    frames = [
        f" ({file}, line {line})"
        for file, line in _FRAME.findall(node.stack_trace or "")
        if not any(map(Path(file).is_relative_to, _INTERNAL_DIRECTORIES))
    ]
    name = get_module_name(node)
    subject = f"the operator {name}" if name == node.name else f"the module {name}"
    return subject + (frames[-1] if frames else "")
