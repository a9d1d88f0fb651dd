"""Tensor specs, and batches of named tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat

from repmaf.utils.records import Record

INPUT_NAME = "input"
OUTPUT_NAME = "logits"
SKETCH_WIDTH = 2048

Tensors = dict[str, NDArray[Any]]  # A batch of inputs or outputs, by name.


class TensorSpec(Record):
    name: str
    # The shape of one sample, without the batch axis.
    shape: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(max_length=8)]
    dtype: Literal["float32", "int32", "int64", "uint8", "bool"] = "float32"
    bounds: tuple[FiniteFloat, FiniteFloat] | None = None  # The value range of an input's probes.

    @property
    def sketch_width(self) -> int:
        """The number of columns to which the manifest reduces one sample."""
        return min(math.prod(self.shape), SKETCH_WIDTH)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} [{', '.join(map(str, ('batch', *self.shape)))}]"


def build_logits_spec(labels: Sized) -> TensorSpec:
    """Return the output spec of a classifier with `labels`."""
    return TensorSpec(name=OUTPUT_NAME, shape=(len(labels),))


def get_batch_size(tensors: Mapping[str, NDArray[Any]]) -> int:
    """Return the number of samples in `tensors`."""
    return len(next(iter(tensors.values())))


def select_samples(tensors: Mapping[str, NDArray[Any]], indices: slice | NDArray[Any]) -> Tensors:
    """Return the samples of `tensors` at `indices`."""
    return {name: values[indices] for name, values in tensors.items()}


def iterate_samples(tensors: Mapping[str, NDArray[Any]]) -> Iterator[Tensors]:
    """Yield each sample of `tensors` as a batch of one."""
    for index in range(get_batch_size(tensors)):
        yield select_samples(tensors, slice(index, index + 1))


def concatenate_batches(batches: Sequence[Mapping[str, NDArray[Any]]]) -> Tensors:
    """Join `batches`, which have the same names, along the batch axis."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
