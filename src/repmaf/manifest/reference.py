"""A model's outputs on the probes, reduced to a size that fits in a manifest."""

import base64
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PlainSerializer, PlainValidator, model_validator
from typing_extensions import Self

from repmaf.manifest.probes import NOISE_PROBES, PROBE_COUNT, ProbeSet, generate_bytes
from repmaf.manifest.tensors import SKETCH_WIDTH, TensorSpec
from repmaf.utils.records import Record

Floats = NDArray[np.float64]


def _decode_floats(value: object) -> NDArray[np.float32]:
    if isinstance(value, str):
        value = np.frombuffer(base64.b64decode(value, validate=True), "<f4")
    if not isinstance(value, np.ndarray):
        raise ValueError(f"expected float32 values in base64, not {type(value).__name__}")
    with np.errstate(over="ignore"):
        return value.astype(np.float32).ravel()


def _decode_rows(value: object) -> NDArray[np.float32]:
    return _decode_floats(value).reshape(PROBE_COUNT, -1)


def _encode_floats(value: NDArray[np.float32]) -> str:
    return base64.b64encode(value.astype("<f4").tobytes()).decode()


_SERIALIZER = PlainSerializer(_encode_floats, when_used="json")
Row = Annotated[NDArray[np.floating], PlainValidator(_decode_floats), _SERIALIZER]
PerProbe = Annotated[NDArray[np.floating], PlainValidator(_decode_rows), _SERIALIZER]


class RoundingErrors(Record):
    """The model's rounding error on the probes in each precision."""

    fp32: Annotated[float, Field(ge=0, le=1)]
    fp16: Annotated[float, Field(ge=0, le=1)]


class ModuleOutput(Record):
    """A summary of the output of one module call, for locating a divergence."""

    name: str
    size: int  # The element count of one sample.
    norm: float  # The output's maximum L2 norm over the probes.
    projections: PerProbe
    fp16_error: float = 0  # The RMS error of `projections` under FP16 rounding, divided by `norm`.
    parents: tuple[int, ...]  # Indices of the earlier calls whose outputs it reads.


class Reference(Record):
    """The expected outputs on the probes. The defaults are those of manifest format 1."""

    probes: ProbeSet = NOISE_PROBES
    logits: PerProbe  # The logits or, if `outputs` is set, the sketch of those outputs.
    blocks: dict[str, PerProbe]  # Signatures, in the order that the blocks run.
    outputs: tuple[TensorSpec, ...] = ()  # Empty for a classifier.
    # The channel interleaving period of each output. See `split_columns`.
    periods: tuple[Annotated[int, Field(ge=1)], ...] = ()
    scales: Row | None = None  # The scale of each column of the sketch.
    # For each probe and column: the relative error of the scores in an argmax, top-k or threshold
    # that can change the column, or 1. If it is set, integer outputs are sampled and not summed.
    margins: PerProbe | None = None
    bits: Literal[32, 64] = 64  # Some models can't run in float64.
    source: Literal["checkpoint", "onnx file"] = "checkpoint"  # What computed the values.
    rounding: RoundingErrors | None = None
    modules: tuple[ModuleOutput, ...] = ()  # In the order that they return.
    other_sizes: tuple["Reference", ...] = ()  # For each of `DynamicSize.sizes`.

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.periods and (
            len(self.periods) != len(self.outputs)
            or any(math.prod(x.shape) % p for x, p in zip(self.outputs, self.periods, strict=True))
        ):
            shapes = [output.shape for output in self.outputs]
            raise ValueError(f"periods {self.periods} don't divide the output shapes {shapes}")
        if self.margins is not None and (
            self.margins.shape != self.logits.shape or not (self.margins >= 0).all()
        ):
            raise ValueError(f"margins must be non-negative, with the shape {self.logits.shape}")
        if self.scales is not None and (
            self.scales.shape != self.logits.shape[1:] or not (self.scales > 0).all()
        ):
            raise ValueError("scales must have one positive value for each column of logits")
        for index, module in enumerate(self.modules):
            if not all(0 <= parent < index for parent in module.parents):
                raise ValueError(f"modules.{index}.parents must be indices below {index}")
        return self

    def sketch_outputs(self, outputs: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Reduce a batch of `outputs` to rows that are comparable with `logits`."""
        if not self.outputs:
            return outputs[0]
        return compute_sketch(outputs, self.outputs, self.periods, self.margins is not None)

    def split_by_output(self, rows: NDArray[Any]) -> list[NDArray[Any]]:
        """Split the last axis of `rows` into the columns of each output."""
        edges = np.cumsum([output.sketch_width for output in self.outputs], dtype=int)[:-1]
        return np.split(rows, edges, axis=-1)


def compute_sketch(
    outputs: Sequence[NDArray[Any]],
    specs: Sequence[TensorSpec],
    periods: Sequence[int],
    samples_integers: bool = False,
) -> Floats:
    """Reduce each output to `sketch_width` columns, or to NaN if it has the wrong shape.

    A column is the sum of its values times random signs, so every value contributes. If `periods`
    is empty, as in manifest format 1, a column takes values from the whole output. With
    `samples_integers`, a column of an integer output is one of its values.
    """
    if len(outputs) != len(specs):
        return np.full((len(outputs[0]), sum(spec.sketch_width for spec in specs)), np.nan)
    parts = []
    for index, (values, spec) in enumerate(zip(outputs, specs, strict=True)):
        rows, width = values.reshape(len(values), -1).astype(np.float64), spec.sketch_width
        with np.errstate(invalid="ignore"):
            if values.shape[1:] != spec.shape:
                rows = np.full((len(values), width), np.nan)
            elif samples_integers and spec.dtype != "float32":
                rows = sample_values(rows)
            elif periods:
                rows = split_columns(rows * _generate_signs(rows.shape[1]), periods[index], width)
            elif rows.shape[1] > width:
                rows = rows * _generate_signs(rows.shape[1])
                rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % width)))
                rows = rows.reshape(len(rows), -1, width).sum(1)
        parts.append(rows)
    return np.concatenate(parts, axis=1)


def sample_values(rows: NDArray[Any]) -> NDArray[Any]:
    """Return up to SKETCH_WIDTH columns of `rows`, one at a random offset in each equal part."""
    count = rows.shape[1]
    if count <= SKETCH_WIDTH:
        return rows
    offsets = generate_bytes("offsets", SKETCH_WIDTH).astype(np.int64)
    return rows[:, (np.arange(SKETCH_WIDTH) * 256 + offsets) * count // (256 * SKETCH_WIDTH)]


def split_columns(rows: Floats, period: int, width: int) -> Floats:
    """Sum consecutive values of `rows` into `width` columns, so that channels stay separate.

    Channels that are interleaved with `period` are first made contiguous.
    """
    planar = rows.reshape(len(rows), -1, period).swapaxes(1, 2).reshape(len(rows), -1)
    return np.add.reduceat(planar, np.arange(width) * rows.shape[1] // width, axis=1)


def compute_signature(feature_maps: NDArray[Any]) -> Floats:
    """Reduce NCHW `feature_maps` to NC by a weighted mean of each channel.

    The weights are non-uniform, so that a spatial shift changes the result.
    """
    if feature_maps.ndim == 2:
        return feature_maps.astype(np.float64)
    weights = (generate_bytes("signature", *feature_maps.shape[2:]) + 1.0).ravel()
    with np.errstate(invalid="ignore"):  # Infinities produce NaN, which fails parity.
        # Avoid a matrix product: its BLAS threads would busy-wait and starve the runtime's.
        planes = feature_maps.reshape(*feature_maps.shape[:2], -1)
        means = np.einsum("ncp,p->nc", planes, weights / weights.sum())
    return np.asarray(means, np.float64)


def project_tensor(values: NDArray[Any]) -> float:
    """Return the sum of `values`, each multiplied by a pseudorandom sign."""
    with np.errstate(invalid="ignore", over="ignore"):
        return float((values.ravel() * _generate_signs(values.size)).sum(dtype=np.float64))


@lru_cache(maxsize=32)
def _generate_signs(count: int) -> NDArray[np.int8]:
    return (generate_bytes("signs", count) % 2).astype(np.int8) * 2 - 1
