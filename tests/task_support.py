"""Models that read colored rectangles off the pixels, and datasets with exact ground truth."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import repmaf
from repmaf.data.geometry import SourceImage
from repmaf.data.preprocessing import Preprocessing

COLORS = ("red", "green", "blue")
INPUT_SIZE = (48, 64)
INPUT_OPTIONS = {"input_size": INPUT_SIZE, "mean": (0, 0, 0), "std": (1, 1, 1)}
FACTORY_NAMES = {
    "segment": "Segmenter",
    "detect": "Detector",
    "embed": "Embedder",
    "generic": "Generic",
}


class Saturation(nn.Module):
    """Each channel's excess over the lowest, so that any gray is 0."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1, bias=False)
        self.conv.weight.data = torch.eye(3)[..., None, None]

    def forward(self, x):
        x = self.conv(x)
        return x - x.amin(1, keepdim=True)


class Segmenter(Saturation):
    """Logits at half resolution for the background and `COLORS`."""

    def forward(self, x):
        colors = nn.functional.avg_pool2d(super().forward(x), 2)
        return torch.cat([1 - colors.sum(1, keepdim=True), colors], 1)


class Detector(Saturation):
    """One box for each color in the yolov8 layout, three times with decreasing scores."""

    def forward(self, x):
        colors = super().forward(x)
        profiles = colors.amax(2), colors.amax(3)
        sizes = [profile.sum(2) for profile in profiles]
        centers = [
            (profile * (torch.arange(profile.shape[2]) + 0.5)).sum(2) / (size + 1e-3)
            for profile, size in zip(profiles, sizes, strict=True)
        ]
        boxes = torch.stack([*centers, *sizes], 1)
        scores = colors.amax((2, 3))[:, None] * torch.eye(3)
        return torch.cat([torch.cat([boxes, scores * x], 1) for x in (0.7, 0.9, 0.8)], 2)


class Embedder(Saturation):
    def forward(self, x):
        return nn.functional.avg_pool2d(super().forward(x), 16).flatten(1)


class Generic(Saturation):
    def forward(self, x):
        colors = super().forward(x)
        return {"colors": colors, "brightest": colors.mean((2, 3)).argmax(1, keepdim=True)}


def get_factory(task):
    return f"{__file__}:{FACTORY_NAMES[task]}"


@cache
def export_task_model(directory, task):
    """Return the ONNX export of the model for `task`, which is built once in `directory`."""
    options = {"resize": "pad"}
    if labels := {"segment": ("background", *COLORS), "detect": COLORS}.get(task):
        options["labels"] = directory / f"{task}-labels.txt"
        options["labels"].write_text("\n".join(labels))
    output = directory / f"{task}.onnx"
    return repmaf.export(
        output=output, model=get_factory(task), task=task, **INPUT_OPTIONS, **options
    ).path


def generate_scene(index):
    """Return an image, its mask, and its boxes as (class, left, top, right, bottom)."""
    generator = np.random.default_rng(index)
    height, width = [(90, 160), (150, 120), (96, 128)][index % 3]
    mask = np.zeros((height, width), np.uint8)
    boxes = []
    for half, class_index in enumerate(generator.permutation(3)[: (index + 2) % 3].tolist()):
        left = half * width // 2 + int(generator.integers(2, 10))
        top = int(generator.integers(2, 30))
        right, bottom = left + width // 3, top + height // 2
        mask[top:bottom, left:right] = class_index + 1
        boxes.append((class_index, left, top, right, bottom))
    return (255 * np.eye(4, dtype=np.uint8)[mask][..., 1:]), mask, boxes


def write_scenes(root, count=6, first_index=0, split="."):
    """Write `images/`, `masks/`, YOLO `labels/` and `coco.json`. One image in three is empty."""
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": 10 * (x + 1), "name": name} for x, name in enumerate(COLORS)]
    for name in ("images", "masks", "labels"):
        (root / name / split).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels, mask, boxes = generate_scene(first_index + index)
        height, width = mask.shape
        Image.fromarray(pixels).save(root / "images" / split / f"{index}.png")
        Image.fromarray(mask).save(root / "masks" / split / f"{index}.png")
        coco["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": width, "height": height}
        )
        lines = []
        for class_index, left, top, right, bottom in boxes:
            bbox = [left, top, right - left, bottom - top]
            coco["annotations"].append(
                {"image_id": index, "category_id": 10 * (class_index + 1), "bbox": bbox}
            )
            x, y = (left + right) / 2 / width, (top + bottom) / 2 / height
            lines.append(f"{class_index} {x} {y} {bbox[2] / width} {bbox[3] / height}\n")
        (root / "labels" / split / f"{index}.txt").write_text("".join(lines))
    (root / "coco.json").write_text(json.dumps(coco, indent=1))
    return root


def build_source(size, input_size=None, **preprocessing):
    """Return the source of an image of `size`, by default with an input of the same size."""
    return SourceImage(
        Path("image.png"), size, size, Preprocessing(size=input_size or size, **preprocessing)
    )


def index_scores(scores):
    return {score.name: score for score in scores}
