"""The parity check of an ONNX graph, at its outputs and after each block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from numpy.typing import NDArray

from repmaf.backends.onnx.artifact import read_row_orders
from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.backends.runtimes import open_session
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.graph.protos import has_fixed_batch_size, iterate_graphs
from repmaf.manifest.probes import ProbeSet
from repmaf.manifest.reference import Reference
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import Tensors
from repmaf.verification.divergence import add_divergence
from repmaf.verification.parity import (
    PARITY_BATCH_SIZES,
    ParityReference,
    ParityReport,
    check_parity,
    compute_block_signatures,
    run_probes,
)
from repmaf.verification.tolerance import has_fp16_arithmetic

_DEFAULT_RUNTIME = GRAPH_BACKEND.runtimes[0].name


def check_onnx_parity(
    model: onnx.ModelProto,
    manifest: Manifest,
    options: SessionOptions,
    expected: ParityReference | None = None,
    runtime: str = _DEFAULT_RUNTIME,
) -> ParityReport:
    """Check the parity of an ONNX graph and, if it is FP16, of its simulation in FP16 arithmetic.

    Args:
        model: The graph under test.
        manifest: The graph's manifest.
        options: The options of the sessions. Their precision is ignored unless it is BF16.
        expected: The probes and their expected outputs. By default, those in `manifest`.
        runtime: The name of the runtime to run the graph on.

    Returns:
        The report, whether or not the check passed.
    """
    expected = expected or ParityReference.from_manifest(manifest)
    if options.precision != "bf16":
        options = options.copy_with(precision=manifest.precision)
    batch_sizes = {1} if has_fixed_batch_size(model) else set(PARITY_BATCH_SIZES)
    if manifest.lowering.chunk:
        batch_sizes.add(2 * manifest.lowering.chunk + 1)
    report = _check_graph(model, expected, options, runtime, sorted(batch_sizes))
    if manifest.precision != "fp16" or manifest.version == 1 or not report.passed:
        return report
    if manifest.fp16_error is not None and has_fp16_arithmetic(report.device):
        return report  # The export simulated FP16 arithmetic, and this device has now run it.
    simulated = _check_fp16_simulation(model, expected, options)
    return report.copy_with(
        passed=simulated.passed,
        error=max(report.error, simulated.error),
        fp16_error=simulated.error,
        output_errors=_merge_errors(report.output_errors, simulated.output_errors),
        size_errors=_merge_errors(report.size_errors, simulated.size_errors),
        block_errors=_merge_errors(report.block_errors, simulated.block_errors),
        first_divergence=simulated.first_divergence,
    )


def require_parity(
    model: onnx.ModelProto, manifest: Manifest, options: SessionOptions, subject: str
) -> ParityReport:
    """Check `model` against `manifest`, and raise a ParityError about `subject` if it fails."""
    expected = ParityReference.from_manifest(manifest)
    report = check_onnx_parity(model, manifest, options, expected)
    return locate_divergence(report, model, expected, options).require_passed_check(subject)


def locate_divergence(
    report: ParityReport,
    model: onnx.ModelProto,
    expected: ParityReference,
    options: SessionOptions,
    runtime: str = _DEFAULT_RUNTIME,
) -> ParityReport:
    """Return `report` with the first module that diverges, if it failed and that is unset."""
    if report.passed or report.first_divergence:
        return report
    names = [info.name for graph in iterate_graphs(model.graph) for info in graph.value_info]
    # ONNX Runtime can't optimize a graph that returns its full-range INT8 weights.
    constants = {tensor.name for tensor in model.graph.initializer}
    weights = {x.output[0] for x in model.graph.node if constants.issuperset(x.input)}
    instrumented, _ = _expose_values(model, (name for name in names if name not in weights))
    with open_session(runtime, instrumented, options) as session:
        return add_divergence(report, expected, lambda sample: session.run(sample).values())


def compute_onnx_reference(
    model: onnx.ModelProto, manifest: Manifest, probe_set: ProbeSet, options: SessionOptions
) -> Reference:
    """Return the output sketch and the block signatures of `model` on ONNX Runtime."""
    reference = manifest.reference.copy_with(probes=probe_set, modules=(), rounding=None)
    expected = ParityReference(manifest.input, reference, "")
    block_names = list(reference.blocks)
    signatures = _compute_signatures(model, expected.probes, block_names, options, _DEFAULT_RUNTIME)
    with open_session(_DEFAULT_RUNTIME, model.SerializeToString(), options) as session:
        return reference.copy_with(logits=run_probes(session, expected)[0], blocks=signatures)


def _check_graph(
    model: onnx.ModelProto,
    expected: ParityReference,
    options: SessionOptions,
    runtime: str,
    batch_sizes: Sequence[int],
) -> ParityReport:
    block_names = list(expected.reference.blocks)
    signatures = _compute_signatures(model, expected.probes, block_names, options, runtime)
    # Extra outputs change which operators the runtime fuses, so run the unmodified graph too.
    with open_session(runtime, model.SerializeToString(), options) as session:
        return check_parity(session, expected, options.precision, signatures, batch_sizes)


def _check_fp16_simulation(
    model: onnx.ModelProto, expected: ParityReference, options: SessionOptions
) -> ParityReport:
    import onnx_ir as ir  # Slow to import, and needed only for FP16.

    from repmaf.graph.fp16_simulation import simulate_fp16

    simulation = ir.to_proto(simulate_fp16(ir.from_proto(model)))
    report = _check_graph(simulation, expected, options, _DEFAULT_RUNTIME, [1])
    return locate_divergence(report, simulation, expected, options)


def _merge_errors(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {name: max(error, second[name]) for name, error in first.items()}


def _compute_signatures(
    model: onnx.ModelProto,
    probes: Tensors,
    block_names: Sequence[str],
    options: SessionOptions,
    runtime: str,
) -> Tensors:
    if not block_names:
        return {}
    instrumented, output_names = _expose_values(model, block_names)
    with open_session(runtime, instrumented, options) as session:
        tracer = _GraphBlockTracer(session, output_names, read_row_orders(model))
        return compute_block_signatures(tracer, probes, list(output_names))


@dataclass(frozen=True)
class _GraphBlockTracer:
    """A `BlockTracer` over a session of a graph from `_expose_values`."""

    session: Session
    output_names: Mapping[str, str]  # By block name.
    row_orders: Mapping[str, NDArray[Any]]

    def trace_blocks(self, inputs: Inputs, block_names: Sequence[str]) -> Tensors:
        outputs = self.session.run(inputs)
        return {
            name: _to_nchw(outputs[self.output_names[name]], self.row_orders.get(name))
            for name in block_names
        }


def _expose_values(model: onnx.ModelProto, names: Iterable[str]) -> tuple[bytes, dict[str, str]]:
    """Add each intermediate value of `model` that is in `names` to the outputs of a copy.

    Return the serialized copy, and a mapping from value name to output name.
    """
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(model)
    loop = next((node for node in instrumented.graph.node if node.op_type == "Loop"), None)
    graph = onnx.helper.get_node_attr_value(loop, "body") if loop else instrumented.graph
    intermediates = {name for node in graph.node for name in node.output}
    intermediates -= {output.name for output in graph.output}
    element_types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    output_names = {
        name: f"{name}/chunks" if loop else name for name in names if name in intermediates
    }
    for name, output_name in output_names.items():
        element_type = element_types.get(name, onnx.TensorProto.FLOAT)
        graph.output.append(onnx.helper.make_tensor_value_info(name, element_type, None))
        if loop:
            loop.output.append(output_name)
            instrumented.graph.output.add(name=output_name, type=graph.output[-1].type)
    return instrumented.SerializeToString(), output_names


def _to_nchw(values: NDArray[Any], row_order: NDArray[Any] | None) -> NDArray[Any]:
    """Remove the leading axis that a Loop adds, and undo a lowering's pixel-major layout."""
    if row_order is None:
        return values.reshape(-1, *values.shape[-3:])
    rows = values.reshape(-1, *values.shape[-2:])
    return rows.take(row_order, axis=0, mode="clip").transpose(2, 3, 0, 1)
