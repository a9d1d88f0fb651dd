from types import SimpleNamespace

import numpy as np
import pytest

from repmaf.benchmarking.candidates import CandidateBuilder
from repmaf.data.splits import Splits
from repmaf.evaluation.gate import PREFERRED_GATE_IMAGES
from repmaf.manifest.inputs import InputSpec
from repmaf.progress import SILENT
from support import PREPROCESSING, build_tiny_checkpoint, write_color_dataset


@pytest.fixture
def export_calls(monkeypatch):
    """The options and splits of each export, which is not run."""
    calls = []

    def record_export(options, splits=None):
        calls.append(SimpleNamespace(options=options, splits=splits))

    monkeypatch.setattr("repmaf.exporting.command.run_export", record_export)
    return calls


def create_builder(directory, data=None):
    checkpoint = build_tiny_checkpoint()
    input_spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING)
    splits = Splits.for_model(data, checkpoint, PREPROCESSING) if data else None
    return CandidateBuilder(directory, checkpoint, input_spec, 1, SILENT, splits)


def test_build_artifact_exports_again_only_for_different_options(export_calls, tmp_path):
    builder = create_builder(tmp_path)
    for batch_size in (1, 1, 8):
        builder.build_artifact(tmp_path / "source.onnx", "tuned", tune=True, batch=batch_size)
    assert [call.options.batch_sizes for call in export_calls] == [(1,), (8,)]
    assert {call.options.output for call in export_calls} == {tmp_path / "tuned.onnx"}


@pytest.mark.parametrize(("images_per_class", "is_reused"), [(60, False), (170, True)])
def test_int8_exports_share_splits_with_preferred_test_set_size(
    export_calls, tmp_path, images_per_class, is_reused
):
    builder = create_builder(tmp_path, write_color_dataset(tmp_path / "images", images_per_class))
    for stem in ("first", "second"):
        builder.build_artifact(tmp_path / "source.onnx", stem, precision="int8")
    first, second = (call.splits for call in export_calls)
    assert first is second
    assert (first is builder.splits) == is_reused
    expected = Splits.for_model(
        first.root, builder.checkpoint, PREPROCESSING, min_test_count=PREFERRED_GATE_IMAGES
    )
    assert first.build_report() == expected.build_report()
    np.testing.assert_array_equal(first.test.pixels, expected.test.pixels)
