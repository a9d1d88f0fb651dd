"""`verify`, `bench` and `report` on images, for each task."""

import json
import shlex
import sys
from unittest.mock import Mock

import onnx
import pytest
from PIL import Image

import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.benchmarking import runner
from repmaf.optimization import lowering_search
from support import NO_FOOTPRINT, ROOT, mark_slow_cases
from task_support import (
    INPUT_OPTIONS,
    export_task_model,
    get_factory,
    index_scores,
    write_scenes,
)

AGREEMENT_SCORES = {
    "segment": {"mask agreement": 100},
    "detect": {"matched boxes": 100},
    "embed": {"cosine similarity": 100},
    "generic": {"SQNR of colors": 200, "agreement of brightest": 100},
}


@pytest.fixture
def get_artifact(tmp_path_factory):
    return lambda task: export_task_model(tmp_path_factory.getbasetemp(), task)


@pytest.fixture
def scenes(tmp_path):
    return write_scenes(tmp_path / "scenes")


@pytest.fixture(autouse=True)
def _skip_slow_measurements(monkeypatch):
    monkeypatch.setattr(runner, "measure_footprint", Mock(return_value=NO_FOOTPRINT))
    monkeypatch.setattr(lowering_search, "tune_lowering", lambda _, x, *rest: (x.lowering, None))


@pytest.mark.parametrize("task", AGREEMENT_SCORES)
def test_verify_compares_unlabeled_images_with_float_model(task, get_artifact, scenes):
    report = repmaf.verify(get_artifact(task), model=get_factory(task), data=scenes / "images")
    accuracy = report.accuracy
    assert {x.name: x.value for x in accuracy.scores} == pytest.approx(AGREEMENT_SCORES[task])
    assert (accuracy.images, accuracy.artifact_top1) == (6, None)
    assert accuracy.error < accuracy.tolerance


def test_verify_compares_classifier_on_unlabeled_images(plain_onnx, checkpoint, image_directory):
    report = repmaf.verify(plain_onnx, checkpoint=checkpoint, data=image_directory / "red")
    assert (report.accuracy.agreement, report.accuracy.artifact_top1) == (100, None)


def test_verify_without_reference_reports_no_comparison(cli, get_artifact, scenes, tmp_path):
    result = cli("verify", get_artifact("segment"), "--data", scenes, "--json", tmp_path / "a.json")
    accuracy = json.loads((tmp_path / "a.json").read_text())["accuracy"]
    assert (result.code, accuracy["images"], accuracy["scores"], accuracy["error"]) == (
        0,
        6,
        [],
        None,
    )
    assert "were not compared" in result.out


def test_verify_omits_matched_boxes_without_detections(cli, get_artifact, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "black.png")
    options = "--model", get_factory("detect"), "--data", tmp_path
    assert "no score for matched boxes" in cli("verify", get_artifact("detect"), *options).out


def test_verify_measures_miou_through_letterbox(cli, get_artifact, scenes):
    options = "--data", scenes / "images", "--masks", scenes / "masks"
    arguments = "verify", get_artifact("segment"), "--model", get_factory("segment"), *options
    miou, _, agreement = json.loads(cli(*arguments, "--json", "-").out)["accuracy"]["scores"]
    assert 95 < miou["low"] <= miou["value"] == miou["reference"]["value"] <= miou["high"] < 100
    assert (miou["drop"]["value"], agreement["drop"]) == (0, None)
    assert f"mIoU {miou['value']:.2f}% (" in " ".join(cli(*arguments).out.split())


@pytest.mark.parametrize("annotations", ["coco.json", "labels"])
def test_verify_measures_map_through_letterbox(annotations, get_artifact, scenes):
    report = repmaf.verify(get_artifact("detect"), data=scenes, annotations=scenes / annotations)
    scores = {x.name: x.value for x in report.accuracy.scores}
    assert scores == pytest.approx({"mAP50-95": 100, "mAP50": 100})


@pytest.mark.parametrize("task", AGREEMENT_SCORES)
def test_verify_fails_for_fault_that_only_images_reveal(task, get_artifact, scenes, monkeypatch):
    run_session = OrtSession.run

    def run_with_fault(session, inputs):
        outputs = run_session(session, inputs)
        if (inputs["input"][:, :, 24, 30] == 0).all(1).any():  # No probe has a black center.
            next(iter(outputs.values()))[:, -1] += 0.01  # For a detector, only a score.
        return outputs

    monkeypatch.setattr(OrtSession, "run", run_with_fault)
    with pytest.raises(repmaf.ParityError, match="fails on images"):
        repmaf.verify(get_artifact(task), model=get_factory(task), data=scenes)


def test_verify_rejects_invalid_evaluation_options(cli, get_artifact, scenes):
    Image.new("L", (7, 5), 1).save(scenes / "masks/2.png")
    for task, options, message in [
        ("segment", ["--masks", scenes], "--masks requires --data"),
        ("detect", ["--data", scenes, "--masks", scenes], "this model's task is detect"),
        ("embed", ["--data", scenes, "--annotations", scenes], "--task detect"),
        ("segment", ["--data", scenes, "--masks", scenes / "masks"], "2.png is 7 wide and 5 high"),
        ("embed", ["--data", scenes, "--metric", "score.py"], "--metric takes file.py:function"),
    ]:
        result = cli("verify", get_artifact(task), *options)
        assert (result.code, message in result.err) == (2, True), result.err


def test_verify_names_missing_pycocotools(cli, get_artifact, scenes, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    options = "--data", scenes, "--annotations", scenes / "labels"
    result = cli("verify", get_artifact("detect"), *options)
    assert (result.code, "pip install pycocotools" in result.err) == (3, True)


def test_bench_scores_artifact_with_masks_and_user_metric(cli, get_artifact, scenes):
    (scenes / "score.py").write_text("def count_rows(target): return len(target)")
    options = "--masks", scenes / "masks", "--metric", f"{scenes}/score.py:count_rows"
    timing = "--batch", 1, "--seconds", 0.01, "--json", scenes / "bench.json"
    result = cli("bench", get_artifact("segment"), "--data", scenes, *options, *timing)
    (measurement,) = json.loads((scenes / "bench.json").read_text())["measurements"]
    miou, _, row_count = measurement["scores"]
    assert (miou["value"] > 97, row_count["value"], measurement["top1"]) == (True, 112, None)
    assert "mIoU (95% CI)" in result.out


def test_bench_applies_user_metric_to_classifier(plain_onnx, split_dataset, tmp_path):
    code = (
        "def match(prediction, target, image): return 100 * (prediction == target) * image.exists()"
    )
    (tmp_path / "score.py").write_text(code)
    options = {"metric": f"{tmp_path}/score.py:match", "batch": 1, "seconds": 0.01}
    (measurement,) = repmaf.bench(plain_onnx, data=split_dataset, **options).measurements
    assert index_scores(measurement.scores)["match"].value == pytest.approx(measurement.top1)


@pytest.mark.parametrize("task", mark_slow_cases(AGREEMENT_SCORES, "embed"))
def test_bench_compares_with_checkpoint(task, scenes):
    options = {"batch": 1, "seconds": 0.01, **INPUT_OPTIONS}
    report = repmaf.bench(factory=get_factory(task), task=task, data=scenes, **options)
    (measurement,) = report.measurements
    assert {x.name: x.value for x in measurement.scores} == pytest.approx(AGREEMENT_SCORES[task])
    assert (measurement.parity.precision, report.images) == ("fp32", 6)


@pytest.mark.parametrize("task", mark_slow_cases(AGREEMENT_SCORES, "detect"))
def test_report_scores_each_entry(task, cli, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task_options, metric = {
        "segment": (["--masks", scenes / "masks"], "mIoU"),
        "detect": (["--annotations", scenes / "labels"], "mAP50-95"),
        "embed": ([], "cosine similarity"),
        "generic": (["--outputs", "colors,brightest"], "SQNR of colors"),
    }[task]
    result = cli(
        *("report", "--model", get_factory(task), "--task", task, "--input-size", "48x64"),
        *("--mean", "0,0,0", "--std", "1,1,1", "--data", scenes, *task_options),
        *("--formats", "onnx", "--seconds", 0.01, "-o", "page.html"),
    )
    assert (result.code, metric in result.out) == (0, True), result.err
    report = json.loads((tmp_path / "page.json").read_text())
    assert {(x["status"], x["precision"]) for x in report["entries"]} == {
        ("run", "fp32"),
        ("run", "fp16"),
    }
    for entry in report["entries"]:
        assert (entry["scores"][0]["name"], entry["scores"][0]["value"] > 50) == (metric, True)
    page = (tmp_path / "page.html").read_text().lower()
    assert (metric.lower() in page, "int8 is skipped" in page, "top-1" in page) == (
        True,
        True,
        False,
    )
    if task == "generic":
        command = shlex.split(report["entries"][report["fastest"]]["command"])
        assert cli(*command[1:]).code == 0
        assert [x.name for x in onnx.load(command[-1]).graph.output] == ["colors", "brightest"]


def test_inspect_shows_task_and_box_layout(cli, get_artifact):
    output = " ".join(cli("inspect", get_artifact("detect")).out.split())
    for text in ("Task detect", "[batch, 7, 9]", "Box layout yolov8", "NMS for", "Labels 3: red"):
        assert text in output


def test_documented_user_metric_scores_segmenter(get_artifact, scenes):
    page = (ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    (scenes / "own.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    options = {"data": scenes, "masks": scenes / "masks", "metric": f"{scenes}/own.py:dice"}
    scores = repmaf.verify(get_artifact("segment"), **options).accuracy.scores
    assert 0.95 < index_scores(scores)["dice"].value < 1
