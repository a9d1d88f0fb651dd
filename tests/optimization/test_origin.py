import onnx
import onnx_ir as ir
import pytest

import repmaf
from repmaf.optimization.origin import restore_origin


def test_restore_origin_returns_plain_graph(plain_onnx, lowered_onnx):
    restored = restore_origin(ir.from_proto(onnx.load(lowered_onnx)), lowered_onnx)
    assert ir.to_proto(restored.graph) == ir.to_proto(ir.from_proto(onnx.load(plain_onnx).graph))


def test_restore_origin_rejects_model_without_plain_graph(plain_onnx):
    with pytest.raises(repmaf.InputError, match=r"plain graph .* is missing or corrupt"):
        restore_origin(ir.from_proto(onnx.load(plain_onnx)), plain_onnx)
