"""Computing the reference of a parity check from a source ONNX file, without torch.

The expected outputs are those of the unmodified file. Instrumented copies of it provide the
intermediate values, the rounding error and the near-ties.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import onnx_ir as ir

from repmaf.errors import OUTPUT_SHAPE_RULE, InputError
from repmaf.graph.dataflow import analyze_dataflow, iterate_inputs
from repmaf.graph.significand_rounding import DITHER_NAME, add_significand_rounding
from repmaf.graph.tie_reversal import GAP_NAME, SIGN_NAME, add_tie_reversal
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.probes import NATURAL_PROBES, PROBE_COUNT
from repmaf.manifest.reference import Floats, Reference
from repmaf.manifest.tensors import OUTPUT_NAME, Tensors, TensorSpec, iterate_samples
from repmaf.verification.margins import MIN_GAP, Reversal, measure_margins
from repmaf.verification.onnx_source import SourceModel, SourceSession
from repmaf.verification.scales import choose_period
from repmaf.verification.sketching import (
    RoundingMeasurement,
    Trace,
    merge_size_references,
    record_traces,
    summarize_call,
)


def compute_source_reference(model: SourceModel, input_spec: InputSpec, threads: int) -> Reference:
    """Compute the outputs, scales and rounding errors of `model` at each size of `input_spec`.

    Raises:
        InputError: If the file fails on the probes, or its outputs are not finite.
    """
    input_spec = input_spec.to_tensor_input()
    specs = [input_spec.copy_with(dynamic_size=None)]
    specs += map(input_spec.replace_size, input_spec.sizes[1:])
    with _open_tracer(model, threads) as tracer:
        return merge_size_references([_compute_fixed_size_reference(tracer, x) for x in specs])


def recompute_source_reference(
    model: SourceModel, input_spec: InputSpec, layout: Reference, threads: int
) -> Reference:
    """Return `layout` with the values of `model` on its probes."""
    with _open_tracer(model, threads) as tracer:
        reference = record_traces(tracer.trace_values, (), input_spec, layout)
    return reference.copy_with(bits=32, source="onnx file")


def compute_source_margins(
    model: SourceModel,
    threads: int,
    samples: Sequence[Tensors],
    specs: Sequence[TensorSpec],
    periods: Sequence[int],
) -> tuple[Floats | None, bool]:
    """Return the result of `measure_margins` for `model`, or for the NMS that follows it."""
    if model.postprocessing.nms:
        from repmaf.verification.near_ties import compute_margins  # Imports torch.

        with model.open_session(threads) as session:
            return compute_margins(session, samples, specs, periods)
    has_integers = any(spec.dtype != "float32" for spec in specs)
    variant, kinds = add_tie_reversal(model.file.model, MIN_GAP if has_integers else None)
    if not (specs and (kinds or has_integers)):
        return None, False
    with model.open_session(threads) as session, model.open_session(threads, variant) as reversal:
        reverse_ties = partial(_run_reversal, reversal, kinds)
        return measure_margins(session, reverse_ties, samples, specs, periods)


def _compute_fixed_size_reference(tracer: "_SourceTracer", input_spec: InputSpec) -> Reference:
    session = tracer.session
    specs = session.infer_output_specs(input_spec)
    if specs[0].name == OUTPUT_NAME:  # A classifier's logits are stored without a sketch.
        specs = ()
    samples = list(iterate_samples(input_spec.generate_probes()))
    periods = tuple(map(choose_period, session.run(samples[0]).values(), specs))
    margins, is_numeric = compute_source_margins(
        tracer.model, tracer.threads, samples, specs, periods
    )
    measurement = RoundingMeasurement((), specs, periods, margins, is_numeric)
    traces = []
    for index, sample in enumerate(samples):
        traces.append(tracer.trace_values(sample))
        measurement.add_probe(traces[-1][0], tracer.trace_rounded(sample, 1 + index / PROBE_COUNT))
    remaining_traces = iter(traces)
    layout = measurement.build_layout(NATURAL_PROBES).copy_with(bits=32, source="onnx file")
    reference = record_traces(lambda _: next(remaining_traces), (), input_spec, layout)
    if not np.isfinite(reference.logits).all():
        raise InputError(
            f"{tracer.model.file.path} returns NaN, infinity or a varying shape on synthetic "
            "inputs. Check its weights, and that --mean and --std match its input range."
        )
    causes = analyze_dataflow(tracer.model.file.model.graph).shape_causes
    if causes and (reference.logits == reference.logits[0]).all():
        node = next(iter(causes.values()))
        raise InputError(
            f"{tracer.model.file.path} selects values with {node.op_type} {node.name}, and returns "
            f"the same outputs for every probe, so no export can be checked. {OUTPUT_SHAPE_RULE}"
        )
    return measurement.complete_reference(reference)


@contextmanager
def _open_tracer(model: SourceModel, threads: int) -> Iterator["_SourceTracer"]:
    with ExitStack() as stack:
        yield _SourceTracer(model, threads, stack)


class _SourceTracer:
    """The sessions of a source file and of its instrumented copies, which `stack` closes."""

    def __init__(self, model: SourceModel, threads: int, stack: ExitStack) -> None:
        self.model = model
        self.session = stack.enter_context(model.open_session(threads))
        self.threads = threads
        self._stack = stack
        self._layers = _list_layers(model)
        self._exposed = model.file.model.clone()
        graph = self._exposed.graph
        values = (x for node in graph for x in node.outputs if x.name in self._layers)
        graph.outputs.extend([x for x in values if not x.is_graph_output()])
        self._exposed_session = self._open_variant(self._exposed)
        self._rounded_session: SourceSession | None = None

    def trace_values(self, sample: Tensors) -> Trace:
        """Return the unmodified file's outputs on `sample`, and a summary of each layer's."""
        _, calls = self._trace_layers(self._exposed_session, sample)
        return list(self.session.run(sample).values()), calls

    def trace_rounded(self, sample: Tensors, dither: float) -> Trace:
        """Return `trace_values(sample)` at FP16's precision, on the rounding grid of `dither`."""
        if self._rounded_session is None:
            names = {*self._layers, *self.model.inputs.names}
            rounded = add_significand_rounding(self._exposed, names)
            self._rounded_session = self._open_variant(rounded)
        self._rounded_session.extra_inputs = {DITHER_NAME: np.array(dither, np.float32)}
        return self._trace_layers(self._rounded_session, sample)

    def _open_variant(self, variant: ir.Model) -> SourceSession:
        return self._stack.enter_context(self.model.open_session(self.threads, variant))

    def _trace_layers(self, session: SourceSession, sample: Tensors) -> Trace:
        values = session.run_graph(sample)
        batch_size = self.model.inputs.batch_size or 1
        calls = [
            summarize_call(
                description, np.array_split(values[name].ravel(), batch_size)[0], parents
            )
            for name, (description, parents) in self._layers.items()
        ]
        return list(session.convert_outputs(values, 1).values()), calls


def _run_reversal(
    session: SourceSession, kinds: set[str], sample: Tensors, gap: float, sign: int
) -> Reversal:
    session.extra_inputs = {
        GAP_NAME: np.array(gap, np.float32),
        SIGN_NAME: np.array(sign, np.float32),
    }
    return list(session.run(sample).values()), kinds


def _list_layers(model: SourceModel) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Describe each float activation of static shape that a selected output depends on.

    Returns:
        By value name, in topological order: its description, and the indices of its parents.
    """
    graph = model.file.model.graph
    dataflow = analyze_dataflow(graph)
    required = {value for value in graph.outputs if value.name in model.output_names}
    for node in reversed(graph):
        if not required.isdisjoint(node.outputs):
            required.update(iterate_inputs(node))
    required &= dataflow.activations
    layers: dict[str, tuple[str, tuple[int, ...]]] = {}
    producers: dict[ir.Value, frozenset[int]] = {}
    for node in graph:
        parents = frozenset[int]().union(*(producers.get(x, ()) for x in iterate_inputs(node)))
        for value in filter(required.__contains__, node.outputs):
            producers[value] = parents
            is_float = value.type == ir.TensorType(ir.DataType.FLOAT)
            if is_float and value not in dataflow.shape_causes:
                producers[value] = frozenset([len(layers)])
                description = f"{node.name} ({node.op_type}, value {value.name})"
                layers[str(value.name)] = description, tuple(sorted(parents))
    return layers
