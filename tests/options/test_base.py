import inspect
from pathlib import Path

import pytest

from repmaf import InputError
from repmaf.options.base import expand_options
from repmaf.options.bench import BenchOptions
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.export import ExportOptions


@expand_options(ExportOptions)
def build_export_options(options: ExportOptions) -> ExportOptions:
    """Return `options`."""
    return options


def test_expand_options_exposes_fields_as_parameters():
    signature = inspect.signature(build_export_options)
    assert list(signature.parameters)[:2] == ["source", "output"]
    assert str(signature.parameters["tune"]) == "tune: bool = False"
    assert signature.parameters["mean"].kind == inspect.Parameter.KEYWORD_ONLY
    assert signature.return_annotation is ExportOptions
    assert build_export_options.__doc__ == "Return `options`."


def test_options_convert_validated_fields():
    options = build_export_options("model.pth", batch=3, labels="labels.txt", mean=[1, 1, 1])
    assert (options.batch, options.labels, options.mean) == ((3,), Path("labels.txt"), (1, 1, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"meen": 1}, "unknown key 'meen'. Did you mean mean?"),
        ({"batch": [1, 0]}, "batch.1: Input should be greater than or equal to 1"),
        ({"max_drop": 200}, "max_drop: Input should be less than or equal to 100"),
        ({"precision": "fp8"}, "precision: Input should be 'fp32', 'fp16' or 'int8'"),
        ({"input_size": 3}, "input_size: Input should be a valid tuple"),
        ({"model_args": {"depth": 2}}, "--model-arg requires --model"),
        ({"labels": "labels.txt", "task": "generic"}, "--task is generic"),
    ],
)
def test_options_reject_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        build_export_options(**arguments)


def test_copy_with_keeps_none():
    assert CheckpointOptions(arch="repvgg").copy_with(arch=None) == CheckpointOptions()


def test_bench_options_map_factory_to_checkpoint_model():
    options = BenchOptions("model.pth", factory="timm:resnet18", model_args={"num_classes": 5})
    expected = CheckpointOptions(model="timm:resnet18", model_args={"num_classes": 5})
    assert options.to_checkpoint_options() == expected


def test_require_unset_reports_only_checkpoint_options():
    ExportOptions("model.onnx", tune=True).require_unset_options("model.onnx is an artifact")
    with pytest.raises(InputError, match="--input-size needs the checkpoint"):
        ExportOptions(input_size=(8, 8)).require_unset_options("model.onnx is an artifact")
