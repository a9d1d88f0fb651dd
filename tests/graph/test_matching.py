import onnx_ir as ir
import pytest

from repmaf.graph import matching


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((1, 2, 3, 4), [-1, -2], True),
        ((1, 2, 3), [-1, -2], False),
        ((1, 2, 3, 4, 5), [2, 3], False),
    ],
)
def test_spatial_mean_requires_rank_4(shape, axes, expected):
    tape = ir.tape.Tape()
    operands = [ir.val("x", ir.DataType.FLOAT, shape), tape.initializer(ir.tensor(axes), "axes")]
    assert matching.is_spatial_mean(tape.op("ReduceMean", operands).producer()) == expected
