"""A small classifier, detector and segmenter with RepVGG blocks, trained on digits over photos.

The digits are by E. Alpaydin and C. Kaynak. They and the two photographs come with scikit-learn.
"""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, box_iou

IMAGE_SIDE = 32
CLASS_COUNT = 10
MEAN = (0.45,) * 3
STD = (0.25,) * 3
_DIGIT_SIDE = 16
_CELL_SIDE = 4
_MIN_SCORE = 0.3
_MIN_IOU = 0.9


@dataclass(frozen=True)
class Scenes:
    """Synthetic images, with the targets of each task."""

    pixels: Tensor  # uint8 NHWC.
    labels: Tensor
    centers: Tensor  # x and y, in pixels.
    masks: Tensor  # 0 for the background, or the label plus 1.

    @property
    def inputs(self) -> Tensor:
        return ((self.pixels / 255 - MEAN[0]) / STD[0]).permute(0, 3, 1, 2).contiguous()


def generate_dead_leaves_images(count: int, seed: int) -> Scenes:
    """Return `count` random crops of a photograph, each with one colored digit."""
    rng = np.random.default_rng(seed)
    digits = load_digits()
    photos = load_sample_images().images
    indices = rng.integers(len(digits.images), size=count)
    glyphs = torch.from_numpy(digits.images[indices, None] / 16)
    glyphs = functional.interpolate(glyphs, _DIGIT_SIDE, mode="bilinear").numpy()[:, 0]
    corners = rng.integers(IMAGE_SIDE - _DIGIT_SIDE + 1, size=(count, 2))
    pixels = np.empty((count, IMAGE_SIDE, IMAGE_SIDE, 3))
    alpha = np.zeros((count, IMAGE_SIDE, IMAGE_SIDE, 1))
    for index, (x, y) in enumerate(corners):
        top, left = rng.integers(300, size=2)
        pixels[index] = photos[index % 2][top::4, left::4][:IMAGE_SIDE, :IMAGE_SIDE] * 0.6
        alpha[index, y : y + _DIGIT_SIDE, x : x + _DIGIT_SIDE, 0] = glyphs[index]
    pixels += alpha * (rng.uniform(160, 255, (count, 1, 1, 3)) - pixels)
    labels = digits.target[indices]
    masks = (alpha[..., 0] > 0.3) * (labels[:, None, None] + 1)
    centers = (corners + _DIGIT_SIDE / 2).astype(np.float32)
    return Scenes(*map(torch.from_numpy, (pixels.astype(np.uint8), labels, centers, masks)))


class RepVggBlock(nn.Module):
    """A RepVGG block with a 3x3 and a 1x1 branch."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False),
                nn.BatchNorm2d(out_channels),
            )
            for size in (3, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.branches[0](x) + self.branches[1](x)).relu()

    @torch.no_grad()
    def compute_fused_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the equivalent 3x3 convolution."""
        dense, point = (nn.utils.fuse_conv_bn_eval(*branch) for branch in self.branches)
        return dense.weight + functional.pad(point.weight, [1] * 4), dense.bias + point.bias


class TaskModel(nn.Module):
    """A backbone of stride 4, and a `head` that each task defines."""

    head: nn.Conv2d | nn.Linear

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            RepVggBlock(3, 16, 2),
            RepVggBlock(16, 32, 2),
            RepVggBlock(32, 32),
            RepVggBlock(32, 32),
            RepVggBlock(32, 48),
        )

    def compute_loss(self, outputs: Tensor, scenes: Scenes) -> Tensor:
        raise NotImplementedError

    def compute_changed_fraction(self, actual: Tensor, expected: Tensor) -> float:
        """Return the fraction of the predictions that differ."""
        return (actual.argmax(1) != expected.argmax(1)).float().mean().item()

    def compute_fused_arrays(self) -> list[np.ndarray]:
        """Return the weight and bias of each layer, as an export stores them."""
        layers = [
            *(block.compute_fused_parameters() for block in self.blocks),
            self.head.parameters(),
        ]
        return [tensor.detach().numpy().copy() for layer in layers for tensor in layer]


class Classifier(TaskModel):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(48, CLASS_COUNT)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(functional.adaptive_avg_pool2d(self.blocks(x), 1).flatten(1))

    def compute_loss(self, outputs: Tensor, scenes: Scenes) -> Tensor:
        return functional.cross_entropy(outputs, scenes.labels)


class Segmenter(TaskModel):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(48, CLASS_COUNT + 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(self.head(self.blocks(x)), scale_factor=4.0, mode="bilinear")

    def compute_loss(self, outputs: Tensor, scenes: Scenes) -> Tensor:
        return functional.cross_entropy(outputs, scenes.masks)


class Detector(TaskModel):
    """A detector with YOLO's output, [batch, 4 + classes, cells]: boxes up to 640, and scores."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(48, 4 + CLASS_COUNT, 1)
        nn.init.constant_(self.head.bias[4:], -4)
        centers = torch.arange(_CELL_SIDE / 2, IMAGE_SIDE, _CELL_SIDE)
        grid = torch.cartesian_prod(centers, centers).flip(1).T
        self.anchors = nn.Buffer(torch.cat([grid, torch.full_like(grid, _DIGIT_SIDE)])[None])

    def forward(self, x: Tensor) -> Tensor:
        offsets, logits = self.head(self.blocks(x)).flatten(2).split([4, CLASS_COUNT], 1)
        return torch.cat([(offsets + self.anchors) * (640 / IMAGE_SIDE), logits.sigmoid()], 1)

    def compute_loss(self, outputs: Tensor, scenes: Scenes) -> Tensor:
        is_positive = (self.anchors[:, :2] - scenes.centers[..., None]).abs().amax(1) <= _CELL_SIDE
        scores = functional.one_hot(scenes.labels, CLASS_COUNT)[..., None] * is_positive[:, None]
        boxes = functional.pad(scenes.centers, (0, 2), value=_DIGIT_SIDE)[..., None]
        box_loss = (outputs[:, :4] * (IMAGE_SIDE / 640) - boxes).abs().mean(1)[is_positive].mean()
        return 0.2 * box_loss + 100 * functional.binary_cross_entropy(
            outputs[:, 4:], scores.float()
        )

    def compute_changed_fraction(self, actual: Tensor, expected: Tensor) -> float:
        """Return the fraction of the detections that appear, vanish, change class or move."""
        actual_scores, actual_labels = actual[:, 4:].max(1)
        expected_scores, expected_labels = expected[:, 4:].max(1)
        boxes = (box_convert(x[:, :4].mT, "cxcywh", "xyxy") for x in (actual, expected))
        is_aligned = box_iou(*boxes).diagonal(dim1=1, dim2=2) > _MIN_IOU
        is_detected = torch.stack([actual_scores, expected_scores]) > _MIN_SCORE
        is_same = is_detected.all(0) & (actual_labels == expected_labels) & is_aligned
        return 1 - is_same.sum().item() / max(is_detected.any(0).sum().item(), 1)


def train_model(model_type: type[TaskModel], step_count: int, seed: int) -> TaskModel:
    torch.manual_seed(seed)
    model = model_type()
    scenes = generate_dead_leaves_images(4096, seed)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=step_count)
    for indices in torch.randint(len(scenes.labels), (step_count, 48)):
        batch = Scenes(*(values[indices] for values in vars(scenes).values()))
        optimizer.zero_grad()
        model.compute_loss(model(batch.inputs), batch).backward()
        optimizer.step()
        schedule.step()
    return model.eval()
