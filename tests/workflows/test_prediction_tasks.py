import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import repmaf
from repmaf.data import decoding
from repmaf.data.masks import MaskFile
from repmaf.workflows.drawing import encode_mask
from task_support import COLORS, build_source, export_task_model, generate_scene, write_scenes


@pytest.fixture
def get_artifact(tmp_path_factory):
    return lambda task: export_task_model(tmp_path_factory.getbasetemp(), task)


@pytest.fixture
def images(tmp_path):
    return write_scenes(tmp_path / "scenes", 3) / "images"


def assert_detections_match_scene(detections, scene_index):
    actual = sorted((x.class_index, *x.box) for x in detections)
    np.testing.assert_allclose(actual, sorted(generate_scene(scene_index)[2]), atol=1.5)
    assert [x.label for x in detections] == [COLORS[x.class_index] for x in detections]


def test_predict_returns_boxes_in_source_pixels(get_artifact, images):
    first, empty, third = repmaf.predict(get_artifact("detect"), images).predictions
    assert_detections_match_scene(first.detections, 0)
    assert_detections_match_scene(third.detections, 2)
    assert empty.detections == ()


@pytest.mark.parametrize(("score", "iou", "count"), [(0.95, 0.7, 0), (0.75, 1, 4), (0, 1, 6)])
def test_predict_applies_score_and_iou(score, iou, count, get_artifact, images):
    report = repmaf.predict(get_artifact("detect"), images / "0.png", score=score, iou=iou)
    assert len(report.predictions[0].detections) == count


@pytest.mark.parametrize("is_reduced", [False, True])
def test_predict_maps_boxes_to_upright_full_size_jpeg(
    is_reduced, get_artifact, tmp_path, monkeypatch
):
    if is_reduced:
        monkeypatch.setattr(decoding, "MAX_FULL_SIZE_JPEG_PIXELS", 100)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = Image.fromarray(generate_scene(0)[0]).transpose(Image.Transpose.ROTATE_90)
    stored.save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    report = repmaf.predict(get_artifact("detect"), tmp_path / "a.jpg", draw=tmp_path / "out")
    assert_detections_match_scene(report.predictions[0].detections, 0)
    assert Image.open(tmp_path / "out/a.jpg").size == (160, 90)


def test_predict_draws_box_outlines(cli, get_artifact, images, tmp_path):
    result = cli("predict", get_artifact("detect"), images, "--draw", tmp_path / "out")
    assert ("90.0% at left" in result.out, "1.png: 0 detections" in result.out) == (True, True)
    pixels, _, [(_, left, top, right, bottom)] = generate_scene(2)
    is_changed = (np.asarray(Image.open(tmp_path / "out/2.png")) != pixels).any(2)
    assert is_changed[bottom - 2 : bottom + 1, left + 2 : right - 2].any(0).all()
    assert not is_changed[top + 15 : bottom - 3, left + 3 : right - 3].any()


def test_predict_saves_masks_that_verify_reads(get_artifact, images, tmp_path):
    artifact = get_artifact("segment")
    report = repmaf.predict(artifact, images, save=tmp_path / "masks", draw=tmp_path / "out")
    prediction = report.predictions[0]
    pixels, expected, _ = generate_scene(0)
    actual = np.asarray(Image.open(prediction.file))
    assert (actual == expected).mean() > 0.99
    fractions = {x.class_index: x.fraction for x in prediction.classes}
    assert fractions == {index: (actual == index).mean() for index in np.unique(expected)}
    assert ((np.asarray(Image.open(prediction.drawing)) != pixels).any(2) == (actual > 0)).all()
    assert (
        repmaf.verify(artifact, data=images, masks=tmp_path / "masks").accuracy.scores[0].value
        == 100
    )


@pytest.mark.parametrize("class_count", [255, 256, 1000])
def test_encode_mask_round_trips_last_class_and_no_class(class_count, tmp_path):
    mask = np.tile(np.array([-1, 0, 7, class_count - 1], np.int32), (4, 1))
    (tmp_path / "a.png").write_bytes(encode_mask(mask, class_count))
    actual = MaskFile(tmp_path / "a.png", class_count, False).load_target(build_source((4, 4)))
    assert (actual == mask).all()


def test_predict_reports_and_saves_embeddings_and_outputs(cli, get_artifact, images, tmp_path):
    options = images / "2.png", "--save", tmp_path, "--json", tmp_path / "a.json"
    assert "and 30 more" in cli("predict", get_artifact("embed"), *options).out
    (prediction,) = json.loads((tmp_path / "a.json").read_text())["predictions"]
    assert prediction["embedding"] == np.load(tmp_path / "2.npy").tolist()

    assert "colors [3, 48, 64] from 0 to 1" in cli("predict", get_artifact("generic"), *options).out
    colors, brightest = json.loads((tmp_path / "a.json").read_text())["predictions"][0]["outputs"]
    with np.load(tmp_path / "2.npz") as arrays:
        assert (colors["values"], colors["mean"]) == (None, pytest.approx(arrays["colors"].mean()))
        assert brightest["values"] == arrays["brightest"].tolist() == [generate_scene(2)[2][0][0]]


def test_predict_json_keys_of_classifier(cli, plain_onnx, images):
    report = json.loads(cli("predict", plain_onnx, images, "--json", "-").out)
    assert list(report) == ["runtime", "evidence", "predictions", "failures", "notes"]
    assert list(report["predictions"][0]) == ["image", "top"]


def test_predict_gives_each_file_its_own_name(get_artifact, images, tmp_path):
    shutil.copy(images / "0.png", images / "0.bmp")
    shutil.copy(images / "0.png", images / "0-2.png")
    other = shutil.copytree(images, tmp_path / "other")
    output = tmp_path / "out"
    report = repmaf.predict(get_artifact("segment"), [images, other], save=output, draw=output)
    paths = [path for x in report.predictions for path in (x.file, x.drawing)]
    assert (len(paths), sorted(paths)) == (20, sorted(output.iterdir()))


def test_predict_never_overwrites_input(cli, get_artifact, images, tmp_path):
    content = (images / "0.png").read_bytes()
    (tmp_path / "links").mkdir()
    (tmp_path / "links/0.png").symlink_to(images / "0.png")
    for source, output, message in [
        (images / "0.png", images, "is an input"),
        (images, tmp_path / "links", "is an input"),
        (images, images / "out", "is inside the input"),
        (images / "1.png", images / "0.png", "Can't write"),
    ]:
        result = cli("predict", get_artifact("detect"), source, "--draw", output)
        assert (result.code, message in result.err) == (2, True)
    assert ((images / "0.png").read_bytes(), len(list(images.iterdir()))) == (content, 3)


def test_predict_rejects_option_of_other_task(cli, get_artifact, images, tmp_path):
    for task, options, message in [
        ("embed", ["--draw", tmp_path], "--task segment|detect"),
        ("segment", ["--score", 0], "--task detect"),
        ("detect", ["--score", 25], "less than or equal to 1"),
        ("detect", ["--iou", "nan"], "iou"),
    ]:
        result = cli("predict", get_artifact(task), images, *options)
        assert (result.code, message in result.err) == (2, True)
