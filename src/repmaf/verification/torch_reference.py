"""Computing the reference of a parity check from the unfused checkpoint."""

import math
from functools import partial

import numpy as np
import torch

from repmaf.backends.pytorch.session import TorchSession
from repmaf.errors import InputError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.probes import CONTRASTS, PROBE_COUNT, ProbeSet
from repmaf.manifest.reference import (
    Reference,
)
from repmaf.manifest.tensors import OUTPUT_NAME, TensorSpec, iterate_samples, select_samples
from repmaf.models.adapter import ModelAdapter
from repmaf.utils.resources import get_available_memory
from repmaf.verification.instrumentation import (
    measure_batch_norm_deviation,
    trace_modules,
    trace_with_fp16_rounding,
    trace_with_sequential_pools,
)
from repmaf.verification.near_ties import compute_margins
from repmaf.verification.scales import choose_period
from repmaf.verification.sketching import (
    RoundingMeasurement,
    merge_size_references,
    record_traces,
)

_MAX_DEVIATION = 1.6  # The RMS z-score of a BN's input. Most held-out images stay under this.
_MIN_DEVIATION_GAIN = 1.25  # A lower contrast must reduce the deviation by this factor.


def compute_reference(
    model: ModelAdapter, input_spec: InputSpec, output_specs: tuple[TensorSpec, ...], threads: int
) -> Reference:
    """Choose probes for `model`, and compute its outputs, scales and rounding errors on them.

    Raises:
        InputError: If the model's outputs are not finite, or the check doesn't fit in memory.
    """
    input_spec = input_spec.to_tensor_input()
    if not input_spec.dynamic_size:
        return _compute_fixed_size_reference(model, input_spec, output_specs, threads)
    return merge_size_references(
        [
            _compute_fixed_size_reference(model, spec, model.infer_output_specs(spec), threads)
            for spec in map(input_spec.replace_size, input_spec.sizes)
        ]
    )


def _compute_fixed_size_reference(
    model: ModelAdapter, input_spec: InputSpec, output_specs: tuple[TensorSpec, ...], threads: int
) -> Reference:
    if output_specs[0].name == OUTPUT_NAME:  # A classifier's logits are stored without a sketch.
        output_specs = ()
    _require_memory(model, input_spec)
    with TorchSession(model, threads) as session:
        probe_set = _choose_probes(session, input_spec)
        samples = list(iterate_samples(input_spec.generate_probes(probe_set)))
        periods: tuple[int, ...] = ()
        margins = None
        is_numeric = False
        if output_specs:
            periods = tuple(map(choose_period, session.run(samples[0]).values(), output_specs))
            margins, is_numeric = compute_margins(session, samples, output_specs, periods)
        measurement = RoundingMeasurement(
            model.block_names, output_specs, periods, margins, is_numeric
        )
        for index, sample in enumerate(samples):
            measurement.add_probe(
                trace_with_sequential_pools(session, sample),
                trace_with_fp16_rounding(session, sample, 1 + index / PROBE_COUNT),
            )

    reference = recompute_reference(model, input_spec, measurement.build_layout(probe_set), threads)
    if not np.isfinite(reference.logits).all():
        raise InputError(
            "The PyTorch model returns NaN or infinity on synthetic inputs. Check its weights, and "
            "that --mean and --std, or `example`, match its input range."
        )
    return measurement.complete_reference(reference)


def recompute_reference(
    model: ModelAdapter, input_spec: InputSpec, layout: Reference, threads: int
) -> Reference:
    """Return `layout` with the values of `model` in float64, or in float32 if that fails."""
    _require_memory(model, input_spec)
    try:
        with TorchSession(model, threads, torch.float64) as session:
            return record_reference(session, input_spec, layout).copy_with(bits=64)
    except RuntimeError:  # A model may create float32 tensors in its forward pass.
        with TorchSession(model, threads) as session:
            return record_reference(session, input_spec, layout).copy_with(bits=32)


def record_reference(session: TorchSession, input_spec: InputSpec, layout: Reference) -> Reference:
    """Return `layout` with the values that `session` computes on its probes."""
    trace = partial(trace_modules, session)
    return record_traces(trace, session.model.block_names, input_spec, layout)


def _choose_probes(session: TorchSession, input_spec: InputSpec) -> ProbeSet:
    """Lower each probe's contrast while that reduces the z-scores of the BatchNorm inputs."""
    candidates = {
        contrast: input_spec.generate_probes(ProbeSet(contrasts=(contrast,) * PROBE_COUNT))
        for contrast in CONTRASTS
    }
    contrasts = []
    for index in range(PROBE_COUNT):
        best_contrast, best_deviation = CONTRASTS[0], math.inf
        for contrast, probes in candidates.items():
            sample = select_samples(probes, slice(index, index + 1))
            deviation = measure_batch_norm_deviation(session, sample)
            if deviation * _MIN_DEVIATION_GAIN < best_deviation:
                best_contrast, best_deviation = contrast, deviation
            if best_deviation <= _MAX_DEVIATION:
                break
        contrasts.append(best_contrast)
    return ProbeSet(contrasts=tuple(contrasts))


def _require_memory(model: ModelAdapter, input_spec: InputSpec) -> None:
    """Raise InputError if computing the reference of `model` would exceed the available memory."""
    required_bytes = model.estimate_reference_memory(input_spec.preprocessing.size)
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        height, width = input_spec.preprocessing.size
        raise InputError(
            f"The parity check of this model at {height}x{width} needs about "
            f"{required_bytes / 1e9:.0f} GB of memory, but only {available_bytes / 1e9:.1f} GB is "
            "available. Choose a smaller --input-size."
        )
