"""Type conversions and checks that the converters share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from coremltools.converters.mil import Builder

Converter = Callable[..., Any]
INT32_MAX = np.iinfo(np.int32).max
_TYPE_NAMES = {
    ir.DataType.BOOL: "bool",
    ir.DataType.DOUBLE: "fp32",
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
}


def require_form(condition: object, cause: str) -> None:
    """Raise ValueError with `cause` unless `condition` is true."""
    if not condition:
        raise ValueError(cause)


def is_array(*operands: Any) -> bool:
    """Return whether each of `operands` is constant or omitted."""
    return all(operand is None or isinstance(operand, np.ndarray) for operand in operands)


def narrow_array(array: Any) -> Any:
    """Return a copy of `array` in a MIL type. Integers saturate, as the bounds of a slice may."""
    if array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype.kind in "iu" and array.dtype != np.int8:  # int8 is for quantized weights.
        return np.array(np.clip(array.astype(np.int64), -INT32_MAX, INT32_MAX), np.int32)
    return np.array(array)


def make_scalar(node: ir.Node, number: Any) -> Any:
    """Return `number` in the type of the first input of `node`."""
    assert node.inputs[0] is not None
    dtype = (node.inputs[0].dtype or ir.DataType.FLOAT).numpy()
    return narrow_array(np.array(number, dtype))[()]


def cast_operand(operand: Any, dtype: ir.DataType | None) -> Any:
    """Cast `operand` to the MIL type for `dtype`. Every integer type becomes int32."""
    assert dtype is not None
    require_form(dtype in _TYPE_NAMES or dtype.is_integer(), f"Core ML has no type {dtype.name}")
    return Builder.cast(x=operand, dtype=_TYPE_NAMES.get(dtype, "int32"))


def get_element(vector: Any, index: int) -> Any:
    """Return element `index` of `vector`, as a vector of length 1."""
    if is_array(vector):
        return vector[[index]]
    index %= vector.shape[0]
    return Builder.slice_by_index(x=vector, begin=[index], end=[index + 1])


def build_vector(elements: Sequence[Any]) -> Any:
    """Join integers and vectors of length 1 into a vector, which is constant if all of them are."""
    parts = [np.array([x], np.int32) if isinstance(x, int) else x for x in elements]
    return np.concatenate(parts) if is_array(*parts) else Builder.concat(values=parts, axis=0)
