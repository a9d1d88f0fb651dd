"""Locating the first module whose output differs between an artifact and its reference.

Converters rename and fuse tensors, so tensors are matched by value. A module that was fused away
matches no tensor, but it is correct if one of its consumers matches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.manifest.reference import ModuleOutput, project_tensor
from repmaf.manifest.tensors import Tensors, get_batch_size, iterate_samples
from repmaf.verification.parity import ParityReference, ParityReport

# Returns every intermediate tensor of one sample, in the same order on each call.
TensorIterator = Callable[[Tensors], Iterable[NDArray[Any]]]
_MIN_FP16_ERROR = 2.0**-12
# The fraction of its allowed error at which a module stops matching. A correct module that exceeds
# it still counts as correct if a later module matches.
_THRESHOLD_FRACTION = 0.7
_INT8_THRESHOLD = 0.2  # The stored module outputs are those of the float model.


def add_divergence(
    report: ParityReport, expected: ParityReference, iterate_tensors: TensorIterator
) -> ParityReport:
    """Return `report` with its `first_divergence`, if it failed and has none yet."""
    modules = expected.reference.modules
    if report.passed or report.first_divergence or not modules:
        return report
    projections = _project_tensors(iterate_tensors, expected.probes, {x.size for x in modules})
    name = _find_first_mismatch(modules, projections, _compute_thresholds(report, expected))
    return report.copy_with(first_divergence=name)


def _compute_thresholds(report: ParityReport, expected: ParityReference) -> list[float]:
    """Scale each module's rounding error by the outputs' ratio of tolerance to rounding error."""
    modules = expected.reference.modules
    rounding = expected.reference.rounding
    if report.precision == "int8" or rounding is None:
        return [_INT8_THRESHOLD] * len(modules)
    factor = _THRESHOLD_FRACTION * report.tolerance / max(rounding.fp16, _MIN_FP16_ERROR)
    return [factor * max(module.fp16_error, _MIN_FP16_ERROR) for module in modules]


def _project_tensors(
    iterate_tensors: TensorIterator, probes: Tensors, sizes: set[int]
) -> dict[int, NDArray[Any]]:
    """Return, for each element count in `sizes`, the tensors' projections as [probe, tensor]."""
    projections: dict[int, list[float]] = defaultdict(list)
    for sample in iterate_samples(probes):
        for tensor in iterate_tensors(sample):
            if tensor.size in sizes:
                layouts = [tensor, tensor.transpose(0, 3, 1, 2)] if tensor.ndim == 4 else [tensor]
                projections[tensor.size] += map(project_tensor, layouts)
    probe_count = get_batch_size(probes)
    return {
        size: np.reshape(values, (probe_count, -1))
        for size, values in projections.items()
        if len(values) % probe_count == 0
    }


def _find_first_mismatch(
    modules: Sequence[ModuleOutput],
    projections: dict[int, NDArray[Any]],
    thresholds: Sequence[float],
) -> str | None:
    """Return the name of the first module that matches no tensor and has no correct consumer."""
    correct_indices: set[int] = set()
    for index, module in reversed(list(enumerate(modules))):
        if index in correct_indices or _has_match(module, projections, thresholds[index]):
            correct_indices.update([index, *module.parents])
    return next((x.name for index, x in enumerate(modules) if index not in correct_indices), None)


def _has_match(
    module: ModuleOutput, projections: dict[int, NDArray[Any]], threshold: float
) -> bool:
    if module.size not in projections:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        rms_errors = np.sqrt(np.square(projections[module.size] - module.projections).mean(0))
        return bool((rms_errors < threshold * module.norm).any())
