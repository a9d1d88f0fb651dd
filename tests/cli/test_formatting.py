import pytest

from repmaf.backends.registry import BACKENDS
from repmaf.cli.formatting import format_fusion_fields, format_tensors
from repmaf.fusion.report import FusionReport
from repmaf.manifest.tensors import TensorSpec


@pytest.mark.parametrize(("after", "expected"), [(44, "44"), (12, "44 -> 12 fused")])
def test_format_fusion_fields_marks_only_changed_counts(after, expected):
    counts = {"parameters_before": 9, "parameters_after": 9, "convolutions_before": 44}
    report = FusionReport(**counts, convolutions_after=after, fused={"a": ("b",)}, unfused={})
    assert dict(format_fusion_fields(report, after)) == {
        "Parameters": "9",
        "Convolutions": expected,
    }


@pytest.mark.parametrize(
    ("format", "mask_shape", "scores_shape"),
    [
        ("onnx", "batch, 2, 4, 3", "batch, 5"),
        ("litert", "1, 4, 3, 2", "1, 5"),
        ("ncnn", "2, 4, 3", "5"),
    ],
)
def test_format_tensors_uses_backend_layout(format, mask_shape, scores_shape):
    tensors = TensorSpec(name="mask", shape=(2, 4, 3)), TensorSpec(name="scores", shape=(5,))
    expected = f"mask: float32 [{mask_shape}]; scores: float32 [{scores_shape}]"
    assert format_tensors(tensors, BACKENDS[format]) == expected
