"""Runs the commands and the Python examples of the detection and segmentation pages."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import repmaf
from repmaf.backends.registry import BACKENDS
from support import ROOT, require_format, run_python

# Stand-ins for the pages' models. They find red and green objects with no training.
DETECTOR_SOURCE = """
import torch


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Conv2d(3, 2, 1)
        self.head.weight.data = torch.tensor([[8.0, -4, -4], [-4, 8, -4]]).view(2, 3, 1, 1)
        self.head.bias.data.fill_(-4)

    def forward(self, images):
        scores = self.head(torch.nn.functional.avg_pool2d(images, 32)).sigmoid()
        zeros = 0 * scores[:, :1]
        x = zeros + 32 * torch.arange(scores.shape[3]) + 16
        y = zeros + 32 * torch.arange(scores.shape[2])[:, None] + 16
        return torch.cat([x, y, zeros + 32, zeros + 32, scores], 1).flatten(2)
"""
ULTRALYTICS_SOURCE = f"""{DETECTOR_SOURCE}

class DetectionModel(Detector):
    def __init__(self, cfg, nc):
        super().__init__()

    def forward(self, images):
        return super().forward(images), {{"feats": [images]}}
"""
SEGMENTER_SOURCE = """
import torch


class Segmenter(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)
        self.weight.data = torch.tensor([[0.0, 0, 1], [1, 1, -1]]).view(2, 3, 1, 1)
        self.bias.data = torch.tensor([-1.0, 1])
"""
# The image is letterboxed at half its size, 32 pixels from the top, so the object fills one cell.
IMAGE_WIDTH, IMAGE_HEIGHT = 256, 128
OBJECT_BOX = 128, 64, 192, 128
CLASS_COLORS = {"cat": "#ff0000", "dog": "#00ff00"}
MODEL_NAMES = {"detection": "detector", "segmentation": "segmenter"}


def read_code_blocks(page, language):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def read_commands(page, program="repmaf"):
    """Return the arguments of each `program` command in the shell blocks of `page`."""
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words[1:] for words in map(shlex.split, lines) if words[0] == program]


def write_sample(image_path, mask_path, color):
    left, top, right, bottom = OBJECT_BOX
    for path, mode, background, fill in (
        (image_path, "RGB", "#0000ff", color),
        (mask_path, "L", 0, 1),
    ):
        image = Image.new(mode, (IMAGE_WIDTH, IMAGE_HEIGHT), background)
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), fill)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_page_inputs():
    """Write the models, images and ground truth that the pages name, in the working directory."""
    for path, source, factory, weights_path in (
        ("detector.py", DETECTOR_SOURCE, "Detector", "detector.pth"),
        ("segmenter.py", SEGMENTER_SOURCE, "Segmenter", "segmenter.pth"),
        ("ultralytics/nn/tasks.py", ULTRALYTICS_SOURCE, "Detector", "best.pt"),
    ):
        write_text(path, source)
        namespace = {}
        exec(source, namespace)
        torch.save(namespace[factory]().state_dict(), weights_path)
    write_text("ultralytics/__init__.py", "")
    write_text("labels.txt", "\n".join(CLASS_COLORS))
    write_sample("photo.jpg", "expected.png", CLASS_COLORS["dog"])

    left, top, right, bottom = OBJECT_BOX
    coco_box = [left, top, right - left, bottom - top]
    yolo_box = np.divide(
        [(left + right) / 2, (top + bottom) / 2, *coco_box[2:]], [IMAGE_WIDTH, IMAGE_HEIGHT] * 2
    )
    coco = {"categories": [], "images": [], "annotations": []}
    for index, (name, color) in enumerate(CLASS_COLORS.items()):
        for directory in ("images/test", "photos"):
            write_sample(f"{directory}/{name}.png", f"masks/test/{name}.png", color)
        write_text(f"labels/test/{name}.txt", " ".join(map(str, [index, *yolo_box])))
        size = {"width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
        coco["categories"].append({"id": index, "name": name})
        coco["images"].append({"id": index, "file_name": f"{name}.png", **size})
        coco["annotations"].append(
            {"id": index, "image_id": index, "category_id": index, "bbox": coco_box}
        )
    write_text("annotations/test.json", json.dumps(coco))


@pytest.fixture(scope="module")
def page_directories(tmp_path_factory):
    return {page: tmp_path_factory.mktemp(page) for page in MODEL_NAMES}


@pytest.fixture
def run_command(page, page_directories, cli, monkeypatch):
    """A function that runs a command in the directory of `page`, after the page's first export."""
    monkeypatch.chdir(page_directories[page])
    monkeypatch.setattr(sys, "path", list(sys.path))  # --model adds the working directory.

    def run_arguments(arguments):
        for name in BACKENDS.keys() & set(",".join(arguments).split(",")):
            require_format(name)
        duration = ("--seconds", "0.05") if arguments[0] in ("bench", "report") else ()
        result = cli(*arguments, *duration)
        assert result.code == 0, result.err

    if not Path(f"{MODEL_NAMES[page]}.onnx").exists():
        write_page_inputs()
        run_arguments(read_commands(page)[0])
    yield run_arguments
    for name in ("ultralytics", "ultralytics.nn", "ultralytics.nn.tasks"):
        sys.modules.pop(name, None)


def run_example(page):
    """Execute the Python block of `page`, and return its variables."""
    (source,) = read_code_blocks(page, "python")
    variables = {}
    exec(source, variables)
    return variables


@pytest.mark.parametrize(
    ("page", "arguments"),
    [
        pytest.param(
            page,
            arguments,
            id=f"{page}-{index}-{arguments[0]}",
            marks=[pytest.mark.slow] if arguments[0] == "report" else [],
        )
        for page in MODEL_NAMES
        for index, arguments in enumerate(read_commands(page))
        if index > 0
    ],
)
def test_documented_command_succeeds_and_scores_perfect_model(page, arguments, run_command):
    run_command([*arguments, "--json", "result.json"])
    if {"--annotations", "--masks"} & set(arguments):
        records = []
        json.loads(Path("result.json").read_bytes(), object_hook=records.append)
        scores = [x["value"] for x in records if x.get("name") in ("mAP50-95", "mIoU")]
        assert min(scores) > 99


@pytest.mark.parametrize("page", ["detection"])
def test_detection_example_finds_box_in_source_pixels(page, run_command):
    if not Path("nms.onnx").exists():
        run_command(next(x for x in read_commands(page) if "nms.onnx" in x))
    variables = run_example(page)
    (detection,) = repmaf.predict("detector.onnx", "photo.jpg").predictions[0].detections
    assert variables["classes"].tolist() == [detection.class_index] == [1]
    np.testing.assert_allclose(variables["scores"], [detection.score], atol=1e-5)
    np.testing.assert_allclose(variables["corners"].reshape(4), OBJECT_BOX, atol=1e-3)
    np.testing.assert_allclose(detection.box, OBJECT_BOX, atol=1e-3)


@pytest.mark.parametrize("page", ["segmentation"])
def test_segmentation_example_matches_saved_mask(page, run_command):
    run_command(next(x for x in read_commands(page) if x[0] == "predict"))
    mask = run_example(page)["mask"]
    with Image.open("predicted/photo.png") as predicted, Image.open("expected.png") as expected:
        np.testing.assert_array_equal(mask, predicted)
        assert (mask != np.asarray(expected)).sum() < 50
    assert Path("drawn/photo.jpg").exists()


@pytest.mark.slow
def test_pets_script_trains_and_compares_on_synthetic_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = ["file,label,xmin,ymin,xmax,ymax"]
    for split in ("train", "test"):
        for index in range(20):
            label = list(CLASS_COLORS)[index % 2]
            stem = f"{split}/breed/{index:02}"
            write_sample(f"pets/{stem}.jpg", f"pets-masks/{stem}.png", CLASS_COLORS[label])
            if split == "train":
                rows.append(",".join(map(str, [f"{stem}.jpg", label, *OBJECT_BOX])))
    write_text("pets-heads.csv", "\n".join(rows))

    train, compare = read_commands("detection", "python")
    for (script, *arguments), options in ((train, "--steps 30"), (compare, "--formats onnx")):
        result = run_python(ROOT / script, *arguments, *options.split())
        assert result.returncode == 0, result.stderr
    assert result.stdout.count("| PyTorch, without repmaf | run |") == 2
    assert "| `onnx --nms 10` | run |" in result.stdout
    images = Path("build/pets/detection/images")
    train_names, test_names = ({x.name for x in (images / y).iterdir()} for y in ("train", "test"))
    assert train_names.isdisjoint(test_names)
