import json
import os
import shutil
import sys

import onnx
import pytest

import repmaf
from repmaf.backends.onnx.artifact import embed_manifest, read_onnx
from support import LABELS


def test_predict_returns_sorted_probabilities(plain_onnx, image_directory):
    (prediction,) = repmaf.predict(plain_onnx, image_directory / "red" / "0.png", top=9).predictions
    probabilities = [score.probability for score in prediction.top]
    assert sorted(score.label for score in prediction.top) == list(LABELS)
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)


def test_predict_prints_markup_and_control_characters_literally(
    cli, plain_onnx, image_directory, tmp_path
):
    model, manifest = read_onnx(plain_onnx)
    embed_manifest(model, manifest.copy_with(labels=("[/b] :cat:", "\x1b[2J", "猫")))
    onnx.save(model, tmp_path / "model.onnx")
    image = shutil.copy(image_directory / "red" / "0.png", tmp_path / "[red]a.png")
    output = cli("predict", tmp_path / "model.onnx", image).out
    assert all(text in output for text in ("[red]a.png", "[/b] :cat:", r"\x1b[2J", "猫"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_predict_accepts_non_utf8_file_name(cli, plain_onnx, image_directory, tmp_path):
    image = shutil.copy(image_directory / "red" / "0.png", tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert cli("predict", plain_onnx, image).code == 0
    report = json.loads(cli("predict", plain_onnx, image, "--json", "-").out)
    assert report["predictions"][0]["image"] == str(image)


def test_predict_json_does_not_overwrite_image(cli, plain_onnx, image_directory):
    result = cli(
        "predict", plain_onnx, image_directory, "--json", image_directory / "red" / "0.png"
    )
    assert (result.code, "is not a report" in result.err) == (2, True)


def test_predict_error_reports_invalid_input(cli, plain_onnx, tmp_path):
    assert "has no images" in cli("predict", plain_onnx, tmp_path).err
    (tmp_path / "text.png").write_text("hello")
    result = cli("predict", plain_onnx, tmp_path)
    assert (result.code, "text.png is not an image" in result.err) == (2, True)


def test_predict_classifies_readable_images_and_lists_failures(
    cli, plain_onnx, image_directory, tmp_path
):
    directory = shutil.copytree(image_directory / "red", tmp_path / "photos")
    expected = repmaf.predict(plain_onnx, directory).predictions
    for name in ("1-corrupt.png", "3-corrupt.jpg", "notes.txt"):
        (directory / name).write_text("<html>")
    result = cli(
        "predict", plain_onnx, directory, tmp_path / "gone.png", "--json", tmp_path / "a.json"
    )
    assert (result.code, len(result.out.splitlines())) == (2, 5)
    for text in ("1-corrupt.png is not", "3-corrupt.jpg is not", "gone.png: No", "Skipped 1 file"):
        assert text in result.err
    assert len(json.loads((tmp_path / "a.json").read_text())["failures"]) == 3
    with pytest.raises(repmaf.InputError, match="Classified 5 other images") as raised:
        repmaf.predict(plain_onnx, directory)
    assert raised.value.report.predictions == expected
