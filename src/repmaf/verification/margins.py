"""Finding the output values that depend on a near-tie in argmax, top-k, NMS or a threshold.

A rounding error may resolve such a tie either way. Each probe is run again with every tie below a
gap resolved the other way, and a value that changes is assigned the margin of that gap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.backends.session import Session
from repmaf.manifest.reference import Floats, sample_values, split_columns
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.verification.sketching import Arrays

# For each gap between two scores, relative to the largest score: the smallest relative error that
# can reverse a pair that is not already within the previous gap.
_MARGINS_BY_GAP = {2e-4: 0.0, 4e-3: 1e-4, 2e-2: 2e-3, 8e-2: 1e-2}
MIN_GAP = min(_MARGINS_BY_GAP)
_MAX_GAP = max(_MARGINS_BY_GAP)

# The outputs for one sample, gap and sign, and the kinds of the decisions that the model made.
Reversal = tuple[Arrays, set[str]]


def measure_margins(
    session: Session,
    reverse_ties: Callable[[Tensors, float, int], Reversal],
    samples: Sequence[Tensors],
    specs: Sequence[TensorSpec],
    periods: Sequence[int],
) -> tuple[Floats | None, bool]:
    """Return `Reference.margins`, and whether the integer outputs are only rounded numbers.

    The margins are None if every output is a float that no near-tie affects.
    """
    has_integers = any(spec.dtype != "float32" for spec in specs)
    expected_by_probe, runs_by_probe, all_kinds = [], [], set()
    for sample in samples:
        outputs, kinds = reverse_ties(sample, _MAX_GAP, 1)
        runs = [(_MAX_GAP, outputs)]
        if not (kinds or has_integers):
            return None, False
        all_kinds |= kinds
        expected = list(session.run(sample).values())
        signs = (1,) if kinds <= {"reduction"} else (1, -1)
        for gap in sorted(_MARGINS_BY_GAP, reverse=True):
            runs += [
                (gap, reverse_ties(sample, gap, sign)[0])
                for sign in signs
                if (gap, sign) != (_MAX_GAP, 1)
            ]
            if all(all(map(np.array_equal, x, expected)) for g, x in runs if g == gap):
                break  # A smaller gap changes nothing either.
        expected_by_probe.append(expected)
        runs_by_probe.append(runs)

    columns = []
    for index, (spec, period) in enumerate(zip(specs, periods, strict=True)):
        values = [expected[index] for expected in expected_by_probe]
        # A tie leaves the sorted scores unchanged, but NMS may then keep another number of boxes.
        is_score = _find_sorted_fields(values, spec) & ("nms" not in all_kinds)
        rows = (
            _compute_output_margins(x, [(g, y[index]) for g, y in runs], spec, period, is_score)
            for x, runs in zip(values, runs_by_probe, strict=True)
        )
        columns.append(np.stack(list(rows)))
    margins = np.concatenate(columns, axis=1)
    return (margins if has_integers or (margins < 1).any() else None), all_kinds == {"rounding"}


def _split_fields(values: NDArray[Any], spec: TensorSpec) -> Floats:
    """Return one sample's `values` as rows, such as boxes, whose fields are the last axis."""
    return values.reshape(-1, spec.shape[-1] if len(spec.shape) > 1 else 1).astype(np.float64)


def _find_sorted_fields(samples: Sequence[NDArray[Any]], spec: TensorSpec) -> NDArray[np.bool_]:
    """Return whether each field is in descending order in every sample, and is not constant."""
    steps = np.concatenate([np.diff(_split_fields(x, spec), axis=0) for x in samples])
    return np.asarray((steps <= 0).all(0) & (steps < 0).any(0))


def _compute_output_margins(
    expected: NDArray[Any],
    runs: Sequence[tuple[float, NDArray[Any]]],
    spec: TensorSpec,
    period: int,
    is_score: NDArray[np.bool_],
) -> Floats:
    """Return the margin of each column of the sketch of one output of one sample."""
    margins = np.ones(spec.sketch_width)
    if spec.dtype != "float32":
        for gap, actual in runs:  # In order of decreasing gap.
            margins[sample_values((actual != expected).reshape(1, -1))[0]] = _MARGINS_BY_GAP[gap]
        return margins

    # A selection replaces whole rows, whose fields may be equal by chance. A change of about the
    # gap comes from a continuous function, and is still compared.
    rows = _split_fields(expected, spec)
    peaks = np.abs(rows).max(0)
    changes = [(gap, np.abs(_split_fields(actual, spec) - rows)) for gap, actual in runs]
    is_discrete = np.any([(change > 2 * gap * peaks).any(0) for gap, change in changes], axis=0)
    for gap, change in changes:
        is_tied = (change[:, is_discrete] > 0).any(1, keepdims=True) & ~is_score
        counts = split_columns(is_tied.reshape(1, -1).astype(float), period, spec.sketch_width)[0]
        margins[counts > 0] = _MARGINS_BY_GAP[gap]
    return margins
