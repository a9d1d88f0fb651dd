"""Limits that several exporters share."""

from collections.abc import Sequence

from repmaf.errors import InputError
from repmaf.manifest.schema import BatchSizeSpec
from repmaf.types import InputKind


def require_single_sample(
    input_kind: InputKind, sizes: Sequence[int], max_size: int | None, input_count: int
) -> BatchSizeSpec:
    """Implement `Exporter.resolve_batch_sizes` for a format that takes only batch 1."""
    if {*sizes, max_size or 1} != {1}:
        raise InputError("This format supports only batch size 1. Remove --batch and --max-batch.")
    return BatchSizeSpec(listed=(1,))
