"""The outputs that an INT8 artifact stores for its parity check, and their rounding error."""

import numpy as np
import onnx_ir as ir

from repmaf.backends.session import SessionOptions
from repmaf.manifest.probes import CONTRASTS, PROBE_COUNT, ProbeSet
from repmaf.manifest.reference import Reference
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import iterate_samples
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.verification.onnx_parity import check_onnx_parity, compute_onnx_reference
from repmaf.verification.parity import ParityReference

# Scaling every activation range by this factor simulates a device that rounds differently.
_PERTURBED_RANGE_FACTOR = 1.01


def compute_stored_outputs(
    quantizer: Quantizer, plan: QuantizationPlan, manifest: Manifest, options: SessionOptions
) -> tuple[Reference, float]:
    """Return the outputs of `plan` on the probes, and their change with perturbed ranges."""
    model = ir.to_proto(quantizer.build_model(plan))
    outputs = compute_onnx_reference(
        model, manifest, _select_probes(quantizer, plan, manifest), options
    )
    perturbed = ir.to_proto(quantizer.build_model(plan, _PERTURBED_RANGE_FACTOR))
    expected = ParityReference(manifest.input, outputs, "")
    parity = check_onnx_parity(perturbed, manifest, options, expected)
    return outputs, float(np.max([parity.error, *parity.block_errors.values()]))


def _select_probes(quantizer: Quantizer, plan: QuantizationPlan, manifest: Manifest) -> ProbeSet:
    """Select each probe's highest contrast whose activations are within the calibrated ranges."""
    if manifest.reference.margins is not None:  # The near-ties are known only for these probes.
        return manifest.reference.probes
    probe_sets = (ProbeSet(contrasts=(x,) * PROBE_COUNT) for x in CONTRASTS)
    samples = [
        x for probes in probe_sets for x in iterate_samples(manifest.input.generate_probes(probes))
    ]
    overshoots = np.reshape(quantizer.measure_overshoots(plan, samples), (-1, PROBE_COUNT))
    indices = overshoots.clip(min=1).argmin(axis=0)
    return ProbeSet(contrasts=tuple(CONTRASTS[index] for index in indices))
